"""One forward and its backward, captured for one layout of the inputs."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.autograd.graph import get_gradient_edge

from ..torch_internals import clone_all, parameters_of, tree_flatten, tree_unflatten
from .gradients import Collector, Gradient, Gradients, written_by
from .pool import Pool
from .python_state import PLAIN, PythonState
from .watching import Watcher

Function = Callable[[list[Tensor]], Any]  # the forward, given its tensor arguments

_NESTED = "its backward runs another backward, as checkpointing does"


class Unreplayable(Exception):
    """The text says why, as a clause about the model."""


class Recording:
    """The graphs, and views of their inputs and outputs.

    It owns none of the pool's memory. So all that a replay makes is copied out at once, and only what backward needs
    stays in the pool, which no other recording may use until then.
    """

    def __init__(
        self,
        pool: Pool,
        function: Function,
        inputs: Sequence[Tensor],
        state: PythonState,
        watched: Watcher,
        used: Mapping[int, Tensor],
        gradients: Gradients,
    ) -> None:
        """Capture the forward, and the backward from the `used` outputs, for gradients that are laid out as there."""
        self.pool, self.is_random, self.opaque = pool, watched.is_random, state.opaque
        self.on_host = [(x, x.clone()) for x in watched.on_host]
        self.written = [weakref.ref(each) for each in watched.written]
        trained, written = trained_parameters(state.modules.values()), self.written_memory()
        # Autograd would make the capture wait for the stream on which the real parameters gather their gradients.
        stand_ins: dict[Tensor, Tensor] = {each: nn.Parameter(each.detach()) for each in trained}
        with standing_in(state.modules.values(), stand_ins):
            with pool.capturing() as self.forward, autocast_as(pool.device, autocast_type(pool.device)):
                given = [torch.empty_like(x).requires_grad_(x.requires_grad) for x in inputs]
                before = clone_all(written)
                outputs = self._take_apart(function(given))
            reached = _reached(outputs, [*given, *stand_ins.values()])
            self.has_gradient = [y.requires_grad for y in outputs]
            self.used = [place for place, y in enumerate(outputs) if place in used and y.requires_grad]
            # The places of what gets a gradient, among the inputs and among the state's tensors.
            self.trained_inputs = [place for place, x in enumerate(given) if x in reached]
            places = {x: place for place, x in enumerate(state.tensors)}
            trained = [x for x in trained if stand_ins[x] in reached]
            self.parameters = [places[x] for x in trained]
            views = [[pool.borrow(x) for x in each] for each in (given, outputs, before)]
            layouts, seeds = [used[place] for place in self.used], list[Callable[[], Tensor]]()
            with pool.on_capture_stream():
                root = _Root.apply(pool, layouts, seeds, *(outputs[place] for place in self.used))
            given = [given[place] for place in self.trained_inputs]
            del outputs  # backward may use their memory, unless it has saved them
            targets = {stand_ins[x]: gradients.of(x) for x in trained if layouts}
            views += [seeds, self._capture_backward(root, given, targets) if layouts else []]
        if any(x.grad is not None for x in stand_ins.values()):
            raise Unreplayable(_NESTED)
        made: list[list[Tensor]] = [[view() for view in each] for each in views]
        self.inputs, self.outputs, self.before, self.output_gradients, self.input_gradients = made
        self._has_lost_memory, release = False, partial(_release, weakref.ref(self))
        self._read = [
            weakref.ref(each, release) for each in {*watched.read, *map(Tensor.untyped_storage, state.tensors)}
        ]

    def _take_apart(self, result: Any) -> list[Tensor]:
        """Return each tensor of the result once, and note how to put it together again."""
        leaves, self._structure = tree_flatten(result)
        self._leaves, self._places = [None if isinstance(y, Tensor) else y for y in leaves], {}
        outputs = distinct_tensors(leaves)
        for index, y in enumerate(leaves):
            if isinstance(y, Tensor):
                self._places[index] = next(place for place, each in enumerate(outputs) if each is y)
        return outputs

    def put_together(self, outputs: Sequence[Tensor]) -> Any:
        leaves = self._leaves.copy()
        for index, place in self._places.items():
            leaves[index] = outputs[place]
        return tree_unflatten(leaves, self._structure)

    def _capture_backward(self, root: Tensor, inputs: list[Tensor], parameters: dict[Tensor, Gradient]) -> list[Any]:
        """Return what makes the views of the inputs' gradients."""
        collector = Collector()
        for parameter, target in parameters.items():
            parameter.register_post_accumulate_grad_hook(partial(collector.take, target))
        with self.pool.capturing() as self.backward, autocast_as(self.pool.device, None):
            root.backward(torch.empty_like(root))
            collector.flush()
        if collector.has_sparse:
            raise Unreplayable("it has sparse gradients")
        if any(count > 1 for count in collector.counts.values()):
            raise Unreplayable(_NESTED)
        self.has_result = [x.grad is not None for x in inputs] + [x in collector.counts for x in parameters.values()]
        self.gradients = [each for each in parameters.values() if each in collector.counts]
        return [self.pool.borrow(x.grad) for x in inputs if x.grad is not None]

    def written_memory(self) -> list[Tensor]:
        """Return the bytes of the tensors outside the pool that the forward changes, such as running statistics."""
        storages: list[Any] = [each() for each in self.written]
        return [_as_bytes(each) for each in storages]

    def is_stale(self) -> bool:
        """Return whether a tensor that it reads has been freed, or has changed on the host."""
        return self._has_lost_memory or not all(torch.equal(*each) for each in self.on_host)

    def run_forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.pool.take_turn()
        for static, x in zip(self.inputs, inputs, strict=True):
            static.copy_(x.detach())
        self.pool.replay(self.forward)
        return [y.clone() for y in self.outputs]

    def run_backward(self, gradients: Sequence[Tensor]) -> list[Tensor | None]:
        """Take the gradients of the used outputs, and return those of the trained inputs and the parameters."""
        for static, each in zip(self.output_gradients, gradients, strict=True):
            static.copy_(each)
        of_parameters = written_by(partial(self.pool.replay, self.backward), self.gradients)
        found = iter([x.clone() for x in self.input_gradients] + of_parameters)
        return [next(found) if exists else None for exists in self.has_result]


