"""One more channel between two convolutions, with the same value all over.

Padding gives it zeros, as it does the others. So through it the reader gets back, exactly and at the border too, the
means that equalization took out of those.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

# Buffers that show a checkpoint's reader which modules have it.
MAKES, READS = "makes_constant_channel", "reads_constant_channel"
_FILLERS = {"running_mean": 0.0, "running_var": 1.0}
_SIZES = ("in_channels", "out_channels", "num_features", "groups")


def has_constant_channel(module: nn.Module) -> bool:
    return hasattr(module, MAKES) or hasattr(module, READS)


@torch.no_grad()
def add_output_channel(module: nn.Conv2d | nn.BatchNorm2d, bias: float = 0.0) -> None:
    """Append a channel that is `bias`. A BatchNorm's is that if it is given zeros."""
    is_layer = isinstance(module, nn.Conv2d)
    for name, filler in {**_FILLERS, "weight": float(not is_layer), "bias": bias}.items():
        if (x := getattr(module, name, None)) is not None and not is_lazy(x):
            _replace(module, name, torch.cat([x, torch.full_like(x[:1], filler)]))
    count = "out_channels" if is_layer else "num_features"
    setattr(module, count, getattr(module, count) + 1)
    module.register_buffer(MAKES, _mark(module))


@torch.no_grad()
def add_input_channel(layer: nn.Conv2d, weights: Tensor | None = None) -> None:
    """Append an input with these (outputs, height, width) weights. A grouped layer becomes a dense one."""
    if not is_lazy(old := layer.weight):  # or it takes its shape from the checkpoint
        dense = old.new_zeros(len(old), old.shape[1] * layer.groups + 1, *old.shape[2:])
        for group, (target, source) in enumerate(zip(dense.chunk(layer.groups), old.chunk(layer.groups), strict=True)):
            target.narrow(1, group * old.shape[1], old.shape[1]).copy_(source)
        if weights is not None:
            dense[:, -1] = weights
        _replace(layer, "weight", dense)
        layer.in_channels = dense.shape[1]
    layer.groups = 1
    layer.register_buffer(READS, _mark(layer))


def _mark(module: nn.Module) -> Tensor:
    return torch.ones(1, device=next((x.device for x in (*module.parameters(), *module.buffers())), None))


def _replace(module: nn.Module, name: str, x: Tensor) -> None:
    old = getattr(module, name)
    if x.dim() == 4:
        is_last = old.stride(1) == 1 and old.stride(3) == old.shape[1]
        x = x.clone(memory_format=torch.channels_last if is_last else torch.contiguous_format)
    setattr(module, name, nn.Parameter(x, old.requires_grad) if isinstance(old, nn.Parameter) else x)


def channels_restorer(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """Return what takes the channels out again that these modules get from now on."""
    names = ("weight", "bias", *_FILLERS, *_SIZES, MAKES, READS)
    saved = {
        each: {name: getattr(each, name) for name in names if hasattr(each, name)}
        for each in modules
        if isinstance(each, nn.Conv2d | nn.BatchNorm2d)
    }

    def restore() -> None:
        for module, attributes in saved.items():
            if added := [name for name in (MAKES, READS) if hasattr(module, name) and name not in attributes]:
                for name in added:
                    delattr(module, name)
                for name, each in attributes.items():
                    setattr(module, name, each)

    return restore
