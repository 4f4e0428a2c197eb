"""One replayed step under autograd.

The captured backward serves one case: a single, first-order pass from the usual outputs. In any other, the forward runs
again eagerly from the state that it began with, and plain autograd takes over.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PlanError
from ..torch_internals import clone_all, version, will_run
from .calls import Call, autocast_as, distinct_tensors, flattened, standing_in
from .outputs import FED_OUTPUT, Audience
from .python_state import PythonState
from .recording import Recording

SECOND_BACKWARD, SECOND_ORDER = "backward runs more than once for a forward", "its gradients are differentiated again"
# Told of a backward that could not be replayed: why not, unless it only came from other outputs; and its gradients.
Surprised = Callable[[str | None, Sequence[Tensor | None]], None]


class ReplayedStep:
    """What one replayed forward leaves for backward. While it lives, its recording's pool is taken."""

    def __init__(
        self, recording: Recording, call: Call, state: PythonState, carried: Sequence[Tensor], surprised: Surprised
    ) -> None:
        """`carried` are the tensors that the caller changes after each forward."""
        self.recording, self.call, self.state = recording, call, state
        self.surprised, self.is_spent = surprised, False
        self.versions = list(map(version, call.inputs))
        self.modes = [each.training for each in state.modules.values()]
        self.carried, self.carried_before = carried, clone_all(carried)
        self.random_state = recording.pool.random_state() if recording.is_random else None
        self.sources = [call.inputs[place] for place in recording.trained_inputs]
        self.sources += [state.tensors[place] for place in recording.parameters]
        self.audiences: list[Audience] = []

    def run(self, feeding: Sequence[int]) -> list[Tensor]:
        """Return the outputs. Others are computed from those in `feeding`."""
        views = _Replayed.apply(self, *self.sources)
        outputs = [y.clone() for y in views]  # each with a node of its own, whose hooks fire only if it is used
        for place in feeding:
            self.audiences.append(Audience(outputs[place]))
            outputs[place].register_hook(partial(_check_reaches, views[place].grad_fn, self.surprised))
        return outputs

    def backward(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        recording, used = self.recording, [place for place, each in enumerate(gradients) if each is not None]
        given: list[Any] = [gradients[place] for place in used]
        if not used:
            return [None] * len(self.sources)
        if any(each.exists() for each in self.audiences):
            _refuse_partial_gradient(self.surprised)
        if torch.is_grad_enabled():
            self.surprised(SECOND_ORDER, gradients)
        elif self.is_spent:
            self.surprised(SECOND_BACKWARD, gradients)
        elif used != recording.used:
            self.surprised(None, gradients)
        elif not recording.is_stale():
            self.is_spent = True  # backward writes over what the forward saved
            return recording.run_backward(given)
        return self._recompute(used, given)

    def _recompute(self, used: list[int], given: list[Tensor]) -> Sequence[Tensor | None]:
        twice = torch.is_grad_enabled()
        with self._as_before(), torch.enable_grad():
            # Stand-ins keep the hooks on the real tensors from firing for this inner pass too.
            stand_ins = {x: x.view_as(x) if twice else nn.Parameter(x.detach()) for x in self.sources}
            with standing_in(self.state.modules.values(), stand_ins):
                with autocast_as(self.call.device, self.call.autocast):
                    result = self.call.run_on([stand_ins.get(x, x) for x in self.call.inputs])
                outputs = distinct_tensors(flattened(result)[0])
                ends = [outputs[place] for place in used]
                found = torch.autograd.grad(ends, [*stand_ins.values()], given, create_graph=twice, allow_unused=True)
        by_source = dict(zip(stand_ins, found, strict=True))
        return [by_source.pop(x, None) for x in self.sources]

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        """Put back the modes, statistics and random state that the forward began with, for a block."""
        recording, modules = self.recording, list(self.state.modules.values())
        if recording.is_stale() or list(map(version, self.call.inputs)) != self.versions:
            raise _changed("an input or one of the model's tensors")
        changed = [*recording.written_memory(), *(x.data for x in self.carried)]
        now, modes = clone_all(changed), [each.training for each in modules]
        random_state = recording.pool.random_state()

        def put(values: Sequence[Tensor], modes: Sequence[bool], random_state: Tensor | None) -> None:
            for x, value in zip(changed, values, strict=True):
                x.copy_(value)
            for module, mode in zip(modules, modes, strict=True):
                module.training = mode
            if random_state is not None:
                recording.pool.set_random_state(random_state)

        try:
            put([*recording.before, *self.carried_before], self.modes, self.random_state)
            if (label := self.state.change()) is not None:
                raise _changed(repr(label))
            yield
        finally:
            put(now, modes, random_state)


def _check_reaches(node: Any, surprised: Surprised, _: Tensor) -> None:
    """Refuse a backward that ends at a feeding output, as `torch.autograd.grad` of it does."""
    if not will_run(node):
        _refuse_partial_gradient(surprised)


def _refuse_partial_gradient(surprised: Surprised) -> None:
    surprised(FED_OUTPUT, [])
    raise PlanError(
        f"This step was replayed as a CUDA graph, and now {FED_OUTPUT}, which a graph does not show whole. Such steps "
        "run eagerly from here on: run it again."
    )


def _changed(what: str) -> PlanError:
    return PlanError(
        f"This backward needs the replayed forward to run again, but {what} has changed since. Call backward before "
        "that change, or prepare the model without cuda_graphs."
    )


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: ReplayedStep, *sources: Tensor) -> tuple[Tensor, ...]:
        outputs = step.recording.run_forward(step.call.inputs)
        # Autograd frees what is saved after the last backward, and with that the step. It also checks the parameters.
        holder = torch.empty(0)
        vars(holder)["step"] = step
        ctx.save_for_backward(holder, *sources[len(step.recording.trained_inputs) :])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(y for y, has in zip(outputs, step.recording.has_gradient, strict=True) if not has)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.saved_tensors[0].step.backward(gradients)
