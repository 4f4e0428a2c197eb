"""Write a model as the files that HiSilicon's mapper takes, and verify them."""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError, BitwrightWarning, ExportError
from ..graph.inputs import CallForm, tensors_in
from ..graph.nodes import Graph, Value
from ..graph.trace import as_arguments, trace
from ..io.staging import staged
from ..plan.annotation import Annotation, annotate, modules_by_path
from ..plan.export_warnings import hidden_outputs, unlike_ranges
from ..plan.plan import Plan
from ..plan.settings import Settings
from ..preprocess import Preprocess, steps_by_input
from ..runtime.prepared import find_runtime, require_plain
from ..torch_internals import tree_map_only
from . import caffe, limits
from .calibration import COUNTS, Calibration, calibration_samples, write_input
from .config import Config
from .emit import Emitter, boundary
from .simulator import Simulator
from .verification import sample_of, verify_network, verify_preprocessing

# The levels stay when z moves, so a small gap only changes which extremes are clipped or flushed.
_MAX_GAP = 8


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
def write_mapper_files(
    model: nn.Module, example_inputs: Any, folder: Path, name: str, settings: Settings, calibration: Calibration | None
) -> Export:
    """Do the work of `export_nnie`.

    It traces anew, since the chip's input size and the present weights are not in the plan, and checks that trace
    against the plan of a prepared model.
    """
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise ArgumentError(f"The name {name!r} cannot go in a cfg. Use letters, digits, '_', '-' and '.'.")
    require_plain(model, "export_nnie")
    example_inputs = as_arguments(model, example_inputs)
    graph, runtime, notices = trace(model, example_inputs, keep_values=True), find_runtime(model), []
    annotation = annotate(graph, modules_by_path(model), settings)
    if runtime is not None:
        notices += _differences(annotation, runtime.plan)
    if settings.outputs:
        _end_at(graph, settings.outputs)
        annotation = annotate(graph, modules_by_path(model), settings)
    else:
        notices += hidden_outputs(graph)
    steps = steps_by_input(settings.preprocess, [value.shape for value in graph.inputs])
    sources, results = boundary(annotation)
    emitter = Emitter(annotation, name)
    names = emitter.emit(sources, results)
    step_of = dict(zip(graph.inputs, steps, strict=True))
    _check(emitter, sources, results, step_of, settings)
    notices += _host_work(annotation, sources, results) + unlike_ranges(annotation)
    made = {name: value for name, value in zip(names, results, strict=True) if name not in emitter.network.inputs}
    notices += _missing_outputs(graph, results, names, made)

    samples: list[list[Tensor]] = []
    gaps: dict[str, int] = {}
    if calibration is not None:
        calls, gaps = calibration_samples(model, calibration, graph, CallForm.of(model, example_inputs), steps)
        samples = [_network_inputs(model, call, graph, sources, tensors_in(example_inputs)) for call in calls]
        if len(samples) not in COUNTS:
            notices.append(f"The mapper gets {len(samples)} calibration inputs. Its vendor advises 20 to 50.")
        if far := [f"{name} ({gap:+} steps)" for name, gap in gaps.items() if abs(gap) > _MAX_GAP]:
            notices.append(
                f"The mapper will find other ranges than the model has, at {_some(far)}. "
                "Give more images like those of training, or calibrate() on these."
            )

    network, mode = emitter.network, _mark_widths(emitter)
    with staged(folder) as scratch:
        configs = []
        for index, value in enumerate(sources):
            stem = name if len(sources) == 1 else f"{name}.{index}"
            configs.append(
                write_input(scratch, stem, value.shape[1], step_of.get(value), [each[index] for each in samples])
            )
        config = Config(f"./{name}.prototxt", f"./{name}.caffemodel", f"./{name}", tuple(configs), mode)
        (scratch / f"{name}.cfg").write_text(config.text(), newline="\n")
        (scratch / f"{name}.prototxt").write_text(caffe.prototxt(network), newline="\n")
        (scratch / f"{name}.stock.prototxt").write_text(caffe.prototxt(network, stock=True), newline="\n")
        (scratch / f"{name}.caffemodel").write_bytes(caffe.caffemodel(network))
        simulator = Simulator(scratch / f"{name}.cfg")
        error = verify_network(simulator, emitter, sources, made)
        verify_preprocessing(simulator, annotation, sources, step_of)
        for notice in notices:
            warnings.warn(notice, BitwrightWarning, stacklevel=4)
    shapes = {each: emitter.shapes[each] for each in (*made, *network.outputs())}
    return Export(folder / f"{name}.cfg", network.inputs, shapes, error, gaps)


def _end_at(graph: Graph, paths: tuple[str, ...]) -> None:
    """Make these modules' results the graph's outputs, and drop what they do not need."""
    graph.outputs, graph.constant_outputs = graph.results_of(paths), 0
    needed = graph.needed_for(graph.outputs)
    graph.nodes = [node for node in graph.nodes if node in needed]
    for value in graph.inputs + [value for node in graph.nodes for value in node.outputs]:
        value.consumers = [node for node in value.consumers if node in needed]
        value.escapes = value in graph.outputs


