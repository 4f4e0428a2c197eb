"""Annotate a traced graph: which ops are the network and which stay on the host, and each op's quantization spec.

Training and export both start from this.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

from torch import nn

from ..errors import ArgumentError
from ..formats import Format
from ..graph.nodes import Graph, Node, Value
from ..preprocess import steps_by_input
from .branches import merge_branches
from .folding import Fold, FoldStep, find_folds
from .settings import Settings, override_for
from .target import QuantSpec, Target
from .transformers import keep_streams_float

MAX_DECODING_WEIGHTS = 64
AFTER_UNSUPPORTED = "it comes after an op that the chip cannot run"
_NO_BATCH = "its first axis is not the batch. Keep the batch there"
Join = Literal["own", "joint", "float"]


@dataclass(eq=False)
class Annotation:
    """A graph, with what the target and the overrides say of each node."""

    graph: Graph
    modules: dict[str, nn.Module]
    network: set[Node]  # the rest is pre- and post-processing
    targets: dict[Node, Target | None]  # None where an override asks for float
    folds: dict[Node, list[Node]]  # the calls folded into each weighted node, such as its BatchNorm
    unfolded: dict[Node, str]  # why each other BatchNorm is not
    input_scales: dict[Value, tuple[float, ...]]  # by input, the channel factors that the network must apply
    specs: dict[Node, QuantSpec] = field(default_factory=dict)  # of the network's nodes that have a target
    folded_into: dict[Node, Node] = field(default_factory=dict)  # the reverse of `folds`
    unrounded: set[Node] = field(default_factory=set)  # with quantizers, though an activation comes before any rounding
    # For each "joined" op, what becomes of each input: it has its "own" range, the "joint" one, or stays "float".
    joins: dict[Node, list[Join]] = field(default_factory=dict)
    # The values that the chip holds without their input's one factor, which the convolutions after them apply.
    unscaled: dict[Value, float] = field(default_factory=dict)
    embeddings: dict[str, Format] = field(default_factory=dict)  # by path, those whose tables are rounded

    def is_folded(self, node: Node) -> bool:
        return node in self.folded_into

    def fold_of(self, layer: Node) -> Fold:
        return Fold.of(self.folds.get(layer, []), self.modules)

    def unfold(self, layer: Node, reason: str) -> None:
        for node in self.folds.pop(layer, []):
            del self.folded_into[node]
            if node.kind == "batch_norm":
                self.unfolded[node] = reason

    def is_sole_reader(self, node: Node) -> bool:
        """Return whether the node's first input comes from a layer on the chip, and is read by nothing else."""
        value = node.inputs[0]
        while value.sole_consumer is not None and value.producer in self.specs:
            producer = value.producer
            assert producer is not None
            if self.specs[producer].inputs != "pass":
                return not producer.op.view and producer.kind != "split"
            value = producer.inputs[0]
        return False

    def requantized_at(self, layer: Node) -> Node:
        """Return the last call that a layer takes in before it rounds its result: its BatchNorm, then a ReLU."""
        end = self.folds.get(layer, [layer])[-1]
        reader = end.outputs[0].sole_consumer
        if reader is None or reader not in self.specs or self.specs[reader].unsupported:
            return end
        return reader if reader.op.clamps else end

    def is_rounded_by_readers(self, value: Value, fmt: Format) -> bool:
        """Return whether every reader of the value begins by rounding it to `fmt`."""

        def rounds(node: Node) -> bool:
            target = self.targets[node]
            if node not in self.specs or target is None:
                return False
            if node.kind == "identity":
                return value.sole_consumer is node and self.is_rounded_by_readers(node.outputs[0], fmt)
            reads_it = node.direct or node.kind == "conv"  # zero padding commutes with rounding
            reads_it = reads_it and not self.specs[node].smooths
            return self.specs[node].inputs == "own" and reads_it and target.activation_format == fmt

        return bool(value.consumers) and not value.escapes and all(map(rounds, value.consumers))

    def folded_scales(self, value: Value) -> tuple[float, ...] | None:
        """Return an input's channel factors, if they can move into the weights of all its readers."""
        if value in self.unscaled:
            return (self.unscaled[value],) * value.shape[1]
        folds = all(node.kind == "conv" and node in self.specs for node in value.consumers)
        return self.input_scales.get(value) if folds else None


