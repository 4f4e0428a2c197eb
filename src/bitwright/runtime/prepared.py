"""`Runtime`: all that `prepare` adds to a model, and what happens around each of its forwards."""

import copy
import math
import threading
import warnings
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import astuple, fields, replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ..cuda_graphs import HostBoundHint, Replayer
from ..errors import ArgumentError, BitwrightError, BitwrightWarning, PlanError
from ..graph.inputs import CallForm, Inputs
from ..graph.intercept import Forward, attach, detach, our_forward, owner_of
from ..graph.nodes import graph_as_data, graph_from_data
from ..graph.sharing import is_called_by_another_model, shared_modules, unshared
from ..graph.ultralytics_models import is_from_ultralytics
from ..plan.annotation import modules_by_path
from ..plan.builder import build_plan
from ..plan.plan import Plan
from ..plan.settings import Settings
from ..torch_internals import (
    DropoutBase,
    compiled_original,
    in_backward,
    in_function_transform,
    is_exporting,
    is_jit_tracing,
    outside_tracing,
    pickled_by_name,
    run_while_tracing,
    tree_map_only,
)
from ..torch_internals.parallel import Peers, sharded_modules
from .edits import ADDED, Edits, Snapshot
from .executors import NO_CALLBACKS, Callbacks, Executor, Reference, Step, channel_factors
from .forward import ForwardPass, adapt_to_sharding
from .fused import Fused, FusedState
from .migration import carry_pickled_ranges
from .observers import DATA_PARALLEL, TRACED, Observers, StepQParams, has_data

NNIEQAT_HOOKS = "_nnieqat_hooks"  # the attribute in which that package notes its hooks
PICKLE_VERSION = 2

_runtimes: "weakref.WeakSet[Runtime]" = weakref.WeakSet()
_unplanned: "weakref.WeakSet[Runtime]" = weakref.WeakSet()  # unpickled, and not used since
_planning = threading.RLock()


class Mode(NamedTuple):
    """How one forward runs."""

    enabled: bool
    executor: Any  # in place of the usual one, or None
    whole: bool  # whether the model itself was called, and not a part of it
    live: bool
    learns: bool  # whether the ranges move
    recomputes: bool
    from_batch: bool
    collects_ends: bool


