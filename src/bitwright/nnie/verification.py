"""Read an export back, and compare it with the model."""

import torch
from torch import Tensor

from ..errors import ExportError
from ..graph.nodes import Value
from ..plan.annotation import Annotation
from ..preprocess import Preprocess
from .emit import Emitter
from .simulator import Simulator

# Room for TF32 and half precision in the model. A wrong layer is off by far more.
_MAX_ERROR = {torch.float16: 0.1, torch.bfloat16: 0.2}
_MAX_FLOAT_ERROR = 0.02


def sample_of(value: Value) -> Tensor:
    assert value.sample is not None
    return value.sample


def verify_network(simulator: Simulator, emitter: Emitter, sources: list[Value], results: dict[str, Value]) -> float:
    inputs = [sample_of(value) for value in sources]
    for index, value in enumerate(sources):
        if value in emitter.annotation.input_scales:
            inputs[index] = inputs[index] / torch.tensor(emitter.annotation.input_scales[value]).reshape(-1, 1, 1)
    made, worst = simulator.run(*inputs, quantized=False), 0.0
    for name, value in results.items():
        expected = sample_of(value).double()
        error = float((made[name] - expected).norm() / expected.norm().clamp(min=1e-20))
        if not error <= _MAX_ERROR.get(value.dtype, _MAX_FLOAT_ERROR):
            raise ExportError(
                f"On the example, the exported network differs from the model by {error:.1%} at {value.producer}, "
                "so nothing was written. Check that the model's eval forward is finite and repeatable, and runs no "
                "code outside torch."
            )
        worst = max(worst, error)
    return worst


def verify_preprocessing(
    simulator: Simulator, annotation: Annotation, sources: list[Value], steps: dict[Value, Preprocess | None]
) -> None:
    """Give the cfg pixels, as the board will, and compare what it makes of them with the model's input."""
    for index, value in enumerate(sources):
        if (step := steps.get(value)) is not None:
            pixels = torch.randint(256, (1, *value.shape[1:]), generator=torch.Generator().manual_seed(0), device="cpu")
            factors = torch.tensor(annotation.input_scales.get(value, (1.0,))).reshape(-1, 1, 1)
            expected = step(pixels)
            if not (simulator.from_pixels(pixels, index) * factors - expected).norm() <= 1e-4 * expected.norm():
                raise ExportError(f"A cfg cannot hold {step}, so nothing was written. Leave preprocess= out.")
