"""Rewrite the graphs so that a value is packed as soon as it is computed, and restored just before it is read."""

import json
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from ...errors import PlanError
from ...kernels.packing import MAX_PERIOD
from ...torch_internals.aot import Partition, convert, named_arguments, size_hint
from ..codecs import MIN_ELEMENTS, MIN_ROWS
from ..scaling import MIN_LINEAR_WIDTH, MIN_TOKENS, MIN_WIDTH
from .analysis import MASK, SHAPE_ONLY, Cut, Uses, choose_cuts, join_derivatives
from .chains import project_again
from .graphs import Graphs, aten, call_before, fake_value, is_attention, memory_owner, name_of, numel_hint, original_op
from .ops import INPUT, OPS


class PassOptions(NamedTuple):
    """The settings that a rewritten graph depends on."""

    bits: int | None
    exact: frozenset[str]
    adaptive: bool
    offload: bool


def rewrite(settings: PassOptions, partition: Partition) -> None:
    """Compress what the forward graph saves for the backward graph, in place."""
    _check(settings, partition)
    graphs = Graphs(partition)
    if settings.bits and "attention" not in settings.exact:
        _rerun_attention(graphs)
    if settings.bits and "activation" not in settings.exact:
        join_derivatives(graphs)
    before = _large_saved(graphs)
    narrow = project_again(graphs) if settings.bits and "loss" not in settings.exact else []
    cuts = choose_cuts(graphs, settings.bits, settings.exact)
    writer = _Writer(graphs)
    # Masks are packed first, since values use them for their zeros, and restored last, for the readers that remain.
    masks = [cut for cut in cuts if cut.family == MASK.family]
    packed = {cut: writer.pack_mask(cut) for cut in masks}
    for cut in cuts:
        if cut not in packed:
            writer.write_values(cut)
    graphs.backward.eliminate_dead_code()
    for cut in masks:
        writer.restore_mask(cut, *packed[cut])
    graphs.drop_unread()
    _add_byte_count(graphs, cuts, before, writer.repeats, narrow)
    graphs.finish()


def _check(settings: PassOptions, partition: Partition) -> None:
    for is_refused, what, cure in (
        (settings.adaptive, "adaptive bits", "Pass a whole number of bits without adaptive=True (for actnn, level L2)"),
        (settings.offload, "offload=True", "Leave offload out"),
        (partition.uses_cuda_graphs, "CUDA graphs", 'Use the default mode or "max-autotune-no-cudagraphs"'),
    ):
        if is_refused:
            raise PlanError(
                f"compress_activations does not work with {what} under torch.compile. {cure}, or do not compile."
            )


def _rerun_attention(graphs: Graphs) -> None:
    """Run fused attention again in the backward, which needs outputs that match its noisy query, key and value."""
    for node in [node for node in graphs.backward.nodes if node in graphs.from_grad and is_attention(node)]:
        given = named_arguments(node)
        # With dropout, a second run would give another output.
        if given.get("dropout_p") or given.get("logsumexp") not in graphs.saved:
            continue
        first: Any = next(iter(graphs.saved[given["logsumexp"]].all_input_nodes), None)
        if first is None or not is_attention(first) or numel_hint(given["query"]) < MIN_ELEMENTS:
            continue
        inputs = {name: each for name, each in named_arguments(first).items() if isinstance(each, Node)}
        if any(given.get(name) is None for name in inputs):
            continue
        args = [given[name] if name in inputs else each for name, each in named_arguments(first).items()]
        count = len(first.args)
        again = call_before(node, first.target, *args[:count], **dict(zip(first.kwargs, args[count:], strict=True)))
        graphs.from_grad.add(again)
        again.meta["reruns"] = node.meta["reruns"] = True
        for index, name in enumerate(("out", "logsumexp")):
            output = call_before(node, operator.getitem, again, index)
            graphs.from_grad.add(output)
            node.replace_input_with(given[name], output)


