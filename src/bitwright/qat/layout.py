"""Maps a recorded graph onto a chip: each op's target and rule. Training and export both start from this."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from torch import nn

from ..capture.graph import Graph, Node, Value
from ..capture.ops import VIEWS
from ..errors import ArgumentError
from ..formats import Format
from .fold import find_pairs
from .region import network_nodes
from .target import Rule, Target

Overrides = Mapping[str, Target | None]


@dataclass(eq=False)
class Layout:
    graph: Graph
    modules: dict[str, nn.Module]
    network: set[Node]  # the rest is pre- and post-processing
    targets: dict[Node, Target | None]  # None where an override asks for float
    norms: dict[Node, Node]  # the BatchNorm folded into each weighted node
    unfolded: dict[Node, str]  # why each other BatchNorm is not
    rules: dict[Node, Rule] = field(default_factory=dict)  # of the network's nodes that have a target

    def is_folded(self, node: Node) -> bool:
        return node.kind == "batch_norm" and node not in self.unfolded

    def reads_alone(self, node: Node) -> bool:
        """Whether the node's first input comes from a layer on the chip and is read by nothing else."""
        value = node.inputs[0]
        while value.sole_consumer is not None and value.producer in self.rules:
            producer = value.producer
            assert producer is not None
            if not self.rules[producer].passes:
                return producer.kind not in VIEWS and producer.kind != "split"
            value = producer.inputs[0]
        return False

    def requantized_at(self, layer: Node) -> Node:
        """The last call that a layer takes in before it rounds its result: its BatchNorm, then a ReLU."""
        end = self.norms.get(layer, layer)
        reader = end.outputs[0].sole_consumer
        return reader if reader is not None and reader in self.rules and reader.kind in ("relu", "relu6") else end

    def is_rounded_by_readers(self, value: Value, fmt: Format) -> bool:
        """Whether whatever gets the value begins by rounding it to `fmt`."""

        def rounds(node: Node) -> bool:
            target = self.targets[node]
            if node not in self.rules or target is None:
                return False
            if node.kind == "identity":
                return value.sole_consumer is node and self.is_rounded_by_readers(node.outputs[0], fmt)
            reads_it = node.direct or node.kind == "conv"  # zero padding commutes with rounding
            return self.rules[node].rounds and reads_it and target.activation_format == fmt

        return bool(value.consumers) and not value.escapes and all(map(rounds, value.consumers))

    def takes_gain(self, value: Value) -> bool:
        """Whether a factor on each channel of an input can move into the weights that read it."""
        return all(node.kind == "conv" and node in self.rules for node in value.consumers)


def lay_out(model: nn.Module, graph: Graph, target: Target, overrides: Overrides) -> Layout:
    modules = dict(model.named_modules())
    chosen = _targets_by_path(model, target, overrides)
    targets = {node: chosen[node.module] for node in graph.nodes}
    norms, unfolded = find_pairs(graph, modules)
    for layer, norm in list(norms.items()):
        if targets[layer] is None or targets[norm] is None:
            unfolded[norms.pop(layer)] = "an override leaves it, or the layer before it, in float"
    network = network_nodes(graph, lambda node: not target.rule(node, False).obstacle)
    for layer, norm in list(norms.items()):
        if layer in network:
            network.add(norm)  # folded, it needs no layer of its own, so it does not matter if the chip has none
        else:
            unfolded[norms.pop(layer)] = "the layer before it is outside the network"
    layout = Layout(graph, modules, network, targets, norms, unfolded)
    for node in graph.nodes:
        if node in network and (own := targets[node]) is not None:
            layout.rules[node] = Rule() if layout.is_folded(node) else own.rule(node, layout.reads_alone(node))
    leads_to_rounding: set[Node] = set()
    for node, rule in reversed(layout.rules.items()):
        read = any(each in leads_to_rounding for each in node.consumers)
        if rule.rounds_if_read and not read:
            layout.rules[node] = replace(rule, rounds=False)
        elif rule.rounds or (read and (rule.passes or node.kind in VIEWS)):
            leads_to_rounding.add(node)
    return layout


def _targets_by_path(model: nn.Module, target: Target, overrides: Overrides) -> dict[str, Target | None]:
    """A glob that matches a module also covers what is inside it. The first glob wins."""
    for each in (target, *(value for value in overrides.values() if value is not None)):
        if not isinstance(each, Target) or isinstance(each, type):
            raise ArgumentError(
                f"{each!r} is not a target. Use bitwright.NNIE() or bitwright.Int8(), or None in overrides for float."
            )
        if type(each) is not type(target):
            raise ArgumentError(
                f"A model runs on one chip, so {each!r} cannot override {target!r}. Use one kind of target."
            )
    names: dict[nn.Module, set[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parts = path.split(".")
        names.setdefault(module, set()).update(".".join(parts[: end + 1]) for end in range(len(parts)))
    chosen: dict[nn.Module, Target | None] = {}
    for glob, value in overrides.items():
        matched = [module for module, paths in names.items() if any(fnmatchcase(path, str(glob)) for path in paths)]
        if not matched:
            examples = ", ".join(path for path, _ in list(model.named_children())[:6])
            raise ArgumentError(
                f"The override {glob!r} matches no module. Use paths from model.named_modules(), such as: {examples}"
            )
        for module in matched:
            chosen.setdefault(module, value)
    return {path: chosen.get(module, target) for path, module in model.named_modules()}
