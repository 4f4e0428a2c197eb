"""Decide, call by call, whether a forward runs eagerly, is captured or is replayed.

Calls that agree in their arguments' layouts, in torch's settings and in the model's Python state are one *case*. A
case's first call warms up, the second is watched, and a later one is captured.
"""

import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import BitwrightWarning
from ..torch_internals import (
    enclosing_checkpoints,
    has_global_hooks,
    has_torch_modes,
    saved_tensor_hooks,
    tree_flatten,
    tree_unflatten,
)
from .gradients import Gradients
from .pool import Pool
from .python_state import PythonState, global_randomness
from .recording import Function, Recording, Unreplayable, autocast_type, distinct_tensors, foreign_leaf
from .step import Step
from .watching import Watcher

MAX_RECORDED = 32  # cases. Each keeps its graphs, but all share the pools
MAX_PENDING = 4  # forwards that wait for their backward, each in a pool of its own
_MAX_CASES = 512
_MAX_RECAPTURES = 3  # of one case, because its backward or the memory that it reads keeps changing
_MAX_WAIT = 8  # calls in which a backward may yet show which outputs are used
_MAX_MISSES = 50  # new cases in a row, after which it is said that nothing repeats
_MAX_SIDE_EFFECTS = 3  # forwards in a row that change the state, which a cache would not
_IDLE_CALLS = 500  # after which a case gives way to another


@dataclass(eq=False)
class _Case:
    calls: int = 0
    last_call: int = 0
    recaptures: int = 0
    obstacle: str | None = None
    watched: Watcher | None = None
    needs_backward: bool = False
    used: dict[int, Tensor] = field(default_factory=dict)  # by output, the layout of its gradient, if it gets one
    recordings: dict["_Lane", Recording] = field(default_factory=dict)


class _Lane:
    """A place for one forward's saved activations."""

    def __init__(self) -> None:
        self.step: Callable[[], Step | None] = lambda: None
        self.largest: dict[bool, int] = {}  # input size in its pool, with gradients and without