def modules_by_path(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules under all their paths. Calls are keyed on a module's first one."""
    return dict(model.named_modules(remove_duplicate=False))


def annotate(graph: Graph, modules: dict[str, nn.Module], settings: Settings) -> Annotation:
    """The target's patterns are joined in the graph itself."""
    by_path = targets_by_path(modules, settings)
    on_chip = _cannot_leave_chip(graph, settings)
    _join(graph, modules, settings, by_path, on_chip)
    targets = {node: by_path[node.module] for node in graph.nodes}

    def may_fold(node: Node, step: FoldStep) -> bool:
        is_allowed = settings.folds_constants or step.is_norm_module
        return is_allowed and all(targets[each] is not None for each in (node, *node.producers))

    def runs_on_chip(node: Node) -> bool:
        if isinstance(node.constant, FoldStep):  # a sum of branches
            return True
        spec = settings.target.annotate(node, False)
        return not spec.unsupported and (spec.fallback is None or node in on_chip)

    folds, unfolded = find_folds(graph, modules, may_fold)
    folded_into = {node: layer for layer, chain in folds.items() for node in chain}
    # What folds needs no layer of its own, so it does not matter if the chip has none.
    network = network_nodes(graph, runs_on_chip)
    network.update(node for node, layer in folded_into.items() if layer in network)
    found = Annotation(
        graph, modules, network, targets, folds, unfolded, _input_scales(graph, settings), {}, folded_into
    )
    for layer in folds.keys() - network:
        found.unfold(layer, "the layer before it is outside the network")
    blocked: set[Node] = set()  # the ops that the chip cannot run, and all after them
    for node in graph.nodes:
        if not blocked.isdisjoint(node.producers):
            blocked.add(node)
        if node in network and (target := targets[node]) is not None:
            is_folded = found.is_folded(node)
            spec = found.specs[node] = QuantSpec() if is_folded else target.annotate(node, found.is_sole_reader(node))
            if spec.fallback is not None and (node in blocked or not _has_batch(node.inputs[0], graph)):
                spec = found.specs[node] = replace(
                    spec.fallback, unsupported=AFTER_UNSUPPORTED if node in blocked else _NO_BATCH
                )
            if spec.unsupported:
                blocked.add(node)
            _check_spec(spec, node, target)
            if spec.inputs != "own":
                found.unfold(node, "the layer before it runs in float")
    if settings.takes_transformers:
        found.specs |= keep_streams_float(graph, found.specs, settings.target)
        found.embeddings = {
            path: fmt
            for path, is_plain in graph.lookups.items()
            if is_plain and (own := by_path[path]) is not None and (fmt := own.embedding_format) is not None
        }
    found.joins = _resolve_joined(found.specs, targets)
    found.unrounded = _resolve_if_read(found.specs)
    for value, factors in found.input_scales.items():
        if len(set(factors)) == 1:
            found.unscaled |= dict.fromkeys(_before_convolutions(found, value), factors[0])
    return found


def _cannot_leave_chip(graph: Graph, settings: Settings) -> set[Node]:
    """Return the layers and the ops between them, and those between them and an image that the chip preprocesses."""
    layers = weighted_nodes(graph)
    steps = steps_by_input(settings.preprocess, [value.shape for value in graph.inputs])
    first = [node for value, step in zip(graph.inputs, steps, strict=True) if step for node in value.consumers]
    return graph.ancestors(layers) & graph.descendants(layers + first)


def _join(
    graph: Graph, modules: dict[str, nn.Module], settings: Settings, targets: dict[str, Target | None], inner: set[Node]
) -> None:
    ends = {value.producer for value in graph.results_of(settings.outputs)}

    def may_merge(nodes: list[Node]) -> bool:
        inside = {node for node in nodes if set(node.consumers) & set(nodes)}
        is_alike = {targets[node.module] for node in nodes} == {targets[nodes[0].module]} - {None}
        return is_alike and any(node in inner for node in nodes if node.name == "add") and not inside & ends

    if settings.target.merges_branches and settings.folds_constants:
        merge_branches(graph, modules, may_merge)
    settings.target.join(graph, {node for node in inner if targets[node.module] is not None})


def _has_batch(value: Value, graph: Graph) -> bool:
    return any(value.shape[:1] == each.shape[:1] for each in graph.inputs)


def _before_convolutions(annotation: Annotation, source: Value) -> set[Value]:
    """Return an input and the values after it, if only copies and pools lie between it and the convolutions."""
    values = {source}
    for node in annotation.graph.nodes:
        if not values.isdisjoint(node.inputs):
            spec = annotation.specs.get(node)
            if spec is None or spec.unsupported or not values.issuperset(node.inputs):
                return set()
            if node.op.copies or (node.kind in ("avg_pool", "resize") and not (spec.rewrite and spec.rewrite.inner)):
                values.update(node.outputs)
            elif node.kind != "conv":
                return set()
    return set() if any(each.escapes for each in values) else values


def _check_spec(spec: QuantSpec, node: Node, target: Target) -> None:
    """Refuse a spec that the executors could only ignore."""
    problem = ""
    if spec.output == "own" and (node.op.view or [each.dtype.is_floating_point for each in node.outputs] != [True]):
        problem = 'output="own" needs an op that computes one float tensor. Use "shared" or "open"'
    elif spec.rewrite is not None and (node.op.weighted or node.op.view or len(node.inputs) != 1):
        problem = "a rewrite needs an op that computes from one input, without weights. Leave it out"
    elif node.op.weighted and spec.inputs not in ("own", "float"):
        problem = 'a layer with weights needs inputs="own", or "float"'
    if problem:
        raise ArgumentError(f"{type(target).__name__}.annotate gave a spec for {node}, but {problem}.")


def _resolve_joined(specs: dict[Node, QuantSpec], targets: dict[Node, Target | None]) -> dict[Node, list[Join]]:
    """Turn each "joined" into "own" or "float", and return what becomes of each of its inputs.

    `nnie/hardware.py` has the same rule for the exported layers.
    """
    joins: dict[Node, list[Join]] = {}

    def is_alias(node: Node) -> bool:
        return specs[node].inputs == "pass" or (
            node.kind == "reshape" and node.inputs[0].shape == node.outputs[0].shape
        )

    def is_copied(value: Value) -> bool:
        if value.sole_consumer is None or value.producer not in specs:
            return True
        return is_alias(value.producer) and is_copied(value.producer.inputs[0])

    def reads_as(node: Node, value: Value) -> Format | None:
        """Return the format to which a reader rounds the value, if it does."""
        if node not in specs or (target := targets[node]) is None:
            return None
        if node in joins:
            rounds = joins[node][node.inputs.index(value)] != "float"
        elif is_alias(node) or node.op.view:
            return stored_as(node.outputs[0])
        else:
            factors = dict(zip(node.inputs, specs[node].input_factors, strict=False))
            rounds = specs[node].inputs == "own" and factors.get(value, 1) == 1
        return target.activation_format if rounds else None

    def stored_as(value: Value) -> Format | None:
        formats = {reads_as(each, value) for each in value.consumers}
        return formats.pop() if len(formats) == 1 and not value.escapes else None

    for node, spec in reversed(specs.items()):
        if spec.inputs == "joined":
            written: Join = "float" if stored_as(node.outputs[0]) is None else "joint"
            ways = joins[node] = [
                "own" if is_copied(value) and index not in spec.unshared else written
                for index, value in enumerate(node.inputs)
            ]
            output = "open" if "float" in ways else spec.output
            specs[node] = replace(spec, inputs="float" if set(ways) == {"float"} else "own", output=output)
    return joins


def _resolve_if_read(specs: dict[Node, QuantSpec]) -> set[Node]:
    """Turn each "if_read" into "own" or "float". Return those that are read only through a rewrite's first ReLU."""
    leads_to_rounding, rectifies = set[Node](), set[Node]()
    unrounded = set()
    for node, spec in reversed(specs.items()):
        readers = leads_to_rounding.intersection(node.consumers)
        passes = spec.inputs in ("if_read", "pass") or node.op.view
        if (passes and readers <= rectifies) or (spec.rewrite is not None and spec.rewrite.relu_first):
            rectifies.add(node)
        if spec.inputs == "if_read":
            spec = specs[node] = replace(spec, inputs="own" if readers else "float")
            unrounded |= {node} & rectifies
        if spec.inputs == "own" or (readers and passes):
            leads_to_rounding.add(node)
    return unrounded & leads_to_rounding


def _input_scales(graph: Graph, settings: Settings) -> dict[Value, tuple[float, ...]]:
    found = {}
    steps = steps_by_input(settings.preprocess, [value.shape for value in graph.inputs])
    for value, step in zip(graph.inputs, steps, strict=True):
        if step is not None and (factors := settings.target.input_scales(step)) is not None:
            found[value] = factors * (value.shape[1] // len(factors))
    return found


def targets_by_path(modules: dict[str, nn.Module], settings: Settings) -> dict[str, Target | None]:
    """Apply the overrides to each module. A glob that matches no module is an error."""
    paths: dict[nn.Module, list[str]] = {}
    for path, module in modules.items():
        paths.setdefault(module, []).append(path)
    for glob in settings.overrides:
        if not any(override_for(own, {glob: True}, False) for own in paths.values()):
            examples = ", ".join([path for path in modules if path and "." not in path][:6])
            raise ArgumentError(
                f"The override {glob!r} matches no module. Use paths from model.named_modules(), such as: {examples}"
            )
    overrides = {glob: each and each.within(settings.target) for glob, each in settings.overrides.items()}
    return {own[0]: override_for(own, overrides, settings.target) for own in paths.values()}


def weighted_nodes(graph: Graph) -> list[Node]:
    """Return the layers with weights, except a tiny last one after a softmax: that decodes boxes, as in YOLOv8."""
    weighted = [node for node in graph.nodes if node.op.weighted]
    feeding = graph.ancestors(producer for node in weighted for producer in node.producers)

    def decodes(node: Node) -> bool:
        weight = node.arguments["weight"]
        follows_softmax = any(producer.kind == "softmax" for producer in node.producers)
        return node not in feeding and follows_softmax and weight.numel() <= MAX_DECODING_WEIGHTS

    return [node for node in weighted if not decodes(node)] or weighted


def network_nodes(graph: Graph, runs_on_chip: Callable[[Node], bool]) -> set[Node]:
    """Return the weighted layers and all between them, and the ops before and after that the chip runs."""
    weighted = weighted_nodes(graph)
    before, after = graph.ancestors(weighted), graph.descendants(weighted)
    body = before & after

    # Ops ahead of the first weights count only if the chip can run everything back to the model's input.
    reachable = set(body)
    for node in graph.nodes:
        if node not in body and all(each in reachable for each in node.producers) and runs_on_chip(node):
            reachable.add(node)

    # Trailing ops count only if the chip can run everything on to the outputs. Half a decoder only loses precision.
    needed = graph.needed_for(graph.outputs)
    complete: set[Node] = set()
    for node in reversed(graph.nodes):
        if (
            node in reachable
            and node in needed
            and all(each in complete or each not in needed for each in node.consumers)
        ):
            complete.add(node)

    network = before & reachable
    for node in reversed(graph.nodes):
        if node not in body and any(each in before and each not in network for each in node.consumers):
            network.discard(node)
    for node in graph.nodes:
        wanted = node in complete or (node in reachable and node in after and node.op.hidden_layer)
        if wanted and all(each in network for each in node.producers):
            network.add(node)
    return network
