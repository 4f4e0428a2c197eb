"""The lowering table: for each op, the NNIE layers that stand for it.

Export writes those layers and training runs them, so what is simulated is what is exported.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ...graph.nodes import Node, Value
from ...graph.ops import Arguments
from ...graph.patterns import permutation
from ...plan.target import InnerRounding, QuantSpec, Rewrite
from ..layers import WEIGHTED
from . import convolution, joining, moving, pointwise, pooling, resizing
from .builder import Builder, Evaluator, Unsupported


@dataclass(frozen=True)
class Lowering:
    """How one op becomes layers."""

    build: Callable[..., Any]  # (builder, arguments, *inputs)
    # Training runs the op itself on rounded inputs, unless the layers compute something in several steps. Layers
    # that only copy need no simulation: every tensor has levels of the same form, so rounding it again changes nothing.
    stepwise: bool = False
    always_rounds: bool = False  # so that a form which cannot be exported is still simulated


_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "maximum")
LOWERINGS: dict[str, Lowering] = {
    "conv": Lowering(convolution.convolution, always_rounds=True),
    "deconv": Lowering(convolution.deconvolution, always_rounds=True),
    "linear": Lowering(convolution.linear, always_rounds=True),
    "batch_norm": Lowering(pointwise.batch_norm),
    "relu": Lowering(pointwise.relu),
    "leaky_relu": Lowering(pointwise.leaky_relu),
    "prelu": Lowering(pointwise.prelu),
    "sigmoid": Lowering(pointwise.sigmoid),
    "tanh": Lowering(pointwise.tanh),
    "softmax": Lowering(pointwise.softmax),
    "relu6": Lowering(pointwise.relu6),
    "silu": Lowering(pointwise.silu, stepwise=True),
    "hardsigmoid": Lowering(pointwise.hardsigmoid),
    "hardswish": Lowering(pointwise.hardswish, stepwise=True),
    "neg": Lowering(pointwise.negate),
    **{name: Lowering(partial(pointwise.arithmetic, name), always_rounds=name != "div") for name in _ARITHMETIC},
    "max_pool": Lowering(pooling.max_pool, always_rounds=True),
    "avg_pool": Lowering(pooling.avg_pool, stepwise=True, always_rounds=True),
    "lp_pool": Lowering(pooling.lp_pool, stepwise=True, always_rounds=True),
    "adaptive_avg_pool": Lowering(partial(pooling.adaptive, "AVE"), stepwise=True, always_rounds=True),
    "adaptive_max_pool": Lowering(partial(pooling.adaptive, "MAX"), always_rounds=True),
    "mean": Lowering(partial(pooling.reduction, "AVE"), stepwise=True),
    "amax": Lowering(partial(pooling.reduction, "MAX")),
    "resize": Lowering(resizing.interpolate, stepwise=True),
    "cat": Lowering(joining.concatenate, always_rounds=True),
    "split": Lowering(joining.split),
    "slice": Lowering(moving.index),
    "pad": Lowering(moving.pad),
    "pick_channels": Lowering(moving.pick_channels),
    "channel_shuffle": Lowering(moving.channel_shuffle),
    "pixel_shuffle": Lowering(moving.pixel_shuffle),
    "pixel_unshuffle": Lowering(moving.pixel_unshuffle),
    "permute": Lowering(joining.permute),
    "reshape": Lowering(joining.view),
    "identity": Lowering(joining.view),
}


def _lowering(node: Node) -> Lowering | None:
    return LOWERINGS.get(node.kind) if node.kind not in ("add", "mul", "affine") else LOWERINGS[node.name]


def _why_no_layer(node: Node) -> str:
    shapes = [list(value.shape[1:]) for value in node.inputs]
    if node.name in _ARITHMETIC and len(shapes) == 2 and shapes[0][:1] != shapes[1][:1]:
        return f"Eltwise cannot broadcast {shapes[0]} with {shapes[1]}. Give them equally many channels"
    return "NNIE has no layer for it. Replace it with an op from the table of supported ops"


def placeholder(value: Value) -> Tensor:
    """Return a meta tensor with the value's shape, for one image."""
    return torch.empty((1, *value.shape[1:]), device="meta")


