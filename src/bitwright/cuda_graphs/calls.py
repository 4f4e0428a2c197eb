"""One call of a forward, taken apart so that it can run on other tensors."""

import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..torch_internals import parameters_of, tree_flatten, tree_unflatten
from .python_state import PLAIN


class Call:
    def __init__(self, forward: Callable[..., Any], arguments: tuple[Any, ...], device: torch.device) -> None:
        self.forward, self.arguments, self.device = forward, arguments, device
        self.leaves, self.structure = flattened(arguments)
        self.inputs = [x for x in self.leaves if isinstance(x, Tensor)]
        self.autocast = torch.get_autocast_dtype(device.type) if _has_autocast(device) else None

    def run_eagerly(self) -> Any:
        return self.forward(*self.arguments)

    def run_on(self, tensors: list[Tensor]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(each, Tensor) else each for each in self.leaves]
        return self.forward(*tree_unflatten(leaves, self.structure))

    def has_changed(self) -> bool:
        """Return whether something was put into one of the arguments, or taken out."""
        leaves, structure = flattened(self.arguments)
        return structure != self.structure or not all(map(operator.is_, leaves, self.leaves))

    def key(self) -> Hashable:
        """Return what another call must have in common with this one, apart from the model."""
        described = (
            (x.shape, x.stride(), x.dtype, x.requires_grad) if isinstance(x, Tensor) else repr(x) for x in self.leaves
        )
        return self.structure, self.autocast, _torch_settings(), *described


def _has_autocast(device: torch.device) -> bool:
    return torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)


def _torch_settings() -> Hashable:
    backends: Any = torch.backends
    cudnn, cuda, matmul = backends.cudnn, backends.cuda, backends.cuda.matmul
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()),
        (cudnn.conv.fp32_precision, matmul.fp32_precision),
        (matmul.allow_fp16_reduced_precision_reduction, matmul.allow_bf16_reduced_precision_reduction),
        (cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )


def flattened(structure: Any) -> tuple[list[Any], Any]:
    """Return the leaves, and what `tree_unflatten` needs. That would make a plain tuple of a `torch.Size`."""
    return tree_flatten(structure, lambda each: isinstance(each, torch.Size))


def distinct_tensors(leaves: Iterable[Any]) -> list[Tensor]:
    return list({id(y): y for y in leaves if isinstance(y, Tensor)}.values())


def foreign_leaf(leaves: Iterable[Any], device: torch.device) -> str | None:
    """Describe an argument or result that a graph can neither copy nor take for a constant."""
    for each in leaves:
        if isinstance(each, Tensor):
            if type(each) not in (Tensor, nn.Parameter) or each.layout != torch.strided or each.is_nested:
                return f"a {type(each).__name__} that is not a plain dense tensor"
            if each.device != device:
                return f"a tensor on {each.device}"
        elif not isinstance(each, PLAIN):
            return f"an object of type {type(each).__name__}"
    return None


def trained_parameters(modules: Iterable[nn.Module]) -> list[Tensor]:
    found = (x for module in modules for x in parameters_of(module).values())
    return distinct_tensors(x for x in found if x is not None and x.requires_grad)


@contextmanager
def standing_in(modules: Iterable[nn.Module], stand_ins: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Replace these parameters in the modules for a block."""
    tables = [parameters_of(module) for module in modules]
    places = [(table, name, x) for table in tables for name, x in table.items() if x in stand_ins]
    try:
        for table, name, x in places:
            table[name] = stand_ins[x]
        yield
    finally:
        for table, name, x in places:
            table[name] = x


def autocast_as(device: torch.device, dtype: torch.dtype | None) -> Any:
    """Return an autocast without its cache, whose casts would be made outside the graph, and only once."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)
