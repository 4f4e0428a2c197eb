"""Prove that a model computes what its file does, by running both."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..console import remark
from ..errors import ArgumentError, BitwrightError
from ..graph.signature import Port, signature_of
from ..graph.trace import MODEL_ERRORS
from .modules import ImportedModel, Operator, Step, as_tensor
from .operators import OPERATORS

Tensors = Mapping[str, np.ndarray]
TOLERANCE, HALF_TOLERANCE = 1e-3, 3e-2  # of one node's largest value. A wrong node is off by far more
_SIZES = ((192, 256), (224, 224), (256, 256), (48, 192), (32, 128), (512, 512))  # to try where the file gives none
_MAX_PIXELS, _MAX_VALUES = 1 << 21, 1 << 28


def probes(ports: Sequence[Port], size: tuple[int, int] | None) -> Iterator[dict[str, np.ndarray]]:
    """Yield made-up inputs, at each size that may suit the file."""
    tried = []
    for sides in [size] * bool(size and math.prod(size) <= _MAX_PIXELS) + list(_SIZES):
        shapes = [_filled(port, sides or ()) for port in ports]
        if shapes not in tried and max(map(math.prod, shapes)) <= _MAX_VALUES:
            tried.append(shapes)
            yield (feed := _random(ports, shapes, 0))
            # A logarithm or a root needs positive ones.
            yield {name: np.abs(x) if x.dtype.kind == "f" else x for name, x in feed.items()}
            if min(map(len, shapes)) < 3:
                yield _random(ports, shapes, 0, 0.1)


def _filled(port: Port, sides: Sequence[int]) -> tuple[int, ...]:
    shape = (None,) * 4 if port.shape is None else port.shape
    guess = (1, *sides, 3) if port.channels_last else (1, 3, *sides) if len(shape) == 4 else (1, *[16] * len(shape))
    return tuple(other if n is None else n for n, other in zip(shape, guess, strict=False))


def _random(
    ports: Sequence[Port], shapes: Sequence[tuple[int, ...]], seed: int, least: float = 1
) -> dict[str, np.ndarray]:
    """Small inputs are settings, such as a factor or a threshold, and are a little over `least`."""
    random, found = np.random.default_rng(seed), {}
    for port, shape in zip(ports, shapes, strict=True):
        if len(shape) < 3:
            values = least + random.uniform(0, 0.8, shape) if port.dtype.is_floating_point else np.ones(shape)
        else:
            values = random.normal(size=shape) if port.dtype.is_floating_point else random.uniform(0, 128, shape)
        found[port.name] = np.asarray(values).astype(str(port.dtype).removeprefix("torch.").replace("bfloat16", "f"))
    return found


def has_nan(tensors: Tensors) -> bool:
    return any(x.dtype.kind == "f" and np.isnan(x).any() for x in tensors.values())


def _as_inputs(feed: Tensors) -> list[Tensor]:
    return [torch.from_numpy(x.copy()) for x in feed.values()]


@torch.no_grad()
def check_model(
    model: ImportedModel, path: Path, runtime: str, feed: Tensors, expected: Tensors, tolerance: float = TOLERANCE
) -> str:
    """Compare every tensor that the file's own runtime gave, and return a line that says how near the outputs are.

    Each node gets that runtime's tensors as its inputs. So the first that differs is itself wrong, and no float error
    of an earlier one can tip a comparison or a sort.
    """
    compared, last = set(), list[Step]()

    def after(step: Step, values: dict[str, Any]) -> None:
        last[:] = [step]
        given = [x for x in map(values.get, step.inputs) if isinstance(x, Tensor) and x.is_floating_point()]
        peak = max((float(x.abs().nan_to_num().max()) for x in given if x.numel()), default=0.0)
        for name in (each for each in step.outputs if each in expected):
            ours, theirs = as_tensor(values[name], torch.device("cpu")), torch.from_numpy(expected[name].copy())
            if fault := _difference(ours, theirs, tolerance, peak):
                raise ArgumentError(
                    f"{path} was not read right: the node {step.label} {fault} in {runtime}. Nothing can be made of "
                    "this import. Export that part in another form or opset, or give the model as module:factory."
                )
            compared.update([name] if not theirs.numel() or theirs.double().isfinite().any() else [])
            if isinstance(values[name], Tensor):
                values[name] = theirs.to(ours.dtype)

    try:
        model.run(_as_inputs(feed), {}, after)
        outputs = model.run(_as_inputs(feed), {})
    except BitwrightError:
        raise
    except (*MODEL_ERRORS, ArithmeticError) as error:
        steps = model.steps
        failed = next((each for each in steps[steps.index(last[0]) + 1 if last else 0 :] if not each.when), steps[-1])
        raise ArgumentError(
            f"{path} runs in {runtime}, and its node {failed.label} fails here: {str(error).splitlines()[0][:300]}. "
            "Export that part in another form or opset, or give the model as module:factory."
        ) from error
    signature = signature_of(model)
    assert signature is not None
    if blind := [name for name in signature.outputs if name in expected and has_nan({name: expected[name]})]:
        remark(f"On made-up inputs, {path} gives NaN in {blind[0]!r}. Those values could not be checked.")
    errors = [
        _relative(y, expected[name]) for name, y in zip(signature.outputs, outputs, strict=True) if name in expected
    ]
    return f"Checked against {runtime}: {len(compared)} tensors agree, the outputs to {max(errors, default=0):.0e}."


def _difference(ours: Tensor, theirs: Tensor, tolerance: float, input_peak: float) -> str:
    if ours.shape != theirs.shape:
        return f"gives the shape {list(ours.shape)}, and {list(theirs.shape)}"
    a, b = ours.double(), theirs.double()
    if not (finite := b.isfinite()).any():
        return ""
    error, peak = float((a - b)[finite].abs().max()), float(b[finite].abs().max())
    # A difference of large inputs is all float error.
    allowed = tolerance * (peak + 1e-3 * min(input_peak, 1e30)) + 1e-6 if theirs.is_floating_point() else 0
    return "" if error <= allowed else f"is off by {error:.3g} from values of up to {peak:.3g}"


def _relative(ours: Tensor, theirs: np.ndarray, floor: float = 0.1) -> float:
    """The floor is for scores, which are all but zero on noise."""
    if ours.shape != theirs.shape or not theirs.size:
        return float(ours.shape != theirs.shape)
    b = torch.from_numpy(theirs.astype(np.float64))
    return float(
        (ours.double() - b).nan_to_num(0, 0, 0).abs().max() / b.nan_to_num(0, 0, 0).abs().max().clamp(min=floor)
    )


@torch.no_grad()
def free_batch(model: ImportedModel, feed: Tensors) -> bool:
    """Let a model whose file fixes its batch size take any, if it then gives each image what it gave it before."""
    signature = signature_of(model)
    assert signature is not None
    if not all(x.ndim for x in feed.values()):
        return False
    batches = [_as_inputs(feed), _as_inputs(_random(signature.inputs, [x.shape for x in feed.values()], 1))]
    operators = [each for each in model.modules() if isinstance(each, Operator)]
    adaptable = [each for each in operators if "any_batch" in OPERATORS[each.op].parameters]
    is_fixed = any(port.shape and port.shape[0] is not None for port in signature.inputs)
    try:
        expected = [torch.cat(each) for each in zip(*(model.run(batch, {}) for batch in batches), strict=True)]
        for each in adaptable:
            each.arguments["any_batch"] = is_fixed
        got = model.run(list(map(torch.cat, zip(*batches, strict=True))), {})
        if all(_relative(a, b.numpy(), 1e-6) < TOLERANCE for a, b in zip(got, expected, strict=True)):
            return True
    except (*MODEL_ERRORS, ArithmeticError):
        pass
    for each in adaptable:
        each.arguments.pop("any_batch", None)
    return False
