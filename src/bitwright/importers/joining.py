"""Join the operations that exporters spell out, so that they train and run as one."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..plan.annotation import MAX_DECODING_WEIGHTS
from .operators import OPERATORS, RefusedError
from .program import HIDDEN, Operation, Program

_GRID = torch.cat([torch.linspace(-9, 9, 145), torch.tensor([-1e4, -50, 50, 1e4, -1])]).double()
_MAX_PARTS = 16


def join_operations(program: Program) -> None:
    _simplify(program)
    _add_before_reshaping(program)
    _join_biases(program)
    _join_activations(program)
    program.prune()


def _simplify(program: Program) -> None:
    """Choose simpler forms of single operations. After the last layer, the form decides where the chip's part ends."""
    inner, after = program.before_layers(), program.after_layers()
    for each in (each for each in program.operations if each.inputs):
        constant, rank = program.constants.get(each.inputs[-1]), program.ranks.get(each.inputs[0])
        is_inner = each.outputs[0] in inner
        if each.op == "HardSigmoid":
            each.attributes["in_one_call"] = is_inner
        elif is_inner and each.attributes.get("flattens") and each.attributes["axis"] in (-1, (rank or 0) - 1):
            del each.attributes["flattens"]
        elif each.op == "BatchNormalization" and not program.constants.keys() >= set(each.inputs[3:]):
            each.attributes["is_computed"] = True
        elif each.op == "PRelu" and constant is not None and constant.ndim >= 3:
            if (constant == constant[..., :1, :1]).all():  # it was expanded to the whole map
                each.inputs[-1] = program.add_constant(constant[..., :1, :1])
        elif each.op == "MatMul" and constant is not None and constant.size <= MAX_DECODING_WEIGHTS:
            decodes = not is_inner and each.inputs[0] in after and rank != 2
            each.op = "Product" if decodes else each.op  # which is no layer


def _add_before_reshaping(program: Program) -> None:
    """Keras' Dense on a map is MatMul, Reshape and Add. Swap the last two, so that the Add can become a bias."""
    readers = program.readers()
    for layer in (each for each in program.operations if each.op == "MatMul" and program.has_weights(each)):
        reshape, *others = readers[layer.outputs[0]] or [layer]
        add, *more = readers[reshape.outputs[0]] or [layer]
        if (reshape.op, add.op) != ("Reshape", "Add") or others or more or reshape.when != add.when:
            continue
        bias, shape = add.inputs[add.inputs[0] == reshape.outputs[0]], reshape.inputs[-1]
        if not program.constants.keys() >= {bias, shape} or reshape.outputs[0] in program.visible:
            continue
        width = program.constants[layer.inputs[1]].shape[1:]
        if program.constants[bias].shape == width == tuple(program.constants[shape][-1:]):
            add.op, add.inputs, add.attributes = "Reshape", [reshape.outputs[0] + HIDDEN, shape], reshape.attributes
            reshape.op, reshape.inputs, reshape.attributes = "Add", [layer.outputs[0], bias], {}
            reshape.outputs = add.inputs[:1]


def _join_biases(program: Program) -> None:
    """Make an Add of one number a channel the bias of the layer before it."""
    readers = program.readers()
    for layer in filter(program.has_weights, program.operations):
        add, *others = readers[layer.outputs[0]] or [layer]
        if others or add.op != "Add" or any(layer.inputs[2:]) or layer.outputs[0] in program.visible:
            continue
        bias, weight = (
            program.constants.get(name) for name in (add.inputs[add.inputs[0] == layer.outputs[0]], layer.inputs[1])
        )
        if bias is None or weight is None or add.when != layer.when or bias.dtype.kind != "f":
            continue
        axis = {"ConvTranspose": 1, "Conv": 0}.get(layer.op, 1 - layer.attributes.get("transB", 0))
        count = weight.shape[axis] * (layer.attributes.get("group", 1) if layer.op == "ConvTranspose" else 1)
        wanted = (count, *[1] * (weight.ndim - 2))
        fits = bias.ndim <= program.ranks.get(layer.outputs[0], weight.ndim) and bias.size == count
        if fits and bias.shape[-len(wanted) :] == wanted and (layer.op != "Gemm" or "beta" not in layer.attributes):
            add.op, add.attributes = "Gemm" if layer.op == "MatMul" else layer.op, layer.attributes
            add.inputs = [*layer.inputs[:2], program.add_constant(bias.reshape(-1))]
            add.label, program.joined[layer.module] = f"{layer.label} with {add.label}", add.module


