"""The activation ranges: their state, update rule and all-reduce, and the qparams of one step.

A forward uses the ranges from before it, and they move only when it ends. So a tensor is measured and rounded in one
pass, and a checkpointed segment recomputes exactly. An `amax` tensor has a row (-min, max) for each quantizer, so that
one maximum merges two measurements.
"""

import copy
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import distributed
from ..errors import ArgumentError, BitwrightWarning, CheckpointError, PlanError
from ..formats.base import qparams_from_amax
from ..formats.fake_quant import round_with_gradient
from ..graph.inputs import tensors_in
from ..kernels.backends import opaque
from ..kernels.epilogue import observe
from ..plan.plan import Plan, Quantizer
from ..plan.settings import RangeRule, SavedSettings
from ..torch_internals import pickled_by_name
from ..torch_internals.parallel import Peers, ddp_peers

OBSERVERS = "bitwright"  # the attribute that holds them, and so a part of the state_dict keys
STATE_VERSION = 2
DATA_PARALLEL = (
    "nn.DataParallel cannot run a prepared model on several devices, because its replicas would call the original. "
    "Use DistributedDataParallel."
)
TRACED = (
    "A prepared model cannot be traced or scripted, because its rounding would be lost. Export it with "
    "bitwright.export_nnie() or export_onnx(). For a float graph, trace it inside bitwright.float_mode()."
)

# A batch can at most double a range, so that one outlier cannot wreck it. A range closes a share of the gap to each
# batch. Under "minmax" it goes up at once, and so stays near the recent maximum, which is what calibration measures.
MAX_GROWTH = 2.0
DECAY = 0.1
# An outlier can still set the first range. While that is so wide that most values round to zero, each batch halves it.
MAX_SLACK = 16.0

_LSQ_SUFFIX = ":stretch"  # ends the key of a learned scale
_SMOOTHING_SUFFIX = ":smoothing"
_MAX_LOG_SCALE = 30.0  # keeps its exponential finite and above zero
_IDLE_FORWARDS = 100  # after which learned scales that have not moved are warned of


