"""Remove the transposes of a channels-last network, by running the operations between them channels-first."""

from dataclasses import replace

import numpy as np

from .operators import OPERATORS
from .program import HIDDEN, Operation, Program

_TO_LAST, _TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]
_AXES = {"ReduceMean": 1, "ReduceSum": 1, "ReduceMax": 1, "ReduceL2": 1, "Slice": 3}  # which input has them
_BY_AXIS = ("Concat", "Split", "LpNormalization")


def make_channels_first(program: Program) -> None:
    """Give each tensor that is a transpose of a map a twin that is that map, and compute from the twins."""
    twins, operations, wanted = dict[str, str](), list[Operation](), _leading_to_maps(program)

    def transpose(source: str, result: str, order: list[int], module: str) -> str:
        operations.append(Operation("Transpose", module, [source], [result], {"perm": order}, repr(module)))
        program.ranks[result] = program.ranks[source] = 4
        return result

    def twin_of(name: str) -> str:
        if name in program.constants:
            x = program.constants[name]
            return name if x.size == 1 else program.add_constant(x[(None,) * (4 - x.ndim)].transpose(_TO_FIRST))
        return name and (twins.get(name) or transpose(name, f"{name}{HIDDEN}{len(operations)}", _TO_FIRST, "planar"))

    for port in (each for each in program.inputs if each.channels_last):
        twins[port.name] = program.planar[port.name] = f"{port.name}{HIDDEN}"
        transpose(twins[port.name], port.name, _TO_LAST, "interleaved")
    same: dict[str, str] = {}
    for each in program.operations:
        each.inputs = [same.get(name, name) for name in each.inputs]
        order = each.attributes.get("perm") if each.op == "Transpose" and not each.when else None
        count = _map_inputs(each, program) if each in wanted else 0
        if order == _TO_FIRST and each.inputs[0] in twins and each.outputs[0] not in program.visible:
            same[each.outputs[0]] = twins[each.inputs[0]]
        elif any(name in twins for name in each.inputs[:count]):
            inputs = [*map(twin_of, each.inputs[:count]), *each.inputs[count:]]
            twins |= {name: f"{name}{HIDDEN}" for name in each.outputs}
            operations.append(moved := replace(each, inputs=inputs, outputs=[twins[name] for name in each.outputs]))
            _move_axes(moved, program)
            for name in each.outputs:
                transpose(twins[name], name, _TO_LAST, f"{each.module}_interleaved")
        else:
            operations.append(each)
            twins |= {each.outputs[0]: each.inputs[0]} if order == _TO_LAST else {}
    program.operations = operations
    program.prune()


def _map_inputs(each: Operation, program: Program) -> int:
    """Return how many of an operation's first inputs are maps, or 0 if it cannot run in the other layout."""
    count = len(each.inputs) if each.op == "Concat" or (each.op in OPERATORS and OPERATORS[each.op].pointwise) else 1
    maps, rest = each.inputs[:count], [name for name in each.inputs[count:] if name]
    ranks = (
        program.constants[name].ndim <= 4 if name in program.constants else program.ranks.get(name, 4) == 4
        for name in maps
    )
    if each.when or not all(ranks) or not all(name in program.constants for name in rest):
        return 0
    if each.op in _AXES:
        has_axes = "axes" in each.attributes or any(each.inputs[_AXES[each.op] :][:1]) or each.op == "Slice"
        return count * (has_axes and each.attributes.get("keepdims", 1))
    if each.op == "Pad":
        return count * (not any(each.inputs[3:]))
    return count * (each.op in _BY_AXIS or (each.op in OPERATORS and OPERATORS[each.op].pointwise))


def _leading_to_maps(program: Program) -> set[Operation]:
    """Return the operations whose results are transposed back. The others are better left where they are."""
    found, names = set(), set()
    for each in reversed(program.operations):
        if each.op == "Transpose" and each.attributes.get("perm") == _TO_FIRST:
            names.add(each.inputs[0])
        elif not names.isdisjoint(each.outputs) and (count := _map_inputs(each, program)):
            found.add(each)
            names.update(each.inputs[:count])
    return found


def _move_axes(each: Operation, program: Program) -> None:
    attributes = each.attributes = dict(each.attributes)

    def take(name: str, position: int) -> np.ndarray | None:
        """Remove a constant, which is an attribute in older opsets and an input in newer ones."""
        if name in attributes:
            return np.array(attributes.pop(name))
        if not any(each.inputs[position:][:1]):
            return None
        value, each.inputs[position] = program.constants[each.inputs[position]], ""
        return value

    if each.op in _BY_AXIS:
        attributes["axis"] = _TO_LAST[attributes.get("axis", 0 if each.op == "Split" else -1)]
    elif each.op == "Pad" and (pads := take("pads", 1)) is not None:
        attributes["pads"] = pads.reshape(2, 4)[:, _TO_FIRST].flatten().tolist()
    elif each.op in _AXES:
        if (axes := take("axes", _AXES[each.op])) is None:
            axes = np.arange(len(attributes.get("starts") or program.constants[each.inputs[1]]))
        attributes["axes"] = [_TO_LAST[axis] for axis in axes.reshape(-1)]
