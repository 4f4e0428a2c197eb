"""The lowering table: for each op, the NNIE layers that stand for it.

Export writes those layers and training runs them, so what is simulated is what is exported.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from ...graph.nodes import Node, Value
from ...graph.ops import Arguments
from ...graph.patterns import permutation
from ...plan.target import InnerRounding, QuantSpec, Rewrite
from ..layers import WEIGHTED
from . import convolution, joining, moving, picking, pointwise, pooling, reducing, rescaled, resizing, stand_ins
from .builder import Builder, Evaluator, Unsupported
from .shapes import map_shape


@dataclass(frozen=True)
class Lowering:
    """How one op becomes layers."""

    build: Callable[..., Any]  # (builder, arguments, *inputs)
    # Training runs the op itself on rounded inputs, unless the layers compute something in several steps. Layers
    # that only copy need no simulation: every tensor has levels of the same form, so rounding it again changes nothing.
    stepwise: bool = False
    always_rounds: bool = False  # so that a form which cannot be exported is still simulated
    any_shape: bool = False  # it reshapes its inputs itself, from `input_shapes`
    stand_in: Callable[[Tensor], Tensor] | None = None  # what its layers compute, if not the op. Training runs them


_ARITHMETIC = ("add", "sub", "rsub", "mul", "div", "maximum", "minimum")
LOWERINGS: dict[str, Lowering] = {
    "conv": Lowering(convolution.convolution, always_rounds=True, any_shape=True),
    "deconv": Lowering(convolution.deconvolution, always_rounds=True),
    "linear": Lowering(convolution.linear, always_rounds=True),
    "batch_norm": Lowering(pointwise.batch_norm),
    "relu": Lowering(pointwise.relu),
    "leaky_relu": Lowering(pointwise.leaky_relu),
    "prelu": Lowering(pointwise.prelu),
    "sigmoid": Lowering(pointwise.sigmoid),
    "tanh": Lowering(pointwise.tanh),
    "softmax": Lowering(reducing.softmax, any_shape=True),
    "relu6": Lowering(pointwise.relu6),
    "silu": Lowering(pointwise.silu, stepwise=True),
    "hardsigmoid": Lowering(pointwise.hardsigmoid),
    "hardswish": Lowering(pointwise.hardswish, stepwise=True),
    "rescaled": Lowering(rescaled.rescaled, stepwise=True),
    "neg": Lowering(pointwise.negate),
    **{name: Lowering(partial(pointwise.arithmetic, name), always_rounds=name != "div") for name in _ARITHMETIC},
    "max_pool": Lowering(pooling.max_pool, always_rounds=True),
    "avg_pool": Lowering(pooling.avg_pool, stepwise=True, always_rounds=True),
    "lp_pool": Lowering(pooling.lp_pool, stepwise=True, always_rounds=True),
    "adaptive_avg_pool": Lowering(partial(pooling.adaptive, "AVE"), stepwise=True, always_rounds=True),
    "adaptive_max_pool": Lowering(partial(pooling.adaptive, "MAX"), always_rounds=True),
    "mean": Lowering(reducing.mean, stepwise=True, any_shape=True),
    "sum": Lowering(reducing.total, stepwise=True, any_shape=True),
    "amax": Lowering(reducing.amax, any_shape=True),
    "max_along": Lowering(reducing.maximum_and_place, any_shape=True),
    "stacked_total": Lowering(reducing.stacked_total, any_shape=True),
    **{
        f"{name}_by_pixel": Lowering(partial(picking.pixel_gain, name == "div"), stepwise=True)
        for name in ("mul", "div")
    },
    "normalize": Lowering(reducing.normalize, any_shape=True),
    "local_response_norm": Lowering(reducing.local_response_norm),
    "resample": Lowering(picking.resample, stepwise=True),
    "matmul": Lowering(convolution.matrix_product, stepwise=True),
    "clip": Lowering(pointwise.clip),
    "abs": Lowering(pointwise.absolute),
    "expit": Lowering(pointwise.sigmoid),
    "larger": Lowering(partial(pointwise.arithmetic, "maximum")),
    "pow": Lowering(pointwise.power, stepwise=True),
    "square": Lowering(partial(pointwise.power, exponent=2)),
    "sqrt": Lowering(partial(pointwise.power, exponent=0.5)),
    **{name: Lowering(getattr(stand_ins, name), stand_in=each) for name, each in stand_ins.STAND_INS.items()},
    "resize": Lowering(resizing.interpolate, stepwise=True),
    **dict.fromkeys(["cat", "stack"], Lowering(joining.concatenate, always_rounds=True, any_shape=True)),
    **dict.fromkeys(["split", "unbind"], Lowering(picking.pieces, any_shape=True)),
    **dict.fromkeys(["slice", "pick"], Lowering(picking.index, any_shape=True)),
    **dict.fromkeys(["select", "index_select", "narrow"], Lowering(picking.select, any_shape=True)),
    **dict.fromkeys(["repeat", "broadcast"], Lowering(picking.tile, any_shape=True)),
    **{name: Lowering(getattr(picking, name), any_shape=True) for name in ("pad", "flip", "roll", "rearrange")},
    "repeat_interleave": Lowering(picking.interleave, any_shape=True),
    "pick_channels": Lowering(moving.pick_channels),
    "channel_shuffle": Lowering(moving.channel_shuffle),
    "pixel_shuffle": Lowering(moving.pixel_shuffle),
    "pixel_unshuffle": Lowering(moving.pixel_unshuffle),
    "permute": Lowering(joining.permute),
    "reshape": Lowering(joining.view, any_shape=True),
    "identity": Lowering(joining.view, any_shape=True),
}


_WITH_ZEROS = Lowering(picking.padded_with_zeros, always_rounds=True, any_shape=True)
_OF_ANY_RANK = (*_ARITHMETIC, "neg", "clip", "abs", "expit", "larger", "pow", "square", "sqrt", "erf", "softplus")
ATTENTION, NORM = "attention, or a product of two activations", "a norm that takes its statistics from the image"
_FAMILIES = {
    ATTENTION: ("matmul", "bmm", "baddbmm", "einsum", "attention"),
    NORM: ("layer_norm", "group_norm", "instance_norm", "rms_norm", "var_mean", "var", "std"),
    "recurrence": ("lstm", "gru", "rnn"),
}


def _name(node: Node) -> str:
    if node.kind == "pixel_gain":
        return f"{node.name}_by_pixel"
    return node.name if node.kind in ("add", "mul", "affine", "gate", "scalar_gate") else node.kind


def lowering_of(node: Node) -> Lowering | None:
    if node.kind == "cat" and len(node.inputs) != len(node.arguments["tensors"]):
        return _WITH_ZEROS
    return LOWERINGS.get(_name(node))


def stand_ins_of(nodes: Iterable[Node]) -> dict[Node, Callable[[Tensor], Tensor]]:
    """Return what the chip computes for those of the nodes that it has no exact layers for."""
    return {node: each.stand_in for node in nodes if (each := lowering_of(node)) and each.stand_in}


def family_of(node: Node) -> str | None:
    """Name the kind of op that NNIE can have no form of, if the node is one."""
    name = node.name.split()[0]
    found = (family for family, words in _FAMILIES.items() if re.search(rf"(^|_)({'|'.join(words)})(_|$)", name))
    return next(found, None) if node.kind == "other" else None


def _why_no_layer(node: Node) -> str:
    shapes = [list(value.shape[1:]) for value in node.inputs]
    if family := family_of(node):
        return f"it is {family}, which NNIE has no layers for"
    if node.name in _ARITHMETIC and len(shapes) == 2 and shapes[0][:1] != shapes[1][:1]:
        return f"Eltwise cannot broadcast {shapes[0]} with {shapes[1]}. Give them equally many axes"
    if node.name in _ARITHMETIC and len(shapes) == 1:
        return f"on {shapes[0]}, NNIE takes only a constant with one number a channel. Put the channels first"
    return "NNIE has no layer for it. Replace it with an op from the table of supported ops"


def placeholder(value: Value) -> Tensor:
    """Return a meta tensor with the shape in which the chip holds the value, for one image."""
    return torch.empty((1, *(value.shape[1:] if len(value.shape) <= 4 else map_shape(value.shape))), device="meta")


def lower(net: Builder, node: Node, inputs: Sequence[Tensor], **changes: Any) -> list[Tensor]:
    """Write the node's layers. `changes` replace recorded arguments."""
    lowering = lowering_of(node)
    if lowering is None:
        raise Unsupported(_why_no_layer(node))
    values = node.inputs + node.outputs
    if any(len(value.shape) < 2 or value.shape[0] != values[0].shape[0] for value in values):
        raise Unsupported("nothing on NNIE may touch the batch axis. Keep it as the first axis, unchanged")
    takes_any_rank = lowering.any_shape or node.op.pointwise or _name(node) in _OF_ANY_RANK
    if not takes_any_rank and any(len(value.shape) > 4 for value in node.inputs):
        raise Unsupported("NNIE's tensors have at most 4 dimensions. Use 2-D layers")
    read = node.outputs[:1] + [value for value in node.outputs[1:] if value.consumers or value.escapes]
    if not all(value.dtype.is_floating_point for value in read):
        raise Unsupported("NNIE has no integer or boolean tensors. Leave this to the host")
    shapes = {"input_shapes": [each.shape for each in node.inputs], "output_shapes": [v.shape for v in node.outputs]}
    arguments = {**node.arguments, **shapes, "in_mish": stand_ins.is_in_mish(node), **changes}
    if node.kind == "permute":
        arguments["order"] = permutation(node)
    if node.kind == "max_along":
        arguments.setdefault("dim", arguments["other"])
    result = lowering.build(net, arguments, *inputs)
    net.only_if_needed |= node.op.only_if_needed or any(len(value.shape) > 4 for value in values)
    return [result] if isinstance(result, Tensor) else result