class Observers(nn.Module):
    """One (min, max) row for each quantizer, in one tensor so that all are updated together.

    In a state_dict each row has its own key, so a checkpoint does not depend on the order of the rows.
    """

    min_max: Tensor
    filled: Tensor
    smoothing: Tensor | None

    def __init__(self, names: Sequence[str], device: torch.device, rule: RangeRule, settings: SavedSettings) -> None:
        super().__init__()
        self.names, self.rule, self.settings, self.frozen = list(names), rule, settings, False
        self._has_ranges = self._has_all_ranges = False
        self._lacks_ranges = False
        self.register_buffer("min_max", torch.zeros(len(names), 2, dtype=torch.float32, device=device), False)
        # 1 once there are ranges. A weight average takes "no range yet" for zero, and dividing by this undoes that.
        self.register_buffer("filled", self.min_max.new_zeros(()), False)
        # For each channel of the smoothed tensors, the octaves that have moved into the weights.
        self.register_buffer("smoothing", None, False)
        self.spans: dict[str, slice] = {}  # of each such tensor in that, by name
        # The LSQ scales, under the name that checkpoints know. Logarithms, so that no step can make one negative.
        self.stretch = nn.Parameter(self.min_max.new_zeros(len(names))) if rule == "learned" else None
        # These follow the model between devices, but are not buffers: weight averaging and DDP must skip them.
        self.constants: dict[str, Tensor] = {}
        self.pending = torch.zeros_like(self.min_max)  # what this rank has observed since the last all-reduce

    def bind(self, plan: Plan, constants: Mapping[str, Tensor]) -> None:
        """Take from the plan which ranges derive from which, and carry its other index tensors between devices."""
        ties = [(quantizer.row, row) for quantizer in plan.quantizers for row in quantizer.sources]
        constants = {**constants, "ties": torch.tensor(ties, dtype=torch.int64).reshape(-1, 2)}
        self.constants = {name: each.to(self.min_max.device) for name, each in constants.items()}
        widths = {each.name: each.smoothed_width for each in plan.quantizers if each.smoothed_width}
        ends = list(accumulate(widths.values(), initial=0))
        self.spans = {name: slice(*pair) for name, pair in zip(widths, pairwise(ends), strict=True)}
        if self.smoothing is None or len(self.smoothing) != ends[-1]:
            self.smoothing = self.min_max.new_zeros(ends[-1]) if widths else None

    def smoothing_factors(self, quantizer: Quantizer) -> Tensor:
        return (self.octaves(quantizer.name) / self.filled.where(self.filled > 0, 1.0)).round().exp2()

    def octaves(self, name: str) -> Tensor:
        """Return a smoothed tensor's part of `smoothing`, as a view."""
        assert self.smoothing is not None
        return self.smoothing[self.spans[name]]

    def resize(self, names: Sequence[str]) -> None:
        """Start anew with other rows. An optimizer keeps its Parameter."""
        self.names, self.min_max = list(names), self.min_max.new_zeros(len(names), 2)
        self.pending = torch.zeros_like(self.min_max)
        if self.stretch is not None:
            self.stretch.data, self.stretch.grad = self.min_max.new_zeros(len(names)), None

    def join(self, model: nn.Module, gone: Collection[nn.Module] = ()) -> None:
        """Become a child of the model's first module that is no container, and leave any that are `gone` from it."""
        for module in gone:
            if getattr(module, OBSERVERS, None) is self and module not in set(model.modules()):
                delattr(module, OBSERVERS)
        if self not in set(model.modules()):
            # A container's children are its data: one more would change len(model) and model[-1].
            containers = (nn.Sequential, nn.ModuleList, nn.ModuleDict, torch.jit.ScriptModule)
            next(each for each in model.modules() if not isinstance(each, containers)).add_module(OBSERVERS, self)

    def forward(self, x: Any) -> Any:
        return x  # for a container that calls all its children

    def extra_repr(self) -> str:
        return f"{len(self.names)} ranges" + (", frozen" if self.frozen else "")

    def has_ranges(self) -> bool:
        """Return whether real data has been observed. This waits for the device only until the answer is yes."""
        if not self._has_ranges and not torch.compiler.is_compiling():
            self._has_ranges = bool(self.min_max.any())
        return self._has_ranges

    def has_all_ranges(self) -> bool:
        """Return whether every quantizer has a range. Training gives none to an op that only eval mode runs."""
        if not self._has_all_ranges and not torch.compiler.is_compiling() and self.constants:
            self._has_all_ranges = bool(self.amax().any(1).all())
        return self._has_all_ranges

    def lacks_ranges(self) -> bool:
        """Return whether the ranges came from another plan, and some of this one's are still missing."""
        if self._lacks_ranges and self.has_all_ranges():
            self._lacks_ranges = False
        return self._lacks_ranges

    def amax(self, factors: Sequence[tuple[int, float]] = ()) -> Tensor:
        """Return the ranges in force, with some rows multiplied by a factor, and derived ones filled in."""
        amax = self._scaled().abs()
        for row, factor in factors:
            amax[row] *= factor
        return self.with_derived(amax)

    def with_derived(self, amax: Tensor) -> Tensor:
        """Replace each derived row of a table of magnitudes with the largest of its sources."""
        if not (ties := self.constants["ties"]).shape[0]:
            return amax
        rows = ties[:, :1].expand(-1, amax.shape[1])
        return amax.scatter_reduce(0, rows, amax[ties[:, 1]], "amax", include_self=False)

    def reset(self, amax: Tensor) -> None:
        """Replace the ranges with a measurement."""
        self._store(amax)
        self.filled.copy_(amax.any())
        self.pending.zero_()
        self._refresh()

    def clear(self) -> None:
        """Forget the ranges."""
        if self.smoothing is not None:
            self.smoothing.zero_()
        self.reset(torch.zeros_like(self.min_max))

    def take_ranges(self, other: "Observers", rows: Mapping[int, int]) -> None:
        """Start from another plan's ranges. `rows` maps the rows here to those there."""
        if other.min_max.is_meta or not other.has_ranges():
            return
        amax = torch.zeros_like(self.min_max)
        amax[list(rows)] = other.amax()[list(rows.values())].to(amax.device)
        self.reset(amax)
        for name, old in ((self.names[row], other.names[rows[row]]) for row in rows if self.names[row] in self.spans):
            self.octaves(name).copy_(other.octaves(old) / other.filled)
        self._lacks_ranges = len(rows) < len(self.names)

    def update(self, observed: Tensor, peers: Peers | None) -> None:
        """End a training forward: all-reduce what it observed, and move the ranges toward that."""
        if not self.has_ranges():
            self.reset(self._all_reduce(observed, peers, may_defer=False))
            return
        self._store(moved_ranges(self._unbiased(), self._all_reduce(observed, peers, may_defer=True), self.rule))
        self._lacks_ranges = False  # what is still missing belongs to eval mode alone

    def check_learning(self, forwards: int) -> None:
        """Warn if that many training forwards have left the learned scales where they began."""
        scales = self.stretch
        if forwards == _IDLE_FORWARDS and scales is not None and scales.requires_grad and not scales.any():
            message = "The learned ranges have not moved. Make the optimizer after prepare(), so that it has them."
            warnings.warn(message, BitwrightWarning, stacklevel=1)

    def settle(self) -> None:
        """Make `min_max` hold the ranges as they are, if they come from a weight average."""
        self.min_max.copy_(self._unbiased())
        self._settle_smoothing()
        self.filled.copy_(self.min_max.any())

    def freeze(self) -> None:
        self._store(self._scaled().abs())
        self.clear_learned_scales()
        self.frozen = True

    def clear_learned_scales(self) -> None:
        if self.stretch is not None:
            self.stretch.detach().zero_()

    def _unbiased(self) -> Tensor:
        return self.min_max / self.filled.where(self.filled > 0, 1.0)

    def _scaled(self) -> Tensor:
        if self.stretch is None or self.frozen:
            return self._unbiased()
        return self._unbiased() * _factors(self.stretch.detach())

    def _settle_smoothing(self) -> None:
        if self.smoothing is not None:
            self.smoothing.div_(self.filled.where(self.filled > 0, 1.0))

    def _store(self, amax: Tensor) -> None:
        self._settle_smoothing()
        self.min_max.copy_(torch.stack([0.0 - amax[:, 0], amax[:, 1]], dim=1))
        self.filled.fill_(1)

    def _refresh(self) -> None:
        self._has_ranges, self._has_all_ranges, self._lacks_ranges = torch.compiler.is_compiling(), False, False
        self.has_ranges()
        self.has_all_ranges()

    def _all_reduce(self, observed: Tensor, peers: Peers | None, may_defer: bool) -> Tensor:
        if peers is not None:
            return _all_reduce(observed, self.pending, peers, may_defer)
        return all_reduce_under_ddp(observed, self.pending, may_defer) if distributed.is_job() else observed

    # The rest makes it behave as torch expects of a module.

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow the model to another device, but not to another type."""
        device = fn(self.min_max).device
        super()._apply(lambda x: x.to(device))
        self.follow_buffer()
        return self

    def follow_buffer(self) -> None:
        """Move the other tensors to the ranges' device. FSDP2 moves buffers without telling the module."""
        device = self.min_max.device
        if self.pending.device != device:
            self.pending = torch.zeros_like(self.min_max)
            self.constants = {name: each.to(device) for name, each in self.constants.items()}

    def __getattr__(self, name: str) -> Any:
        """Answer for each key of the state_dict, since distributed checkpoints look those up as attributes."""
        if name == "version":
            return STATE_VERSION
        if name.endswith(_SMOOTHING_SUFFIX) and (own := name.removesuffix(_SMOOTHING_SUFFIX)) in self.spans:
            return self.octaves(own)
        if ":" in name and (own := name.removesuffix(_LSQ_SUFFIX)) in self.names:
            return (self.min_max if own == name or self.stretch is None else self.stretch)[self.names.index(own)]
        return super().__getattr__(name)

    def __prepare_scriptable__(self) -> Self:
        raise ArgumentError(TRACED)

    def _replicate_for_data_parallel(self) -> Self:
        raise PlanError(DATA_PARALLEL)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state = self.names, self.rule, asdict(self.settings), self.min_max, self.stretch, self.frozen, self.training
        # The first forward may be traced, and could then not ask the device.
        known = not self.min_max.is_meta and self.has_ranges(), not self.min_max.is_meta and self.has_all_ranges()
        return load_observers, (*state, *known, self.filled, self._lacks_ranges, self.smoothing)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        device = self.min_max.device
        destination[f"{prefix}version"] = torch.tensor(STATE_VERSION, device=device)
        destination[f"{prefix}frozen"] = torch.tensor(int(self.frozen), device=device)
        destination[f"{prefix}filled"] = self.filled
        destination[f"{prefix}settings"] = self.settings.to_tensor().to(device)
        destination.update({prefix + name: row for name, row in zip(self.names, _rows(self.min_max), strict=True)})
        destination.update({prefix + name + _SMOOTHING_SUFFIX: _apart(self.octaves(name)) for name in self.spans})
        if self.stretch is not None:
            log_scales = self.stretch.detach()
            destination[f"{prefix}stretch"] = log_scales.clone()  # for code that looks parameters up by name
            destination.update(
                {prefix + name + _LSQ_SUFFIX: each for name, each in zip(self.names, _rows(log_scales), strict=True)}
            )

    def check_checkpoint(self, state_dict: Mapping[str, Any], prefix: str) -> SavedSettings | None:
        """Raise unless the keys under `prefix` can be loaded. Return their settings, which version 1 lacks."""
        stored = _under(prefix, state_dict)
        saved = saved_settings(stored)
        if any(stored[name].shape != (2,) for name in self.names if name in stored):
            raise CheckpointError(f"Each range under {prefix!r} must be a (low, high) pair. Save the checkpoint again.")
        paths = {
            name.rpartition(":")[0].rpartition(":")[0].replace("/", ".")
            for name in (*stored, *self.names)
            if not name.endswith(_SMOOTHING_SUFFIX)
        }
        if saved is not None and (differences := saved.differences(self.settings, paths)):
            raise CheckpointError(
                f"The checkpoint was made with other settings: {'; '.join(differences)}. The prepared model is "
                "unchanged. Prepare it as the checkpoint was; or to take only its weights, load it with "
                "strict=False before prepare()."
            )
        return saved

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        saved, stored = self.check_checkpoint(state_dict, prefix), _under(prefix, state_dict)
        if stored.pop("settings", None) is not None and saved is None:
            message = "The checkpoint's settings are damaged, so they were not checked. Make sure that they are these."
            warnings.warn(message, BitwrightWarning, stacklevel=1)
        stored.pop("stretch", None)
        filled = stored.pop("filled", None)
        if not stored:
            return  # a float checkpoint
        expected = dict.fromkeys(["version", "frozen", *self.names, *(name + _SMOOTHING_SUFFIX for name in self.spans)])
        missing_keys.extend(prefix + name for name in expected if name not in stored)
        unexpected_keys.extend(prefix + name for name in stored if name.removesuffix(_LSQ_SUFFIX) not in expected)
        rows = [stored.get(name, row) for name, row in zip(self.names, self.min_max, strict=True)]
        self.min_max.copy_(torch.stack([row.detach().to(self.min_max) for row in rows]))
        zero = self.min_max.new_zeros(())
        for name in filter(stored.__contains__, self.spans):  # a range holds only under its own smoothing
            octaves = stored.get(name + _SMOOTHING_SUFFIX, zero)
            if octaves.shape in ((), self.octaves(name).shape):
                self.octaves(name).copy_(octaves.detach())
            else:
                error_msgs.append(f"size mismatch for {prefix}{name}{_SMOOTHING_SUFFIX}")
        log_scales = torch.stack([stored.get(name + _LSQ_SUFFIX, zero).detach().to(zero) for name in self.names])
        if self.stretch is None:
            self.min_max *= 1 if stored.get("frozen") else _factors(log_scales)
        else:
            self.stretch.detach().copy_(log_scales)
        if saved is not None:  # what the checkpoint knows of the weights' input goes on with them
            preprocess, shape = self.settings.preprocess or saved.preprocess, saved.input_shape
            self.settings = replace(self.settings, preprocess=preprocess, input_shape=shape)
        self.frozen = bool(stored.get("frozen", self.frozen))
        self.filled.copy_(self.min_max.any() if filled is None else filled.detach())
        self.pending.zero_()
        self._refresh()