class Replayer:
    """Runs a model's forwards, as CUDA graphs where that gives what eager mode would."""

    def __init__(self, model: nn.Module, is_quiet: bool = False) -> None:
        """Unless it `is_quiet`, it warns once of each reason for running eagerly."""
        self.model, self.is_quiet = model, is_quiet
        self.replays = 0
        self._calls = self._misses = self._side_effects = 0
        self._cases: OrderedDict[tuple[Hashable, ...], _Case] = OrderedDict()
        self._lanes = [_Lane() for _ in range(MAX_PENDING)]
        self._states: list[PythonState] = []  # the last two, as for train and eval
        self._gradients = Gradients()
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def explain(self, obstacle: str) -> None:
        if obstacle not in self._said and not self.is_quiet:
            self._said.add(obstacle)
            message = f"The model runs eagerly, and not as a CUDA graph, because {obstacle}."
            warnings.warn(message, BitwrightWarning, stacklevel=1)

    def run(
        self,
        forward: Callable[..., Any],
        arguments: tuple[Any, ...],
        device: torch.device,
        variant: Hashable = None,
        carried: Sequence[Tensor] = (),
    ) -> Any:
        """Return `forward(*arguments)`.

        Args:
            variant: Whatever else decides what `forward` does.
            carried: Tensors that it reads, and that the caller changes before backward.
        """
        leaves, structure = tree_flatten(arguments)
        if (obstacle := _obstacle_around(leaves, device)) is not None:
            self.explain(obstacle)
        elif not Pool.is_capturing() and self._lock.acquire(blocking=False):
            try:
                function = partial(_with_tensors, forward, _without_tensors(leaves), structure)
                key = variant, structure, _torch_settings(device), *map(_layout, leaves)
                inputs = [x for x in leaves if isinstance(x, Tensor)]
                if (run := self._choose(function, inputs, key, device, carried)) is not None:
                    return run(partial(forward, *arguments))
            finally:
                self._lock.release()
        return forward(*arguments)

    def _choose(
        self, function: Function, inputs: list[Tensor], key: Hashable, device: torch.device, carried: Sequence[Tensor]
    ) -> Callable[[Callable[[], Any]], Any] | None:
        """Return what runs this call, given its eager form; or None to run that."""
        state = self._state()
        if state.hooked is not None:
            self.explain(f"{state.hooked!r} has a hook")
            return None
        case = self._case((key, state.key, state.tensor_key()))
        lane = next((each for each in self._lanes if each.step() is None), None)
        if any(each.is_stale() for each in case.recordings.values()):
            self._start_over(case, "tensors that it reads keep being replaced")
            case.watched = None
        if case.obstacle is not None:
            self.explain(case.obstacle)
        elif case.calls == 1:
            return partial(self._warm_up, state)
        elif case.watched is None:
            return partial(self._watch, case, state, inputs, device)
        elif lane is None:
            self.explain(f"more than {MAX_PENDING} forwards are waiting for their backward")
        elif lane in case.recordings or self._capture(case, lane, function, inputs, state, device):
            return lambda _: self._replay(case, lane, function, inputs, state, carried)
        return None

    def _state(self) -> PythonState:
        if not (self._states and self._states[0].holds()):
            earlier = next((each for each in self._states[1:] if each.holds()), None)
            self._states = [earlier or PythonState(self.model), *self._states[:1]]
        return self._states[0]

    def _case(self, key: tuple[Hashable, ...]) -> _Case:
        self._calls += 1
        if key in self._cases:
            self._misses = self._side_effects = 0
        self._misses += key not in self._cases
        if self._misses == _MAX_MISSES and self._side_effects < _MAX_SIDE_EFFECTS:
            is_same_call = next(reversed(self._cases))[0] == key[0]
            label = self._states[0].difference(self._states[-1]) if is_same_call else None
            self.explain(f"{repr(label) if label else 'a shape, an argument or a tensor'} changes from call to call")
        case = self._cases.setdefault(key, _Case())
        self._cases.move_to_end(key)
        if len(self._cases) > _MAX_CASES:
            del self._cases[next(old for old, each in self._cases.items() if not each.recordings)]
        case.calls, case.last_call = case.calls + 1, self._calls
        return case

    def _warm_up(self, state: PythonState, eager: Callable[[], Any]) -> Any:
        """Let kernels compile and caches fill. A forward that changes the state each time never gets further."""
        result = eager()
        label = None if state.holds() else state.difference(self._state())
        self._side_effects = 0 if label is None else self._side_effects + 1
        if self._side_effects == _MAX_SIDE_EFFECTS:
            self.explain(f"its forward changes {label!r}")
        return result

    def _watch(
        self, case: _Case, state: PythonState, inputs: list[Tensor], device: torch.device, eager: Callable[[], Any]
    ) -> Any:
        randomness, watcher = global_randomness(), Watcher(inputs, device)
        with watcher:
            result = eager()
        (leaves, structure), case.watched, case.obstacle = tree_flatten(result), watcher, watcher.obstacle
        if global_randomness() != randomness:
            case.obstacle = "it draws random numbers in Python"
        elif not state.holds() and (label := state.difference(self._state())) is not None:
            case.obstacle = f"its forward changes {label!r}"
        elif (foreign := foreign_leaf(leaves, device)) is not None:
            case.obstacle = f"it returns {foreign}"
        if case.obstacle is not None:
            return result
        # Copies, since one output may be computed from another, whose hook would then fire too.
        copies = {id(y): y.clone() for y in distinct_tensors(leaves)}
        for place, y in enumerate(copies.values()):
            if y.requires_grad:
                case.needs_backward = True
                y.register_hook(partial(_note_use, case.used, place))
        return tree_unflatten([copies.get(id(y), y) for y in leaves], structure)

    def _capture(
        self,
        case: _Case,
        lane: _Lane,
        function: Function,
        inputs: list[Tensor],
        state: PythonState,
        device: torch.device,
    ) -> bool:
        """Record the case in the lane, if it is ready and there is room. Return whether it was."""
        assert case.watched is not None
        # cuDNN must have tried its algorithms in a real backward too, which it cannot do during a capture.
        if (case.needs_backward and not case.used and case.calls < _MAX_WAIT) or not self._makes_room(case):
            return False
        pool = self._pool(lane, sum(x.numel() for x in inputs), bool(case.used), device)
        try:
            case.recordings[lane] = Recording(pool, function, inputs, state, case.watched, case.used, self._gradients)
        except (Unreplayable, RuntimeError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            case.obstacle = cause if isinstance(error, Unreplayable) else f"its capture failed: {cause}"
        if case.obstacle is not None:
            self._empty(lane)  # its pool may be damaged
            self.explain(case.obstacle)
        return case.obstacle is None

    def _makes_room(self, case: _Case) -> bool:
        recorded = [each for each in self._cases.values() if each.recordings and each is not case]
        for each in recorded:
            if self._calls - each.last_call > _IDLE_CALLS and len(recorded) >= MAX_RECORDED:
                each.recordings.clear()
                return True
        if len(recorded) >= MAX_RECORDED:
            self.explain(f"it is called with more than {MAX_RECORDED} different shapes or settings")
        return len(recorded) < MAX_RECORDED

    def _pool(self, lane: _Lane, size: int, trains: bool, device: torch.device) -> Pool:
        """Return the lane's pool. A larger input starts a new one, since it could not use the small blocks of that."""
        for case in self._cases.values():
            if lane in case.recordings and case.recordings[lane].is_stale():
                del case.recordings[lane]
                case.watched = None
        pools = [case.recordings[lane].pool for case in self._cases.values() if lane in case.recordings]
        if not pools or pools[0].device != device or size > lane.largest.get(trains, size):
            self._empty(lane)
            pools = [Pool(device)]
        lane.largest[trains] = max(size, lane.largest.get(trains, 0))
        return pools[0]

    def _empty(self, lane: _Lane) -> None:
        lane.largest.clear()
        for case in self._cases.values():
            case.recordings.pop(lane, None)

    def _replay(
        self,
        case: _Case,
        lane: _Lane,
        function: Function,
        inputs: list[Tensor],
        state: PythonState,
        carried: Sequence[Tensor],
    ) -> Any:
        recording = case.recordings[lane]
        self.replays += 1
        if not any(recording.has_gradient):
            return recording.put_together(recording.run_forward(inputs))
        step = Step(recording, function, inputs, state, carried, partial(self._surprised, case))
        lane.step = weakref.ref(step)
        return recording.put_together(step.run())

    def _surprised(self, case: _Case, obstacle: str | None, gradients: Sequence[Tensor | None]) -> None:
        self._start_over(case, "its loss takes other outputs from step to step")
        case.used, case.obstacle = {}, obstacle or case.obstacle
        for place, gradient in enumerate(gradients):
            _note_use(case.used, place, gradient)

    @staticmethod
    def _start_over(case: _Case, obstacle: str) -> None:
        case.recordings.clear()
        case.recaptures += 1
        if case.recaptures > _MAX_RECAPTURES:
            case.obstacle = obstacle


def _obstacle_around(leaves: list[Any], device: torch.device) -> str | None:
    if device.type != Pool.device_type:
        return f"it is on {device.type}"
    if saved_tensor_hooks() is not None or (not torch.is_grad_enabled() and enclosing_checkpoints()):
        return "it runs under checkpointing, activation compression or other saved-tensor hooks"
    if has_global_hooks() or has_torch_modes() or torch.is_anomaly_enabled():
        return "a global hook, a torch mode or anomaly detection is watching it"
    foreign = foreign_leaf(leaves, device)
    return None if foreign is None else f"it is given {foreign}"


def _torch_settings(device: torch.device) -> Hashable:
    backends: Any = torch.backends
    cudnn, matmul = backends.cudnn, backends.cuda.matmul
    return (
        (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_type(device), torch.get_default_dtype()),
        (cudnn.enabled, cudnn.benchmark, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()),
        (cudnn.conv.fp32_precision, matmul.fp32_precision),
    )


def _layout(leaf: Any) -> Hashable:
    return (leaf.shape, leaf.stride(), leaf.dtype, leaf.requires_grad) if isinstance(leaf, Tensor) else repr(leaf)


def _without_tensors(leaves: list[Any]) -> list[Any]:
    return [Tensor if isinstance(each, Tensor) else each for each in leaves]


def _with_tensors(forward: Callable[..., Any], leaves: list[Any], structure: Any, tensors: list[Tensor]) -> Any:
    given = iter(tensors)
    return forward(*tree_unflatten([next(given) if each is Tensor else each for each in leaves], structure))


def _note_use(used: dict[int, Tensor], place: int, gradient: Tensor | None) -> None:
    if gradient is not None:
        used[place] = torch.empty_like(gradient, device="meta")
