"""Build a plan from a graph: place the quantizers, and list what stays float."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..errors import ArgumentError
from ..formats import Format
from ..graph.nodes import CallKey, Graph, Node, Value
from ..graph.ops import MODULE_CALLS, OPS
from .annotation import Annotation, annotate
from .folding import Channels, FoldStep
from .fusion import schedule_fusion
from .plan import Plan, Quantizer, ScaledInput, Site, Weights, make_plan, site_name
from .settings import Settings


def build_plan(
    graph: Graph, modules: dict[str, nn.Module], settings: Settings, rounds_scaled_inputs: bool = False
) -> Plan:
    """Plan a model from its graph and its modules by path, without running it. Neither is changed."""
    graph = graph if settings.takes_transformers else graph.without_composites()
    traced, graph = graph, graph.copy()  # the plan keeps the trace as it was, to plan from again
    outputs = graph.results_of(settings.outputs) if settings.outputs else graph.outputs
    annotation = annotate(graph, modules, settings)
    builder, embeddings = _Builder(annotation), annotation.embeddings
    scaled_inputs = builder.scaled_inputs(settings.target.activation_format) if rounds_scaled_inputs else ()
    for node in graph.nodes:
        builder.visit(node)
    sites, formats = list(builder.by_call.values()), builder.formats
    if not any(site.weights for site in sites):
        raise ArgumentError("Nothing to quantize: the example inputs reach no convolution or Linear that has a target.")
    weighted_modules = frozenset(module for module, kind in graph.calls if OPS[kind].weighted)
    return make_plan(
        sites,
        builder.quantizers,
        graph.calls,
        [path for path, module in annotation.modules.items() if _makes_known_call(module)],
        graph=traced,
        formats=tuple(formats),
        scaled_inputs=scaled_inputs,
        ends=_ends(graph, outputs, builder.by_call),
        schedule=schedule_fusion(annotation, builder.sites, formats, settings),
        floats=(*builder.floats, *_unused_weights(annotation, weighted_modules.union(embeddings))),
        notes=(*((path, f"its table is stored as {fmt}") for path, fmt in embeddings.items()), *builder.notes),
        embeddings=embeddings,
        spelled_out=graph.spelled_out(),
        weighted_modules=weighted_modules,
        frozen_norms=_frozen_norms(annotation),
    )


class _Builder:
    def __init__(self, annotation: Annotation) -> None:
        self.annotation, graph = annotation, annotation.graph
        self.sites: dict[Node, Site] = {}
        self.by_call: dict[CallKey, Site] = {}
        self.quantizers: list[Quantizer] = []
        self.formats: list[Format] = []
        self.floats: list[tuple[str, str]] = []
        self.notes: list[tuple[str, str]] = []
        self.by_input: dict[tuple[Value, Format, float, str | None, bool], Quantizer] = {}
        self.non_negative: set[Value] = set()
        self.before_layers = graph.ancestors(
            each for node in graph.nodes if node.op.weighted for each in node.producers
        )
        self.requantized: dict[Node, Format] = {}  # the calls that end in a layer's own rounding
        self.rounded_by: dict[Value, Quantizer] = {}  # the values that are already on a quantizer's levels

    def scaled_inputs(self, fmt: Format) -> tuple[ScaledInput, ...]:
        return tuple(
            ScaledInput(index, self.annotation.input_scales[value], self._new_quantizer(f":input{index}", fmt))
            for index, value in enumerate(self.annotation.graph.inputs)
            if value in self.annotation.input_scales and self.annotation.folded_scales(value) is None
        )

    def visit(self, node: Node) -> None:
        if node.op.clamps or (node.op.keeps_max and self.non_negative.issuperset(node.inputs)):
            self.non_negative.update(node.outputs)
        spec = self.annotation.specs.get(node)
        if spec is not None and node.op.weighted and spec.inputs != "own" and not spec.unsupported:
            self.floats.append((str(node), spec.note or "the target runs it in float"))
        if spec is None or (spec.unsupported and spec.inputs != "own"):
            if not node.op.view and (node.name != "embedding" or node.module not in self.annotation.embeddings):
                self.floats.append((str(node), self._why_float(node)))
            return
        if spec.unsupported:
            self.notes.append((str(node), f"simulated, but not exportable: {spec.unsupported}"))
        elif node in self.annotation.unfolded:
            self.notes.append((str(node), f"{spec.note or 'not folded'}, since {self.annotation.unfolded[node]}"))
        elif spec.note:
            self.notes.append((str(node), spec.note))
        needs_site = "own" in (spec.inputs, spec.output) or node.op.in_epilogue or self.annotation.is_folded(node)
        if needs_site and not node.op.view:
            # Two joined patterns can begin with one call.
            self.sites[node] = self.by_call[node.call] = self.by_call.get(node.call) or self._new_site(node)
        if spec.output == "shared" and node.inputs:
            site = self.sites.get(node)
            if quantizer := (site.inputs[0][1] if site and site.inputs else self.rounded_by.get(node.inputs[0])):
                self.rounded_by.update(dict.fromkeys(node.outputs, quantizer))

    def _why_float(self, node: Node) -> str:
        annotation = self.annotation
        if node not in annotation.network and node in annotation.unfolded:
            return f"outside the network, and not folded: {annotation.unfolded[node]}"
        if node not in annotation.network:
            return "pre- or post-processing, outside the network"
        return annotation.specs[node].unsupported if node in annotation.specs else "an override asks for float"

    def _new_site(self, node: Node) -> Site:
        annotation, name = self.annotation, site_name(node.call, node.kind)
        spec, target = annotation.specs[node], annotation.targets[node]
        assert target is not None
        fmt, is_rectified = target.activation_format, spec.rewrite is not None and spec.rewrite.relu_first
        ways: Sequence[str] = annotation.joins.get(node) or [spec.inputs] * len(node.inputs)
        unscaled = {} if node.op.weighted else annotation.unscaled  # a layer has its own `input_scales`
        factors = spec.input_factors or [1 / unscaled.get(value, 1) for value in node.inputs]
        by_position = {
            position: self._input_quantizer(
                name, position, value, fmt, factor, is_rectified, way == "joint", spec.smooths
            )
            for position, value, way, factor in zip(node.positions, node.inputs, ways, factors, strict=False)
            if way in ("own", "joint") and value.dtype.is_floating_point
        }
        joint = tuple(dict.fromkeys(row for each in by_position.values() for row in each.sources or (each.row,)))
        for position, way in zip(node.positions, ways, strict=False):
            if way == "joint" and position in by_position and len(by_position) > 1:
                by_position[position] = self._changed(by_position[position], sources=joint)
        inputs = tuple(by_position.items())
        steps = range(spec.rewrite.inner if spec.rewrite else 0)
        inner = tuple(self._new_quantizer(f"{name}:step{step}", fmt) for step in steps)
        if spec.output == "own":
            self.requantized[annotation.requantized_at(node)] = fmt
        output, result = None, node.outputs[0]
        if node in self.requantized and not annotation.is_rounded_by_readers(result, self.requantized[node]):
            output = self.rounded_by[result] = self._new_quantizer(f"{name}:out", self.requantized[node], result)
        return Site(
            len(self.by_call),
            node.call,
            str(node),
            node.op,
            {
                key: each
                for key, each in node.arguments.items()
                if type(each) in (int, float, str, bool) and key != "inplace"
            },
            inputs,
            spec.rewrite,
            inner,
            self._weights(node, target.weight_format_of(node)) if node.op.weighted and inputs else None,
            self.sites[annotation.folded_into[node]].index if annotation.is_folded(node) else None,
            output,
            (node.keeps_view and node.op.aliases) or node in annotation.unrounded,
            spec.output == "own",
            bool(node.part_of),
        )

    def _new_quantizer(self, name: str, fmt: Format, value: Value | None = None, is_input: bool = False) -> Quantizer:
        if fmt not in self.formats:
            self.formats.append(fmt)
        is_output = value is not None and value.producer is not None and value.producer not in self.before_layers
        sources, dropouts = (self._sources(value), _dropouts(value)) if value and is_input else ((), ())
        row = len(self.quantizers)
        self.quantizers.append(Quantizer(row, name, fmt, self.formats.index(fmt), sources, is_output, dropouts))
        return self.quantizers[row]

    def _input_quantizer(
        self,
        site: str,
        position: int,
        value: Value,
        fmt: Format,
        factor: float,
        is_rectified: bool,
        is_joint: bool,
        smooths: bool,
    ) -> Quantizer:
        key = value, fmt, factor, site if is_joint else None, smooths  # a joint range must not reach other readers
        if key not in self.by_input:
            name = f"{site}:in{position}" if factor == 1 else f"{site}:scaled{position}"
            quantizer = self._new_quantizer(name, fmt, value, is_input=True)
            if is_rectified or factor != 1 or smooths:  # the range that it would derive is another tensor's
                quantizer = self._changed(
                    quantizer, sources=(), factor=factor, smoothed_width=value.shape[-1] if smooths else 0
                )
            self.by_input[key] = quantizer
        return self.by_input[key]

    def _changed(self, quantizer: Quantizer, **changes: Any) -> Quantizer:
        self.quantizers[quantizer.row] = replace(quantizer, **changes)
        return self.quantizers[quantizer.row]

    def _sources(self, value: Value) -> tuple[int, ...]:
        """Return the rows that a shared or derived range comes from.

        Such a range is not measured, since a maximum that was rounded once can measure a step too low.
        """
        if (quantizer := self.rounded_by.get(value)) is not None:
            return quantizer.sources or (quantizer.row,)
        node = value.producer
        if node is None or node not in self.sites or self.annotation.specs[node].output != "derived":
            return ()
        if node.op.reduces and value not in self.non_negative:
            return ()  # the most negative input may not come out of a max pool
        return tuple(row for _, each in self.sites[node].inputs for row in each.sources or (each.row,))

    def _weights(self, node: Node, fmt: Format) -> Weights:
        return Weights(
            fmt,
            Channels.of(node),
            tuple(node.arguments["weight"].shape),
            self.annotation.fold_of(node),
            self.annotation.folded_scales(node.inputs[0]),
            node.has_own_weights,
        )


def _dropouts(value: Value) -> tuple[tuple[str, float], ...]:
    """Return the dropouts just before the value that training will switch on."""
    node = value.producer
    if node is None or not node.op.view:
        return ()
    is_idle = node.name == "dropout" and not node.arguments.get("train", node.arguments["training"])
    return (*([(node.module, float(node.arguments["p"]))] if is_idle else []), *_dropouts(node.inputs[0]))


def _ends(graph: Graph, outputs: list[Value], by_call: dict[CallKey, Site]) -> frozenset[int]:
    """Return the indices of the last sites before these outputs."""
    sites = {node: by_call[node.call] for node in graph.nodes if not node.op.view and node.call in by_call}
    reached = {value.producer for value in outputs}
    if not reached & graph.descendants(sites):  # the outputs come from code outside torch
        reached = {node for node in graph.nodes if not node.consumers}
    ends = set()
    for node in reversed(graph.nodes):
        if node in reached and node in sites:
            ends.add(sites[node].index)
        elif node in reached:
            reached.update(node.producers)
    # A layer's result only exists with its BatchNorm folded in.
    norm_of = {site.folded_into: site.index for site in by_call.values()}
    return frozenset(norm_of.get(index, index) for index in ends)


def _frozen_norms(annotation: Annotation) -> dict[str, FoldStep]:
    """Return the modules that are no BatchNorm, and whose whole eval forward is one folded batch_norm."""
    graph, found = annotation.graph, {}
    for node in annotation.folded_into:
        module = annotation.modules[node.module]
        if node.kind == "batch_norm" and (step := FoldStep.of(node, module)) and step.constants:
            is_alone = all(each is node for each in graph.nodes if each.module == node.module)
            if is_alone and graph.results[node.module] == node.outputs and next(module.children(), None) is None:
                found[node.module] = step
    return found


def _makes_known_call(module: nn.Module) -> bool:
    # A subclass can change the call without changing `forward`.
    is_stock = type(module).__module__.startswith("torch.nn.modules") and type(module).forward in MODULE_CALLS
    return is_stock and getattr(module, "padding_mode", "zeros") == "zeros"


def _unused_weights(annotation: Annotation, weighted_modules: frozenset[str]) -> list[tuple[str, str]]:
    """List weights that no traced layer used, such as a training-only head's, or those inside an attention op."""
    attention = {
        name
        for path, module in annotation.modules.items()
        if isinstance(module, nn.MultiheadAttention)
        for name, _ in module.named_modules(prefix=path)
    }
    found = []
    for path, names in annotation.graph.unused_weights.items():
        if names and path not in weighted_modules and "parametrizations" not in path.split("."):
            reason = f"no convolution or Linear used these weights ({', '.join(names)}) in the example's eval forward"
            if path in attention:
                reason = "nn.MultiheadAttention runs its projections inside one op. Use Linear layers to quantize them"
            found.append((path or "(model)", reason))
    return found
