"""Turn an annotated graph into a Caffe network."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..formats import GFPQ
from ..graph.nodes import VIEW_WRITE, Node, Value
from ..graph.signature import Signature
from ..plan.annotation import AFTER_UNSUPPORTED, Annotation
from ..plan.folding import Channels, fold_weights
from .channel_ranges import write_channel_ranges
from .layers import Layer
from .lowering import lower, lowering_of, placeholder
from .lowering.builder import Unsupported
from .lowering.moving import kept_ranges
from .lowering.recorder import Recorder
from .naming import Names, names_taken, stem_of, vectors, was_unfolded

_IN_PLACE = ("identity", "relu", "leaky_relu", "prelu", "sigmoid", "tanh")


def boundary(annotation: Annotation) -> tuple[list[Value], list[Value]]:
    """Return the network's inputs and outputs: the model's own, or where the host's work ends and begins again."""
    nodes = [node for node in annotation.graph.nodes if node in annotation.network]
    work = [node for node in nodes if not _passes_on(node)]  # an input that is only passed on would have no layer
    related = annotation.graph.ancestors(work) | annotation.graph.descendants(work)
    nodes = [node for node in nodes if node in related]
    read = dict.fromkeys(value for node in nodes for value in node.inputs if value.producer not in annotation.network)
    made = dict.fromkeys(value for node in nodes for value in node.outputs)
    needed = annotation.graph.needed_for(annotation.graph.outputs)
    cut = [
        value for value in made if any(each in needed and each not in annotation.network for each in value.consumers)
    ]
    inputs = [value for value in annotation.graph.inputs if value in read] + list(read)
    outputs = [value for value in annotation.graph.outputs if value in made] + cut
    return list(dict.fromkeys(inputs)), list(dict.fromkeys(outputs))


def _passes_on(node: Node) -> bool:
    return node.kind in ("identity", "reshape", "slice") and node.outputs[0].shape == node.inputs[0].shape


