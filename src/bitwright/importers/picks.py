"""Find where an exporter picks channels by way of the batch axis, which NNIE cannot touch, and pick them directly."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch

from .building import operator_for
from .operators import RefusedError
from .program import Operation, Program

_MOVES = ("Reshape", "Transpose", "Squeeze", "GatherND", "Split")
_MAX_RUN, _MAX_VALUES = 5, 1 << 25
_FREE = (2, 0, 5, 7)  # lengths to try where the file gives none. The channels must be known


def pick_channels(program: Program) -> None:
    """Replace each such run of ops by a Gather on the channel axis. A run is recognized by running it on indices.

    Only runs with a GatherND or a Split are tried. `graph/patterns.py` joins the other channel shuffles.
    """
    makers = {name: each for each in program.operations for name in each.outputs}
    operations = []
    for each in program.operations:
        runs = (run for run in _runs_to(each, makers, program) if {"GatherND", "Split"} & {step.op for step in run})
        found = next(((run[0].inputs[0], picks) for run in runs if (picks := _picks(run, program))), None)
        if found is None:
            operations.append(each)
            continue
        for name, channels in zip(each.outputs, found[1], strict=True):
            inputs = [found[0], program.add_constant(channels)]
            operations.append(replace(each, op="Gather", inputs=inputs, outputs=[name], attributes={"axis": 1}))
    program.operations = operations


def _runs_to(last: Operation, makers: dict[str, Operation], program: Program) -> Iterator[list[Operation]]:
    """Yield the runs of moves that end in this operation, from the shortest."""
    run: list[Operation] = []
    each: Operation | None = last
    while each is not None and each.op in _MOVES and not each.when and len(run) < _MAX_RUN:
        if not all(name in program.constants for name in each.inputs[1:] if name):
            return
        yield (run := [each, *run])
        each = makers.get(each.inputs[0])


def _picks(run: list[Operation], program: Program) -> list[list[int]] | None:
    """Return the channels of each result, if the run leaves the batch axis on its way and only picks channels."""
    stated = program.shapes.get(run[0].inputs[0], ())
    shape = [n or other for n, other in zip(stated, _FREE, strict=False)]
    if len(stated) != 4 or not 0 < math.prod(shape) <= _MAX_VALUES:
        return None
    values = {run[0].inputs[0]: (x := torch.arange(math.prod(shape), dtype=torch.int32).reshape(shape))}
    try:
        for each in run:
            moved = operator_for(each, program.constants)(values[each.inputs[0]])
            values.update(zip(each.outputs, moved if isinstance(moved, list) else [moved], strict=True))
    except (RefusedError, RuntimeError, TypeError, IndexError, ValueError):  # building the model reports these
        return None
    results = [values[name] for name in run[-1].outputs]
    if all(y.shape[:1] == x.shape[:1] for y in values.values()) or any(y.dim() != 4 or not y.numel() for y in results):
        return None
    picks = [(y[0, :, 0, 0] // math.prod(shape[2:]) % shape[1]).tolist() for y in results]
    return picks if all(torch.equal(y, x[:, each]) for y, each in zip(results, picks, strict=True)) else None