def range_names(keys: Iterable[str]) -> set[str]:
    """Return those of a checkpoint's observer keys that hold a range."""
    return {key for key in keys if ":" in key and not key.endswith((_LSQ_SUFFIX, _SMOOTHING_SUFFIX))}


def saved_settings(stored: Mapping[str, Tensor]) -> SavedSettings | None:
    """Read the settings among a checkpoint's observer keys. Return None for version 1, or if they are damaged."""
    if (version := round(float(stored.get("version", STATE_VERSION)))) > STATE_VERSION:
        raise CheckpointError(f"The ranges are in format {version}. Upgrade bitwright to load them.")
    return SavedSettings.from_tensor(stored["settings"]) if "settings" in stored else None


@pickled_by_name
def load_observers(
    names: list[str],
    rule: RangeRule,
    settings: dict[str, Any],
    min_max: Tensor,
    log_scales: nn.Parameter | None,
    frozen: bool,
    training: bool,
    has_ranges: bool,
    has_all_ranges: bool,
    filled: Tensor | None = None,
    lacks_ranges: bool = False,
    smoothing: Tensor | None = None,
) -> Observers:
    observers = Observers(names, min_max.device, rule, SavedSettings(**settings))
    observers.min_max, observers.stretch, observers.frozen = min_max, log_scales, frozen
    observers._has_ranges, observers._has_all_ranges = has_ranges, has_all_ranges
    observers.filled = observers.filled.fill_(has_ranges) if filled is None else filled
    observers._lacks_ranges, observers.smoothing = lacks_ranges, smoothing
    return observers.train(training)


