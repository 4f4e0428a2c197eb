"""Puts the codes into the graphs: packed as soon as a value is known, and restored just before it is read."""

import json
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...errors import PlanError
from ...kernels.packing import MOST_PERIOD
from ...torch_internals.aot import Partition, convert, size_hint
from ..policy import LEAST_ELEMENTS, LEAST_ROWS
from . import ops  # noqa: F401 (registers them)
from .attention import rerun_attention
from .cuts import Cut, choose_cuts
from .graphs import Graphs, aten, call_before, elements, origin, owner, value
from .uses import MASK, SHAPE_ONLY, Uses, join_derivatives

_ops = torch.ops.bitwright


class Settings(NamedTuple):
    """All that a rewritten graph depends on."""

    bits: int | None
    exact: frozenset[str]
    adaptive: bool
    offload: bool


def rewrite(settings: Settings, partition: Partition) -> None:
    _check(settings, partition)
    graphs = Graphs(partition)
    if settings.bits and "attention" not in settings.exact:
        rerun_attention(graphs, LEAST_ELEMENTS)
    if settings.bits and "activation" not in settings.exact:
        join_derivatives(graphs)
    before = _large_saved(graphs)
    cuts = choose_cuts(graphs, settings.bits, settings.exact)
    writer = _Writer(graphs)
    # Values look for their masks. A mask is restored last, for whatever still reads it then.
    masks = [cut for cut in cuts if cut.family == MASK.family]
    packed = {cut: writer.pack_mask(cut) for cut in masks}
    for cut in cuts:
        if cut not in packed:
            writer.write_values(cut)
    graphs.backward.eliminate_dead_code()
    for cut in masks:
        writer.restore_mask(cut, *packed[cut])
    graphs.drop_unread()
    _tally(graphs, cuts, before, writer.repeats)
    graphs.finish()


def _check(settings: Settings, partition: Partition) -> None:
    for is_refused, what, cure in (
        (settings.adaptive, "adaptive bits", "Pass a whole number of bits without adaptive=True (for actnn, level L2)"),
        (settings.offload, "offload=True", "Leave offload out"),
        (partition.uses_cuda_graphs, "CUDA graphs", 'Use the default mode or "max-autotune-no-cudagraphs"'),
    ):
        if is_refused:
            raise PlanError(
                f"compress_activations does not work with {what} under torch.compile. {cure}, or do not compile."
            )


class _Writer:
    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self.packs: dict[tuple[Any, ...], list[Node]] = {}  # as inputs of the backward
        self.repeats: set[Cut] = set()  # they read another's codes

    def pack_mask(self, cut: Cut) -> tuple[Node, bool]:
        """The forward's node that was packed, and whether it is a ReLU's result, which is off where the mask is on."""
        x = self.graphs.lifted(cut.node)
        is_relu = x.target is aten.le.Scalar and x.args[1:] == (0,) and x.all_input_nodes[0].target is aten.relu.default
        x = x.all_input_nodes[0] if is_relu else x
        key = (x, *self._order(x, cut))
        if key in self.packs:
            self.repeats.add(cut)
        else:
            place = self.graphs.after(x)
            ordered = call_before(place, aten.permute.default, x, self._order(x, cut))
            self.packs[key] = [self.graphs.save(call_before(place, _ops.pack_mask.default, ordered))]
        return x, is_relu

    def restore_mask(self, cut: Cut, x: Node, is_relu: bool) -> None:
        if cut.node.users:
            place, order = min(cut.node.users), self._order(x, cut)
            mask = call_before(place, _ops.unpack_mask.default, *self.packs[x, *order], self._shape(x, order))
            mask = _unordered(place, mask, order)
            cut.node.replace_all_uses_with(call_before(place, aten.logical_not.default, mask) if is_relu else mask)

    def write_values(self, cut: Cut) -> None:
        x, place = self.graphs.lifted(cut.node), cut.paths[0][0]
        order, dtype = self._order(x, cut), value(x).dtype
        shape = self._shape(x, order)
        if cut.family == SHAPE_ONLY.family:
            restored = call_before(place, aten.full.default, shape, 0, dtype=dtype, device=value(x).device)
        else:
            # Under autocast the compiler computes in float32, which need not be written out.
            halves = [value(each).dtype for each in cut.needs if value(each).dtype in (torch.float16, torch.bfloat16)]
            narrow = min(halves, key=str, default=dtype) if dtype == torch.float32 else dtype
            axis = _channel_axis(x, order, cut.family)
            parts, zeros = self._packed(cut, x, order, narrow, axis), self.packs.get((x, *order), [None])[0]
            restored = call_before(place, _ops.unpack_values.default, *parts, zeros, shape, narrow, cut.bits, axis)
            restored = restored if narrow == dtype else call_before(place, convert, restored, dtype)
        restored = _unordered(place, restored, order)
        for user, path in cut.paths:
            source = restored
            for step in [] if path == [cut.node] else path:
                # The restored tensor may have other strides than the one that a view was made for.
                is_view = step.target in (aten.view.default, aten._unsafe_view.default)
                target: Any = aten.reshape.default if is_view else step.target
                source = call_before(user, target, source, *step.args[1:], **step.kwargs)
            user.replace_input_with(path[-1], source)

    def _packed(self, cut: Cut, x: Node, order: list[int], dtype: torch.dtype, axis: int) -> list[Node]:
        key = (x, *order, dtype, cut.bits, axis)
        if key in self.packs:
            self.repeats.add(cut)
        else:
            place = self.graphs.after(x)
            narrow = x if value(x).dtype == dtype else call_before(place, convert, x, dtype)
            ordered = call_before(place, aten.permute.default, narrow, order)
            packed = call_before(place, _ops.pack_values.default, ordered, cut.bits, axis)
            parts = [call_before(place, operator.getitem, packed, index) for index in range(len(value(packed)))]
            self.packs[key] = [self.graphs.save(part) for part in parts]
        return self.packs[key]

    def _order(self, x: Node, cut: Cut) -> list[int]:
        """The axes as they will lie in memory, so that packing needs no copy."""
        strides = [size_hint(each) for each in value(x).stride()]
        if len(strides) == 4 and self.graphs.partition.channels_last and cut.family not in ("attention", "matmul"):
            return [0, 2, 3, 1]
        return sorted(range(len(strides)), key=lambda axis: -strides[axis])

    def _shape(self, x: Node, order: list[int]) -> list[int | Node]:
        """For use in the backward."""
        sizes, place = value(x).shape, self.graphs.after(x)
        return [
            sizes[axis]
            if isinstance(sizes[axis], int)
            else self.graphs.save(call_before(place, aten.sym_size.int, x, axis))
            for axis in order
        ]