def spec_for(node: Node, sole_reader: bool, bits: int) -> QuantSpec:
    """Read the op's quantization spec off a dry run of its lowering."""
    lowering, inputs = lowering_of(node), [placeholder(value) for value in node.inputs]
    dry = Evaluator(inputs, sole_reader, bits, lambda step, x: x)
    refused = QuantSpec("own" if lowering and lowering.always_rounds and not node.op.only_if_needed else "float")
    try:
        lower(dry, node, inputs)
    except Unsupported as reason:
        return replace(refused, unsupported=str(reason))
    assert lowering is not None
    spec = _spec_of(node, lowering, dry)
    return (
        replace(spec, fallback=replace(refused, unsupported="version 0.1 had no layers for it"))
        if dry.only_if_needed
        else spec
    )


def _spec_of(node: Node, lowering: Lowering, dry: Evaluator) -> QuantSpec:
    if not dry.rounds_input:
        return QuantSpec("float" if dry.has_layers or node.kind == "reshape" else "pass", note=dry.note)
    rewrite, is_stepwise = None, dry.steps or any(layer.type in WEIGHTED for layer in dry.layers)
    if lowering.stand_in or (lowering.stepwise and is_stepwise):
        rewrite = Rewrite(partial(_evaluate, lowering.build, dry.bits), dry.steps)
    keeps_max = (
        node.op.keeps_max
        and lowering is not _WITH_ZEROS
        and not (node.kind == "max_pool" and pooling.has_gaps(node.arguments))
    )
    output: Literal["derived", "open"] = "derived" if keeps_max else "open"
    factors = tuple(dry.factors) if set(dry.factors) != {1} else ()
    if node.kind in ("cat", "stack") and lowering is not _WITH_ZEROS:
        return QuantSpec(
            "joined", output, unshared=tuple(i for i, x in enumerate(node.inputs) if _held_shape(x) != x.shape)
        )
    return QuantSpec("own", output, rewrite, dry.note, input_factors=factors)


def _held_shape(value: Value) -> tuple[int, ...]:
    """Return the shape in which the chip holds a tensor. If that is not its own, each reader gets a Reshape."""
    node = value.producer
    if node is not None and (node.op.pointwise or node.kind in ("identity", "reshape", "batch_norm", "prelu")):
        return _held_shape(node.inputs[0])
    # These are maps on the chip, even where the op drops axes.
    is_a_map = node is not None and node.kind in ("linear", "mean", "amax", "permute", "sum")
    return value.shape + (1,) * (4 - len(value.shape)) * is_a_map


def _evaluate(build: Callable[..., Any], bits: int, rounding: InnerRounding, arguments: Arguments, x: Tensor) -> Tensor:
    evaluator = Evaluator([x], False, bits, rounding)
    y = build(evaluator, arguments, x)
    if any(layer.type == "Permute" for layer in evaluator.layers):
        # Lay the result out as the op itself does, or the model's own `view` of it would fail.
        return y.contiguous(memory_format=torch.channels_last if x.stride(1) < x.stride(3) else torch.contiguous_format)
    return y