def _candidates(slope: float) -> Iterator[tuple[str, dict[str, Any]]]:
    yield from ((op, {}) for op in ("Swish", "HardSwish", "Mish", "Gelu"))
    yield "Gelu", {"approximate": "tanh"}
    yield "HardSigmoid", {"alpha": 1 / 6, "in_one_call": True}
    yield "Clip", {"min": 0.0, "max": 6.0}
    if slope not in (0, 1):
        yield "LeakyRelu", {"alpha": slope}


def _join_activations(program: Program) -> None:
    """Know an activation by its values, since there are many ways to write each.

    After the last layer nothing is joined, since that would change where the chip's part ends.
    """
    readers, inner = program.readers(), program.before_layers() - set(program.outputs)
    places = {each: place for place, each in enumerate(program.operations)}
    for source in [name for each in program.operations for name in each.outputs if name in inner]:
        for last, parts, y in reversed(list(_functions_of(source, program, readers, places))):
            is_closed = all(set(readers[each.outputs[0]]) <= parts for each in parts - {last})
            if last.op == "Identity" or sum(each.op != "Identity" for each in parts) < 2 or not is_closed:
                continue
            hidden = {each.outputs[0] for each in parts - {last}}
            if not inner.issuperset({*hidden, last.outputs[0]}) or hidden & program.kept:
                continue
            known = ((op, each) for op, each in _candidates(-float(y[-1])) if _agrees(y, op, each))
            if (found := next(known, None)) is not None:
                program.joined |= {each.module: last.module for each in parts - {last}}
                last.inputs, (last.op, last.attributes) = [source], found
                inner -= hidden
                break


def _agrees(y: Tensor, op: str, attributes: dict[str, Any]) -> bool:
    expected = OPERATORS[op].function(_GRID, **attributes)
    is_near = ((y - expected).abs() <= 3e-5 * (1 + expected.abs())) | (y.isnan() & (_GRID.abs() > 50))
    return bool(is_near.all())


def _functions_of(
    source: str, program: Program, readers: dict[str, list[Operation]], places: dict[Operation, int]
) -> Iterator[tuple[Operation, set[Operation], Tensor]]:
    """Yield each operation that is a pointwise function of one tensor, with its parts and its values on the grid."""
    values, parts = {source: _GRID}, {source: set[Operation]()}
    waiting = set(readers[source])
    while waiting and len(values) <= _MAX_PARTS:
        waiting.remove(each := min(waiting, key=places.__getitem__))
        definition = OPERATORS.get(each.op)
        if definition is None or not definition.pointwise or each.when or each.op in ("Dropout", "PRelu"):
            continue
        given = [_operand(name, values, program.constants, program.ranks.get(source, 1)) for name in each.inputs]
        if any(x is None for x, name in zip(given, each.inputs, strict=True) if name):
            continue
        try:
            values[each.outputs[0]] = definition.function(*given, **each.attributes)
        except (RefusedError, RuntimeError, TypeError):  # building the model reports these
            continue
        parts[each.outputs[0]] = {each}.union(*(parts.get(name, ()) for name in each.inputs))
        waiting.update(readers[each.outputs[0]])
        yield each, parts[each.outputs[0]], values[each.outputs[0]].double()


def _operand(name: str, values: dict[str, Tensor], constants: dict[str, np.ndarray], rank: int) -> Tensor | None:
    if (constant := constants.get(name)) is None:
        return values.get(name)
    is_number = constant.size == 1 and constant.ndim <= rank and constant.dtype.kind == "f"
    return torch.tensor(constant.item(), dtype=torch.float64) if is_number else None
