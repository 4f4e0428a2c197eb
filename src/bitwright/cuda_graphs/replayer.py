"""Decide, call by call, whether a forward runs eagerly, is captured or is replayed.

Calls that agree in their arguments' layouts, in torch's settings and in the model's Python state are one *case*. A
case's first call warms up, the second is watched, and a later one is captured.
"""

import threading
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import BitwrightWarning
from ..torch_internals import (
    enclosing_checkpoints,
    has_global_hooks,
    has_tensor_hooks,
    has_torch_modes,
    saved_tensor_hooks,
)
from .calls import Call, foreign_leaf
from .case import Case, run_noting_change
from .gradients import Gradients
from .pool import Pool
from .python_state import PythonState
from .recording import Recording, Unreplayable
from .step import ReplayedStep

MAX_RECORDED = 32  # cases. Each keeps its graphs, but all share the pools
MAX_PENDING = 4  # forwards that wait for their backward, each in a pool of its own
_MAX_CASES = 512
_MAX_WAIT = 8  # calls in which a backward may yet show which outputs are used
_MAX_WARM_UPS = 3 * MAX_RECORDED  # in a row, after which it is said that nothing repeats
_MAX_SIDE_EFFECTS = 3  # forwards in a row that change the state, which a cache would not
_IDLE_CALLS = 500  # after which a case gives way to another


class _Lane:
    """A place for one forward's saved activations."""

    def __init__(self) -> None:
        self.step: Callable[[], ReplayedStep | None] = lambda: None
        self.largest: dict[bool, int] = {}  # input size in its pool, with gradients and without


