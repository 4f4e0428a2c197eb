"""One forward of a prepared model: finds each call's site, hands it to an executor, and checks the plan was kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.intercept import Forward, Interceptor, Owner
from ..capture.ops import METADATA, WEIGHTED, Call, find_op
from ..capture.record import tensors_in
from ..errors import PlanError
from ..torch_internals import BatchNormBase, enclosing_checkpoints, has_hooks, saved_tensor_hooks_active
from .executors import Executor
from .guard import Guard
from .plan import Plan, Site, Slot


class ForwardPass(Interceptor):
    def __init__(self, owner: Owner, plan: Plan, executor: Executor, guard: Guard, live: bool) -> None:
        super().__init__(owner)
        self.plan, self.executor, self.guard, self.live = plan, executor, guard, live
        self.whole = False  # whether the model itself was called, and not a part of it
        self.training = True
        self.counts = [0] * len(plan.slots)
        self.past_weights = False
        self.unnormalized: dict[Site, tuple[Tensor, Tensor]] = {}  # results that wait for their BatchNorm call
        self.had_gradient = torch.is_grad_enabled()
        self.may_replay = not torch.compiler.is_compiling() and (self.had_gradient or bool(enclosing_checkpoints()))
        self.checkpoints: list[Any] = []
        self.entered: dict[str, None] | None = {} if torch.compiler.is_compiling() else None

    def run_module(self, module: nn.Module, path: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        if self.may_replay:
            self._is_isolated()
        if self.entered is not None:
            self.entered[path] = None
        holds = module.training and not self.live and isinstance(module, BatchNormBase)
        hooked = has_hooks(module)
        outer, self.path = self.path, path
        try:
            if holds:
                module.training = False
            if hooked:
                _show_to_hooks(args)
            result = forward(module, *args, **kwargs)
            if hooked:
                _show_to_hooks(result)
            return result
        finally:
            self.path = outer
            if holds:
                module.training = True

    def intercept(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function in METADATA:
            return function(*args, **kwargs)
        if function is _show_to_hooks:
            return self._release(args)
        op = find_op(function)
        if op is not None:
            call = Call(function, op, args, kwargs)
            slot = self.plan.slots_by_module.get(self.path, {}).get(call.kind)
            if slot is not None:
                isolated = self.may_replay and self._is_isolated()
                if (site := self._next_site(slot)) is not None:
                    return self._run_site(site, call, isolated)
            elif call.kind in WEIGHTED and self.whole and not self.training and self.path not in self.plan.weighted_modules:
                raise _mismatch(self.path, f"runs a {call.kind} that it did not run")
        self.executor.settle()
        result = function(*args, **kwargs)
        if self.guard.entries and isinstance(result, Tensor | tuple):
            self.guard.check(args)
        return result

    def _next_site(self, slot: Slot) -> Site | None:
        number = self.counts[slot.index]
        self.counts[slot.index] = number + 1
        if number < len(slot.sites):
            return slot.sites[number]
        # More calls than planned are harmless only where they cannot have shifted a site: in decoding or a loss.
        if slot.sites[-1] is None or (self.past_weights and slot.kind not in WEIGHTED):
            return None
        raise _mismatch(slot.module, f"makes more {slot.kind} calls than the {len(slot.sites)} that it made")

    def _run_site(self, site: Site, call: Call, isolated: bool) -> Any:
        self.past_weights |= site is self.plan.last_weighted
        if site.folded_into in self.unnormalized:
            shown, result = self.unnormalized.pop(site.folded_into)
            if isolated:
                self.guard.discard(shown)
            elif call.operands()[0] is shown:
                call.args = (result, *call.args[1:])
        if self.guard.entries:
            self.guard.check(call.args)
        if isolated:
            self.executor.settle()
            return self.executor.isolated().run(site, call)
        result = self.executor.run(site, call)
        norm = site.weights and site.weights.norm
        if norm and self.whole and self.executor.folds and not (self.live and norm.training):
            # This result already has BatchNorm applied. The model gets a view that only that BatchNorm may read.
            shown = result.view_as(result)
            self.unnormalized[site] = (shown, result)
            self.guard.set(shown, site)
            return shown
        return result

    def _release(self, tensors: Any) -> None:
        """Hooks see finished values, and may keep them."""
        self.executor.settle()
        for x in tensors:
            self.guard.discard(x)

    def _is_isolated(self) -> bool:
        """Whether this code may run again in backward. If so, arranges for it to continue from this place in the plan."""
        grad = torch.is_grad_enabled()
        if grad and not saved_tensor_hooks_active():
            return False
        enclosing = enclosing_checkpoints()
        for checkpoint in enclosing:
            if not any(checkpoint.owner is known for known in self.checkpoints):
                self.checkpoints.append(checkpoint.owner)
                place = (self.path, self.counts.copy(), self.past_weights)
                start = partial(ForwardPass, self.owner, self.plan, self.executor.replaying(), live=self.live)
                checkpoint.wrap_replay(partial(partial, _replay, start, place))
        return bool(enclosing) or not grad

    def check_counts(self) -> None:
        """Calls that were skipped altogether shift nothing. Under the compiler, though, they may have run unseen."""
        for slot, count in zip(self.plan.slots, self.counts, strict=True):
            began = count > 0 or (self.entered is not None and slot.module in self.entered)
            if began and count < slot.needed and (self.whole or any(site and site.inputs for site in slot.sites)):
                raise _mismatch(slot.module, f"makes {count} of the {len(slot.sites)} {slot.kind} calls that it made")


def _show_to_hooks(structure: Any) -> None:
    """Goes through the torch function protocol, so that the work is done where torch calls are not intercepted."""
    tensors = tuple(tensors_in(structure))
    if tensors:
        torch.overrides.handle_torch_function(_show_to_hooks, tensors, *tensors)


def _replay(start: Callable[..., ForwardPass], place: Any, segment: Callable[..., Any], *args: Any) -> Any:
    replay = start(guard=Guard())
    replay.path, counts, replay.past_weights = place
    replay.counts = counts.copy()
    return replay.run(segment, *args)


def _mismatch(module: str, what: str) -> PlanError:
    return PlanError(
        f"Module {module or '(model)'!r} {what} on the example inputs in eval mode, so its quantizers cannot be placed. "
        "Prepare with inputs that take the same path, move the varying code into a module of its own, or keep this one "
        f"in float with overrides={{{module!r}: None}}."
    )