def _under(prefix: str, state_dict: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)}


def _factors(log_scales: Tensor) -> Tensor:
    return log_scales.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()[:, None]


def _rows(x: Tensor) -> list[Tensor]:
    return list(map(_apart, x))


def _apart(x: Tensor) -> Tensor:
    """Return a dense view in the same memory, so that an average can be written into it.

    It has a storage of its own, since safetensors takes views of one storage for tied weights, and drops them.
    """
    if type(x) is not Tensor or x.is_meta:
        return x
    start = x.storage_offset() * x.element_size()
    return x.new_empty(0).set_(x.untyped_storage()[start : start + x.nbytes]).view(x.shape)


@opaque(fake=lambda min_max, observed, rule: torch.empty_like(min_max))
def moved_ranges(min_max: Tensor, observed: Tensor, rule: str) -> Tensor:
    """Return the amax after one batch. A row that observed only zeros stays, and an empty one takes the batch's."""
    amax = min_max.abs()
    ceiling = amax.amax(1, keepdim=True) * MAX_GROWTH
    if rule == "learned":
        return amax.where(ceiling > 0, observed)
    goal = torch.where(ceiling > 0, observed.minimum(ceiling), observed)
    peak = observed.amax(1, keepdim=True)
    moved = amax.lerp(goal, DECAY)
    if rule == "average":  # which would take long to reach a much wider range
        goal = goal.where(peak > ceiling, moved.minimum(goal))
    shrunk = moved.minimum((amax / MAX_GROWTH).maximum(peak * MAX_SLACK))
    return torch.where(peak > 0, goal.maximum(shrunk), amax)


