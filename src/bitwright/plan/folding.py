"""Folding BatchNorm, or any constant scale and shift of each channel, into the layer before it."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import PlanError
from ..graph.constants import Recipe, evaluate, modules_in
from ..graph.nodes import CallKey, Graph, Node
from ..kernels.strides import swap_channels
from ..kernels.weights import fold_vectors
from ..torch_internals import BatchNormBase

Modules = Mapping[str, Any]  # by path
# From a layer's bias to the factor on each output channel's weights, and the folded bias.
Vectors = Callable[[Tensor | None], tuple[Tensor, Tensor | None]]
BRANCHES = "branches"  # the op of a step that adds the results of other layers


@dataclass(frozen=True)
class FoldStep:
    """One call that a layer takes in."""

    call: CallKey
    op: str  # "batch_norm", or "mul", "div", "add", "sub" or "rsub" with the layer's result as the first operand
    constants: tuple[Recipe, ...] = ()  # its other arguments; none for a BatchNorm module, which has them itself
    position: int = 0  # where the call really has the layer's result
    branches: tuple["Branch", ...] = ()  # for BRANCHES, as is the next
    shape: tuple[int, ...] = ()  # of the layer's weight

    @property
    def is_norm_module(self) -> bool:
        return self.op == "batch_norm" and not self.constants

    @staticmethod
    def of(node: Node, module: nn.Module) -> "FoldStep | None":
        """Return None unless the call scales or shifts each channel by a constant."""
        if isinstance(node.constant, FoldStep):
            return node.constant
        if node.kind == "batch_norm" and isinstance(module, BatchNormBase) and "running_var" in node.own_tensors:
            return FoldStep(node.call, node.kind)
        if node.constant is None or not node.has_gradient or _depends_on_mode(module):
            return None
        if not node.direct or node.inputs[0].dtype != node.outputs[0].dtype:
            return None
        if node.kind == "batch_norm":
            return FoldStep(node.call, node.kind, tuple(node.constant))
        (position,), is_plain = node.positions, node.arguments.get("alpha", 1) == 1
        op = {"mul": "mul", "add": "add", "sub": "rsub", "rsub": "sub"}.get(node.name) if position else node.name
        if op not in ("mul", "div", "add", "sub", "rsub") or not is_plain or node.arguments.get("rounding_mode"):
            return None
        return None if position and node.in_place else FoldStep(node.call, op, (node.constant,), position)

    def values(self, modules: Modules, device: torch.device) -> list[Any]:
        found = [evaluate(each, modules, device) for each in self.constants]
        return [each.reshape(-1) if isinstance(each, Tensor) else each for each in found]

    def run(self, modules: Modules, module: nn.Module, x: Tensor) -> Tensor:
        """Stand in for the forward of a module that is only this norm. Some spell it otherwise under autograd."""
        mean, variance, gamma, beta, eps = self.values(modules, x.device)
        return F.batch_norm(x, mean, variance, gamma, beta, False, 0.0, eps)

    def apply(self, modules: Modules, device: torch.device, scale: Any, bias: Any) -> tuple[Any, Any]:
        if self.op == "batch_norm":
            own = (
                _vectors(self.values(modules, device), bias)
                if self.constants
                else norm_vectors(modules[self.call.module], bias)
            )
            return own if scale is None else (scale * own[0], own[1])
        if self.op == BRANCHES:
            biases = [bias, *(each.folded(modules, device, self.shape)[1] for each in self.branches)]
            zeros = torch.zeros(self.shape[0], device=device)
            return zeros + 1 if scale is None else scale, sum((each for each in biases if each is not None), zeros)
        (constant,), scale = self.values(modules, device), 1.0 if scale is None else scale
        if self.op in ("mul", "div"):
            factor = constant if self.op == "mul" else 1 / constant
            return scale * factor, None if bias is None else bias * factor
        bias = 0.0 if bias is None else bias
        scale, bias = (-scale, -bias) if self.op == "rsub" else (scale, bias)
        bias = bias - constant if self.op == "sub" else bias + constant
        return scale * torch.ones_like(bias) if isinstance(bias, Tensor) else scale, bias


def _depends_on_mode(module: nn.Module) -> bool:
    """Return whether the module's own code reads `training`. The eval trace then says nothing of what training does."""
    classes = [each for each in type(module).__mro__ if not each.__module__.startswith("torch.")]
    members = [*vars(module).values(), *(each for kind in classes for each in vars(kind).values())]
    return any("training" in inspect.unwrap(each).__code__.co_names for each in members if inspect.isfunction(each))