class Runtime:
    """A prepared model's settings, plan and observers. It picks the executor for each forward."""

    plan: Plan
    fused: FusedState | None

    def __init__(self, modules: dict[str, Any], settings: Settings, form: CallForm, observers: Observers) -> None:
        self.modules = modules  # by path, those that the plan was made for, or their equals
        self.settings, self.form, self.observers = settings, form, observers
        self.teacher: tuple[dict[str, Tensor], str] | None = None  # set by `finetune`
        self.pickled_trace: Any = None  # from `graph_as_data`, until an unpickled model has its plan
        self.old_plan: Any = None  # from a pickle of version 1, which holds no trace
        self._reset()

    def _reset(self) -> None:
        self.enabled = True
        self.executor: Executor | None = None  # runs the forward in place of the usual one
        self.ends: list[Tensor] | None = None
        self.last_qparams: StepQParams | None = None
        self.snapshot: Snapshot | None = None  # of the model when the plan was last known to fit it
        self.added: dict[int, str] = {}  # as in `Edits`
        self.fits = True  # what the compiler is told of edits
        self.replayer: Replayer | None = None
        self.hint, self.training_steps = HostBoundHint(), 0
        self.retired = False  # set once the model has another runtime, or none
        _runtimes.add(self)

    def bind(self, plan: Plan) -> None:
        self.plan, self.fused = plan, None
        self.replayer = self.replayer and Replayer(self.replayer.model, self.replayer.is_quiet)
        # A learned scale's gradient needs the unrounded values, which the fused executor does not keep.
        if self.settings.fuse and plan.schedule is not None and self.settings.ranges != "learned":
            self.fused = FusedState(plan, plan.schedule, self.modules)
        self.observers.settings = replace(self.observers.settings, knows_transformers=self.settings.knows_transformers)
        self.after_dropout = [each for each in plan.quantizers if each.dropouts]
        self.observers.bind(plan, {} if self.fused is None else self.fused.constants)

    @property
    def device(self) -> torch.device:
        return self.observers.min_max.device

    # One forward.

    def run_outermost(self, module: nn.Module, path: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        whole, compiling = not path, torch.compiler.is_compiling()
        if (
            self.retired
            or path.startswith(ADDED)
            or (not whole and not compiling and is_called_by_another_model(module, self))
        ):
            return forward(module, *args, **kwargs)
        self._check_call(module, path, args)
        observers = self.observers
        if (peers := adapt_to_sharding(module)) is not None:
            observers.follow_buffer()
            if observers.stretch is not None:
                raise PlanError('Learned ranges cannot be sharded. Use DDP, or prepare with ranges="average".')
        mode = self._mode(module.training, whole)
        run = partial(self._run_forward, module, path, forward, mode)
        if not compiling and (replayer := self._replayer_for(mode, peers is not None)) is not None:
            variant = mode._replace(executor=mode.executor is not None)
            carried, replays = (observers.min_max, observers.filled), replayer.replays
            result, ends, observed = replayer.run(run, (args, kwargs), self.device, variant, carried)
            if observed is not None and replayer.replays > replays:
                # A forward without gradients may be a checkpoint's, which recomputes with the same qparams.
                self.last_qparams = None if torch.is_grad_enabled() else self._step_qparams(mode).for_recompute()
        else:
            result, ends, observed = run(args, kwargs)
        if self.ends is not None:
            self.ends += ends
        if observed is not None:
            if not observers.has_ranges():
                observed = observed * (observed[0].any() | has_data((args, kwargs), observed.device))
            if compiling:
                observers.update(observed, peers)
            else:
                self._end_training_step(observed, peers, whole)
        return result

    def _mode(self, training: bool, whole: bool) -> Mode:
        observers = self.observers
        # Checkpointing other than torch's own recomputes a module from inside backward.
        recomputes = not torch.compiler.is_compiling() and in_backward()
        learns = training and not observers.frozen and not recomputes
        from_batch = False
        if self.enabled and self.executor is None:
            # A training step stays fused, and never waits for the device, even if some quantizer has no range.
            stays_fused = whole and training and not observers.lacks_ranges()
            from_batch = not (observers.has_ranges() and (stays_fused or observers.has_all_ranges()))
        live = self.settings.batchnorm == "live" and not observers.frozen
        return Mode(self.enabled, self.executor, whole, live, learns, recomputes, from_batch, self.ends is not None)

    def _run_forward(
        self, module: nn.Module, path: str, forward: Forward, mode: Mode, args: Any, kwargs: Any
    ) -> tuple[Any, list[Tensor], Tensor | None]:
        """Return the model's result, the last layers' if they are collected, and the amax if the ranges learn."""
        qparams, whole, rounds = None, mode.whole, mode.enabled or mode.executor is not None
        if mode.executor is not None:
            executor = mode.executor
        elif not mode.enabled:
            executor = Executor(mode.live)
        elif mode.recomputes and self.last_qparams is not None:
            executor = Reference(Step(self.plan, self.modules, self.last_qparams, mode.live, whole)).for_recompute()
        else:
            qparams = self._step_qparams(mode)
            step, constants = Step(self.plan, self.modules, qparams, mode.live, whole), self.observers.constants
            executor = Reference(step) if self.fused is None else Fused(step, self.fused, constants, module.training)

        forward_pass = ForwardPass(self, self.plan, self.observers, executor)
        forward_pass.expects_all = rounds and whole and not module.training
        forward_pass.shares_smoothed &= not mode.recomputes
        forward_pass.ends = [] if mode.collects_ends else None
        forward_pass.is_strict, forward_pass.added = rounds, self.added
        if rounds and whole and self.plan.scaled_inputs:
            args, kwargs = self._quantize_scaled_inputs(executor, args, kwargs)
        result = forward_pass.run(forward_pass.run_module, module, path, forward, args, kwargs)
        executor.finish()
        forward_pass.check_counts(whole)
        executor.guard.check_survivors(result)
        observed = qparams.observed_without_dropout() if mode.learns and qparams is not None else None
        if mode.collects_ends and torch.is_grad_enabled():  # any loss is taken from the ends
            result = tree_map_only(Tensor, Tensor.detach, result)
        return result, forward_pass.ends or [], observed

    def _replayer_for(self, mode: Mode, is_sharded: bool) -> Replayer | None:
        """Return what may replay this forward. Callbacks and missing ranges need Python, but only for a while."""
        if self.replayer is None and self.settings.cuda_graphs and mode.whole:
            self.replayer = Replayer(self.modules[""])
        executor = mode.executor
        is_measured = executor is not None and (type(executor) is not Executor or executor.callbacks != NO_CALLBACKS)
        if self.replayer is None or is_measured or mode.from_batch or mode.recomputes or is_exporting():
            return None
        if is_sharded or not mode.whole:
            self.replayer.explain("FSDP2 shards it" if is_sharded else "a part of it is called by itself")
            return None
        return self.replayer

    def _end_training_step(self, observed: Tensor, peers: Peers | None, whole: bool) -> None:
        could_replay = observed.is_cuda and whole and peers is None and self.replayer is None
        with self.hint.after_forward(self.device) if could_replay else nullcontext():
            self.observers.update(observed, peers)
        self.training_steps += 1
        self.observers.check_learning(self.training_steps)

    def _check_call(self, module: nn.Module, path: str, args: Inputs) -> None:
        """Make sure that there is a plan, that it fits the model, and that this call can follow it."""
        if torch.compiler.is_dynamo_compiling():
            _check_all_models()
            if not self.fits:
                raise PlanError("The model was edited after prepare(). Run it uncompiled to see how.")
            return
        if _unplanned:
            self.ensure_plan()
        if self.enabled and self.executor is None and (is_jit_tracing() or (args and isinstance(args[0], Proxy))):
            raise ArgumentError(TRACED)
        if (self.enabled or self.executor is not None) and in_function_transform():
            raise ArgumentError(
                "torch.func and vmap cannot transform rounding. Use a loop and autograd, or float_mode()."
            )
        if not torch.compiler.is_exporting():  # which takes back what is set on modules
            self.follow_edits(module, path)

    def _step_qparams(self, mode: Mode) -> StepQParams:
        qparams = StepQParams(self.plan, self.observers, mode.learns, mode.from_batch, self._dropout_factors())
        if not torch.compiler.is_compiling():
            if mode.learns:
                if not mode.whole and self.last_qparams is not None:  # one checkpoint can hold calls of several parts
                    qparams.norm_factors = self.last_qparams.norm_factors
                self.last_qparams = qparams.for_recompute()
            elif not self.observers.has_ranges():
                message = "The model has no ranges yet, so each batch uses its own. Call bitwright.calibrate() first."
                warnings.warn(message, BitwrightWarning, stacklevel=1)
            elif self.observers.lacks_ranges():
                message = (
                    "Some tensors have no range yet, so each batch uses its own. Call bitwright.calibrate() again."
                )
                warnings.warn(message, BitwrightWarning, stacklevel=1)
        return qparams

    def _dropout_factors(self) -> list[tuple[int, float]]:
        """Return how much dropout now enlarges each tensor. The range is the chip's, and must not grow with it."""
        found = []
        for quantizer in self.after_dropout:
            active = [(self.modules[path], p) for path, p in quantizer.dropouts if self.modules[path].training]
            shares = [
                each.p if isinstance(each, DropoutBase) else p for each, p in active if type(each) is not nn.Identity
            ]
            if (factor := math.prod([1 / (1 - p) for p in shares if p < 1])) != 1:
                found.append((quantizer.row, factor))
        return found

    def _quantize_scaled_inputs(self, executor: Executor, args: Inputs, kwargs: Any) -> tuple[Inputs, Any]:
        scaled, numbers = {each.argument: each for each in self.plan.scaled_inputs}, count()

        def quantize(x: Tensor) -> Tensor:
            if (each := scaled.get(next(numbers))) is None:
                return x
            factors = channel_factors(each.factors, x)
            return executor.quantize(x / factors, each.quantizer) * factors

        given = {key: tree_map_only(Tensor, quantize, each) for key, each in self.form.in_order(args, kwargs).items()}
        return tuple(given[place] for place in range(len(args))), {name: given[name] for name in kwargs}

    def change_plan(self, settings: Settings, plan: Plan) -> None:
        """Go on with another plan of the same graph, and no ranges."""
        with torch.inference_mode(False):
            self.settings, self.last_qparams = settings, None
            self.observers.resize([each.name for each in plan.quantizers])
            self.bind(plan)

    # Edits to the model.

    def follow_edits(self, module: nn.Module, path: str) -> None:
        """Take in the modules that equal ones have replaced. Raise for any other edit to this part of the model."""
        if self.snapshot is not None and self.snapshot.holds():
            return
        if "" not in self.modules:  # a pickle of version 1 names only the layers
            if path:
                return
            self.modules = modules_by_path(module) | self.modules
        with _planning, torch.inference_mode(False):
            try:
                self._adopt(Edits(self.plan, self.modules, self.snapshot))
            except PlanError:
                if not path:
                    raise
                Edits(self.plan, self.modules, self.snapshot, path)

    def _adopt(self, edits: Edits) -> None:
        model, changed = self.modules[""], dict(edits.bare)
        if edits.swaps:
            with unshared(model, shared_modules(model, edits.swaps.values(), self, self.modules.values())) as twins:
                changed |= {path: twins.get(each, each) for path, each in edits.swaps.items()}
            gone = {self.modules[path] for path in edits.swaps}
            self.modules.update(changed)
            detach(each for each in gone - set(model.modules()) if owner_of(each) is self)
            self.observers.join(model, gone)
            self.bind(self.plan)
        attach(reversed(changed.items()), self)  # of a module's paths, the first counts
        attach(edits.new_functions.items(), self)
        self.added, self.snapshot = edits.added, Snapshot(model, self.snapshot)

    # Other ways to run the model, for the length of a block.

    @contextmanager
    def _setting(self, name: str, value: Any) -> Iterator[Any]:
        before = getattr(self, name)
        setattr(self, name, value)
        try:
            yield value
        finally:
            setattr(self, name, before)

    def quantization(self, enabled: bool) -> Any:
        """Return a context that switches rounding on or off."""
        return self._setting("enabled", enabled)

    def using(self, executor: Executor) -> Any:
        """Return a context in which this executor runs the forwards."""
        return self._setting("executor", executor)

    def measuring(self, callbacks: Callbacks = NO_CALLBACKS, qparams: StepQParams | None = None) -> Any:
        """Return a context in which forwards show their tensors to callbacks: in float, or rounded with `qparams`."""
        if qparams is None:
            return self.using(Executor(callbacks=callbacks))
        return self.using(Reference(Step(self.plan, self.modules, qparams, live=False, whole=True), callbacks))

    def replaying(self, model: nn.Module) -> Any:
        """Return a context in which forwards are replayed wherever that is safe, whatever `prepare` was told."""
        return self._setting("replayer", Replayer(model, is_quiet=True))

    def collecting_ends(self) -> Any:
        """Return a context whose list receives the results of the last layers, whatever the model makes of them."""
        return self._setting("ends", [])

    def eval_qparams(self) -> StepQParams:
        """Return the qparams that an eval forward would round with now."""
        return StepQParams(self.plan, self.observers, observes=False, from_batch=not self.observers.has_all_ranges())

    # Copies share the plan. Pickles hold the trace in its place, and plan from that at their first use.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        kept = {name: each for name, each in vars(self).items() if name not in _NOT_COPIED}
        twin._reset()
        vars(twin).update(copy.deepcopy(kept, memo))
        if self in _unplanned:
            _unplanned.add(twin)
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = {name: getattr(self, name) for name in _PICKLED}
        if self not in _unplanned and self.plan.graph is not None:
            state["pickled_trace"] = graph_as_data(self.plan.graph)
        settings = {each.name: getattr(self.settings, each.name) for each in fields(Settings)}
        return new_runtime, (), {"version": PICKLE_VERSION, "settings": settings, "form": astuple(self.form), **state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take the state in. The model around this object is not whole yet, so nothing may look into it."""
        if state["version"] > PICKLE_VERSION:
            raise PlanError(f"The model was pickled in format {state['version']}. Upgrade bitwright to load it.")
        settings = Settings(**{"knows_transformers": False, **state["settings"]})
        vars(self).update({name: state[name] for name in _PICKLED}, settings=settings)
        self.form = CallForm(*state.get("form") or [state["arity"]])
        self._reset()
        _unplanned.add(self)

    def ensure_plan(self) -> None:
        """Plan an unpickled model. This does not run it."""
        if self in _unplanned:
            with _planning, outside_tracing(), torch.inference_mode(False):
                if self in _unplanned:  # another thread may have done it meanwhile
                    self.bind(self._unpickled_plan())
                    if not torch.compiler.is_exporting():  # which takes back what its trace has set on modules
                        self.pickled_trace = None
                        _unplanned.discard(self)

    def _unpickled_plan(self) -> Plan:
        if self.old_plan is not None:
            plan, self.modules = self.old_plan.migrated()
        else:
            graph = graph_from_data(self.pickled_trace)
            plan = build_plan(graph, self.modules, self.settings)
            carry_pickled_ranges(self, graph, plan)
        if (names := [each.name for each in plan.quantizers]) != self.observers.names:
            raise PlanError(
                f"{self.settings.target!r} now places other quantizers than when this model was pickled, as at "
                f"{sorted(set(names) ^ set(self.observers.names))[:3]}. Load it with the target's code of that time."
            )
        return plan


_PICKLED = ("modules", "observers", "teacher", "pickled_trace", "old_plan")
_NOT_COPIED = ("executor", "ends", "last_qparams", "snapshot", "added", "replayer")


@pickled_by_name
def new_runtime() -> Runtime:
    return object.__new__(Runtime)


@run_while_tracing
def _check_all_models() -> None:
    """Plan and follow edits for real while the compiler traces. It cannot say for which model, so this does all."""
    for runtime in list(_runtimes):
        if "modules" not in vars(runtime) or runtime.retired:
            continue
        try:
            runtime.ensure_plan()
            if "" in runtime.modules:
                runtime.follow_edits(runtime.modules[""], "")
            runtime.fits = True
        except BitwrightError:  # that model raises it again when it runs
            runtime.fits = False


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside DistributedDataParallel, DataParallel, `torch.compile` or Ultralytics' `YOLO`."""
    while True:
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise ArgumentError(DATA_PARALLEL)
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (original := compiled_original(model)) is not None:
            model = original
        elif is_from_ultralytics(model, "Model"):  # whose own call is a whole prediction
            model = model.get_submodule("model")
        else:
            return model


def find_runtime(model: nn.Module, checks_edits: bool = True) -> Runtime | None:
    ours = our_forward(model := unwrapped(model))
    owner, _, path, _ = (None, None, "", None) if ours is None else ours.args
    if ours is None and "forward" in getattr(model, "__dict__", ()):  # a wrapper hides it
        owners = (owner_of(each) for each in model.modules())
        owner = next((each for each in owners if isinstance(each, Runtime) and each.modules.get("") is model), None)
    if not isinstance(owner, Runtime) or owner.retired:
        return None
    owner.ensure_plan()
    if checks_edits and not path.startswith(ADDED):
        owner.follow_edits(model, path)
    return owner


def runtime_of(model: nn.Module) -> Runtime:
    runtime = find_runtime(model)
    if runtime is None:
        raise ArgumentError("The model is not prepared. Call bitwright.prepare(model, example_inputs) first.")
    return runtime


def require_plain(model: nn.Module, verb: str) -> None:
    """Refuse a model whose weights or graph cannot be read as they are."""
    if not isinstance(model, nn.Module):
        return  # `trace` says what is wrong
    if sharded_modules(model):
        raise ArgumentError(
            f"{verb} needs whole weights, and this model is sharded. Call it before fully_shard, or on an unsharded "
            "copy that has loaded the full state_dict."
        )
    if any(NNIEQAT_HOOKS in vars(module) for module in model.modules()):
        raise ArgumentError(
            f"{verb} cannot see through nnieqat's hooks. Build the model anew, without them, and give it the weights "
            "with nnieqat.load_checkpoint(new, model.state_dict())."
        )
