"""A ReLU in the place of a dearer activation, and putting changed activations back when a checkpoint has them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .activations import function_of
from .rescaled import Rescaled


class StandInReLU(nn.Module):
    """Whole-model pickles name this class. While fine-tuning runs, the teacher computes `original` instead."""

    def __init__(self, original: Callable[[Tensor], Tensor] | None = None) -> None:
        super().__init__()
        self.original = original
        self.register_buffer("relu_stands_in", torch.ones(1))  # shows a checkpoint's reader where it belongs

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x)


@contextmanager
def activations_as_in(model: nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    """Give the model the changed activations whose keys a state_dict has. If the block fails, take them out again."""
    old, modules = {}, dict(model.named_modules(remove_duplicate=False))
    for key, x in state.items():
        path, _, name = key.rpartition(".")
        is_mark = name in ("equalized_scale", "relu_stands_in") and isinstance(x, Tensor) and path in modules
        if is_mark and path and (function := function_of(modules[path])) is not None:
            shift = torch.zeros(x.shape) if f"{path}.equalized_shift" in state else None
            new = StandInReLU() if name == "relu_stands_in" else Rescaled(function, torch.ones(x.shape), shift)
            old[path] = modules[path]
            model.set_submodule(path, new.to(next(model.parameters(), x).device).train(old[path].training))
    try:
        yield
    except BaseException:
        for path, module in old.items():
            model.set_submodule(path, module)
        raise