class Emitter(Recorder):
    """Collects the layers of each lowering.

    Tensors here are shapes only. A view makes no layer, so a tensor can differ in shape from its value.
    """

    def __init__(self, annotation: Annotation, name: str, signature: Signature | None = None) -> None:
        super().__init__(name)
        self.annotation, self.joined = annotation, set(signature.joined.values() if signature else ())
        self.problems: dict[Node, str] = {}
        self.widths: dict[Layer, int] = {}  # bits, of each layer that can round
        self.per_channel: dict[Layer, GFPQ] = {}  # the convolutions whose channels have their own weight ranges
        self.tensors: dict[Value, Tensor] = {}
        self.naming, self.vectors = Names(), vectors(annotation)
        self.stem, self.label = "data", "(model)"
        self.shared: Sequence[Tensor] = ()
        self.needed: set[Node] = set()
        self.final: Mapping[str, str] = {}  # the names that changed when the network was finished
        self.pieces: dict[Node, Tensor] = {}  # of a Slice, for the ops that take them

    def emit(self, inputs: list[Value], outputs: list[Value]) -> list[str]:
        """Add all layers, and return the names of the output tensors."""
        for value in inputs:
            self.tensors[value] = placeholder(value)
            self.add_input(self.tensors[value], self.new_name())
        for value, factors in self.annotation.input_scales.items():
            if value in self.tensors and self.annotation.folded_scales(value) is None:
                self.tensors[value] = self.affine(self.tensors[value], torch.tensor(factors, dtype=torch.float64))
        self.needed = self.annotation.graph.needed_for(outputs)
        for node in self.annotation.graph.nodes:
            if node in self.needed and node in self.annotation.network:
                self._emit_node(node)
        self.stem, self.label = "output", "(model)"
        names = [self.names[self.reshape(self.tensors[value], *placeholder(value).shape[1:])] for value in outputs]
        changes = self.final = self.naming.finish(self.network, names)
        self.shapes = {changes.get(name, name): shape for name, shape in self.shapes.items()}
        if self.per_channel and not self.problems:
            write_channel_ranges(self.network, self.per_channel, self.naming.unique)
        return [changes.get(name, name) for name in names]

    def take_names(self, ports: Mapping[str, Value], as_they_are: bool) -> Mapping[str, str]:
        """Rename the finished network's tensors as the model's file names them. Return the changes."""
        named = self.annotation.graph.named
        wanted = {  # of the values that share a tensor in place, the last names it
            self.final.get(self.names[x], self.names[x]): name
            for name, value in named.items()
            if (x := self.tensors.get(value)) is not None and x.shape[1:] == value.shape[1:]
        }
        wanted |= {own: name for own, port in ports.items() for name, value in named.items() if value is port}
        changes = self.naming.adopt(self.network, wanted, as_they_are)
        self.shapes = {changes.get(name, name): shape for name, shape in self.shapes.items()}
        return changes

    def new_name(self) -> str:
        return self.naming.unique(self.stem)

    def make(self, layer: Layer, inputs: Sequence[Tensor], in_place: bool) -> list[Tensor]:
        layer.blobs = [blob.detach().to("cpu", torch.float32).contiguous() for blob in layer.blobs]
        layer.lowered_from = self.label
        outputs = super().make(layer, inputs, in_place)
        if layer.reads_codes or layer.type == "Concat":
            self.widths[layer] = self.bits
        return outputs

    def may_overwrite(self, x: Tensor) -> bool:
        return not any(x is each for each in self.shared)

    def _bits(self, node: Node) -> int:
        target = self.annotation.targets[node]
        return 8 if target is None else target.activation_format.bits

    def _emit_node(self, node: Node) -> None:
        self.stem, self.label, self.bits = stem_of(node, self.annotation), str(node), self._bits(node)
        try:
            if node.name == VIEW_WRITE:
                raise Unsupported(
                    "NNIE cannot change a part of a tensor. Make the parts apart, and join them with torch.cat"
                )
            if node not in self.annotation.specs:
                raise Unsupported(
                    "an override keeps it in float, which NNIE lacks. Use NNIE(bits=16), or cut with outputs="
                )
            if self.annotation.specs[node].unsupported:
                raise Unsupported(self.annotation.specs[node].unsupported)
            inputs = [self._operand(node, value) for value in node.inputs]
            self.shared = () if self.annotation.is_sole_reader(node) else inputs
            results = inputs if self.annotation.is_folded(node) else self._lowered(node, inputs)
            if was_unfolded(node, self.annotation):
                self.naming.output_changes[self.names[inputs[0]]] = self.new_name()
            results = [self._as_vector(x, value) for x, value in zip(results, node.outputs, strict=True)]
        except Unsupported as reason:
            # Go on from a stand-in, so that every problem is found in one run. Only the first of a run is news.
            is_news = not node.op.view or all(self.names[self.tensors[value]] != "?" for value in node.inputs)
            if is_news and str(reason) != AFTER_UNSUPPORTED:
                self.problems[node] = str(reason)
            results = [placeholder(value) for value in node.outputs]
            self.names.update(dict.fromkeys(results, "?"))
            self.shapes["?"] = (1, 1, 1, 1)
        self.tensors.update(zip(node.outputs, results, strict=True))

    def _lowered(self, node: Node, inputs: list[Tensor]) -> list[Tensor]:
        # Version 0.1 named two layers for a SiLU that a file spells out, and an output may have the second's name.
        was_spelled_out = node.kind == "silu" and node.module in self.joined
        reserved = [self.new_name() for _ in range(1 if was_spelled_out else names_taken(node))]
        if reserved:
            self.stem += "_part"
        first, target = len(self.network.layers), self.annotation.targets[node]
        results = lower(self, node, inputs, **self._changes(node, inputs[0]))
        if (
            node.op.weighted
            and target
            and isinstance(fmt := target.weight_format_of(node), GFPQ)
            and fmt.per == "channel"
        ):
            self.per_channel |= {each: fmt for each in self.network.layers[first:] if each.type == "Convolution"}
        if reserved and self.names[results[0]] not in [self.names[x] for x in inputs]:
            self.naming.changes[self.names[results[0]]] = reserved[-1]
        return results

    def _as_vector(self, x: Tensor, value: Value) -> Tensor:
        """Flatten the result of a last Linear that is written as a Convolution, once all that can merge has."""
        reader = value.sole_consumer
        merges = reader is not None and (self.annotation.is_folded(reader) or reader.kind in _IN_PLACE)
        if value not in self.vectors or x.dim() == 2 or (merges and reader in self.annotation.network):
            return x
        self.stem += "_part"
        y = self.reshape(x, *value.shape[1:])
        self.naming.pass_on(self.names[x], self.names[y])
        return y

    def _operand(self, node: Node, value: Value) -> Tensor:
        x, shape, lowering = self.tensors[value], placeholder(value).shape[1:], lowering_of(node)
        any_shape = node.op.pointwise or node.kind == "linear" or (lowering is not None and lowering.any_shape)
        by_channel = node.kind in ("batch_norm", "prelu") and x.shape[1] == shape[0]
        return x if any_shape or by_channel or self.annotation.is_folded(node) else self.reshape(x, *shape)

    def _changes(self, node: Node, x: Tensor) -> dict[str, Any]:
        if node.kind == "slice":
            if node not in self.pieces and node in (starts := _partition(node.inputs[0], self.needed)):
                x = self.reshape(x, *node.inputs[0].shape[1:])
                self.pieces.update(zip(starts, self.slice(x, 1, list(starts.values())[1:]), strict=True))
            return {"piece": self.pieces[node]} if node in self.pieces else {}
        if not node.op.weighted:
            return {}
        fold = self.annotation.fold_of(node).bound(self.annotation.modules, node.arguments["weight"].device)
        factors = self.annotation.folded_scales(node.inputs[0])
        scales = None if factors is None else torch.tensor(factors)
        weight, bias = fold_weights(node.arguments["weight"], node.arguments["bias"], Channels.of(node), fold, scales)
        return {"weight": weight, "bias": bias, "last": node.kind == "linear" and _ends_network(node, self.annotation)}