def lower(net: Builder, node: Node, inputs: Sequence[Tensor], **changes: Any) -> list[Tensor]:
    """Write the node's layers. `changes` replace recorded arguments."""
    lowering = _lowering(node)
    if lowering is None:
        raise Unsupported(_why_no_layer(node))
    values = node.inputs + node.outputs
    if any(len(value.shape) < 2 or value.shape[0] != values[0].shape[0] for value in values):
        raise Unsupported("nothing on NNIE may touch the batch axis. Keep it as the first axis, unchanged")
    if any(len(value.shape) > 4 for value in node.inputs):
        raise Unsupported("NNIE's tensors have at most 4 dimensions. Use 2-D layers")
    if not all(value.dtype.is_floating_point for value in node.outputs):
        raise Unsupported("NNIE has no integer or boolean tensors. Leave this to the host")
    arguments = {**node.arguments, "output_shapes": [value.shape for value in node.outputs], **changes}
    if node.kind == "permute":
        arguments["order"] = permutation(node)
    result = lowering.build(net, arguments, *inputs)
    return [result] if isinstance(result, Tensor) else result


def spec_for(node: Node, sole_reader: bool, bits: int) -> QuantSpec:
    """Read the op's quantization spec off a dry run of its lowering."""
    lowering, inputs = _lowering(node), [placeholder(value) for value in node.inputs]
    dry = Evaluator(inputs, sole_reader, bits, lambda step, x: x)
    try:
        lower(dry, node, inputs)
    except Unsupported as reason:
        return QuantSpec("own" if lowering and lowering.always_rounds else "float", unsupported=str(reason))
    assert lowering is not None
    if not dry.rounds_input:
        return QuantSpec("float" if dry.has_layers or node.kind == "reshape" else "pass", note=dry.note)
    rewrite = None
    if lowering.stepwise and (dry.steps or any(layer.type in WEIGHTED for layer in dry.layers)):
        rewrite = Rewrite(partial(_evaluate, lowering.build, bits), dry.steps)
    keeps_max = node.op.keeps_max and not (node.kind == "max_pool" and pooling.has_gaps(node.arguments))
    output: Literal["derived", "open"] = "derived" if keeps_max else "open"
    factors = tuple(dry.factors) if set(dry.factors) != {1} else ()
    if node.kind == "cat":
        return QuantSpec(
            "joined", output, unshared=tuple(i for i, x in enumerate(node.inputs) if _held_shape(x) != x.shape)
        )
    return QuantSpec("own", output, rewrite, dry.note, input_factors=factors)


def _held_shape(value: Value) -> tuple[int, ...]:
    """Return the shape in which the chip holds a tensor. If that is not its own, each reader gets a Reshape."""
    node = value.producer
    if node is not None and (node.op.pointwise or node.kind in ("identity", "reshape", "batch_norm", "prelu")):
        return _held_shape(node.inputs[0])
    is_a_map = node is not None and node.kind in ("linear", "mean", "amax", "permute")  # also where the op drops axes
    return value.shape + (1,) * (4 - len(value.shape)) * is_a_map


def _evaluate(build: Callable[..., Any], bits: int, rounding: InnerRounding, arguments: Arguments, x: Tensor) -> Tensor:
    evaluator = Evaluator([x], False, bits, rounding)
    y = build(evaluator, arguments, x)
    if any(layer.type == "Permute" for layer in evaluator.layers):
        # Lay the result out as the op itself does, or the model's own `view` of it would fail.
        return y.contiguous(memory_format=torch.channels_last if x.stride(1) < x.stride(3) else torch.contiguous_format)
    return y
