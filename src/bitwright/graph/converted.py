"""Give a float model the modules and channels that `convert` gave the one that a checkpoint is from."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .activations import function_of
from .constant_channel import MAKES, READS, add_input_channel, add_output_channel, channels_restorer
from .rescaled import Rescaled
from .stand_in import StandInReLU


@contextmanager
def converted_as_in(model: nn.Module, state: Mapping[str, Any]) -> Iterator[None]:
    """Make the changes whose keys a state_dict has. If the block fails, undo them."""
    old, modules = {}, dict(model.named_modules(remove_duplicate=False))
    marks = [(*key.rpartition(".")[::2], x) for key, x in state.items() if isinstance(x, Tensor)]
    marks = [(path, name, x) for path, name, x in marks if path and path in modules]
    restore_channels = channels_restorer(modules[path] for path, name, _ in marks if name in (MAKES, READS))
    try:
        for path, name, x in marks:
            module = modules[path]
            if name == READS and isinstance(module, nn.Conv2d) and not hasattr(module, name):
                add_input_channel(module)
            elif name == MAKES and isinstance(module, nn.Conv2d | nn.BatchNorm2d) and not hasattr(module, name):
                add_output_channel(module)
            elif name in ("equalized_scale", "relu_stands_in") and (function := function_of(module)) is not None:
                shift = torch.zeros(x.shape) if f"{path}.equalized_shift" in state else None
                new = StandInReLU() if name == "relu_stands_in" else Rescaled(function, torch.ones(x.shape), shift)
                old[path] = module
                model.set_submodule(path, new.to(next(model.parameters(), x).device).train(module.training))
        yield
    except BaseException:
        restore_channels()
        for path, module in old.items():
            model.set_submodule(path, module)
        raise
