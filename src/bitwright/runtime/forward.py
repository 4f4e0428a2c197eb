"""One forward of a prepared model: find each call's site, hand it to an executor, and check that the plan was kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import distributed
from ..errors import PlanError
from ..graph.composite import COMPOSITES, COMPOSITES_BY_NAME
from ..graph.inputs import tensors_in
from ..graph.intercept import Forward, Interceptor, Owner, is_intercepting
from ..graph.ops import METADATA, MODULE_CALLS, OPS_BY_FUNCTION, OPS_BY_FUNCTION_NAME, Call
from ..plan.plan import CallGroup, Plan, Quantizer
from ..saved_tensors import foreign_hooks
from ..torch_internals import (
    BatchNormBase,
    breaks_graph,
    enclosing_checkpoints,
    has_hooks,
    traceable_in_mode,
    unintercepted,
    version,
)
from ..torch_internals.parallel import Peers, fsdp_peers, is_sharded, sharded_modules, wrap_sharding_hooks
from .edits import ADDED, added_error, retyped_error
from .executors import Executor
from .observers import Observers

_NO_GROUPS: dict[str, CallGroup] = {}
_DATA = vars(Tensor.__base__)["data"].__get__
_SET_ITEM = Tensor.__setitem__  # reads a tensor's values, though it returns nothing


class ForwardPass(Interceptor):
    """Identifies each call by its module, its kind and how many such calls came before it."""

    def __init__(self, owner: Owner, plan: Plan, observers: Observers, executor: Executor) -> None:
        super().__init__(owner)
        self.plan, self.executor, self.guard = plan, executor, executor.guard
        self.observers, self.shares_smoothed = observers, not self.compiling
        self.last_smoothed: tuple[Tensor, tuple[int, int], Tensor] | None = None
        self.expects_all = False  # whether the model itself was called, and in eval mode, as when it was planned
        self.is_strict = True  # false in float, where another path than the planned one does no harm
        self.added: dict[int, str] = {}  # by the id of each parameter that the plan does not know, its module
        self.ends: list[Tensor] | None = None  # if set, it receives the results of the last layers
        self.counts = [0] * len(plan.groups)
        self.past_weights = False
        self.may_recompute = not self.compiling and (torch.is_grad_enabled() or bool(enclosing_checkpoints()))
        self.checkpoints: list[Any] = []
        self.entered: dict[str, None] = {}  # noted only when compiling
        self.skips_known_forwards = executor.folds and not self.compiling

    def run_module(self, module: nn.Module, path: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        checkpointed = (
            self.may_recompute and (not torch.is_grad_enabled() or foreign_hooks()) and self._is_checkpointed()
        )
        hooked, outer = has_hooks(module), self.path
        if path[:1] == ADDED:
            if self.is_strict and not self.past_weights:  # after the last weights it is a loss, or decoding
                raise added_error(path[1:])
            return forward(module, *args, **kwargs)
        # Most modules make one known call, which is quicker to hand over than to intercept.
        describe = MODULE_CALLS.get(forward) if self.skips_known_forwards and path in self.plan.single_calls else None
        if (
            describe is not None
            and len(args) == 1
            and not hooked
            and vars(module).get("padding_mode", "zeros") == "zeros"
        ):
            group = self.plan.single_calls[path]
            if not (group.op.name == "batch_norm" and self.executor.live and module.training):
                with unintercepted():
                    call = describe(module, args[0])
                    if call.op is not group.op and call.kind != group.op.name:
                        raise retyped_error(path)
                    return self._run_planned(group, call, checkpointed)
        if self.executor.folds and path in self.plan.frozen_norms and len(args) == 1:
            forward = partial(self.plan.frozen_norms[path].run, self.executor.modules)
        freezes_norm = module.training and not self.executor.live and isinstance(module, BatchNormBase)
        try:
            self.path = path
            if self.compiling:
                self.entered[path] = None
            if freezes_norm:
                module.training = False
            if hooked:
                show_to_hooks(args)
            result = forward(module, *args, **kwargs)
            if hooked:
                show_to_hooks(result)
            return result
        finally:
            self.path = outer
            if freezes_norm:
                module.training = True

    def intercept(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if function in METADATA:
            return function(*args, **kwargs)
        if function is show_to_hooks:
            return self._release(args)
        if self.compiling:
            function = traceable_in_mode(function)
        op = OPS_BY_FUNCTION_NAME.get(function.__name__) if self.compiling else OPS_BY_FUNCTION.get(function)
        if op is not None:
            call = Call(function, op, args, kwargs)
            kind = call.kind
            if self.added and op.weighted and self.is_strict and (path := self.added.get(id(call.positional()[1]))):
                raise added_error(path)
            group = self.plan.groups_by_module.get(self.path, _NO_GROUPS).get(kind)
            if group is not None:
                return self._run_planned(group, call, self.may_recompute and self._is_checkpointed())
            if op.weighted and self.expects_all and self.path not in self.plan.weighted_modules:
                raise _mismatch(self.path, f"runs a {kind} that it did not run")
        elif self.path in self.plan.spelled_out:
            composite = COMPOSITES_BY_NAME.get(function.__name__) if self.compiling else COMPOSITES.get(function)
            if composite is not None and (result := composite(self.run_part, *args, **kwargs)) is not None:
                return result
        result = self._run_unplanned(function, args, kwargs)
        if self.path in self.plan.embeddings and function.__name__ == "embedding":
            return self.executor.embedded(self.path, result, args)
        return result

    def _run_unplanned(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.executor.flush()
        if not self.compiling:
            self.executor.expose(args, function == _DATA)
        result = function(*args, **kwargs)
        if isinstance(result, Tensor | tuple) or function is _SET_ITEM:
            self.guard.check((*args, *kwargs.values()) if kwargs else args)
        return result

    def _run_planned(self, group: CallGroup, call: Call, checkpointed: Any) -> Any:
        number = self.counts[group.index]
        self.counts[group.index] = number + 1
        site = group.sites[number % len(group.sites)] if number < len(group.sites) or group.cycles else None
        if site is None:
            if number >= len(group.sites) and self.is_strict:
                self._check_extra_call(group)
            return self._run_unplanned(call.function, call.args, call.kwargs)
        if site.index == self.plan.last_weighted:
            self.past_weights = True
        if site.folded_into is None:
            self.guard.check(call.args[: call.op.operands], call.op.aliases)
        if checkpointed:
            self.executor.flush()
        if site.index in self.plan.smoothed and self.is_strict:
            call = self._smoothed(self.plan.smoothed[site.index], call, checkpointed)
        result = (self.executor.for_checkpoint() if checkpointed else self.executor).run(site, call)
        if self.ends is not None and site.index in self.plan.ends:
            self.executor.flush()
            self.ends += [y.clone() for y in tensors_in(result)]  # post-processing often works in place
        return result

    def _smoothed(self, quantizer: Quantizer, call: Call, checkpointed: Any) -> Call:
        """Return the same Linear, with a factor on each input channel moved into its weight."""
        if (factors := self.executor.smoothing(quantizer, self.observers)) is None:
            return call
        self.executor.flush()
        x, weight, bias = call.positional()
        # Readers that get one tensor keep one set of codes for backward. A recomputed segment must share nothing.
        shares = self.shares_smoothed and not checkpointed and torch.is_grad_enabled()
        last = self.last_smoothed if shares else None
        if last is not None and last[0] is x and last[1] == (quantizer.row, version(x)):
            smoothed = last[2]
        else:
            smoothed = x * factors.reciprocal().to(x.dtype)
            self.last_smoothed = (x, (quantizer.row, version(x)), smoothed) if shares else None
        return Call(call.function, call.op, (smoothed, weight * factors.to(weight.dtype), bias), {})

    def _check_extra_call(self, group: CallGroup) -> None:
        """Refuse more calls than planned, unless they cannot have shifted a site, as in decoding or a loss."""
        if group.sites[-1] is not None and (not self.past_weights or group.op.weighted):
            raise _mismatch(group.module, f"makes more {group.op.name} calls than the {len(group.sites)} that it made")

    def _release(self, tensors: Any) -> None:
        """Finish these tensors for a hook, which may keep them."""
        self.executor.flush()
        self.executor.expose(tensors, False)
        for x in tensors:
            self.guard.allow(x)

    def _is_checkpointed(self) -> bool:
        """Return whether this code may recompute in backward. If so, make it resume at this place in the plan."""
        grad = torch.is_grad_enabled()
        if grad and foreign_hooks() is None:
            return False
        enclosing = enclosing_checkpoints()
        for checkpoint in enclosing:
            if not any(checkpoint.owner is known for known in self.checkpoints):
                self.checkpoints.append(checkpoint.owner)
                place = (self.path, self.counts.copy(), self.past_weights)
                start = partial(ForwardPass, self.owner, self.plan, self.observers, self.executor.for_recompute())
                checkpoint.wrap_recompute(partial(partial, _recompute, start, place))
        return bool(enclosing) or not grad

    def check_counts(self, whole: bool) -> None:
        """Refuse a group that stopped part of the way.

        One that was skipped altogether shifts nothing, except under the compiler, where it may have run unseen.
        """
        for group, count in zip(self.plan.groups, self.counts, strict=True):
            unfinished = count < group.required and (count > 0 or group.module in self.entered)
            if unfinished and self.is_strict and (whole or any(site and site.inputs for site in group.sites)):
                raise _mismatch(
                    group.module, f"makes {count} of the {len(group.sites)} {group.op.name} calls that it made"
                )


def show_to_hooks(structure: Any) -> None:
    """Release tensors to hooks. This goes through the torch function protocol, inside which nothing is intercepted."""
    tensors = tuple(tensors_in(structure))
    if tensors and is_intercepting():
        torch.overrides.handle_torch_function(show_to_hooks, tensors, *tensors)


def _recompute(start: Callable[[], ForwardPass], place: Any, segment: Callable[..., Any], *args: Any) -> Any:
    again = start()
    again.path, counts, again.past_weights = place
    again.counts, again.shares_smoothed = counts.copy(), False
    return again.run(segment, *args)


def adapt_to_sharding(model: nn.Module) -> Peers | None:
    """If FSDP2 runs the model, hide its hooks, whose calls would count as the model's, and return its peers."""
    if torch.compiler.is_compiling():
        if is_sharded(model):
            _run_eagerly()
        return None
    sharded = sharded_modules(model) if distributed.is_job() else []
    for module in sharded:
        wrap_sharding_hooks(module, partial(partial, _run_hidden))
    return fsdp_peers(sharded)


@breaks_graph
def _run_eagerly() -> None:
    """Break the graph, which could not find the peers. A prepared model then runs eagerly, and says so."""


def _run_hidden(hook: Callable[..., Any], module: nn.Module, *arguments: Any) -> Any:
    show_to_hooks(arguments)
    with unintercepted():
        return hook(module, *arguments)


def _mismatch(module: str, what: str) -> PlanError:
    return PlanError(
        f"Module {module or '(model)'!r} {what} on the example inputs in eval mode, so its quantizers cannot be "
        "placed. Prepare with inputs that take the same path, move the varying code into a module of its own, or keep "
        f"this one in float with overrides={{{module!r}: None}}."
    )
