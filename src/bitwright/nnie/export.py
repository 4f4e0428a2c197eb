"""Writes a model as the files that HiSilicon's mapper takes."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..capture.graph import Graph, Value
from ..capture.record import as_arguments, record, tensors_in
from ..errors import ArgumentError, BitwrightWarning, ExportError
from ..files import PathLike, staged
from ..qat.layout import Layout, lay_out
from ..qat.refusals import require_plain
from ..qat.representatives import COUNTS
from ..qat.simulation import simulation_of, unwrapped
from ..torch_internals import tree_map_only
from . import limits
from .caffe import write
from .config import Config
from .emit import Emitter, boundary
from .handoff import Calibration, calibration_samples, write_input
from .preprocess import Preprocess, for_each_input, input_gains
from .simulator import Simulator
from .target import NNIE

# Room for TF32 and half precision in the model. A wrong layer is off by far more.
_MOST_ERROR = {torch.float16: 0.1, torch.bfloat16: 0.2}
_MOST_FLOAT_ERROR = 0.02
# A window that moves keeps its levels, so a small gap only changes which extremes are clipped or flushed.
_MOST_GAP = 8


@dataclass(frozen=True)
class Export:
    """What `export_nnie` wrote."""

    cfg: Path
    inputs: dict[str, tuple[int, ...]]  # tensor names and shapes, in the model's order
    outputs: dict[str, tuple[int, ...]]
    float_error: float  # of the files against the float model on the example, relative
    # Each range that the calibration inputs do not reproduce: the mapper's less the model's, in 1/16 octaves.
    range_gaps: dict[str, int]


@torch.no_grad()
def export_nnie(
    model: nn.Module,
    example_inputs: Any,
    folder: PathLike,
    *,
    name: str = "model",
    preprocess: Preprocess | Sequence[Preprocess | None] | None = None,
    calibration: Calibration | None = None,
    outputs: Sequence[str] | str | None = None,
) -> Export:
    """Write `<name>.prototxt`, `.caffemodel`, `.cfg` and `.stock.prototxt` for a prepared or a float model.

    The files are read back and run against the float model first. On any error, `folder` stays as it was.

    Args:
        example_inputs: A tensor, or a tuple of arguments, of the size that the chip will run.
        preprocess: Makes the chip take 8-bit images. None means what `prepare` was given; failing that, the network
            takes the model's own input tensor.
        calibration: For the mapper: batches as for `calibrate`, image paths, or a folder of images. From more than
            50, those are picked that best reproduce the model's ranges.
        outputs: Paths of the modules whose results are the outputs. By default the network ends where the model
            does, or before post-processing that the chip cannot run.
    """
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise ArgumentError(f"The name {name!r} cannot go in a cfg. Use letters, digits, '_', '-' and '.'.")
    model, simulation = unwrapped(model), simulation_of(model)
    require_plain(model, "export_nnie")
    plan = None if simulation is None else simulation.plan
    if plan is not None and not isinstance(plan.target, NNIE):
        raise ArgumentError(f"The model was prepared for {plan.target!r}. Use export_onnx, or prepare it for NNIE().")
    graph = record(model, example_inputs, samples=True)
    if outputs is not None:
        graph.end_at([outputs] if isinstance(outputs, str) else outputs)
    preprocess = plan.preprocess if plan and preprocess is None else preprocess
    steps, gains = for_each_input(preprocess, graph), input_gains(preprocess, graph)
    notices = []
    if plan and gains != input_gains(plan.preprocess, graph):
        notices.append("The first layer is rounded otherwise than in training. Give prepare() the same preprocess=.")

    layout = lay_out(model, graph, *((plan.target, plan.overrides) if plan else (NNIE(), {})))
    sources, results = boundary(layout)
    emitter = Emitter(layout, name, {graph.inputs[index]: factors for index, factors in gains.items()})
    names = emitter.emit(sources, results)
    step_of = dict(zip(graph.inputs, steps, strict=True))
    _check(emitter, sources, results, step_of, exact=outputs is not None)
    notices += _host_work(layout, sources, results)

    samples: list[list[Tensor]] = []
    gaps: dict[str, int] = {}
    if calibration is not None:
        calls, gaps = calibration_samples(model, calibration, graph, len(as_arguments(example_inputs)), steps)
        samples = [_network_inputs(model, call, graph, sources, tensors_in(example_inputs)) for call in calls]
        if len(samples) not in COUNTS:
            notices.append(f"The mapper gets {len(samples)} calibration inputs. Its vendor advises 20 to 50.")
        if far := [f"{name} ({gap:+} steps)" for name, gap in gaps.items() if abs(gap) > _MOST_GAP]:
            notices.append(
                f"The mapper will find other ranges than the model has, at {_some(far)}. "
                "Give more images like those of training, or calibrate() on these."
            )

    network, mode = emitter.network, _mark_widths(emitter)
    with staged(Path(folder)) as stage:
        configs = []
        for index, value in enumerate(sources):
            stem = name if len(sources) == 1 else f"{name}.{index}"
            configs.append(
                write_input(stage, stem, value.shape[1], step_of.get(value), [each[index] for each in samples])
            )
        config = Config(f"./{name}.prototxt", f"./{name}.caffemodel", f"./{name}", tuple(configs), mode)
        (stage / f"{name}.cfg").write_text(config.text(), newline="\n")
        (stage / f"{name}.prototxt").write_text(write.prototxt(network), newline="\n")
        (stage / f"{name}.stock.prototxt").write_text(write.prototxt(network, stock=True), newline="\n")
        (stage / f"{name}.caffemodel").write_bytes(write.caffemodel(network))
        error = _verify(Simulator(stage / f"{name}.cfg"), emitter, sources, dict(zip(names, results, strict=True)))
        for notice in notices:
            warnings.warn(notice, BitwrightWarning, stacklevel=3)
    shapes = {each: emitter.shapes[each] for each in (*names, *network.outputs())}
    return Export(Path(folder) / f"{name}.cfg", network.inputs, shapes, error, gaps)


def _check(
    emitter: Emitter, sources: list[Value], results: list[Value], steps: dict[Value, Preprocess | None], exact: bool
) -> None:
    layout, problems = emitter.layout, list(emitter.problems)
    if not results or not (emitter.network.layers or problems):
        problems.append("(model): no convolution or Linear lies between its inputs and its outputs")
    if exact:  # the caller chose the outputs, so nothing before them may be left to the host
        for node in layout.graph.nodes:
            if node not in layout.network and any(value in results for value in node.inputs):
                problems.append(f"{node}: {NNIE().rule(node, False).obstacle or _HOST_ONLY}")
    for value, step in steps.items():
        if step is not None and value not in sources and value.consumers:
            problems.append(
                f"{value.consumers[0]}: the host must run this first, so the chip cannot preprocess. Drop preprocess="
            )
        elif step is not None and not all(side in limits.IMAGE_SIDES for side in value.shape[2:]):
            problems.append(
                f"(model): the image is {value.shape[2]} x {value.shape[3]}, and sides must be 8 to 4096. Resize it"
            )
    problems += limits.problems(emitter.network, emitter.shapes)
    if problems:
        listed = "".join(f"\n  {problem}." for problem in dict.fromkeys(problems))
        raise ExportError(f"NNIE cannot run this model, and nothing was written:{listed}")


_HOST_ONLY = "it leads to an op that NNIE cannot run. Name earlier modules in outputs="


def _host_work(layout: Layout, sources: list[Value], results: list[Value]) -> list[str]:
    notices = []
    readers = [node for value in sources if value.producer is not None for node in value.consumers]
    if starts := list(dict.fromkeys(str(node) for node in readers if node in layout.network)):
        notices.append(
            f"The network starts at {_some(starts)}. The host must run what comes before; report() lists it."
        )
    cut = [value for value in results if any(node not in layout.network for node in value.consumers)]
    if cut and any(value not in results for value in layout.graph.outputs):
        ends = _some([str(value.producer) for value in cut])
        notices.append(f"The network ends after {ends}. The host must run what follows; report() lists it.")
    return notices


def _some(items: list[str]) -> str:
    return "; ".join(items[:12]) + (f"; and {len(items) - 12} more" if len(items) > 12 else "")


def _network_inputs(
    model: nn.Module, call: Any, graph: Graph, sources: list[Value], like: list[Tensor]
) -> list[Tensor]:
    """What the chip gets for one call of the model, before the cfg's step."""
    if all(value.producer is None for value in sources):
        return [tensors_in(call)[graph.inputs.index(value)] for value in sources]
    again = record(model, tree_map_only(Tensor, lambda x: x.to(like[0].device), call), samples=True)
    readers = {node.call: node for node in again.nodes}
    found = []
    for value in sources:
        reader = next(node for node in value.consumers if node.kind != "other")
        found.append(_sample(readers[reader.call].inputs[reader.inputs.index(value)]))
    return found


