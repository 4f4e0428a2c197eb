"""What a model was before `finetune`, so that it can still be run beside what it has become."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .ranges import Ranges

State = dict[str, Tensor]


def tensors_of(model: nn.Module) -> State:
    """The parameters and the ranges themselves, which are all that fine-tuning changes."""
    ranges = {name: module.bounds for name, module in model.named_modules() if isinstance(module, Ranges)}
    return {**dict(model.named_parameters()), **ranges}


def snapshot(model: nn.Module) -> State:
    return {name: x.detach().clone() for name, x in tensors_of(model).items()}


@torch.no_grad()
def restore(model: nn.Module, state: Mapping[str, Tensor], anew: bool = False) -> None:
    """`anew` takes new memory. After Ctrl-C, a tensor may still be the one that `restored` lent it."""
    for name, x in tensors_of(model).items():
        if anew:
            x.data = state[name].clone()
        else:
            x.copy_(state[name])


@contextmanager
def restored(model: nn.Module, state: Mapping[str, Tensor]) -> Iterator[None]:
    """The model holds `state` for a while. Its own tensors are set aside, and not written to."""
    own = [(x, x.data, state[name]) for name, x in tensors_of(model).items()]
    try:
        for x, data, other in own:
            x.data = other.to(data)
        yield
    finally:
        for x, data, _ in own:
            x.data = data


def raw_bytes(x: Tensor) -> memoryview:
    return (
        torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach()).reshape(-1).view(torch.uint8).numpy().data
    )


def digest(model: nn.Module) -> str:
    """Of the parameters and buffers. The ranges may be measured anew without making it another model."""
    found = hashlib.sha256()
    for module in model.modules():
        if not isinstance(module, Ranges):
            for x in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                found.update(raw_bytes(x))
    return found.hexdigest()


@dataclass(frozen=True)
class Origin:
    state: State  # the float weights, with their calibrated ranges
    result: str  # the digest of what they became


def original_state(model: nn.Module, origin: Origin | None) -> State | None:
    """On the model's device. None once the model has been trained further, or has loaded other weights."""
    if origin is None or digest(model) != origin.result:
        return None
    return {name: origin.state[name].to(x) for name, x in tensors_of(model).items()}
