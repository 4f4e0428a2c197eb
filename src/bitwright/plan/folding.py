"""Folding BatchNorm into the layer before it: which pairs fold, and the arithmetic."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import PlanError
from ..graph.nodes import Graph, Node
from ..kernels.strides import swap_channels
from ..kernels.weights import fold_vectors
from ..torch_internals import BatchNormBase


def find_pairs(graph: Graph, modules: dict[str, nn.Module]) -> tuple[dict[Node, Node], dict[Node, str]]:
    """Return each weighted call's BatchNorm call, by data flow, and why each other BatchNorm cannot fold."""
    pairs, reasons = {}, {}
    for node in graph.nodes:
        if node.kind == "batch_norm":
            if reason := _why_not_folded(node, modules[node.module]):
                reasons[node] = reason
            else:
                pairs[node.producers[0]] = node
    return pairs, reasons


def _why_not_folded(node: Node, module: nn.Module) -> str:
    (source,) = node.inputs
    if node.arguments["training"]:
        return "it keeps no running statistics"
    if not isinstance(module, BatchNormBase) or "running_var" not in node.own_tensors:
        return "it is not a BatchNorm module"
    if source.producer is None or not source.producer.op.weighted:
        return "it does not directly follow a convolution or Linear"
    if source.sole_consumer is None:
        return "something else reads its input"
    # The channels come second only in a batch, which has as many axes as the weight.
    if len(source.shape) != source.producer.arguments["weight"].dim():
        return "it normalizes another axis than the layer's output channels"
    return ""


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
    assert norm.running_mean is not None
    assert norm.running_var is not None
    if hasattr(norm.weight, "device_mesh"):
        raise PlanError(
            "A BatchNorm is sharded apart from the layer that it folds into. Shard a module that holds both."
        )
    mean, variance = widened(norm.running_mean), widened(norm.running_var)
    gamma = torch.ones_like(mean) if norm.weight is None else widened(norm.weight)
    beta, bias = (torch.zeros_like(mean) if each is None else widened(each) for each in (norm.bias, bias))
    return fold_vectors(gamma, beta, mean, variance + norm.eps, bias)[:2]


def fold_weights(
    weight: Tensor,
    bias: Tensor | None,
    channels: Channels,
    norm: BatchNormBase | None,
    input_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Return the float weight and bias of the chip's layer. `input_scales` has a factor for each input channel."""
    weight = widened(weight)
    if input_scales is not None:
        weight = weight * channels.per_input(input_scales.to(weight), weight)
    if norm is None:
        return weight, None if bias is None else widened(bias)
    scale, bias = norm_vectors(norm, bias)
    return weight * channels.per_output(scale, weight), bias
