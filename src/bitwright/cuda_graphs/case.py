"""What is known of one kind of call, and how its two eager calls find that out."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..torch_internals import backward_number, is_plain_backward
from .calls import Call, distinct_tensors, flattened, foreign_leaf
from .outputs import FED_OUTPUT, Audience, feeding_outputs
from .python_state import PythonState, global_randomness
from .recording import Recording
from .step import SECOND_BACKWARD, SECOND_ORDER
from .watching import Watcher

_MAX_RECAPTURES = 3  # in quick succession
_SETTLED_CALLS = 100  # after which those are forgotten


@dataclass(eq=False)
class Case:
    calls: int = 0
    last_call: int = 0  # in the replayer's count
    obstacle: str | None = None  # why it stays eager, as a clause about the model
    watched: Watcher | None = None
    needs_backward: bool = False
    used: dict[int, Tensor] = field(default_factory=dict)  # by output, the layout of its gradient, if it gets one
    feeding: list[int] = field(default_factory=list)  # the outputs that others are computed from
    recordings: dict[Any, Recording] = field(default_factory=dict)  # by lane
    recaptures: list[int] = field(default_factory=list)  # at which of its calls

    def watch(self, call: Call, state: PythonState) -> Any:
        """Run the call eagerly, and note what a capture needs to know, or the obstacle to one."""
        randomness, watcher = global_randomness(), Watcher(call.inputs, call.device)
        with watcher.watching():
            result, change = run_noting_change(call, state)
        leaves, self.watched, self.obstacle = flattened(result)[0], watcher, watcher.obstacle
        if global_randomness() != randomness:
            self.obstacle = "it draws random numbers in Python"
        elif change is not None:
            self.obstacle = change
        elif (foreign := foreign_leaf(leaves, call.device)) is not None:
            self.obstacle = f"it returns {foreign}"
        outputs, backwards = distinct_tensors(leaves), set[int | None]()
        self.feeding = feeding_outputs(outputs)
        for place, y in enumerate(outputs if self.obstacle is None else ()):
            if y.grad_fn is not None:
                self.needs_backward = True
                audience = Audience(y) if place in self.feeding else None
                y.register_hook(partial(self._watch_backward, place, audience, backwards))
        return result

    def _watch_backward(
        self, place: int, audience: Audience | None, backwards: set[int | None], gradient: Tensor | None
    ) -> None:
        backwards.add(backward_number())
        self.note_gradient(place, gradient)
        if (audience is not None and audience.exists()) or (self.feeding and not is_plain_backward()):
            self.obstacle = FED_OUTPUT
        elif torch.is_grad_enabled() or len(backwards) > 1:
            self.obstacle = self.obstacle or (SECOND_ORDER if torch.is_grad_enabled() else SECOND_BACKWARD)

    def note_gradient(self, place: int, gradient: Tensor | None) -> None:
        if gradient is not None:
            self.used[place] = torch.empty_like(gradient, device="meta")

    def after_surprise(self, obstacle: str | None, gradients: Any) -> None:
        """Learn from a backward that could not be replayed. Without an obstacle, it came from other outputs."""
        self.start_over("its loss takes other outputs from step to step")
        self.used, self.obstacle = {}, obstacle or self.obstacle
        for place, gradient in enumerate(gradients):
            self.note_gradient(place, gradient)

    def start_over(self, obstacle: str) -> None:
        """Drop the graphs. If that keeps happening, stay eager for this reason."""
        self.recordings.clear()
        self.recaptures = [each for each in (*self.recaptures, self.calls) if self.calls - each < _SETTLED_CALLS]
        if len(self.recaptures) > _MAX_RECAPTURES:
            self.obstacle = obstacle


def run_noting_change(call: Call, state: PythonState) -> tuple[Any, str | None]:
    """Run the call eagerly. Return its result, and what it changed that a graph would not."""
    before = state.tensor_key()
    result = call.run_eagerly()
    if call.has_changed():
        return result, "its forward changes a list or dict that it is given"
    if (label := state.change()) is not None:
        return result, f"its forward changes {label!r}"
    return result, None if state.tensor_key() == before else "its forward gives a tensor other memory, as by .data ="