def _partition(value: Value, needed: set[Node]) -> dict[Node, int]:
    """Return the ops that share the value's channels out among them, if any do, each with its first channel."""
    if len(value.shape) != 4:
        return {}
    takers: dict[int, list[tuple[Node, range]]] = {}
    for node in value.consumers:
        if node.kind == "slice" and node in needed and node.outputs[0].shape[0] == value.shape[0]:
            channels = kept_ranges(node.arguments["index"], value.shape)[0]
            takers.setdefault(channels.start, []).append((node, channels))
    starts, covered = {}, 0
    while covered < value.shape[1]:
        fitting = [
            (node, kept) for node, kept in takers.get(covered, []) if kept.step == 1 and 0 < len(kept) < value.shape[1]
        ]
        if not fitting:
            return {}
        starts[fitting[0][0]], covered = covered, fitting[0][1].stop
    return starts


def _is_also_an_output(value: Value) -> bool:
    """Return whether anything else needs a value, or one between it and the last layer with weights."""
    node = value.producer
    if value.sole_consumer is None:
        return True
    return node is not None and not node.op.weighted and _is_also_an_output(node.inputs[0])


def _ends_network(node: Node, annotation: Annotation) -> bool:
    """Return whether only such layers follow as are known to follow an InnerProduct."""

    def may_follow(each: Node) -> bool:
        is_alias = each.op.view and each.kind != "permute" and each.inputs[0].shape == each.outputs[0].shape
        if each.kind == "linear":  # if the vector between the two is an output too, it has the name of a Reshape
            return not _is_also_an_output(each.inputs[0])
        return is_alias or each.kind in ("relu", "leaky_relu", "softmax") or annotation.is_folded(each)

    after = [each for each in node.consumers if each in annotation.network]
    return all(may_follow(each) and _ends_network(each, annotation) for each in after)