class _Root(torch.autograd.Function):
    """Starts the captured backward, by making room for the outputs' gradients.

    Given to `backward` as arguments, they would be held to its end, and not only until they are used.
    """

    @staticmethod
    def forward(ctx: Any, pool: Pool, layouts: list[Tensor], views: list[Any], *outputs: Tensor) -> Tensor:
        ctx.arguments = pool, layouts, views
        return torch.empty(0, device=pool.device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        pool, layouts, views = ctx.arguments
        gradients = [torch.empty_like(each, device=pool.device) for each in layouts]
        views += map(pool.borrow, gradients)
        return None, None, None, *gradients


def _release(recording: "weakref.ref[Recording]", _: Any) -> None:
    """Give the pool back once a tensor that the graphs read is freed, as when the model moves to the CPU."""
    if (stale := recording()) is not None:
        stale._has_lost_memory = True
        if not stale.pool.is_capturing():
            stale.forward = stale.backward = None
            stale.gradients = []


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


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


def autocast_type(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def autocast_as(device: torch.device, dtype: torch.dtype | None) -> Any:
    """Return an autocast without its cache, whose casts would be made outside the graph, and only once."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def _reached(outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> set[Tensor]:
    """Return the sources that a gradient can reach. Refuse one that can reach any other tensor."""
    known, found = set(sources), set()
    waiting: list[Any] = [get_gradient_edge(y).node for y in outputs if y.requires_grad]
    seen = set(waiting)
    while waiting:
        node = waiting.pop()
        if not node.next_functions and hasattr(node, "variable"):
            if node.variable not in known:
                raise Unreplayable("it trains a tensor that it does not reach as a parameter of one of its modules")
            found.add(node.variable)
        fresh = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= fresh
        waiting += fresh
    return found
