"""The rule for fused attention: keep codes of its query, key and value, and run it again in backward.

Its backward takes exp(q·k - logsumexp) as the softmax, so that and the output must come from the same noisy inputs.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from ..saved_tensors import Saved
from ..torch_internals import fused_attention, require_slots, saved_value
from .codecs import MIN_CHAIN_BITS, MIN_SCORE_BITS, MIN_VALUE_BITS, Codes
from .context import SavedContext
from .inputs import keep_coded
from .replay import Input, Value, View
from .scaling import Standardizer, for_heads


class _Variant(NamedTuple):
    """How to call one of the fused attention kernels again."""

    op: str
    logsumexp: str  # the slot that holds it
    mask: str | None  # likewise; also the op's keyword
    extra: dict[str, Any]  # further keywords


VARIANTS = {
    "ScaledDotProductFlashAttentionForCpuBackward0": _Variant("flash_attention_for_cpu", "logsumexp", "attn_mask", {}),
    "ScaledDotProductFlashAttentionBackward0": _Variant("flash_attention", "logsumexp", None, {}),
    "ScaledDotProductEfficientAttentionBackward0": _Variant(
        "efficient_attention", "log_sumexp", "attn_bias", {"compute_log_sumexp": True}
    ),
    "ScaledDotProductCudnnAttentionBackward0": _Variant(
        "cudnn_attention", "logsumexp", "attn_bias", {"compute_log_sumexp": True}
    ),
}
_kernel = cache(fused_attention)
# A key's channel can have a huge mean, which the softmax does not see. Scales for the query gain little.
_CODING = {"query": (None, MIN_SCORE_BITS), "key": (for_heads, MIN_SCORE_BITS), "value": (for_heads, MIN_VALUE_BITS)}


def fused_attention_rule(ctx: SavedContext) -> None:
    variant, call = VARIANTS[type(ctx.node).__name__], ctx.block.attention_call
    require_slots(ctx.node, "key", "value", "output", variant.logsumexp, *filter(None, [variant.mask]))
    options = {name: saved_value(ctx.node, name) for name in ("dropout_p", "is_causal", "scale")}
    if not ctx.is_lossy or not ctx.can_encode("query"):
        return
    if options["dropout_p"] and (call is None or call.random_state is None):
        ctx.why = "its dropout cannot be drawn again here"
        return
    if variant.mask and call is not None and call.mask is not None:
        ctx.additive_mask(variant.mask, call.mask)
    inputs = [_keep(ctx, slot, *coding) for slot, coding in _CODING.items()]
    state = call.random_state if call is not None and options["dropout_p"] else None
    rerun = _Rerun(variant, inputs, ctx.saved.get(variant.mask or ""), options, state, ctx.block.caches)
    ctx.recompute(variant.logsumexp, _Result(rerun, 1))
    if _serves_next_layer(ctx, rerun):
        x, info = ctx.pending["output"]
        output = Input(x, info)
        output.keep(MIN_VALUE_BITS, _Result(rerun, 0, x.stride()))
        ctx.replay("output", View(output, x.shape, None))
        ctx.block.values.offer_to_layers(output)
    else:
        ctx.recompute("output", _Result(rerun, 0))
    ctx.why = "an attention mask that is not boolean may hold any numbers"


def _serves_next_layer(ctx: SavedContext, rerun: "_Rerun") -> bool:
    """Return whether the second run's output should stand in for the next layer's own codes.

    With as many bits as the value, those are better. And an operand that stays exact need only be there for attention's
    own backward: FSDP frees a parameter until then.
    """
    operands = rerun.inputs if rerun.mask is None else [*rerun.inputs, rerun.mask]
    are_coded = all(each.form is not None for each in operands)
    is_dense = "output" in ctx.pending and ctx.pending["output"][1].is_dense
    return are_coded and is_dense and (ctx.block.bits or 0) < MIN_VALUE_BITS


def _keep(ctx: SavedContext, slot: str, standardize: Standardizer | None, bits: int) -> Saved:
    """Encode an input, and return what the second run reads. Keys that are repeated for groups are kept once."""
    saved = ctx.saved[slot]
    if slot not in ctx.pending:
        return saved
    x, info = ctx.pending[slot]
    if info.is_exact:
        return saved
    if (copy := ctx.block.values.of(x).computed) is not None and copy.repeats and _is_open(root := copy.operands[0]):
        keep_coded(ctx.block, ctx.name, root, standardize, bits, role="values")
        ctx.replay(slot, View(copy, x.shape, x.stride(), x.storage_offset()))
        copy.readers += ctx.block.caches
    elif (codes := ctx.encode(slot, standardize, bits, MIN_CHAIN_BITS)) is not None and ctx.block.caches:
        saved.form = _ReadTwice(codes)
    return saved


def _is_open(value: Value) -> TypeGuard[Input]:
    return isinstance(value, Input) and value.bits is None and value.saved.is_intact()


@dataclass(eq=False)
class _ReadTwice:
    """Codes that are restored once for both the second run and the backward."""

    codes: Codes
    held: Tensor | None = None

    def restore(self, dtype: torch.dtype) -> Tensor:
        x, self.held = self.held, None
        if x is None:
            x = self.held = self.codes.restore(dtype)
        return x


@dataclass(eq=False)
class _Rerun:
    variant: _Variant
    inputs: list[Saved]  # query, key and value
    mask: Saved | None
    options: dict[str, Any]
    random_state: Tensor | None  # from before the forward's dropout
    caches: bool
    unread: dict[int, Tensor] = field(default_factory=dict)  # the result that backward has yet to ask for

    def result(self, index: int) -> Tensor:
        if index not in self.unread:
            options = {**self.options, **self.variant.extra}
            if self.variant.mask is not None:
                options[self.variant.mask] = None if self.mask is None else self.mask.restore()
            inputs = [each.restore() for each in self.inputs]
            device = inputs[0].device
            with torch.no_grad(), torch.autocast(device.type, enabled=False), _drawing_from(self.random_state, device):
                results = _kernel(self.variant.op)(*inputs, **options)
            if not self.caches:
                return results[index]
            self.unread = dict(enumerate(results[:2]))
        return self.unread.pop(index)


@contextmanager
def _drawing_from(state: Tensor | None, device: torch.device) -> Iterator[None]:
    if state is None:
        yield
        return
    generator = torch.cuda.default_generators[device.index]
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present)


class _Result(NamedTuple):
    """The output (index 0) or logsumexp (1), computed again."""

    rerun: _Rerun
    which: int
    strides: tuple[int, ...] | None = None  # if its readers take views of it

    def restore(self, dtype: torch.dtype) -> Tensor:
        x = self.rerun.result(self.which)
        return x if self.strides in (None, x.stride()) else x.new_empty_strided(x.shape, self.strides).copy_(x)
