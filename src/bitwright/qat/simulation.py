"""A prepared model's plan and state, and what happens around each of its forwards."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.intercept import Forward, attach, owner_of
from ..errors import ArgumentError, BitwrightWarning, PlanError
from ..torch_internals import compiled_original, in_backward
from .agreement import agreed
from .executors import Context, Executor, Reference, channel_factors
from .following import Policy
from .forward_pass import ForwardPass
from .fused.chains import Chaining
from .fused.coding import Coding, every_code
from .fused.tables import group_rows
from .fused.weights import WeightLayout
from .origin import Origin
from .plan import Plan
from .ranges import DATA_PARALLEL, RANGES, Ranges, has_data
from .sharding import adapt_to_sharding
from .windows import Windows


class Simulation:
    def __init__(self, plan: Plan, device: torch.device, fuse: bool, policy: Policy) -> None:
        self.plan, self.ranges = plan, Ranges(plan.quantizers, device, policy)
        self.weight_layout = None
        # A learned scale's gradient needs the unrounded values, which the fused path does not keep.
        if fuse and plan.fused_format is not None and policy != "learned":
            self.weight_layout = WeightLayout(plan)
            constants = {f"table_rows{index}": group_rows(group) for index, group in enumerate(plan.table_groups)}
            constants.update(
                self.weight_layout.constants, every_code=every_code(len(plan.quantizers), plan.fused_format)
            )
            self.ranges.constants.update({name: each.to(device) for name, each in constants.items()})
        self.enabled = True
        self.rehearsed: set[bool] = set()  # the values of `training` that have had a rehearsal
        self.probe: Executor | None = None  # runs the forward in place of the usual executor, to measure it
        self.ends: list[Tensor] | None = None
        self.origin: Origin | None = None  # set by `finetune`
        self.last_windows: Windows | None = None

    def install(self, model: nn.Module) -> None:
        attach(model, self)
        # A container's children are its data: one more would change len(model) and model[-1].
        containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict, torch.jit.ScriptModule)
        next(module for module in model.modules() if not isinstance(module, containers)).add_module(RANGES, self.ranges)
        for module in model.modules():
            if isinstance(module, torch.fx.GraphModule):
                vars(module)["__deepcopy__"] = partial(_copy_graph_module, module)

    @contextmanager
    def switched(self, enabled: bool) -> Iterator[None]:
        before, self.enabled = self.enabled, enabled
        try:
            yield
        finally:
            self.enabled = before

    @contextmanager
    def probing(self, executor: Executor) -> Iterator[None]:
        """Inside, `executor` runs the forwards."""
        before, self.probe = self.probe, executor
        try:
            yield
        finally:
            self.probe = before

    @contextmanager
    def collecting_ends(self) -> Iterator[list[Tensor]]:
        """Gives a list that receives the results of the network's last layers, whatever the model makes of them."""
        self.ends = []
        try:
            yield self.ends
        finally:
            self.ends = None

    def fixed_context(self) -> Context:
        """For an executor that rounds as in eval mode, with the present ranges."""
        windows = Windows(self.plan, self.ranges, measure=False, fills=not self.ranges.complete(), drops=False)
        return Context(windows, live=False, whole=True)

    def run_outermost(self, module: nn.Module, path: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        live, whole, windows = self.plan.live_batchnorm and not self.ranges.frozen, not path, None
        # Checkpointing other than torch's own replays a module from inside backward.
        replays = not torch.compiler.is_compiling() and in_backward()
        learns = module.training and not self.ranges.frozen and not replays
        if (peers := adapt_to_sharding(module)) is not None:
            self._suit_sharding()
        executor: Executor
        if self.probe is not None:
            executor = self.probe
        elif not self.enabled:
            executor = Executor(live)
        elif replays and self.last_windows is not None:
            executor = Reference(Context(self.last_windows, live, whole)).replaying()
        else:
            windows = self._windows(learns, whole, module.training)
            executor = self._quantizing(Context(windows, live, whole), module.training)

        run = ForwardPass(self, self.plan, executor)
        run.expects_all, run.ends = whole and not module.training, self.ends
        if whole and self.plan.gains:
            args = self._apply_gains(executor, args)
        result = run.run(run.run_module, module, path, forward, args, kwargs)
        executor.finish()
        run.check_counts(whole)
        executor.guard.check_survivors(result)
        if isinstance(executor, Chaining) and executor.rehearsal:
            self.rehearsed.add(module.training)
        if learns and windows is not None and (seen := windows.measured()) is not None:
            known = self.ranges.known()
            if not known:
                seen = seen * (seen[0].any() | has_data((args, kwargs), seen.device))
            (self.ranges.follow if known else self.ranges.start)(agreed(seen, self.ranges.waiting, peers, known))
        return result

    def _suit_sharding(self) -> None:
        self.ranges.gather_on_device()
        if self.ranges.stretch is not None:
            raise PlanError('Learned ranges cannot be sharded. Use DDP, or prepare with ranges="average".')

    def _quantizing(self, context: Context, training: bool) -> Executor:
        fmt = self.plan.fused_format
        if self.weight_layout is None or fmt is None:
            return Reference(context)
        if context.windows.from_data or not context.whole:  # chains need their windows ahead, and the whole plan
            return Coding(context, fmt, self.ranges.constants)
        rehearsal = not torch.compiler.is_compiling() and torch.is_grad_enabled() and training not in self.rehearsed
        return Chaining(context, fmt, self.ranges.constants, self.weight_layout, rehearsal)

    def _windows(self, learns: bool, whole: bool, training: bool) -> Windows:
        # A training step stays fused, and never waits for the device, even if some quantizer has no range.
        known, is_step = self.ranges.known(), whole and training
        windows = Windows(self.plan, self.ranges, learns, fills=not (known and (is_step or self.ranges.complete())))
        if not torch.compiler.is_compiling():
            if learns:
                if not whole and self.last_windows is not None:  # one checkpoint can hold calls of several parts
                    windows.live_scales = self.last_windows.live_scales
                self.last_windows = windows.replaying()
            elif not known:
                message = "The model has no ranges yet, so each batch uses its own. Call bitwright.calibrate() first."
                warnings.warn(message, BitwrightWarning, stacklevel=1)
        return windows

    def _apply_gains(self, executor: Executor, args: tuple[Any, ...]) -> tuple[Any, ...]:
        changed = list(args)
        for gain in self.plan.gains:
            if gain.argument >= len(args):
                raise PlanError("A model prepared with preprocess= takes its images as positional arguments.")
            factors = channel_factors(gain.factors, args[gain.argument])
            changed[gain.argument] = executor.rounded(args[gain.argument] / factors, gain.quantizer) * factors
        return tuple(changed)


def _copy_graph_module(module: torch.fx.GraphModule, memo: dict[int, Any]) -> nn.Module:
    """Its own way of copying keeps only what its graph names, so the copy would be only partly prepared."""
    twin = type(module).__deepcopy__(module, memo)
    vars(twin).update(
        forward=copy.deepcopy(vars(module)["forward"], memo), __deepcopy__=partial(_copy_graph_module, twin)
    )
    if hasattr(module, RANGES):
        twin.add_module(RANGES, copy.deepcopy(getattr(module, RANGES), memo))
    return twin


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, DataParallel or `torch.compile`."""
    while True:
        if isinstance(model, nn.DataParallel) and len(model.device_ids) > 1:
            raise ArgumentError(DATA_PARALLEL)
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif (original := compiled_original(model)) is not None:
            model = original
        else:
            return model


def simulation_of(model: nn.Module) -> Simulation | None:
    owner = owner_of(unwrapped(model))
    return owner if isinstance(owner, Simulation) else None


def required_simulation(model: nn.Module) -> Simulation:
    simulation = simulation_of(model)
    if simulation is None:
        raise ArgumentError("The model is not prepared. Call bitwright.prepare(model, example_inputs) first.")
    return simulation