def _all_reduce(observed: Tensor, pending: Tensor, peers: Peers, may_defer: bool) -> Tensor:
    """All-reduce this step's min and max. Under `no_sync`, accumulate them in `pending` and return zeros."""
    if peers.accumulates and may_defer:
        pending.clamp_(min=observed)
        return torch.zeros_like(observed)
    total = observed.maximum(pending)
    pending.zero_()
    return distributed.all_reduce(total, "MAX", peers.groups)


@opaque(fake=lambda observed, pending, may_defer: torch.empty_like(observed), mutates=("pending",))
def all_reduce_under_ddp(observed: Tensor, pending: Tensor, may_defer: bool) -> Tensor:
    """All-reduce if DDP is running the model. This is an op, so that a compiled model asks that at run time."""
    peers = ddp_peers()
    return observed.clone() if peers is None else _all_reduce(observed, pending, peers, may_defer)


def has_data(inputs: Any, device: torch.device) -> Tensor:
    """Return False for empty and all-zero inputs. Biases give later tensors a range even then, but not a useful one."""
    found = torch.zeros((), dtype=torch.bool, device=device)
    for x in tensors_in(inputs):
        found = found | x.any().to(device)
    return found


class StepQParams:
    """The qparams that one forward rounds with, and the amax that it observes."""

    def __init__(
        self,
        plan: Plan,
        observers: Observers,
        observes: bool,
        from_batch: bool,
        dropout_factors: Sequence[tuple[int, float]] = (),
    ) -> None:
        """With `from_batch`, a tensor that has no range yet uses its own. Dropout enlarges some rows by a factor."""
        amax = observers.amax(dropout_factors)
        self.by_format = [qparams_from_amax(fmt, amax) for fmt in plan.formats]  # each has a row for every quantizer
        self.from_batch, self.dropout_factors = from_batch, dropout_factors
        self.log_scales, self.is_frozen = observers.stretch, observers.frozen
        self.has_range = amax.any(1) if from_batch else None
        self.observed = torch.zeros_like(amax) if observes or from_batch else None
        # By site, the BatchNorm factors that checkpointed layers rounded with. Statistics move before they recompute.
        self.norm_factors: dict[int, Tensor] = {}

    def observed_without_dropout(self) -> Tensor | None:
        if self.observed is None or not self.dropout_factors:
            return self.observed
        observed = self.observed.clone()
        for row, factor in self.dropout_factors:
            observed[row] /= factor
        return observed

    def for_recompute(self) -> "StepQParams":
        """Return the same qparams, for a second run that observes nothing."""
        if self.from_batch:  # the segment can hold later calls of the model's parts, whose qparams are not in here
            return self
        twin = copy.copy(self)
        twin.observed = None
        return twin

    def of(self, quantizer: Quantizer) -> Tensor:
        return self.by_format[quantizer.format_index][quantizer.row : quantizer.row + 1]

    def observe(self, x: Tensor, quantizer: Quantizer) -> None:
        if self.observed is not None:
            observe(self.observed, quantizer.row, x)
            if self.has_range is not None:
                qparams, own = self.of(quantizer), qparams_from_amax(quantizer.format, self.observed[quantizer.row])
                qparams.copy_(qparams.where(self.has_range[quantizer.row], own))

    def round(self, x: Tensor, quantizer: Quantizer) -> Tensor:
        """Observe x and round it. The result has no gradient."""
        self.observe(x, quantizer)
        return quantizer.format.round(x.detach(), self.of(quantizer))

    def fake_quantize(self, x: Tensor, quantizer: Quantizer, observes: bool = True) -> Tensor:
        """Observe x and round it, with a straight-through gradient."""
        if observes:
            self.observe(x, quantizer)
        log_scale = None if self.log_scales is None or quantizer.sources else self.log_scales[quantizer.row]
        if log_scale is not None and self.is_frozen:
            log_scale = log_scale * 0  # it still takes part, since DDP waits for every parameter
        return round_with_gradient(x, quantizer.format, self.of(quantizer), log_scale)
