"""Read an export back, and compare it with the model."""

import torch
from torch import Tensor

from ..errors import ExportError
from ..graph.nodes import Value
from ..graph.replay import calls_for, replay
from ..plan.annotation import Annotation
from ..preprocess import Preprocess
from .lowering import stand_ins_of
from .simulator import Simulator

# Room for TF32 and half precision in the model. A wrong layer is off by far more.
_MAX_ERROR = {torch.float16: 0.1, torch.bfloat16: 0.2}
_MAX_FLOAT_ERROR = 0.02


def sample_of(value: Value) -> Tensor:
    assert value.sample is not None
    return value.sample


def _chip_inputs(annotation: Annotation, sources: list[Value]) -> list[Tensor]:
    """Return the example as the cfg's step leaves it."""
    factors = (torch.tensor(annotation.input_scales.get(value, (1.0,))) for value in sources)
    return [
        sample_of(value).float() / each.reshape(-1, *[1] * (len(value.shape) - 2))
        for value, each in zip(sources, factors, strict=True)
    ]


def verify_network(
    simulator: Simulator, annotation: Annotation, sources: list[Value], results: dict[str, Value]
) -> tuple[float, float | None]:
    """Return the files' largest relative error, and that which any stand-ins for GELU and Mish add."""
    made, worst = simulator.run(*_chip_inputs(annotation, sources), quantized=False), 0.0
    near, gaps = _with_stand_ins(annotation, sources, list(results.values())), []
    for name, value in results.items():
        expected = near.get(value, sample_of(value)).double()
        if not expected.isfinite().all():
            raise ExportError(
                f"On the example, the model itself gives NaN or infinity at {value.producer}, so nothing was written. "
                "Make its eval forward finite, as with an epsilon under each division, and check the preprocessing."
            )
        # A result that cancels to nothing is all float noise, so what it came from sets the scale.
        scale = max(float(expected.norm()), 1e-4 * _peak_since_layer(value) * expected.numel() ** 0.5, 1e-20)
        error = float((made[name].reshape(expected.shape) - expected).norm()) / scale
        gaps += [float((expected - sample_of(value)).norm()) / scale] * bool(near)
        if not error <= _MAX_ERROR.get(value.dtype, _MAX_FLOAT_ERROR):
            raise ExportError(
                f"On the example, the exported network differs from the model by {error:.1%} at {value.producer}, "
                "so nothing was written. Check that the model's eval forward is finite and repeatable, and runs no "
                "code outside torch."
            )
        worst = max(worst, error)
    return worst, max(gaps, default=None)


def _with_stand_ins(annotation: Annotation, sources: list[Value], results: list[Value]) -> dict[Value, Tensor]:
    """Return what the model gives with the functions that the chip has in place of its own, if it has any."""
    replaced = stand_ins_of(annotation.specs)
    if not replaced:
        return {}
    return replay(calls_for(annotation.graph.log, results, sources), {x: sample_of(x) for x in sources}, replaced)


def _peak_since_layer(value: Value) -> float:
    peak = float(sample_of(value).abs().max())
    while value.producer is not None and value.producer.inputs and not value.producer.op.weighted:
        value = value.producer.inputs[0]
        peak = max(peak, 0.0 if value.sample is None else float(value.sample.abs().max()))
    return peak


def verify_preprocessing(
    simulator: Simulator, annotation: Annotation, sources: list[Value], steps: dict[Value, Preprocess | None]
) -> None:
    """Give the cfg pixels, as the board will, and compare what it makes of them with the model's input."""
    for index, value in enumerate(sources):
        if (step := steps.get(value)) is not None:
            pixels = torch.randint(256, (1, *value.shape[1:]), generator=torch.Generator().manual_seed(0), device="cpu")
            factors = torch.tensor(annotation.input_scales.get(value, (1.0,))).reshape(-1, 1, 1)
            expected = step(pixels)
            if (
                not (simulator.from_pixels(pixels, index, quantized=False) * factors - expected).norm()
                <= 1e-4 * expected.norm()
            ):
                raise ExportError(f"A cfg cannot hold {step}, so nothing was written. Leave preprocess= out.")
