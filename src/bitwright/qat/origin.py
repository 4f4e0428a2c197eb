"""What a model was before `finetune`, so that it can still be run beside what it has become."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .ranges import RANGES

State = dict[str, Tensor]


def tensors_of(model: nn.Module) -> State:
    """The parameters and buffers themselves, the ranges among them."""
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}


def snapshot(model: nn.Module, device: str | None = None) -> State:
    return {name: x.detach().to(device or x.device, copy=True) for name, x in tensors_of(model).items()}


@torch.no_grad()
def restore(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    for name, x in tensors_of(model).items():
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


def digest(state: Mapping[str, Tensor]) -> str:
    """Of the weights alone. Ranges may be measured anew without making it another model."""
    found = hashlib.sha256()
    for name, x in state.items():
        if name.split(".")[-2:-1] != [RANGES]:
            found.update(name.encode())
            found.update(x.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return found.hexdigest()


@dataclass(frozen=True)
class Origin:
    state: State  # the float weights, with their calibrated ranges
    result: str  # the digest of what they became

    def still_describes(self, model: nn.Module) -> bool:
        """False once the model has been trained further, or has loaded other weights."""
        return digest(tensors_of(model)) == self.result
