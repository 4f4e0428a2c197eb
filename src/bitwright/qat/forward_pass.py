"""One forward of a prepared model: finds each call's site, hands it to an executor, and checks the plan was kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.intercept import Forward, Interceptor, Owner, is_intercepting
from ..capture.ops import METADATA, MODULE_CALLS, OPS, OPS_BY_NAME, WEIGHTED, Call
from ..capture.record import tensors_in
from ..errors import PlanError
from ..store import foreign_hooks
from ..torch_internals import BatchNormBase, enclosing_checkpoints, has_hooks, traceable_in_mode, unintercepted
from .executors import Executor
from .plan import Plan, Slot

_NO_SLOTS: dict[str, Slot] = {}
_DATA = vars(Tensor.__base__)["data"].__get__
_SET_ITEM = Tensor.__setitem__  # reads a tensor's values, though it returns nothing


class ForwardPass(Interceptor):
    def __init__(self, owner: Owner, plan: Plan, executor: Executor) -> None:
        super().__init__(owner)
        self.plan, self.executor, self.guard = plan, executor, executor.guard
        self.expects_all = False  # whether the model itself was called, and in eval mode, as when it was planned
        self.ends: list[Tensor] | None = None  # if set, it receives the results of the last layers
        self.counts = [0] * len(plan.slots)
        self.past_weights = False
        self.may_replay = not self.tracing and (torch.is_grad_enabled() or bool(enclosing_checkpoints()))
        self.checkpoints: list[Any] = []
        self.entered: dict[str, None] = {}  # noted only when tracing
        self.abridges = executor.folds and not self.tracing

    def run_module(self, module: nn.Module, path: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        isolated = self.may_replay and (not torch.is_grad_enabled() or foreign_hooks()) and self._is_isolated()
        hooked, outer = has_hooks(module), self.path
        # Most modules make one known call, which is quicker to hand over than to intercept.
        describe = MODULE_CALLS.get(forward) if self.abridges and path in self.plan.single_calls else None
        if describe is not None and len(args) == 1 and not hooked:
            slot = self.plan.single_calls[path]
            if not (slot.kind == "batch_norm" and self.executor.live and module.training):
                with unintercepted():
                    return self._run_planned(slot, describe(module, args[0]), isolated)
        holds = module.training and not self.executor.live and isinstance(module, BatchNormBase)
        try:
            self.path = path
            if self.tracing:
                self.entered[path] = None
            if holds:
                module.training = False
            if hooked:
                show_to_hooks(args)
            result = forward(module, *args, **kwargs)
            if hooked:
                show_to_hooks(result)
            return result
        finally:
            self.path = outer
            if holds:
                module.training = True

    def intercept(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function in METADATA:
            return function(*args, **kwargs)
        if function is show_to_hooks:
            return self._release(args)
        if self.tracing:
            function = traceable_in_mode(function)
        op = OPS_BY_NAME.get(function.__name__) if self.tracing else OPS.get(function)
        if op is not None:
            call = Call(function, op, args, kwargs)
            kind = call.kind
            slot = self.plan.slots_by_module.get(self.path, _NO_SLOTS).get(kind)
            if slot is not None:
                return self._run_planned(slot, call, self.may_replay and self._is_isolated())
            if kind in WEIGHTED and self.expects_all and self.path not in self.plan.weighted_modules:
                raise _mismatch(self.path, f"runs a {kind} that it did not run")
        return self._run_unplanned(function, args, kwargs)

    def _run_unplanned(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.executor.settle()
        if not self.tracing:
            self.executor.expose(args, function == _DATA)
        result = function(*args, **kwargs)
        if isinstance(result, Tensor | tuple) or function is _SET_ITEM:
            self.guard.check((*args, *kwargs.values()) if kwargs else args)
        return result

    def _run_planned(self, slot: Slot, call: Call, isolated: Any) -> Any:
        number = self.counts[slot.index]
        self.counts[slot.index] = number + 1
        site = slot.sites[number] if number < len(slot.sites) else None
        if site is None:
            if number >= len(slot.sites):
                self._check_surplus(slot)
            return self._run_unplanned(call.function, call.args, call.kwargs)
        if site is self.plan.last_weighted:
            self.past_weights = True
        if site.folded_into is None:
            self.guard.check(call.args[: call.op.operands])
        if isolated:
            self.executor.settle()
        result = (self.executor.isolated() if isolated else self.executor).run(site, call)
        if site.is_end and self.ends is not None:
            self.executor.settle()
            self.ends += [y.clone() for y in tensors_in(result)]  # post-processing often works in place
        return result

    def _check_surplus(self, slot: Slot) -> None:
        """More calls than planned are harmless only where they cannot have shifted a site: in decoding or a loss."""
        if slot.sites[-1] is not None and (not self.past_weights or slot.kind in WEIGHTED):
            raise _mismatch(slot.module, f"makes more {slot.kind} calls than the {len(slot.sites)} that it made")

    def _release(self, tensors: Any) -> None:
        """Hooks see finished values, and may keep them."""
        self.executor.settle()
        self.executor.expose(tensors, False)
        for x in tensors:
            self.guard.allow(x)

    def _is_isolated(self) -> bool:
        """Whether this code may run again in backward. If so, arranges for it to resume at this place in the plan."""
        grad = torch.is_grad_enabled()
        if grad and foreign_hooks() is None:
            return False
        enclosing = enclosing_checkpoints()
        for checkpoint in enclosing:
            if not any(checkpoint.owner is known for known in self.checkpoints):
                self.checkpoints.append(checkpoint.owner)
                place = (self.path, self.counts.copy(), self.past_weights)
                start = partial(ForwardPass, self.owner, self.plan, self.executor.replaying())
                checkpoint.wrap_replay(partial(partial, _replay, start, place))
        return bool(enclosing) or not grad

    def check_counts(self, whole: bool) -> None:
        """Calls that were skipped altogether shift nothing. Under the compiler, though, they may have run unseen."""
        for slot, count in zip(self.plan.slots, self.counts, strict=True):
            unfinished = count < slot.needed and (count > 0 or slot.module in self.entered)
            if unfinished and (whole or any(site and site.inputs for site in slot.sites)):
                raise _mismatch(slot.module, f"makes {count} of the {len(slot.sites)} {slot.kind} calls that it made")


def show_to_hooks(structure: Any) -> None:
    """Goes through the torch function protocol, so that the work is done where torch calls are not intercepted."""
    tensors = tuple(tensors_in(structure))
    if tensors and is_intercepting():
        torch.overrides.handle_torch_function(show_to_hooks, tensors, *tensors)


def _replay(start: Callable[[], ForwardPass], place: Any, segment: Callable[..., Any], *args: Any) -> Any:
    replay = start()
    replay.path, counts, replay.past_weights = place
    replay.counts = counts.copy()
    return replay.run(segment, *args)


def _mismatch(module: str, what: str) -> PlanError:
    return PlanError(
        f"Module {module or '(model)'!r} {what} on the example inputs in eval mode, so its quantizers cannot be "
        "placed. Prepare with inputs that take the same path, move the varying code into a module of its own, or keep "
        f"this one in float with overrides={{{module!r}: None}}."
    )
