"""How version 0.1 lowered the ops that have other layers now.

Its checkpoints name the tensors that it rounded, its pickles hold its rewrites, and programs know its outputs' names.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formats import GFPQ, Format
from ..graph.nodes import Node, Value
from ..graph.ops import Arguments, relu6_ceiling
from ..plan.annotation import Annotation
from ..plan.plan import Site
from ..plan.target import InnerRounding, QuantSpec, Rewrite
from . import lowering
from .layers import pooled_size
from .lowering import pointwise, pooling, resizing
from .lowering.builder import Builder

_LINEAR_NOW = ("relu", "leaky_relu", "prelu", "relu6", "hardsigmoid", "batch_norm", "affine")
_ARITHMETIC = ("add", "mul", "maximum")


def _at_most(rounding: InnerRounding, step: int, x: Tensor, ceiling: float) -> Tensor:
    return -rounding(step + 2, rounding(step, -x).maximum(rounding(step + 1, torch.full_like(x, -ceiling))))


def _relu6(rounding: InnerRounding, op: Arguments, x: Tensor) -> Tensor:
    return _at_most(rounding, 1, rounding(0, x.relu()), relu6_ceiling(op))


def _merged_relu6(rounding: InnerRounding, op: Arguments, x: Tensor) -> Tensor:
    return _at_most(rounding, 0, x.relu(), relu6_ceiling(op))


def _hardsigmoid(rounding: InnerRounding, op: Arguments, x: Tensor) -> Tensor:
    return _at_most(rounding, 1, rounding(0, (x * (1 / 6) + 0.5).relu()), 1.0)


def _hardswish(rounding: InnerRounding, op: Arguments, x: Tensor) -> Tensor:
    return x * rounding(4, _hardsigmoid(rounding, op, x))


def _interpolate(net: Builder, op: Arguments, x: Tensor) -> Tensor:
    if resizing.resize_form(op, x) == "bilinear" and (factors := resizing.whole_factors(op, x)):
        return resizing.bilinear_by_deconvolution(net, x, factors)
    return resizing.interpolate(net, op, x)


def rewrite(build: Callable[..., Any], steps: int, relu_first: bool) -> Rewrite:
    """Return the rewrite that stood for a lowering, which a pickle names."""
    runs: dict[object, Any] = {pointwise.hardsigmoid: _hardsigmoid, pointwise.hardswish: _hardswish}
    runs[pointwise.relu6] = _merged_relu6 if relu_first else _relu6
    layers = _interpolate if build is resizing.interpolate else build
    return Rewrite(runs.get(build) or partial(lowering._evaluate, layers, 8), steps, relu_first)


def spec_for(node: Node, sole_reader: bool) -> QuantSpec:
    if node.kind == "lp_pool":  # every exponent had the same layers
        node = copy(node)
        node.arguments = {**node.arguments, "norm_type": 2}
    spec = replace(lowering.spec_for(node, sole_reader, 8), input_factors=())
    if spec.unsupported:
        return spec
    steps = {"relu6": 4 - sole_reader, "hardsigmoid": 4, "hardswish": 5}.get(node.kind) or _bilinear_steps(node)
    if steps:
        build = lowering.LOWERINGS[node.kind].build
        return QuantSpec("own", rewrite=rewrite(build, steps, node.kind == "relu6" and sole_reader))
    if node.kind in ("relu", "leaky_relu", "prelu") and sole_reader:
        return spec
    if node.kind in _LINEAR_NOW + _ARITHMETIC:
        return QuantSpec("own")
    return replace(spec, inputs="if_read") if spec.inputs == "in_place" else spec


def _bilinear_steps(node: Node) -> int:
    """Return how many tensors a bilinear resize rounded: the pieces of two Slices, and two Concats' results."""
    if (
        node.kind != "resize"
        or resizing.resize_form(node.arguments, lowering.placeholder(node.inputs[0])) != "bilinear"
    ):
        return 0
    return 2 + sum(min(side, 3) for side in node.inputs[0].shape[2:] if side > 1)


def is_outdated(site: Site, fmt: Format) -> bool:
    """Return whether a site of a pickled plan rounds otherwise than the chip is now known to."""
    if not isinstance(fmt, GFPQ) or not site.inputs:
        return False
    if site.weights is not None:
        groups = site.weights.channels.groups
        return site.inputs[0][1].format.bits == 16 or (groups > 1 and site.weights.shape[:2] != (groups, 1))
    return site.op.name in (*_LINEAR_NOW, "hardswish")


def names_taken(node: Node) -> int:
    """Return how many names the op's layers took, of which its result had the last. 0 if it still has those layers."""
    given, made = node.inputs[0].shape, node.outputs[0].shape
    if node.kind in _ARITHMETIC:
        return 1 + sum(value.shape != made for value in node.inputs)
    if node.kind == "resize" and (form := resizing.resize_form(node.arguments, lowering.placeholder(node.inputs[0]))):
        return {"repeat": int(given != made), "bilinear": _bilinear_steps(node) + 2}.get(form, 0)
    if node.kind == "max_pool" and pooling.has_gaps(node.arguments):
        return 1 + (pooled_size(given[2:], *pooling.window(node.arguments)) != made[2:])
    if node.kind == "slice":
        return (given[1] != made[1]) + (given[2:] != made[2:])
    one = ("batch_norm", "affine", "pick_channels", "channel_shuffle", "pixel_shuffle")
    return {"relu6": 5, "hardsigmoid": 6, "hardswish": 7}.get(node.kind, int(node.kind in one))


def was_unfolded(node: Node, annotation: Annotation) -> bool:
    """Return whether a call that is folded now had a layer, and so a name, of its own."""
    layer = annotation.folded_into.get(node)
    return layer is not None and any(
        each.call == node.call and each.constants for each in annotation.fold_of(layer).steps
    )


def vectors(annotation: Annotation) -> set[Value]:
    """Return the values after a last Linear. It was an InnerProduct, so they needed no layer to flatten them."""
    found: set[Value] = set()
    is_last: dict[Node, bool] = {}
    for node in reversed(annotation.graph.nodes):
        after = [each for each in node.consumers if each in annotation.network]
        is_last[node] = all(is_last[each] and _was_harmless(each, annotation) for each in after)
    for node in annotation.graph.nodes:
        if (node.kind == "linear" and is_last[node]) or not found.isdisjoint(node.inputs):
            found.update(value for value in node.outputs if len(value.shape) == 2)
    return found


def _was_harmless(node: Node, annotation: Annotation) -> bool:
    return (
        node.op.pointwise or node.kind in ("identity", "reshape", "softmax", "batch_norm") or annotation.is_folded(node)
    )
