"""Forms that hold nothing, and run an op again on its restored inputs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..store import Saved
from ..torch_internals import fused_attention


class Variant(NamedTuple):
    op: str
    logsumexp: str  # the names of slots
    mask: str | None
    extra: dict[str, Any]


VARIANTS = {
    "ScaledDotProductFlashAttentionForCpuBackward0": Variant("flash_attention_for_cpu", "logsumexp", "attn_mask", {}),
    "ScaledDotProductFlashAttentionBackward0": Variant("flash_attention", "logsumexp", None, {}),
    "ScaledDotProductEfficientAttentionBackward0": Variant(
        "efficient_attention", "log_sumexp", "attn_bias", {"compute_log_sumexp": True}
    ),
    "ScaledDotProductCudnnAttentionBackward0": Variant(
        "cudnn_attention", "logsumexp", "attn_bias", {"compute_log_sumexp": True}
    ),
}


@dataclass(eq=False)
class Rerun:
    """Fused attention. Its backward takes exp(q·k - logsumexp) for a softmax, so the three must belong together."""

    variant: Variant
    inputs: list[Saved]  # query, key and value
    mask: Saved | None
    options: dict[str, Any]
    waiting: dict[int, Tensor] = field(default_factory=dict)  # the result that backward has yet to ask for

    def result(self, index: int) -> Tensor:
        if index not in self.waiting:
            options = {**self.options, **self.variant.extra}
            if self.variant.mask is not None:
                options[self.variant.mask] = None if self.mask is None else self.mask.restore()
            inputs = [each.restore() for each in self.inputs]
            with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
                results = fused_attention(self.variant.op)(*inputs, **options)
            self.waiting = dict(enumerate(results[:2]))
        return self.waiting.pop(index)


@dataclass(eq=False)
class Recomputed:
    rerun: Rerun
    index: int

    def restore(self, dtype: torch.dtype) -> Tensor:
        return self.rerun.result(self.index)


@dataclass(eq=False)
class Reconvolved:
    """The result of a convolution without a bias."""

    source: Saved
    weight: Saved
    geometry: list[Any]
    strides: tuple[int, ...]

    def restore(self, dtype: torch.dtype) -> Tensor:
        x = self.source.restore()
        with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
            y = torch.convolution(x, self.weight.restore(), None, *self.geometry)
            return y if y.stride() == self.strides else y.new_empty_strided(y.shape, self.strides).copy_(y)