class Replayer:
    """Runs a model's forwards, as CUDA graphs where that gives what eager mode would."""

    def __init__(self, model: nn.Module, is_quiet: bool = False) -> None:
        """Unless it `is_quiet`, it warns once of each reason for running eagerly."""
        self.model, self.is_quiet = model, is_quiet
        self.replays = 0
        self._calls = self._warm_ups = self._side_effects = 0
        self._cases: OrderedDict[tuple[Hashable, ...], Case] = OrderedDict()
        self._lanes = [_Lane() for _ in range(MAX_PENDING)]
        self._states: list[PythonState] = []  # the last two, as for train and eval
        self._gradients = Gradients()
        self._said: set[str] = set()
        self._lock = threading.Lock()

    def explain(self, obstacle: str) -> None:
        self._warm_ups = 0
        if obstacle not in self._said and not self.is_quiet:
            self._said.add(obstacle)
            message = f"This call of the model runs eagerly, and not as a CUDA graph, because {obstacle}."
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
        call = Call(forward, arguments, device)
        if (obstacle := _obstacle_around(call.leaves, device)) is not None:
            self.explain(obstacle)
        elif Pool.is_capturing():
            return call.run_eagerly()
        elif self._lock.acquire(blocking=False):
            try:
                return self._run(call, variant, carried)
            finally:
                self._lock.release()
        self._leave_room()
        return call.run_eagerly()

    def _run(self, call: Call, variant: Hashable, carried: Sequence[Tensor]) -> Any:
        state = self._state(call.device)
        case = self._case(((variant, call.key()), state.key, state.tensor_key()))
        lane = next((each for each in self._lanes if each.step() is None), None)
        if any(each.is_stale() for each in case.recordings.values()):
            case.start_over("tensors that it reads keep being replaced")
            case.watched = None
        obstacle = case.obstacle if state.hooked is None else f"{state.hooked!r} has a hook"
        if obstacle is None and case.watched is not None:
            if lane is None:
                obstacle = f"more than {MAX_PENDING} forwards are waiting for their backward"
            elif lane in case.recordings or self._capture(case, lane, call, state):
                # Autograd would call such a hook with None, where an eager step does not call it at all.
                if not any(has_tensor_hooks(state.tensors[at]) for at in case.recordings[lane].idle_parameters):
                    return self._replay(case, lane, call, state, carried)
                obstacle = "a parameter that the loss does not depend on has a hook"
        self._leave_room()
        if obstacle is not None:
            self.explain(obstacle)
        elif case.watched is None:
            return self._warm_up(case, call, state)
        return call.run_eagerly()

    def _state(self, device: torch.device) -> PythonState:
        if not (self._states and self._states[0].holds()):
            earlier = next((each for each in self._states[1:] if each.holds()), None)
            self._states = [earlier or PythonState(self.model, device), *self._states[:1]]
        return self._states[0]

    def _case(self, key: tuple[Hashable, ...]) -> Case:
        self._calls += 1
        if self._warm_ups == _MAX_WARM_UPS and self._side_effects < _MAX_SIDE_EFFECTS:
            last = next(reversed(self._cases))
            label = self._states[0].difference(self._states[-1]) if last[1] != key[1] else None
            self.explain(f"{repr(label) if label else 'a shape, an argument or the memory of a tensor'} keeps changing")
        case = self._cases.setdefault(key, Case())
        self._cases.move_to_end(key)
        if len(self._cases) > _MAX_CASES:
            del self._cases[next(old for old, each in self._cases.items() if not each.recordings)]
        case.calls, case.last_call = case.calls + 1, self._calls
        return case

    def _warm_up(self, case: Case, call: Call, state: PythonState) -> Any:
        """Let kernels compile and caches fill, and then watch. A forward that changes the state never gets that far."""
        self._warm_ups += 1
        if case.calls > 1:
            result, change = case.watch(call, state), case.obstacle
        else:
            result, change = run_noting_change(call, state)
        self._side_effects = 0 if change is None else self._side_effects + 1
        if change is not None and self._side_effects >= _MAX_SIDE_EFFECTS:
            self.explain(change)
        return result

    def _leave_room(self) -> None:
        """Give up idle pools if an eager call may not fit beside them. Their cases are captured again."""
        for lane in self._lanes:
            if lane.step() is None and any(pool.crowds_out_eager() for pool in self._pools(lane)[:1]):
                self._empty(lane)

    def _capture(self, case: Case, lane: _Lane, call: Call, state: PythonState) -> bool:
        """Record the case in the lane, if it is ready and there is room. Return whether it was."""
        assert case.watched is not None
        # cuDNN must have tried its algorithms in a real backward too, which it cannot do during a capture.
        if (case.needs_backward and not case.used and case.calls < _MAX_WAIT) or not self._makes_room(case):
            return False
        pool = self._pool(lane, sum(x.numel() for x in call.inputs), bool(case.used), call.device)
        try:
            case.recordings[lane] = Recording(pool, call, state, case.watched, case.used, self._gradients)
        except BaseException as error:
            self._empty(lane)  # its pool may be damaged
            if not isinstance(error, Exception):
                raise
            cause = str(error).partition("\n")[0].rstrip(".")
            case.obstacle = cause if isinstance(error, Unreplayable) else f"its capture failed: {cause}"
        if case.obstacle is not None:
            self.explain(case.obstacle)
        return case.obstacle is None

    def _makes_room(self, case: Case) -> bool:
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
        pools = self._pools(lane)
        if not pools or pools[0].device != device or size > lane.largest.get(trains, size):
            self._empty(lane)
            pools = [Pool(device)]
        lane.largest[trains] = max(size, lane.largest.get(trains, 0))
        return pools[0]

    def _pools(self, lane: _Lane) -> list[Pool]:
        """Return the lane's pool, once for each of its recordings, which alone keep it alive."""
        return [case.recordings[lane].pool for case in self._cases.values() if lane in case.recordings]

    def _empty(self, lane: _Lane) -> None:
        lane.largest.clear()
        for case in self._cases.values():
            case.recordings.pop(lane, None)

    def _replay(self, case: Case, lane: _Lane, call: Call, state: PythonState, carried: Sequence[Tensor]) -> Any:
        recording = case.recordings[lane]
        self.replays += 1
        self._warm_ups = self._side_effects = 0
        if not any(recording.has_gradient):
            return recording.put_together([y.clone() for y in recording.run_forward(call.inputs)])
        step = ReplayedStep(recording, call, state, carried, case.after_surprise)
        lane.step = weakref.ref(step)
        return recording.put_together(step.run(case.feeding))


def _obstacle_around(leaves: list[Any], device: torch.device) -> str | None:
    if device.type != Pool.device_type:
        return f"it is on {device.type}"
    if saved_tensor_hooks() is not None or (not torch.is_grad_enabled() and enclosing_checkpoints()):
        return "it runs under checkpointing, activation compression or other saved-tensor hooks"
    if has_global_hooks() or has_torch_modes() or torch.is_anomaly_enabled():
        return "a global hook, a torch mode or anomaly detection is watching it"
    foreign = foreign_leaf(leaves, device)
    return None if foreign is None else f"it is given {foreign}"
