"""One forward and its backward, captured for one layout of the inputs."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from ..torch_internals import clone_all, tree_unflatten
from .calls import Call, autocast_as, distinct_tensors, flattened, standing_in, trained_parameters
from .gradients import Collector, Gradient, Gradients, written_by
from .outputs import edges_below
from .pool import Pool
from .python_state import PythonState
from .watching import Watcher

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
        call: Call,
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
            with pool.capturing() as self.forward, autocast_as(pool.device, call.autocast):
                given = [torch.empty_like(x).requires_grad_(x.requires_grad) for x in call.inputs]
                before = clone_all(written)
                outputs = self._take_apart(call.run_on(given))
            reached = _reached(outputs, [*given, *stand_ins.values()])
            self.has_gradient = [y.requires_grad for y in outputs]
            self.used = [place for place, y in enumerate(outputs) if place in used and y.requires_grad]
            # The places of what gets a gradient, among the inputs and among the state's tensors.
            self.trained_inputs = [place for place, x in enumerate(given) if x in reached]
            places = {x: place for place, x in enumerate(state.tensors)}
            parameters = [x for x in trained if stand_ins[x] in reached]
            self.parameters = [places[x] for x in parameters]
            needed = _reached([outputs[place] for place in self.used], list(reached))
            self.idle_parameters = [places[x] for x in parameters if stand_ins[x] not in needed]
            views = [[pool.borrow(x) for x in each] for each in (given, outputs, before)]
            layouts, seeds = [used[place] for place in self.used], list[Callable[[], Tensor]]()
            with pool.on_capture_stream():
                root = _Root.apply(pool, layouts, seeds, *(outputs[place] for place in self.used))
            leaves = [given[place] for place in self.trained_inputs]
            del given, outputs  # backward may use their memory, unless it has saved them
            targets = {stand_ins[x]: gradients.of(x) for x in parameters if layouts}
            views += [seeds, self._capture_backward(root, leaves, targets) if layouts else []]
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
        leaves, self._structure = flattened(result)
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
        """Return views of the outputs, which the caller must copy."""
        self.pool.take_turn()
        for static, x in zip(self.inputs, inputs, strict=True):
            static.copy_(x.detach())
        self.pool.replay(self.forward)
        return [y.data for y in self.outputs]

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


def _reached(outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> set[Tensor]:
    """Return the sources that a gradient can reach. Refuse one that can reach any other tensor."""
    found = {node.variable for node, _ in edges_below(outputs) if not node.next_functions and hasattr(node, "variable")}
    found |= {y for y in outputs if y.requires_grad and y.is_leaf}
    if not found <= set(sources):
        raise Unreplayable("it trains a tensor that it does not reach as a parameter of one of its modules")
    return found