@dataclass(frozen=True)
class Fold:
    """The calls that one layer takes in, in order."""

    steps: tuple[FoldStep, ...] = ()

    @staticmethod
    def of(nodes: list[Node], modules: Modules) -> "Fold":
        return Fold(tuple(filter(None, (FoldStep.of(node, modules[node.module]) for node in nodes))))

    @property
    def norm(self) -> str | None:
        """The path of the BatchNorm module among them."""
        return next((step.call.module for step in self.steps if step.is_norm_module), None)

    @property
    def is_plain(self) -> bool:
        """Whether it is one BatchNorm module or nothing, which is what the fused kernels fold."""
        return all(step.is_norm_module for step in self.steps)

    @property
    def has_branches(self) -> bool:
        return any(step.op == BRANCHES for step in self.steps)

    def modules(self) -> list[str]:
        return list(dict.fromkeys(step.call.module or "(model)" for step in self.steps))

    def bound(self, modules: Modules, device: torch.device) -> Vectors | None:
        return BoundFold(self, modules, device) if self.steps else None

    def vectors(self, modules: Modules, device: torch.device, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        scale, bias = None, None if bias is None else widened(bias)
        for step in self.steps:
            scale, bias = step.apply(modules, device, scale, bias)
        assert scale is not None
        return scale, bias


@dataclass(frozen=True)
class BoundFold:
    """A fold on a model, as `Vectors`."""

    fold: Fold
    modules: Modules
    device: torch.device

    def __call__(self, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        return self.fold.vectors(self.modules, self.device, bias)

    def added_weights(self) -> Iterator[Tensor]:
        """Yield what each merged branch adds to the folded weight."""
        for index, step in enumerate(self.fold.steps):
            later = Fold(tuple(each for each in self.fold.steps[index + 1 :] if each.op != BRANCHES))
            for branch in step.branches:
                weight = branch.folded(self.modules, self.device, step.shape)[0]
                vectors = later.bound(self.modules, self.device)
                yield fold_weights(weight, None, Channels(False, 1), vectors)[0]


@dataclass(frozen=True)
class Branch:
    """A convolution beside a layer, or the identity, and what follows it up to their sum."""

    module: str | None
    fold: Fold

    def folded(self, modules: Modules, device: torch.device, shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
        """Return its weight, in the middle of a kernel of the layer's shape, and its bias."""
        if self.module is None:
            identity = torch.eye(shape[1], device=device).repeat(shape[0] // shape[1], 1)
            weight, bias = identity.reshape(*shape[:2], *[1] * len(shape[2:])), None
        else:
            weight, bias = modules[self.module].weight, getattr(modules[self.module], "bias", None)
        weight, bias = fold_weights(weight, bias, Channels(False, 1), self.fold.bound(modules, device))
        margins = [(big - small) // 2 for big, small in zip(shape[2:], weight.shape[2:], strict=True)]
        return F.pad(weight, [side for each in reversed(margins) for side in (each, each)]), bias


def find_folds(
    graph: Graph, modules: Modules, allows: Callable[[Node, FoldStep], bool] = lambda node, step: True
) -> tuple[dict[Node, list[Node]], dict[Node, str]]:
    """Return the calls that each layer takes in, by data flow, and why each other BatchNorm cannot fold."""
    layers = [node for node in graph.nodes if node.op.weighted]
    inner = graph.ancestors(layers)
    folds = {layer: chain for layer in layers if (chain := _chain(layer, modules, allows, inner))}
    folded = {node for chain in folds.values() for node in chain}
    norms = [node for node in graph.nodes if node.kind == "batch_norm" and node not in folded]
    return folds, {node: _why_not_folded(node, modules[node.module]) for node in norms}


def _chain(layer: Node, modules: Modules, allows: Callable[[Node, FoldStep], bool], inner: set[Node]) -> list[Node]:
    chain: list[Node] = []
    value, length, has_norm = layer.outputs[0], 0, False
    # The channels come second only in a batch, which has as many axes as the weight.
    while len(value.shape) == layer.arguments["weight"].dim() and (node := value.sole_consumer) is not None:
        step = FoldStep.of(node, modules[node.module])
        if step is None or node.arguments.get("training") or not allows(node, step):
            break
        if step.is_norm_module and has_norm:
            break
        if step.constants and not (node in inner or _is_merged(node) or _has_own_module(step, layer)):
            break  # it may be decoding, which only eval mode runs
        chain.append(node)
        value, has_norm = node.outputs[0], has_norm or step.is_norm_module
        constant = node.arguments["input" if step.position else "other"] if node.kind in ("mul", "add") else None
        if (
            node.kind == "batch_norm"
            or step.op == BRANCHES
            or (isinstance(constant, Tensor) and constant.numel() == value.shape[1])
        ):
            length = len(chain)  # a last factor for all channels gains nothing, and often follows a schedule
    return chain[:length]


def _is_merged(step: Node) -> bool:
    """Return whether a step leads on to a sum of branches, which its layer must take in."""
    node = step.outputs[0].sole_consumer
    is_step = node is not None and (node.constant is not None or node.kind == "batch_norm")
    return is_step and node is not None and (isinstance(node.constant, FoldStep) or _is_merged(node))


def _has_own_module(step: FoldStep, layer: Node) -> bool:
    """Return whether the step is the work of a module of its own, from that module's tensors."""
    path = step.call.module
    is_around = not path or f"{layer.module}.".startswith(f"{path}.")
    return not is_around and all(modules_in(each) <= {path} for each in step.constants)


def _why_not_folded(node: Node, module: nn.Module) -> str:
    (source,) = node.inputs
    if node.arguments["training"]:
        return "it keeps no running statistics"
    if FoldStep.of(node, module) is None:
        return "it is no BatchNorm module, and its statistics or its forward may differ in training"
    if source.producer is None or not source.producer.op.weighted:
        return "it does not directly follow a convolution or Linear"
    if source.sole_consumer is None:
        return "something else reads its input"
    if len(source.shape) != source.producer.arguments["weight"].dim():
        return "it normalizes another axis than the layer's output channels"
    if isinstance(module, BatchNormBase):
        return "an override leaves it, or the layer before it, in float"
    return "it is not a BatchNorm module"


@dataclass(frozen=True)
class Channels:
    """Where a layer's weight keeps its channels."""

    transposed: bool
    groups: int

    @staticmethod
    def of(node: Node) -> "Channels":
        return Channels(node.kind == "deconv", node.arguments.get("groups", 1))

    def outputs_first(self, weight: Tensor) -> Tensor:
        """Move the output channels to the first axis. Applied again, it gives the layer's own form."""
        return swap_channels(weight, self.groups) if self.transposed else weight

    def per_output(self, factors: Tensor, weight: Tensor) -> Tensor:
        """Shape one factor an output channel to multiply the weight."""
        return self._spread(factors, weight, first_axis=not self.transposed)

    def per_input(self, factors: Tensor, weight: Tensor) -> Tensor:
        return self._spread(factors, weight, first_axis=self.transposed)

    def any_per_output(self, weight: Tensor) -> Tensor:
        """Return whether each output channel has a weight that is not zero, shaped as by `per_output`."""
        if not self.transposed:
            return weight.any(tuple(range(1, weight.dim())), keepdim=True)
        return self.per_output(weight.flatten(2).unflatten(0, (self.groups, -1)).any((1, 3)), weight)

    def _spread(self, factors: Tensor, weight: Tensor, first_axis: bool) -> Tensor:
        if first_axis:
            return factors.reshape(-1, *[1] * (weight.dim() - 1))
        grouped = factors.reshape(self.groups, 1, -1).expand(-1, weight.shape[0] // self.groups, -1)
        return grouped.reshape(*weight.shape[:2], *[1] * (weight.dim() - 2))


def widened(x: Tensor) -> Tensor:
    """Convert to float32, unless x is float64. Weights are folded and rounded in that, as a chip's tools do."""
    return x if x.dtype == torch.float64 else x.float()


def norm_vectors(norm: BatchNormBase, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the factor on each output channel's weights, and the folded bias."""
    if norm.running_var is None:
        raise PlanError("A folded BatchNorm has lost its statistics since prepare(). Call bitwright.prepare() again.")
    if hasattr(norm.weight, "device_mesh"):
        raise PlanError(
            "A BatchNorm is sharded apart from the layer that it folds into. Shard a module that holds both."
        )
    return _vectors([norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps], bias)


def _vectors(arguments: list[Any], bias: Any) -> tuple[Tensor, Tensor]:
    mean, variance, gamma, beta, eps = arguments
    mean, variance = widened(mean), widened(variance)
    gamma = torch.ones_like(mean) if gamma is None else widened(gamma)
    beta = torch.zeros_like(mean) if beta is None else widened(beta)
    return fold_vectors(gamma, beta, mean, variance + eps, torch.zeros_like(mean) if bias is None else bias)[:2]


def fold_weights(
    weight: Tensor, bias: Tensor | None, channels: Channels, vectors: Vectors | None, input_scales: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Return the float weight and bias of the chip's layer. `input_scales` has a factor for each input channel."""
    weight, bias = widened(weight), None if bias is None else widened(bias)
    factors = None if input_scales is None else channels.per_input(input_scales.to(weight), weight)
    weight = weight if factors is None else weight * factors
    if vectors is None:
        return weight, bias
    scale, bias = vectors(bias)
    weight = weight * channels.per_output(scale, weight)
    for added in vectors.added_weights() if isinstance(vectors, BoundFold) else ():
        weight = weight + (added if factors is None else added * factors)
    return weight, bias
