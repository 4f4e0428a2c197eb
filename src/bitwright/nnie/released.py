"""How version 0.1 lowered the ops that have other layers now.

Its checkpoints name the tensors that it rounded, and its pickles hold its rewrites.
"""

from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..formats import GFPQ, Format
from ..graph.nodes import Node
from ..graph.ops import Arguments, relu6_ceiling
from ..plan.plan import Site
from ..plan.target import InnerRounding, QuantSpec, Rewrite
from . import lowering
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
    if resizing.resize_method(op, x) == "bilinear" and (factors := resizing.whole_factors(op, x)):
        return resizing.bilinear_by_deconvolution(net, x, factors)
    return resizing.interpolate(net, op, x)


def rewrite(build: Any, steps: int, relu_first: bool) -> Rewrite:
    """Return the rewrite that stood for a lowering, which a pickle names."""
    runs: dict[object, Any] = {pointwise.hardsigmoid: _hardsigmoid, pointwise.hardswish: _hardswish}
    runs[pointwise.relu6] = _merged_relu6 if relu_first else _relu6
    layers = {resizing.interpolate: _interpolate, pooling.lp_pool: pooling.pool_of_powers}.get(build, build)
    return Rewrite(runs.get(build) or partial(lowering._evaluate, layers, 8), steps, relu_first)


def spec_for(node: Node, sole_reader: bool) -> QuantSpec:
    if node.kind == "lp_pool":  # every exponent had the same layers
        node = copy(node)
        node.arguments = {**node.arguments, "norm_type": 2}
    spec = replace(lowering.spec_for(node, sole_reader, 8), input_factors=())
    if spec.unsupported or spec.fallback is not None:
        return spec.fallback or spec
    steps = {"relu6": 4 - sole_reader, "hardsigmoid": 4, "hardswish": 5}.get(node.kind) or bilinear_steps(node)
    if steps:
        build = lowering.LOWERINGS[node.kind].build
        return QuantSpec("own", rewrite=rewrite(build, steps, node.kind == "relu6" and sole_reader))
    if node.kind in ("relu", "leaky_relu", "prelu") and sole_reader:
        return spec
    if node.kind in _LINEAR_NOW + _ARITHMETIC:
        return QuantSpec("own")
    return replace(spec, inputs="if_read") if spec.inputs == "joined" else spec


def bilinear_steps(node: Node) -> int:
    """Return how many tensors a bilinear resize rounded: the pieces of two Slices, and two Concats' results."""
    if (
        node.kind != "resize"
        or resizing.resize_method(node.arguments, lowering.placeholder(node.inputs[0])) != "bilinear"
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
    return site.op.name in (*_LINEAR_NOW, "hardswish", "cat") or (len(site.inputs) == 1 and site.op.name in _ARITHMETIC)