def _differences(annotation: Annotation, plan: Plan) -> list[str]:
    """Describe where the traced model rounds otherwise than the planned one. Other layers than those are an error."""
    others, scales = [], [(each.argument, each.factors) for each in plan.scaled_inputs]
    inputs, is_rescaled = annotation.graph.inputs, False
    for node, spec in annotation.specs.items():
        site = plan.site_of(node.call)
        if node.op.weighted:
            if site is None or site.weights is None or site.weights.shape != node.arguments["weight"].shape:
                raise ExportError(
                    f"On these inputs the model runs {node}, which it did not run in that form when it was prepared, "
                    "so nothing was written. Export with inputs that take the same path, or prepare it again."
                )
            is_rescaled |= site.weights.input_scales != annotation.folded_scales(node.inputs[0])
        planned = (bool(site and site.inputs), len(site.inner) if site else 0)
        if planned != (spec.inputs == "own" and not node.op.view, spec.rewrite.inner if spec.rewrite else 0):
            others.append(str(node))
    unfolded = [each for each in annotation.input_scales if annotation.folded_scales(each) is None]
    notices = []
    if is_rescaled or scales != [(inputs.index(each), annotation.input_scales[each]) for each in unfolded]:
        notices.append("The first layer is rounded otherwise than in training. Give prepare() the same preprocess=.")
    traced = {node.call for node in annotation.graph.nodes}
    if skipped := [site.label for site in plan.sites if site.weights is not None and site.call not in traced]:
        notices.append(f"On these inputs the model skips {_some(skipped)}, which it ran when it was prepared.")
    if others:
        notices.append(
            f"On these inputs the chip rounds otherwise than training did, at {_some(others)}. Prepare the model with "
            "an example of the size that you export."
        )
    return notices


def _check(
    emitter: Emitter,
    sources: list[Value],
    results: list[Value],
    steps: dict[Value, Preprocess | None],
    settings: Settings,
) -> None:
    annotation, problems = emitter.annotation, list(emitter.problems)
    if not results or not (emitter.network.layers or problems):
        problems.append("(model): no convolution or Linear lies between its inputs and its outputs")
    if settings.outputs:  # the caller chose the outputs, so nothing before them may be left to the host
        for node in annotation.graph.nodes:
            if node not in annotation.network and any(value in results for value in node.inputs):
                problems.append(f"{node}: {settings.target.annotate(node, False).unsupported or _HOST_ONLY}")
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


def _host_work(annotation: Annotation, sources: list[Value], results: list[Value]) -> list[str]:
    notices = []
    readers = [node for value in sources if value.producer is not None for node in value.consumers]
    if starts := list(dict.fromkeys(str(node) for node in readers if node in annotation.network)):
        notices.append(
            f"The network starts at {_some(starts)}. The host must run what comes before; report() lists it."
        )
    cut = [value for value in results if any(node not in annotation.network for node in value.consumers)]
    if cut and any(value not in results for value in annotation.graph.outputs):
        ends = _some([str(value.producer) for value in cut])
        notices.append(f"The network ends after {ends}. The host must run what follows; report() lists it.")
    return notices


def _missing_outputs(graph: Graph, results: list[Value], names: list[str], made: dict[str, Value]) -> list[str]:
    """Describe the model's outputs that have no tensor of their own in the files, and do not follow from one."""
    name_of, seen, missing = dict(zip(results, names, strict=True)), set(), []
    later = graph.descendants(node for value in made.values() for node in value.consumers)
    for index, value in enumerate(graph.outputs):
        if (name := name_of.get(value)) in seen:
            missing.append(f"output {index}, which is {name!r} again")
        elif name in made:
            seen.add(name)
        elif value.producer not in later:
            missing.append(f"output {index}, which the host must make from the inputs")
    if graph.constant_outputs:
        missing.append(f"{graph.constant_outputs} that do not depend on the inputs")
    return [f"Of the model's outputs, the files lack {_some(missing)}."] if missing else []


def _some(items: list[str]) -> str:
    return "; ".join(items[:12]) + (f"; and {len(items) - 12} more" if len(items) > 12 else "")


def _network_inputs(
    model: nn.Module, call: Any, graph: Graph, sources: list[Value], like: list[Tensor]
) -> list[Tensor]:
    """Return what the chip gets for one call of the model, before the cfg's step."""
    if all(value.producer is None for value in sources):
        return [tensors_in(call)[graph.inputs.index(value)] for value in sources]
    again = trace(model, tree_map_only(Tensor, lambda x: x.to(like[0].device), call), keep_values=True)
    readers = {node.call: node for node in again.nodes}
    found = []
    for value in sources:
        reader = next(node for node in value.consumers if node.kind != "other")
        found.append(sample_of(readers[reader.call].inputs[reader.inputs.index(value)]))
    return found


def _mark_widths(emitter: Emitter) -> int:
    """Return the cfg's compile_mode. Where widths are mixed, give the 16-bit layers their suffix."""
    widths = set(emitter.widths.values())
    if len(widths) < 2:
        return int(widths == {16})
    for layer in emitter.network.layers:
        if emitter.widths.get(layer.name) == 16:
            layer.name += "_hp"
    return 2
