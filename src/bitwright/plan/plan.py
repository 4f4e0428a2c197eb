"""The frozen plan of a prepared model. It names modules by path and holds no weights, so copies of a model share it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

from ..formats import Format
from ..graph.nodes import CallKey, Graph
from ..graph.ops import Arguments, OpSpec
from .folding import Channels, Fold, FoldStep
from .target import Rewrite


@dataclass(frozen=True, eq=False)
class Quantizer:
    """One activation range. All the readers of a tensor share it."""

    row: int  # in the observers' table
    name: str  # after its first reader; it is part of a state_dict key, so it must not change
    format: Format
    format_index: int  # in `Plan.formats`
    sources: tuple[int, ...] = ()  # rows whose ranges together make this one, if it is shared or derived
    is_output: bool = False  # whether no layer comes after it
    dropouts: tuple[tuple[str, float], ...] = ()  # just before it: the module that makes the call, and its p
    factor: float = 1.0  # on the tensor, while it is rounded
    smoothed_width: int = (
        0  # the channels of a Linear's input, if calibration may move a factor on each into the weights
    )


@dataclass(frozen=True, eq=False)
class Weights:
    """How a layer's weights are folded and rounded."""

    format: Format
    channels: Channels
    shape: tuple[int, ...]
    fold: Fold
    input_scales: tuple[float, ...] | None  # preprocessing that is folded in: a factor on each input channel
    are_own: bool  # whether the weight and bias are the calling module's own parameters, and not computed


@dataclass(frozen=True, eq=False)
class Site:
    """One call that the plan changes."""

    index: int  # in `Plan.sites`
    call: CallKey
    label: str  # for people
    op: OpSpec
    arguments: Arguments  # the numbers, strings and flags among them
    inputs: tuple[tuple[int, Quantizer], ...] = ()  # position among the operands, and its quantizer
    rewrite: Rewrite | None = None
    inner: tuple[Quantizer, ...] = ()  # inside the rewrite
    weights: Weights | None = None
    folded_into: int | None = None  # for a BatchNorm or the like, the index of its layer's site
    output: Quantizer | None = None  # set if the chip rounds the result, and no reader does that for it
    # It runs on unrounded inputs, as a view that is written through must. Checkpoints still hold their ranges.
    only_observes: bool = False
    rounds_result: bool = False  # even where a reader does that for it
    is_part: bool = False  # of a composite call

    @property
    def module(self) -> str:
        return self.call.module

    @property
    def name(self) -> str:
        return site_name(self.call, self.op.name)

    @property
    def smoothed(self) -> Quantizer | None:
        return self.inputs[0][1] if self.inputs and self.inputs[0][1].smoothed_width else None

    def input_label(self, position: int) -> str:
        return self.label + (f", input {position}" if len(self.inputs) > 1 else "")


def site_name(call: CallKey, kind: str) -> str:
    """Return the start of a site's keys in a state_dict. Calls that were joined have another kind than their first."""
    return f"{call.module.replace('.', '/')}:{kind}{call.number}"


@dataclass(frozen=True, eq=False)
class ScaledInput:
    """An input whose channel factors no convolution can take in, and that version 0.1 rounded before it scaled it."""

    argument: int  # counts the tensors among the model's arguments
    factors: tuple[float, ...]
    quantizer: Quantizer


@dataclass(frozen=True, eq=False)
class CallGroup:
    """The calls of one kind that one module makes in a forward."""

    index: int
    module: str
    op: OpSpec
    sites: tuple[Site | None, ...]  # None for a call that stays as it is
    required: int  # how many must be made; those after the last weights may belong to eval mode alone
    cycles: bool  # whether they may be made any number of times, and take the sites in turn


class Link(IntEnum):
    """The parts of a fused chain, in order. Any of them may be missing."""

    JOIN = 0  # a concatenation, which is a chain by itself
    LAYER = 1
    NORM = 2
    SUM = 3
    ACTIVATION = 4


@dataclass(frozen=True, eq=False)
class Fusion:
    """How one site joins a fused chain."""

    link: Link
    next: int | None  # index of the next site, if that alone reads this one's result and can join its kernel
    output: Quantizer | None  # set if every reader rounds the result with this, so that the kernel can
    table: tuple[int, int] | None  # for a pointwise rewrite, its group in `Schedule.table_groups` and its row there
    weight_index: int | None  # its place in `Schedule.batched`