class _Writer:
    """Inserts the pack and unpack ops for each cut."""

    def __init__(self, graphs: Graphs) -> None:
        self.graphs = graphs
        self.packs: dict[tuple[Any, ...], list[Node]] = {}  # the packed parts, as inputs of the backward
        self.repeats: set[Cut] = set()  # these reuse another cut's codes

    def pack_mask(self, cut: Cut) -> tuple[Node, bool]:
        """Pack a mask. Return the packed forward node, and whether it is a ReLU's result, whose bits are inverted."""
        x = self.graphs.in_forward(cut.node)
        is_relu = x.target is aten.le.Scalar and x.args[1:] == (0,) and x.all_input_nodes[0].target is aten.relu.default
        x = x.all_input_nodes[0] if is_relu else x
        key = (x, *self._order(x, cut))
        if key in self.packs:
            self.repeats.add(cut)
        else:
            place = self.graphs.after(x)
            ordered = call_before(place, aten.permute.default, x, self._order(x, cut))
            self.packs[key] = [self.graphs.save(call_before(place, OPS.pack_mask.default, ordered))]
        return x, is_relu

    def restore_mask(self, cut: Cut, x: Node, is_relu: bool) -> None:
        if cut.node.users:
            place, order = min(cut.node.users), self._order(x, cut)
            mask = call_before(place, OPS.unpack_mask.default, *self.packs[x, *order], self._shape(x, order))
            mask = _unpermute(place, mask, order)
            cut.node.replace_all_uses_with(call_before(place, aten.logical_not.default, mask) if is_relu else mask)

    def write_values(self, cut: Cut) -> None:
        x, place = self.graphs.in_forward(cut.node), cut.paths[0][0]
        order, dtype = self._order(x, cut), fake_value(x).dtype
        shape = self._shape(x, order)
        if cut.family == SHAPE_ONLY.family:
            restored = call_before(place, aten.full.default, shape, 0, dtype=dtype, device=fake_value(x).device)
        else:
            # Under autocast the compiler computes in float32, which need not be written out.
            halves = [
                fake_value(each).dtype
                for each in cut.needs
                if fake_value(each).dtype in (torch.float16, torch.bfloat16)
            ]
            narrow = min(halves, key=str, default=dtype) if dtype == torch.float32 else dtype
            axis = _channel_axis(x, order, cut)
            parts, zeros = self._packed(cut, x, order, narrow, axis), self.packs.get((x, *order), [None])[0]
            restored = call_before(place, OPS.unpack_values.default, *parts, zeros, shape, narrow, cut.bits, axis)
            restored = restored if narrow == dtype else call_before(place, convert, restored, dtype)
        restored = _unpermute(place, restored, order)
        for user, path in cut.paths:
            source = restored
            for step in [] if path == [cut.node] else path:
                # The restored tensor may have other strides than the one that a view was made for.
                is_view = name_of(step.target) in ("view", "_unsafe_view")
                target: Any = aten.reshape.default if is_view else step.target
                source = call_before(user, target, source, *step.args[1:], **step.kwargs)
            user.replace_input_with(path[-1], source)

    def _packed(self, cut: Cut, x: Node, order: list[int], dtype: torch.dtype, axis: int) -> list[Node]:
        key = (x, *order, dtype, cut.bits, axis)
        if key in self.packs:
            self.repeats.add(cut)
        else:
            place = self.graphs.after(x)
            narrow = x if fake_value(x).dtype == dtype else call_before(place, convert, x, dtype)
            ordered = call_before(place, aten.permute.default, narrow, order)
            by_row = (cut.starts_chain or cut.family == "matmul") and _has_tokens(x, order, cut)
            packed = call_before(place, OPS.pack_values.default, ordered, cut.bits, axis, by_row)
            parts = [call_before(place, operator.getitem, packed, index) for index in range(len(fake_value(packed)))]
            self.packs[key] = [self.graphs.save(part) for part in parts]
        return self.packs[key]

    def _order(self, x: Node, cut: Cut) -> list[int]:
        """Return the axes in their future memory order, so that packing needs no copy."""
        strides = [size_hint(each) for each in fake_value(x).stride()]
        if len(strides) == 4 and self.graphs.partition.channels_last and cut.family not in ("attention", "matmul"):
            return [0, 2, 3, 1]
        return sorted(range(len(strides)), key=lambda axis: -strides[axis])

    def _shape(self, x: Node, order: list[int]) -> list[int | Node]:
        """Return x's sizes in that order, for use in the backward."""
        sizes, place = fake_value(x).shape, self.graphs.after(x)
        return [
            sizes[axis]
            if isinstance(sizes[axis], int)
            else self.graphs.save(call_before(place, aten.sym_size.int, x, axis))
            for axis in order
        ]


