"""A cross-entropy that makes no tensor of the logits' size in the forward, and one in the backward."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.softmax import row_logsumexp, softmax_gradient_into
from ..saved_tensors import Saved
from ..torch_internals import has_tensor_hooks, in_function_transform, packed_in, view_base
from .codecs import FLOATS
from .context import BlockState
from .recording import Call, is_activation
from .replay import Replayed

_MIN_CLASSES = 4096  # with fewer, and no Linear to run again, torch's own is as good
_DEFAULTS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


def cross_entropy(block: BlockState, call: Call) -> Tensor | None:
    """Run a call of `F.cross_entropy`. Return None unless it has rows of many classes, and one label for each."""
    if "loss" in block.exact or call.function is not F.cross_entropy or len(call.args) != 2:
        return None
    (logits, labels), options = call.args, call.kwargs
    if not (is_activation(logits) and logits.dim() == 2 and logits.is_contiguous() and logits.requires_grad):
        return None
    if type(labels) is not Tensor or (labels.dtype, labels.shape) != (torch.int64, logits.shape[:1]):
        return None
    reduction, ignored = options.get("reduction", "mean"), options.get("ignore_index", -100)
    is_plain = all(
        options.get(name, default) is default or (default == 0 == options[name]) for name, default in _DEFAULTS.items()
    )
    if (
        not is_plain
        or reduction not in ("none", "mean", "sum")
        or logits.dtype not in FLOATS
        or in_function_transform()
    ):
        return None
    if logits.shape[1] < _MIN_CLASSES and not block.values.is_projected(logits):
        return None
    losses = CrossEntropy.apply(logits, _half_logits(block, logits), labels, ignored)
    if reduction != "none":
        losses = losses.sum() / (labels != ignored).sum() if reduction == "mean" else losses.sum()
    return losses if torch.is_autocast_enabled(logits.device.type) else losses.to(logits.dtype)


def _half_logits(block: BlockState, logits: Tensor) -> Tensor | None:
    """Return the tensor of a half type that the logits are a float32 copy of, unless something awaits their gradient."""
    base, half = view_base(logits), block.values.upcast_from(logits)
    if half is None or half.numel() != logits.numel() or not base.is_contiguous():
        return None
    if base.grad_fn is None or type(base.grad_fn).__name__ != "ToCopyBackward0":
        return None
    return (
        None if any(each.retains_grad or has_tensor_hooks(each) for each in (logits, base)) else half.view(logits.shape)
    )


class CrossEntropy(torch.autograd.Function):
    """Each row's loss, in float32. With `half`, the gradient goes straight there once the float32 copy is gone."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, half: Tensor | None, labels: Tensor, ignored: int) -> Tensor:
        x = logits if half is None else half
        with torch.autocast(x.device.type, enabled=False):
            picked = F.nll_loss(x, labels, ignore_index=ignored, reduction="none")  # which also checks the labels
        totals = row_logsumexp(x)
        ctx.ignored, ctx.copy = ignored, None if half is None else weakref.ref(logits.untyped_storage())
        ctx.save_for_backward(x, totals, labels)
        return (totals + picked).where(labels != ignored, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, totals, labels = ctx.saved_tensors
        grad = grad.where(labels != ctx.ignored, 0.0)
        skips_copy = ctx.copy is not None and ctx.copy() is None
        dtype = x.dtype if ctx.copy is None or skips_copy else torch.float32
        if torch.is_grad_enabled():  # for a second derivative
            hits = torch.arange(x.shape[1], device=x.device) == labels[:, None]
            out = ((x.float().softmax(1) - hits.float()) * grad[:, None]).to(dtype)
        else:
            out = (
                x.detach()
                if dtype == x.dtype and _is_own(packed_in(ctx, "tensors")[0])
                else torch.empty_like(x, dtype=dtype)
            )
            softmax_gradient_into(out, x.detach(), totals, labels.contiguous(), grad)
        return (None, out, None, None) if skips_copy else (out, None, None, None)


def _is_own(saved: Any) -> bool:
    """Return whether the logits were computed again for this node alone, so that it may overwrite them."""
    if not isinstance(saved, Saved) or not isinstance(saved.form, Replayed):
        return False
    value = saved.form.view.value
    is_projected = all(isinstance(root.saved.form, Replayed) for root in value.inputs)
    return is_projected and value.readers <= 1 and all(root is value or not root.readers for root in value.inputs)
