"""Compare a model's gradients with and without compression."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..console import for_stdout
from ..errors import ArgumentError
from ..kernels.backends import as_double
from .allocation import Allocator
from .summary import Summary

_TRUSTED = 0.97


@dataclass(frozen=True)
class Check:
    """How near compression leaves the gradient on one batch, and what it saves. `print` it for both."""

    cosine: float  # of all parameters' gradients as one vector
    cosines: dict[str, float]  # by parameter
    error_shares: dict[str, float]  # each parameter's share of the squared error
    summary: Summary

    @property
    def saving(self) -> float:
        """How many times less is saved for backward."""
        return self.summary.before / max(self.summary.after, 1)

    def __str__(self) -> str:
        lines = [str(self.summary), f"The gradient's cosine to the exact one is {self.cosine:.4f}."]
        if math.isnan(self.cosine):
            lines.append("Compression made it infinite or NaN, as a coded -inf does. Leave ops alone with exact=.")
        elif self.cosine < _TRUSTED:
            name = max(self.error_shares, key=self.error_shares.__getitem__)
            lines.append(f"That is low. The largest part of the error is in {name!r}. Try more bits, or exact=.")
        return for_stdout("\n".join(lines))


def compare(
    model: nn.Module,
    loss: Callable[[], Tensor],
    compressor: AbstractContextManager[Any],
    summary: Callable[[], Summary],
    allocator: Allocator | None,
) -> Check:
    """A compressor with an `allocator` first gets a step in which to measure."""
    if not isinstance(model, nn.Module) or not callable(loss) or isinstance(loss, nn.Module):
        raise ArgumentError("check takes a model and a function, as in check(model, lambda: model(**batch).loss).")
    exact = _gradients(model, loss, nullcontext())
    if allocator is not None:
        _gradients(model, loss, compressor)
        allocator.allocate_now()  # on a GPU, the result would otherwise come a step too late
    noisy, sums = _gradients(model, loss, compressor), {}
    for name, x in exact.items():
        a, b = as_double(x), as_double(noisy[name])
        sums[name] = torch.stack([(a * b).sum(), a.square().sum(), b.square().sum(), (a - b).square().sum()]).cpu()
    total = torch.stack(list(sums.values())).sum(0)
    if not 0 < total[1] < torch.inf:
        raise ArgumentError(
            "The exact gradient is zero or not finite on this batch, so it has no direction. Try another."
        )
    shares = {name: float(each[3] / total[3].clamp(min=1e-300)) for name, each in sums.items()}
    return Check(_cosine(total), {name: _cosine(each) for name, each in sums.items()}, shares, summary())


def _cosine(sums: Tensor) -> float:
    return 1.0 if sums[3] == 0 else float(sums[0] / (sums[1].sqrt() * sums[2].sqrt()).clamp(min=1e-300))


def _gradients(model: nn.Module, loss: Callable[[], Tensor], block: AbstractContextManager[Any]) -> dict[str, Tensor]:
    """Return the gradients on the host, so that they take none of the GPU's memory."""
    with _undone(model), torch.enable_grad():
        with block:
            value = loss()
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise ArgumentError(
                "The function must run the model, and return its loss as a tensor of one number with a gradient."
            )
        value.backward()
        found = {name: _whole(x.grad).to_dense().cpu() for name, x in model.named_parameters() if x.grad is not None}
    if not found:
        raise ArgumentError("The loss depends on no trainable parameter of this model. Pass the model that it runs.")
    return found


def _whole(x: Any) -> Tensor:
    """FSDP2 keeps a part of each gradient on each rank."""
    return x.full_tensor() if hasattr(x, "full_tensor") else x


@contextmanager
def _undone(model: nn.Module) -> Iterator[None]:
    """Put the gradients, the buffers and the random state back after a block."""
    grads = [(x, x.grad) for x in model.parameters()]
    buffers = [(module, name, x) for module in model.modules() for name, x in module.named_buffers(recurse=False)]
    devices = sorted({x.get_device() for x, _ in grads if x.is_cuda})
    try:
        for x, _ in grads:
            x.grad = None
        for module, name, buffer in buffers:
            setattr(module, name, buffer.detach().clone())
        with torch.random.fork_rng(devices):
            yield
    finally:
        for x, grad in grads:
            x.grad = grad
        for module, name, buffer in buffers:
            setattr(module, name, buffer)