def _unpermute(place: Node, x: Node, order: list[int]) -> Node:
    return call_before(place, aten.permute.default, x, [order.index(axis) for axis in range(len(order))])


def _has_tokens(x: Node, order: list[int], cut: Cut) -> bool:
    """Return whether a value is scaled as `scaling.by_token` scales it."""
    is_last = order[-1] == len(order) - 1 and (cut.starts_chain or len(order) in (2, 3)) and numel_hint(x) < MAX_PERIOD
    if not is_last or not (cut.starts_chain or cut.family in ("layer_norm", "matmul")):
        return False
    narrowest = MIN_LINEAR_WIDTH if cut.family == "matmul" else MIN_WIDTH
    return narrowest <= size_hint(fake_value(x).shape[-1]) <= numel_hint(x) // MIN_TOKENS


def _channel_axis(x: Node, order: list[int], cut: Cut) -> int:
    """Return the position in `order` of the axis whose channels get their own scales, or -1."""
    family, sizes = cut.family, [size_hint(fake_value(x).shape[each]) for each in order]
    if _has_tokens(x, order, cut):
        return len(order) - 1
    if family == "batch_norm" or (family == "convolution" and order[-1] == 1):
        axis = order.index(1)
    elif family == "matmul" and len(order) == 2:
        axis = 1
    else:
        return -1
    period = torch.Size(sizes[axis:]).numel()
    return axis if 1 < sizes[axis] <= numel_hint(x) // MIN_ROWS and period < MAX_PERIOD else -1


def _large_saved(graphs: Graphs) -> list[Node]:
    data = Uses(graphs).data
    owners = dict.fromkeys(map(memory_owner, graphs.saved.values()))
    return [node for node in owners if node in data and numel_hint(node) >= MIN_ELEMENTS]


def _add_byte_count(graphs: Graphs, cuts: list[Cut], before: list[Node], repeats: set[Cut], narrow: list[Node]) -> None:
    """Make the graph report its saved bytes as it runs, since its sizes can change from call to call."""
    kept = set(_large_saved(graphs))
    lines = {cut: (cut.family, _kind(cut)) for cut in cuts}
    entries = [
        (graphs.in_forward(cut.node), (*lines[cut], 1, 0, cut.bytes_each * (cut not in repeats))) for cut in cuts
    ]
    entries += [(node, ("loss", "the Linear's input", 1, 0, fake_value(node).element_size())) for node in narrow]
    for node in before:
        size, readers = fake_value(node).element_size(), [cut for cut in cuts if node in cut.needs]
        if node in kept:
            entries.append((node, (original_op(node) if node.op != "placeholder" else INPUT, "exact", 1, size, size)))
        elif readers:
            entries.append((node, (*lines[max(readers, key=lambda cut: cut.bits)], 0, size, 0)))
        else:
            entries.append((node, ("attention" if _from_attention(node) else "loss", "computed again", 1, size, 0)))
    counts = [
        count
        if isinstance(count := fake_value(x).numel(), int)
        else call_before(graphs.after(x), aten.sym_numel.default, x)
        for x, _ in entries
    ]
    text = json.dumps([entry for _, entry in entries])
    graphs.save(call_before(graphs.forward.output_node(), OPS.count_bytes.default, text, counts))


def _from_attention(node: Node) -> bool:
    return any(map(is_attention, node.all_input_nodes))


def _kind(cut: Cut) -> str:
    return {MASK.family: "mask", SHAPE_ONLY.family: "shape only"}.get(cut.family, f"{cut.bits} bits")
