"""Builds a plan from a layout: where the quantizers go, and what stays float."""

from collections.abc import Mapping
from typing import cast

from torch import nn

from ..capture.graph import CallKey, Graph, Node, Value
from ..capture.ops import MODULE_CALLS, VIEWS, WEIGHTED
from ..formats import Format
from ..torch_internals import BatchNormBase, own_tensor
from .fold import Channels
from .layout import Layout
from .plan import Gain, Plan, Quantizer, Site, Slot, Weights

# Their backward needs their input.
_KEEPS_INPUT = WEIGHTED | {"mul", "avg_pool", "adaptive_avg_pool", "batch_norm", "maximum"}


def place_sites(plan: Plan, layout: Layout, gains: Mapping[int, tuple[float, ...]]) -> dict[Node, Site]:
    """Fill in the plan. `gains` holds, by input, the channel factors that the chip's preprocessing leaves over."""
    plan.weighted_modules = {module for module, kind in layout.graph.calls if kind in WEIGHTED}
    planner = _Planner(plan, layout)
    for index, factors in gains.items():
        planner.add_gain(index, factors)
    for node in layout.graph.nodes:
        planner.visit(node)
    planner.fill_slots()
    mark_ends(plan, layout.graph)
    planner.find_single_calls()
    planner.list_unused_weights()
    return planner.sites


def mark_ends(plan: Plan, graph: Graph) -> None:
    """Mark the last sites before the graph's outputs."""
    sites = {node: site for node in graph.nodes if node.kind not in VIEWS and (site := plan.site_of(node.call))}
    reached = {value.producer for value in graph.outputs}
    if not reached & graph.descendants(sites):  # the outputs come from code outside torch
        reached = {node for node in graph.nodes if not node.consumers}
    ends = set()
    for node in reversed(graph.nodes):
        if node in reached and node in sites:
            ends.add(sites[node])
        elif node in reached:
            reached.update(node.producers)
    for site in plan.sites:  # a layer's result only exists with its BatchNorm folded in
        site.is_end = site.folded_into in ends or (site in ends and not (site.weights and site.weights.norm))


