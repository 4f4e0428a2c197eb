"""Follow each channel from the layer that makes it to those that read it, and find which must share one scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ...graph.activations import Activation, find_activations
from ...graph.constant_channel import has_constant_channel
from ...graph.inputs import Inputs
from ...graph.nodes import Node, Value
from ...graph.ops import per_axis
from ...runtime.prepared import runtime_of
from ..layers import TunableLayer, tunable_layers

FIXED = 0  # the variable of every channel whose scale must stay 1

# f(s x) = s f(x) for each channel, as long as the channels stay where they are.
_HOMOGENEOUS = ("relu", "leaky_relu", "prelu", "identity", "reshape", "resize", "resample")
_GATES = ("sigmoid", "hardsigmoid")


@dataclass(frozen=True, eq=False)
class ScalableLayer:
    """A convolution or Linear whose parameters can take scales in."""

    path: str
    tunable: TunableLayer
    input: Value
    output: Value  # after its BatchNorm
    is_padded: bool
    can_shift: bool  # whether it has a bias or a BatchNorm
    takes_constant: bool  # whether it can make or read one more channel


@dataclass(frozen=True)
class ChannelMap:
    variables: dict[Value, Tensor]  # for each channel, the number of its scale
    count: int  # of those numbers
    layers: list[ScalableLayer]
    activations: dict[Value, Activation]  # by input, those after a layer that the target can rescale

    def producer(self, value: Value) -> ScalableLayer:
        """Return the layer that makes this tensor, by itself or with its activation."""
        made = next((each.input for each in self.activations.values() if each.output is value), value)
        return next(each for each in self.layers if each.output is made)

    def needs_constant(self, value: Value) -> bool:
        """Return whether a shift of this tensor must come back through a constant channel, and not in biases."""
        return any(each.is_padded or not each.can_shift for each in self.layers if each.input is value)


def follow_channels(model: nn.Module, example: Inputs) -> ChannelMap:
    runtime = runtime_of(model)
    graph, settings = runtime.plan.graph, runtime.settings
    assert graph is not None
    layers = _layers(model)
    made = {layer.output for layer in layers.values()}
    activations = {
        each.input: each
        for each in find_activations(model, example, graph, graph.results_of(settings.outputs) or graph.outputs)
        if each.input in made and settings.target.rescaling_passes(each.function) and _is_map(each.input)
    }
    ties = _Ties()
    for node in graph.nodes:
        if node in layers:
            ties.add(layers[node].output)
        elif node.inputs and (activation := activations.get(node.inputs[0])) is not None:
            ties.variables[activation.output] = ties.of(activation.input)
        elif not any(node in each.nodes for each in activations.values()) and made.isdisjoint(node.outputs):
            _pass_through(node, ties)
    for value in [*(each for each in ties.variables if each.escapes), *graph.results_of(settings.outputs)]:
        ties.fix(value)
    return ChannelMap(ties.resolved(), len(ties.parents), list(layers.values()), activations)


def _is_map(value: Value) -> bool:
    return len(value.shape) == 4 and min(value.shape[1:]) > 1


def _layers(model: nn.Module) -> dict[Node, ScalableLayer]:
    runtime, found = runtime_of(model), {}
    assert runtime.plan.graph is not None
    nodes = {node.call: node for node in runtime.plan.graph.nodes if node.kind != "other"}
    for site, tunable in tunable_layers(model).items():
        node, norm, spec, module = nodes[site.call], tunable.norm, tunable.spec, runtime.modules[site.module]
        has_offset = norm is not None or node.arguments["bias"] is not None
        is_batch = len(node.inputs[0].shape) == len(spec.shape)
        is_own = not has_offset or tunable.offset is (module if norm is None else norm).bias
        if spec.fold.is_plain and is_batch and is_own and (not has_offset or tunable.offset is not None):
            padding = node.arguments.get("padding", 0)
            is_padded = (
                "padded_by" in node.arguments or padding == "same" or (padding != "valid" and any(per_axis(padding, 1)))
            )
            last = nodes[spec.fold.steps[-1].call] if spec.fold.steps else node
            takes_constant = isinstance(module, nn.Conv2d) and (norm is None or isinstance(norm, nn.BatchNorm2d))
            takes_constant = (
                takes_constant and module.groups == spec.channels.groups and not has_constant_channel(module)
            )
            found[node] = ScalableLayer(
                site.module, tunable, node.inputs[0], last.outputs[0], is_padded, has_offset, takes_constant
            )
    return found


class _Ties:
    """A union-find over the channels that layers make."""

    def __init__(self) -> None:
        self.parents, self.variables = [FIXED], dict[Value, Tensor]()

    def add(self, value: Value) -> None:
        own = range(len(self.parents), len(self.parents) + value.shape[1])
        self.parents += own
        self.variables[value] = torch.tensor(own, device="cpu")

    def of(self, value: Value) -> Tensor:
        return self.variables.get(value, torch.full(value.shape[1:2], FIXED, device="cpu"))

    def tie(self, a: Tensor, b: Tensor) -> None:
        for pair in zip(a.tolist(), b.tolist(), strict=True):
            low, high = sorted(map(self._root, pair))
            self.parents[high] = low

    def fix(self, value: Value) -> None:
        if value in self.variables:
            self.tie(self.variables[value], torch.full_like(self.variables[value], FIXED))

    def resolved(self) -> dict[Value, Tensor]:
        roots = torch.tensor([self._root(each) for each in range(len(self.parents))], device="cpu")
        return {value: roots[own] for value, own in self.variables.items() if roots[own].any()}

    def _root(self, variable: int) -> int:
        while self.parents[variable] != variable:
            variable = self.parents[variable]
        return variable


def _pass_through(node: Node, ties: _Ties) -> None:
    """Give the node's results their inputs' variables, or else fix those."""
    carried = _carried(node)
    found = _moved(node, [ties.of(value) for value in carried], ties) if carried else None
    fits = found is not None and [(len(each),) for each in found] == [value.shape[1:2] for value in node.outputs]
    if found is not None and fits:
        ties.variables.update(zip(node.outputs, found, strict=True))
    for value in node.inputs:
        if not fits or value not in carried:
            ties.fix(value)


def _carried(node: Node) -> list[Value]:
    """Return the inputs whose scales could come out again."""
    values = node.inputs + node.outputs
    if not node.outputs or any(len(each.shape) < 2 or each.shape[0] != values[0].shape[0] for each in values):
        return []
    if node.name != "mul" or len(node.inputs) != 2:
        return node.inputs
    gates = [each for each in node.inputs if each.producer is not None and each.producer.kind in _GATES]
    return [each for each in node.inputs if each not in gates] if len(gates) == 1 else []


def _moved(node: Node, given: list[Tensor], ties: _Ties) -> Sequence[Tensor] | None:
    arguments, first, rank = node.arguments, given[0], len(node.inputs[0].shape)
    if node.kind in _HOMOGENEOUS or node.op.pool or (node.name == "mul" and len(node.inputs) == 2):
        return [first] if not node.op.pool or rank > 3 else None
    if node.kind in ("mean", "amax"):
        axes = arguments["dim"] if isinstance(arguments["dim"], Sequence) else [arguments["dim"] or 0]
        return [first] if axes and all(axis % rank > 1 for axis in axes) else None
    if node.kind == "pad":
        is_spatial = not any(arguments["pad"][2 * (rank - 2) :])
        return [first] if is_spatial and arguments["value"] in (None, 0, -math.inf) else None
    is_whole = len(node.inputs) == (len(arguments["tensors"]) if node.kind == "cat" else 2)
    if node.kind == "cat" and is_whole and arguments["dim"] % rank == 1:
        return [torch.cat(given)]
    if node.kind in ("cat", "add", "maximum") and is_whole and len({len(each.shape) for each in node.inputs}) == 1:
        for other in given[1:]:
            ties.tie(first, other)
        return [first]
    if node.kind == "split":
        sizes = [value.shape[1] for value in node.outputs]
        return first.split(sizes) if arguments["dim"] % rank == 1 else [first] * len(sizes)
    if node.kind == "slice":
        picked = first.reshape(1, -1, *[1] * (rank - 2)).expand(node.inputs[0].shape)[arguments["index"]]
        return [picked.movedim(1, -1)[(0,) * (rank - 1)]] if picked.numel() and picked.dim() == rank else None
    if node.kind == "pick_channels":
        return [first[arguments["channels"]]]
    return [first.reshape(arguments["groups"], -1).T.flatten()] if node.kind == "channel_shuffle" else None