def _unordered(place: Node, x: Node, order: list[int]) -> Node:
    return call_before(place, aten.permute.default, x, [order.index(axis) for axis in range(len(order))])


def _channel_axis(x: Node, order: list[int], family: str) -> int:
    """The place in `order` of the axis whose channels get scales of their own, or -1."""
    if family == "batch_norm" or (family == "convolution" and order[-1] == 1):
        axis = order.index(1)
    elif family == "matmul" and len(order) == 2:
        axis = 1
    else:
        return -1
    sizes = [size_hint(value(x).shape[each]) for each in order]
    period = torch.Size(sizes[axis:]).numel()
    return axis if 1 < sizes[axis] <= elements(x) // LEAST_ROWS and period < MOST_PERIOD else -1


def _large_saved(graphs: Graphs) -> list[Node]:
    data = Uses(graphs).data
    owners = dict.fromkeys(map(owner, graphs.saved.values()))
    return [node for node in owners if node in data and elements(node) >= LEAST_ELEMENTS]


def _tally(graphs: Graphs, cuts: list[Cut], before: list[Node], repeats: set[Cut]) -> None:
    """The graph reports its own bytes as it runs, since its sizes can change from call to call."""
    kept = set(_large_saved(graphs))
    lines = {cut: (cut.family, _kind(cut)) for cut in cuts}
    entries = [(graphs.lifted(cut.node), (*lines[cut], 1, 0, cut.bytes_each * (cut not in repeats))) for cut in cuts]
    for node in before:
        size, readers = value(node).element_size(), [cut for cut in cuts if node in cut.needs]
        if node in kept:
            entries.append((node, (origin(node) if node.op != "placeholder" else "input", "exact", 1, size, size)))
        elif readers:
            entries.append((node, (*lines[max(readers, key=lambda cut: cut.bits)], 0, size, 0)))
        else:
            entries.append((node, ("attention", "computed again", 1, size, 0)))
    counts = [
        count if isinstance(count := value(x).numel(), int) else call_before(graphs.after(x), aten.sym_numel.default, x)
        for x, _ in entries
    ]
    text = json.dumps([entry for _, entry in entries])
    graphs.save(call_before(graphs.forward.output_node(), _ops.tally.default, text, counts))


def _kind(cut: Cut) -> str:
    return {MASK.family: "mask", SHAPE_ONLY.family: "shape only"}.get(cut.family, f"{cut.bits} bits")