class _Planner:
    def __init__(self, plan: Plan, layout: Layout) -> None:
        self.plan, self.layout = plan, layout
        self.sites: dict[Node, Site] = {}
        self.by_call: dict[CallKey, Site] = {}
        self.shared: dict[tuple[Value, Format], Quantizer] = {}
        self.folded_gains: dict[Value, tuple[float, ...]] = {}
        self.non_negative: set[Value] = set()
        graph = layout.graph
        self.before_layers = graph.ancestors(
            each for node in graph.nodes if node.kind in WEIGHTED for each in node.producers
        )
        self.results: dict[Node, Format] = {}  # the calls that end in a layer's own rounding
        self.on_levels: dict[Value, Quantizer] = {}  # the values that are already rounded, and by what

    def add_gain(self, index: int, factors: tuple[float, ...]) -> None:
        value = self.layout.graph.inputs[index]
        if self.layout.takes_gain(value):
            self.folded_gains[value] = factors
        else:
            quantizer = self._new_quantizer(f":input{index}", self.plan.target.activation_format)
            self.plan.gains.append(Gain(index, factors, quantizer))

    def visit(self, node: Node) -> None:
        passes_sign = node.kind in ("cat", "max_pool", "identity") and self.non_negative.issuperset(node.inputs)
        if node.kind in ("relu", "relu6") or passes_sign:
            self.non_negative.update(node.outputs)

        rule = self.layout.rules.get(node)
        if rule is None or (rule.obstacle and not rule.rounds):
            if node.kind not in VIEWS:
                self.plan.floats.append((str(node), self._why_float(node)))
            return
        unfolded = f"a Scale layer, since {self.layout.unfolded[node]}" if node in self.layout.unfolded else ""
        if note := (f"simulated, but not exportable: {rule.obstacle}" if rule.obstacle else rule.note or unfolded):
            self.plan.notes.append((str(node), note))
        if node.kind not in VIEWS and (rule.rounds or node.kind in ("batch_norm", "relu", "relu6", "leaky_relu")):
            self._add_site(node)
        if rule.keeps_levels and node.inputs:
            site = self.sites.get(node)
            if rounder := (site.inputs[0][1] if site and site.inputs else self.on_levels.get(node.inputs[0])):
                self.on_levels.update(dict.fromkeys(node.outputs, rounder))

    def _why_float(self, node: Node) -> str:
        if node not in self.layout.network and node in self.layout.unfolded:
            return f"outside the network, and not folded: {self.layout.unfolded[node]}"
        if node not in self.layout.network:
            return "pre- or post-processing, outside the network"
        return self.layout.rules[node].obstacle if node in self.layout.rules else "an override asks for float"

    def _add_site(self, node: Node) -> None:
        rule, target = self.layout.rules[node], self.layout.targets[node]
        assert target is not None
        if node.call in self.by_call:  # two joined patterns that begin with one call
            self.sites[node] = self.by_call[node.call]
            return
        name = f"{node.module.replace('.', '/')}:{node.kind}{node.call.number}"
        site = self.sites[node] = self.by_call[node.call] = Site(str(node), name, node.kind, node.module, rule)
        site.arguments = {name: each for name, each in node.arguments.items() if type(each) in (int, float)}
        self.plan.sites.append(site)
        if rule.rounds:
            for position, value in zip(node.positions, node.inputs, strict=True):
                if value.dtype.is_floating_point:
                    quantizer = self._input_quantizer(f"{name}:in{position}", value, target.activation_format)
                    quantizer.kept |= node.kind in _KEEPS_INPUT
                    site.inputs.append((position, quantizer))
        if rule.rewrite is not None:
            count = rule.rewrite.inner
            site.inner = [self._new_quantizer(f"{name}:step{step}", target.activation_format) for step in range(count)]
        if node.kind in WEIGHTED:
            site.weights = self._weights(node, target.weight_format)
            self.plan.last_weighted = site
        elif self.layout.is_folded(node):
            site.folded_into = self.sites[node.producers[0]]
        if rule.rounds_result:
            self.results[self.layout.requantized_at(node)] = target.activation_format
        if (fmt := self.results.get(node)) and not self.layout.is_rounded_by_readers(node.outputs[0], fmt):
            site.result = self.on_levels[node.outputs[0]] = self._new_quantizer(f"{name}:out", fmt, node.outputs[0])

    def _new_quantizer(self, name: str, fmt: Format, value: Value | None = None) -> Quantizer:
        self.plan.formats[fmt.bits] = fmt
        is_output = value is not None and value.producer is not None and value.producer not in self.before_layers
        self.plan.quantizers.append(Quantizer(len(self.plan.quantizers), name, fmt, is_output=is_output))
        return self.plan.quantizers[-1]

    def _input_quantizer(self, name: str, value: Value, fmt: Format) -> Quantizer:
        if (value, fmt) not in self.shared:
            quantizer = self.shared[value, fmt] = self._new_quantizer(name, fmt, value)
            quantizer.sources, quantizer.dropouts = self._sources(value), self._dropouts(value)
            self.plan.dropped += [quantizer] if quantizer.dropouts else []
        self.shared[value, fmt].readers += 1
        return self.shared[value, fmt]

    def _dropouts(self, value: Value) -> tuple[tuple[nn.Module, float], ...]:
        """Those that training will switch on."""
        node = value.producer
        if node is None or node.kind not in VIEWS:
            return ()
        is_idle = node.name == "dropout" and not node.arguments.get("train", node.arguments["training"])
        own = [(self.layout.modules[node.module], float(node.arguments["p"]))] if is_idle else []
        return (*own, *self._dropouts(node.inputs[0]))

    def _sources(self, value: Value) -> tuple[int, ...]:
        """A maximum that was rounded once can measure a step too low, so such ranges are derived and not measured."""
        if (rounder := self.on_levels.get(value)) is not None:
            return rounder.sources or (rounder.row,)
        node = value.producer
        site = self.sites.get(node) if node else None
        if node is None or site is None or not site.rule.keeps_range:
            return ()
        if node.kind == "max_pool" and value not in self.non_negative:
            return ()  # the most negative input may not come out
        return tuple(row for _, quantizer in site.inputs for row in quantizer.sources or (quantizer.row,))

    def _weights(self, node: Node, fmt: Format) -> Weights:
        module = self.layout.modules[node.module]
        own = all(node.arguments[name] is own_tensor(module, name) for name in ("weight", "bias"))
        path = self.layout.norms[node].module if node in self.layout.norms else None
        return Weights(
            fmt,
            Channels.of(node),
            tuple(node.arguments["weight"].shape),
            norm=None if path is None else cast(BatchNormBase, self.layout.modules[path]),
            norm_path=path,
            gain=self.folded_gains.get(node.inputs[0]),
            module=module if own else None,
        )

    def fill_slots(self) -> None:
        trailing = False
        for (module, kind, number), site in self.by_call.items():
            slots = self.plan.slots_by_module.setdefault(module, {})
            if kind not in slots:
                calls = self.layout.graph.calls[module, kind]
                slots[kind] = Slot(len(self.plan.slots), module, kind, [None] * calls, 0)
                self.plan.slots.append(slots[kind])
            slots[kind].sites[number] = site
            if not trailing:
                slots[kind].needed = number + 1
            trailing |= site is self.plan.last_weighted

    def find_single_calls(self) -> None:
        for slot in self.plan.slots:
            module = self.layout.modules[slot.module]
            # A subclass can change the call without changing `forward`.
            stock = type(module).__module__.startswith("torch.nn.modules") and type(module).forward in MODULE_CALLS
            whole = all(site is not None and (site.folded_into or slot.kind != "batch_norm") for site in slot.sites)
            if stock and whole and getattr(module, "padding_mode", "zeros") == "zeros":
                self.plan.single_calls[slot.module] = slot

    def list_unused_weights(self) -> None:
        """Weights that no recorded layer used, such as a training-only head's, or those inside a fused attention op."""
        layers = [node for node in self.layout.graph.nodes if node.kind in WEIGHTED]
        attention = {
            name
            for path, module in self.layout.modules.items()
            if isinstance(module, nn.MultiheadAttention)
            for name, _ in module.named_modules(prefix=path)
        }
        used = {id(node.arguments["weight"]) for node in layers}
        for path, module in self.layout.modules.items():
            matrices = [
                name for name, each in module.named_parameters(recurse=False) if each.dim() > 1 and id(each) not in used
            ]
            if matrices and path not in self.plan.weighted_modules and "parametrizations" not in path.split("."):
                reason = (
                    f"no convolution or Linear used these weights ({', '.join(matrices)}) in the example's eval forward"
                )
                if path in attention:
                    reason = (
                        "nn.MultiheadAttention runs its projections inside one op. Use Linear layers to quantize them"
                    )
                self.plan.floats.append((path or "(model)", reason))