@dataclass(frozen=True, eq=False)
class Schedule:
    """What the fused executor does with the plan."""

    format_index: int  # of the one format whose tensors are kept as bytes
    fusions: tuple[Fusion | None, ...]  # by site
    table_groups: tuple[tuple[Site, ...], ...]  # pointwise rewrites that are the same function
    batched: tuple[Site, ...]  # the layers whose weights are rounded together


@dataclass(frozen=True, eq=False)
class Plan:
    """Where and how a model rounds. `builder.py` makes it, and nothing changes it."""

    graph: Graph | None  # None only in a model that was pickled before plans kept it
    sites: tuple[Site, ...]  # in the order that they run
    quantizers: tuple[Quantizer, ...]
    formats: tuple[Format, ...]  # those that the quantizers use
    scaled_inputs: tuple[ScaledInput, ...]
    ends: frozenset[int]  # the last sites before the outputs, where fine-tuning measures its loss
    schedule: Schedule | None  # None if no format has a fused kernel
    floats: tuple[tuple[str, str], ...]  # what stays float, and why
    notes: tuple[tuple[str, str], ...]  # what the chip runs in another form
    weighted_modules: frozenset[str]  # all that made a weighted call, planned or not
    embeddings: Mapping[str, Format]  # by path, the modules whose rows are rounded
    spelled_out: frozenset[str]  # the modules whose composite calls are planned as their parts

    # Indexes for the forward, which `make_plan` derives.
    groups: tuple[CallGroup, ...]
    groups_by_module: Mapping[str, Mapping[str, CallGroup]]  # then by kind
    single_calls: Mapping[str, CallGroup]  # by module, where its `forward` is known and need not run
    frozen_norms: Mapping[str, FoldStep]  # by path, modules of other classes that are only a folded batch_norm
    smoothed: Mapping[int, Quantizer]  # by the index of a site that reads one
    last_weighted: int
    readers: tuple[int, ...]  # by quantizer, how many inputs it rounds
    is_saved: tuple[bool, ...]  # by quantizer, whether a reader's backward needs the tensor

    def site_of(self, call: CallKey) -> Site | None:
        group = self.groups_by_module.get(call.module, {}).get(call.kind)
        return group.sites[call.number] if group is not None and call.number < len(group.sites) else None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


def make_plan(
    sites: Sequence[Site],
    quantizers: Sequence[Quantizer],
    call_counts: Mapping[tuple[str, str], int],
    known_modules: Iterable[str],
    **rest: Any,
) -> Plan:
    """Return a plan with its indexes. `known_modules` are those whose `forward` is in `MODULE_CALLS`."""
    last_weighted = max(site.index for site in sites if site.weights is not None)
    by_key: dict[tuple[str, str], dict[int, Site]] = {}
    readers, is_saved = [0] * len(quantizers), [False] * len(quantizers)
    for site in sites:
        by_key.setdefault(site.call[:2], {})[site.call.number] = site
        for _, quantizer in site.inputs:
            readers[quantizer.row] += 1
            is_saved[quantizer.row] |= site.op.saves_input
    groups: list[CallGroup] = []
    by_module: dict[str, dict[str, CallGroup]] = {}
    for (module, kind), own in by_key.items():
        required = max((number + 1 for number, site in own.items() if site.index <= last_weighted), default=0)
        in_order = tuple(map(own.get, range(call_counts[module, kind])))
        cycles = all(site is not None and site.is_part for site in in_order)  # version 0.1 allowed that of attention
        groups.append(
            CallGroup(len(groups), module, next(iter(own.values())).op, in_order, required * (not cycles), cycles)
        )
        by_module.setdefault(module, {})[kind] = groups[-1]
    known = set(known_modules)
    return Plan(
        sites=tuple(sites),
        quantizers=tuple(quantizers),
        groups=tuple(groups),
        groups_by_module=by_module,
        single_calls={each.module: each for each in groups if each.module in known and all(map(_skips, each.sites))},
        frozen_norms=rest.pop("frozen_norms", {}),
        embeddings=rest.pop("embeddings", {}),
        spelled_out=rest.pop("spelled_out", frozenset()),
        smoothed={site.index: site.smoothed for site in sites if site.smoothed is not None},
        last_weighted=last_weighted,
        readers=tuple(readers),
        is_saved=tuple(is_saved),
        **rest,
    )


def _skips(site: Site | None) -> bool:
    """Return whether the executor can run this site without its module's `forward`."""
    return site is not None and (site.op.name != "batch_norm" or site.folded_into is not None)
