"""A cross-entropy that makes no tensor of the logits' size in the forward, and one in the backward."""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from ..kernels.softmax import row_logsumexp, softmax_gradient_into
from ..saved_tensors import Saved
from ..torch_internals import has_storage, has_tensor_hooks, packed_in, version, view_base
from .block import BlockState
from .calls import Call, is_activation
from .codecs import FLOATS
from .replay import Input, Projection, View

_ALIGNMENT = 8


def cross_entropy(block: BlockState, call: Call) -> Tensor | None:
    """Run a call of `F.cross_entropy`. Return None unless a wide Linear made its rows, and each has one label."""
    if "loss" in block.exact or call.function is not F.cross_entropy or len(call.args) != 2:
        return None
    (logits, labels), options = call.args, call.kwargs
    if not (is_activation(logits) and logits.dim() == 2 and logits.is_contiguous() and logits.requires_grad):
        return None
    if type(labels) is not Tensor or (labels.dtype, labels.shape) != (torch.int64, logits.shape[:1]):
        return None
    reduction, ignored = options.get("reduction", "mean"), options.get("ignore_index", -100)
    is_plain = all(options.get(name) is None for name in ("weight", "size_average", "reduce"))
    if not is_plain or options.get("label_smoothing") or reduction not in ("none", "mean", "sum"):
        return None
    if (
        logits.dtype not in FLOATS
        or not _is_projected(block, logits)
        or forward_ad.unpack_dual(logits).tangent is not None
    ):
        return None
    losses = CrossEntropy.apply(logits, _half_logits(block, logits), labels, ignored)
    if reduction != "none":
        losses = losses.sum() / (labels != ignored).sum() if reduction == "mean" else losses.sum()
    return losses if torch.is_autocast_enabled(logits.device.type) else losses.to(logits.dtype)


def _is_projected(block: BlockState, logits: Tensor) -> bool:
    return all(
        root.projection is not None and root.projection.are_constants_intact()
        for root in block.values.view(logits).value.inputs
    )


def _half_logits(block: BlockState, logits: Tensor) -> Tensor | None:
    """Return the half tensor that the logits are a float32 copy of, unless something awaits their gradient."""
    base, (half, then) = view_base(logits), block.values.of(logits).upcast_from or (None, 0)
    if half is None or version(half) != then or half.numel() != logits.numel() or not base.is_contiguous():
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
        ctx.classes = x.shape[1]
        ctx.save_for_backward(x, totals, labels)
        return (totals + picked).where(labels != ignored, 0.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        skips_copy, saved = ctx.copy is not None and ctx.copy() is None, packed_in(ctx, "tensors")
        is_float = ctx.copy is not None and not skips_copy
        needs_ops = torch.is_grad_enabled() or not has_storage(grad)  # a second derivative, or a batch of gradients
        own = None if is_float or needs_ops or not saved else _own_logits(saved[0], ctx.classes)
        x, totals, labels = ctx.saved_tensors if own is None else (own, saved[1].restore(), saved[2].restore())
        grad, dtype = grad.where(labels != ctx.ignored, 0.0), torch.float32 if is_float else x.dtype
        if needs_ops:
            hits = torch.arange(ctx.classes, device=x.device) == labels[:, None]
            out = ((x.float().softmax(1) - hits.float()) * grad[:, None]).to(dtype)
        else:
            out = torch.empty_like(x, dtype=dtype) if own is None else own
            softmax_gradient_into(out, x.detach(), totals, labels.contiguous(), grad)
            out = out[:, : ctx.classes]
        return (None, out, None, None) if skips_copy else (out, None, None, None)


def _own_logits(saved: Any, classes: int) -> Tensor | None:
    """Return the logits if they are computed again for this node alone, so that it may overwrite them.

    Their rows may be padded. A GPU multiplies rows of an odd length, such as GPT-2's, several times more slowly.
    """
    if not isinstance(saved, Saved) or not isinstance(saved.form, View):
        return None
    value = saved.form.value
    if value.readers > 1 or any(root is not value and root.readers for root in value.inputs):
        return None
    linears = [form.value for root in value.inputs if isinstance(form := root.saved.form, View)]
    if len(linears) < len(value.inputs) or not isinstance(linear := linears[0], Projection):
        return None
    if not isinstance(value, Input) or (linear.classes, linear.numel) != (classes, saved.shape.numel()):
        return saved.restore()
    return linear.compute({}, -classes % _ALIGNMENT).view(saved.shape[0], -1)