def _sample(value: Value) -> Tensor:
    assert value.sample is not None
    return value.sample


def _mark_widths(emitter: Emitter) -> int:
    """The cfg's compile_mode. Where widths are mixed, the 16-bit layers get their suffix."""
    widths = set(emitter.widths.values())
    if len(widths) < 2:
        return int(widths == {16})
    for layer in emitter.network.layers:
        if emitter.widths.get(layer.name) == 16:
            layer.name += "_hp"
    return 2


def _verify(simulator: Simulator, emitter: Emitter, sources: list[Value], results: dict[str, Value]) -> float:
    inputs = [_sample(value) for value in sources]
    for index, value in enumerate(sources):
        if value in emitter.gains:
            inputs[index] = inputs[index] / torch.tensor(emitter.gains[value]).reshape(-1, 1, 1)
    made, worst = simulator.run(*inputs, quantized=False), 0.0
    for name, value in results.items():
        expected = _sample(value).double()
        error = float((made[name] - expected).norm() / expected.norm().clamp(min=1e-20))
        if not error <= _MOST_ERROR.get(value.dtype, _MOST_FLOAT_ERROR):
            raise ExportError(
                f"On the example, the exported network differs from the model by {error:.1%} at {value.producer}, "
                "so nothing was written. Check that the model's eval forward is finite and repeatable, and runs no "
                "code outside torch."
            )
        worst = max(worst, error)
    return worst
