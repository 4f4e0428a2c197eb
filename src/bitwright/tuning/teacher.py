"""The float teacher: a snapshot of the model's weights, which the same modules can run with for a while."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..graph.inputs import Inputs, call_on_copy
from ..graph.ops import Call
from ..graph.stand_in import StandInReLU
from ..plan.plan import Site
from ..runtime.batches import explaining_bad_batches
from ..runtime.executors import NO_CALLBACKS, Callbacks
from ..runtime.observers import Observers
from ..runtime.prepared import runtime_of

State = dict[str, Tensor]


def tuned_tensors(model: nn.Module) -> State:
    """Return the parameters, the ranges and the smoothing themselves, which are all that fine-tuning changes."""
    found: State = dict(model.named_parameters())
    for name, module in model.named_modules():
        if isinstance(module, Observers):
            found[name] = module.min_max
            found |= {} if module.smoothing is None else {f"{name}.smoothing": module.smoothing}
    return found


def snapshot(model: nn.Module) -> State:
    runtime_of(model).observers.settle()
    return {name: x.detach().clone() for name, x in tuned_tensors(model).items()}


@torch.no_grad()
def restore(model: nn.Module, state: Mapping[str, Tensor], new_memory: bool = False) -> None:
    """Copy a snapshot into the model. After Ctrl-C take `new_memory`, since a tensor may still be one that was lent."""
    for name, x in tuned_tensors(model).items():
        if new_memory:
            x.data = state[name].clone()
        else:
            x.copy_(state[name])


@contextmanager
def swapped_in(model: nn.Module, state: Mapping[str, Tensor]) -> Iterator[None]:
    """Lend the model a snapshot's tensors for a block. Its own are set aside, and not written to."""
    own = [(x, x.data, state[name]) for name, x in tuned_tensors(model).items()]
    try:
        for x, data, other in own:
            x.data = other.to(data)
        yield
    finally:
        for x, data, _ in own:
            x.data = data


def raw_bytes(x: Tensor) -> memoryview:
    dense = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().data


def digest(model: nn.Module) -> str:
    """Hash the parameters and buffers. The ranges may be measured anew without making it another model."""
    found = hashlib.sha256()
    for module in model.modules():
        if not isinstance(module, Observers):
            for x in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                found.update(raw_bytes(x))
    return found.hexdigest()


def keep_teacher(model: nn.Module, state: State | None) -> None:
    """Remember the float weights that the model's present ones were tuned from."""
    on_host = None if state is None else {name: x.cpu() for name, x in state.items()}
    runtime_of(model).teacher = None if on_host is None else (on_host, digest(model))


def kept_teacher(model: nn.Module) -> State | None:
    """Return those weights on the model's device, or None once it has trained further or loaded others."""
    state, tuned_digest = runtime_of(model).teacher or ({}, None)
    if tuned_digest is None or digest(model) != tuned_digest:
        return None
    return {name: state[name].to(x) for name, x in tuned_tensors(model).items()}


def ends_of(model: nn.Module, inputs: Inputs) -> list[Tensor]:
    """Run the model, and return the results of its last layers."""
    runtime = runtime_of(model)
    with explaining_bad_batches(), runtime.collecting_ends() as ends:
        call_on_copy(model, inputs, runtime.device)
    return ends


class Teacher:
    """Runs the model in float with the weights in `state`, and returns the results of its last layers."""

    def __init__(self, model: nn.Module, state: State) -> None:
        self.model, self.state, self.runtime = model, state, runtime_of(model)
        modules = self.runtime.modules.items()
        self.originals = {
            path: each.original for path, each in modules if isinstance(each, StandInReLU) and each.original
        }

    @contextmanager
    def active(self, callbacks: Callbacks = NO_CALLBACKS) -> Iterator[None]:
        """Make the model the float one for a block."""
        if self.originals:
            callbacks = callbacks._replace(after=partial(self._without_stand_ins, callbacks.after))
        with swapped_in(self.model, self.state), self.runtime.measuring(callbacks):
            yield

    def _without_stand_ins(self, after: Any, site: Site, call: Call, operands: list[Any], weights: Any, y: Any) -> Any:
        y = self.originals[site.module](operands[0]) if site.module in self.originals else y
        replaced = None if after is None else after(site, call, operands, weights, y)
        return y if replaced is None else replaced

    @torch.no_grad()
    def __call__(self, inputs: Inputs, callbacks: Callbacks = NO_CALLBACKS) -> list[Tensor]:
        """Return the float results of the last layers."""
        with self.active(callbacks):
            return ends_of(self.model, inputs)
