"""One replayed step under autograd.

The captured backward serves one case: a single, first-order pass from the usual outputs. In any other, the forward runs
again eagerly from the state that it began with, and plain autograd takes over.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PlanError
from ..torch_internals import clone_all, tree_leaves, version
from .python_state import PythonState
from .recording import Function, Recording, autocast_as, autocast_type, distinct_tensors, standing_in

# Told of a backward that could not be replayed: why not, unless it only came from other outputs; and its gradients.
Surprised = Callable[[str | None, Sequence[Tensor | None]], None]


class Step:
    """What one replayed forward leaves for backward. While it lives, its recording's pool is taken."""

    def __init__(
        self,
        recording: Recording,
        function: Function,
        inputs: list[Tensor],
        state: PythonState,
        carried: Sequence[Tensor],
        surprised: Surprised,
    ) -> None:
        """`carried` are the tensors that the caller changes after each forward."""
        self.recording, self.function, self.inputs, self.state = recording, function, inputs, state
        self.surprised, self.is_spent = surprised, False
        self.versions, self.autocast = list(map(version, inputs)), autocast_type(recording.pool.device)
        self.modes = [each.training for each in state.modules.values()]
        self.carried, self.carried_before = carried, clone_all(carried)
        self.random_state = recording.pool.random_state() if recording.is_random else None
        self.sources = [inputs[place] for place in recording.trained_inputs]
        self.sources += [state.tensors[place] for place in recording.parameters]

    def run(self) -> tuple[Tensor, ...]:
        return _Replayed.apply(self, *self.sources)

    def backward(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        recording, used = self.recording, [place for place, each in enumerate(gradients) if each is not None]
        given: list[Any] = [gradients[place] for place in used]
        if not used:
            return [None] * len(self.sources)
        if torch.is_grad_enabled():
            self.surprised("its gradients are differentiated again", gradients)
        elif self.is_spent:
            self.surprised("backward runs more than once for a forward", gradients)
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
                with autocast_as(self.recording.pool.device, self.autocast):
                    outputs = distinct_tensors(tree_leaves(self.function([stand_ins.get(x, x) for x in self.inputs])))
                ends = [outputs[place] for place in used]
                found = torch.autograd.grad(ends, [*stand_ins.values()], given, create_graph=twice, allow_unused=True)
        by_source = dict(zip(stand_ins, found, strict=True))
        return [by_source.pop(x, None) for x in self.sources]

    @contextmanager
    def _as_before(self) -> Iterator[None]:
        """Put back the modes, statistics and random state that the forward began with, for a block."""
        recording, modules = self.recording, list(self.state.modules.values())
        if recording.is_stale() or list(map(version, self.inputs)) != self.versions:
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
            if not self.state.holds() and (label := self.state.difference(PythonState(modules[0]))) is not None:
                raise _changed(repr(label))
            yield
        finally:
            put(now, modes, random_state)


def _changed(what: str) -> PlanError:
    return PlanError(
        f"This backward needs the replayed forward to run again, but {what} has changed since. Call backward before "
        "that change, or prepare the model without cuda_graphs."
    )


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, step: Step, *sources: Tensor) -> tuple[Tensor, ...]:
        outputs = step.recording.run_forward(step.inputs)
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
