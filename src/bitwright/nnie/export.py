"""Write a model as the files that HiSilicon's mapper takes, and verify them."""

import re
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..console import remark
from ..errors import ArgumentError, BitwrightWarning
from ..graph.inputs import CallForm, tensors_in
from ..graph.nodes import Graph, Value
from ..graph.signature import keeps_names, signature_of
from ..graph.trace import as_arguments, trace
from ..io.staging import staged
from ..plan.annotation import annotate, modules_by_path
from ..plan.export_warnings import hidden_outputs, unlike_ranges
from ..plan.settings import Settings
from ..preprocess import Preprocess, steps_by_input
from ..runtime.prepared import find_runtime, require_plain
from ..torch_internals import tree_map_only
from ..tuning.cudnn import without_cudnn
from . import caffe, manifest
from .calibration import COUNTS, Calibration, calibration_samples, write_input
from .config import YUV420SP, Config
from .cost import Cost, cost_of
from .emit import Emitter, boundary
from .hardware import Hardware
from .host import NoHostFile, host_part
from .notices import host_work, lost_numbers, missing_outputs, some, stand_ins, too_deep, unlike_training
from .precedents import Form, forms_in
from .refusal import check_network
from .simulator import Simulator
from .stock import stock_network
from .verification import sample_of, verify_network, verify_preprocessing
from .written import HEADER, HOST, MANIFEST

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
    manifest: Path  # what the board's program must know, as JSON
    header: Path  # and for C
    cost: Cost = field(repr=False)
    forms: list[Form] = field(repr=False)  # of its layers, each with the evidence that the mapper accepts it
    host: Path | None = None  # the ONNX file from the chip's outputs to the model's, if the host has work to do
    host_error: float | None = None  # of that file against the model, relative
    stand_in_error: float | None = None  # if GELU or Mish were replaced, by how much that alone moves the outputs


@torch.no_grad()
def write_mapper_files(
    model: nn.Module,
    example_inputs: Any,
    folder: Path,
    name: str,
    settings: Settings,
    calibration: Calibration | None,
    yuv: bool = False,
    keep_names: bool = False,
    writes_host: bool = True,
) -> Export:
    """Do the work of `export_nnie`.

    It traces anew, since the chip's input size and the present weights are not in the plan, and checks that trace
    against the plan of a prepared model.
    """
    if not re.fullmatch(r"\w[\w.-]{0,99}", name, re.ASCII):
        raise ArgumentError(f"The name {name!r} cannot go in a cfg. Use letters, digits, '_', '-' and '.'.")
    require_plain(model, "export_nnie")
    example_inputs = as_arguments(model, example_inputs)
    signature, keep_names = signature_of(model), keeps_names(model, keep_names)
    graph, runtime, notices = trace(model, example_inputs, keep_values=True), find_runtime(model), []
    annotation = annotate(graph, modules_by_path(model), settings)
    if runtime is not None:
        notices += unlike_training(annotation, runtime.plan)
    if settings.outputs:
        _end_at(graph, settings.outputs)
        annotation = annotate(graph, modules_by_path(model), settings)
    else:
        notices += hidden_outputs(graph)
    steps = steps_by_input(settings.preprocess, [value.shape for value in graph.inputs])
    sources, results = boundary(annotation)
    emitter = Emitter(annotation, name, signature)
    names = emitter.emit(sources, results)
    step_of = dict(zip(graph.inputs, steps, strict=True))
    check_network(emitter, sources, results, step_of, settings)
    if keep_names and signature is not None:
        ports = dict(zip([*emitter.network.inputs, *names], sources + results, strict=True))
        changes = emitter.take_names(ports, signature.is_caffe)
        names = [changes.get(each, each) for each in names]
    in_yuv = _yuv_inputs(dict(zip(emitter.network.inputs, sources, strict=True)), step_of) if yuv else []
    made = {name: value for name, value in zip(names, results, strict=True) if name not in emitter.network.inputs}
    host, rest = None, f"{name}.{HOST} computes all the model's outputs."
    try:
        host = host_part(model, example_inputs, graph, made) if writes_host else None
    except NoHostFile as cause:
        rest = f"report() lists it. {name}.{HOST} was not written, since {cause}."
        if settings.outputs:  # the user has asked for no more than those
            remark(f"{name}.{HOST} was not written, since {cause}.")
    notices += host_work(annotation, sources, results, rest) + unlike_ranges(annotation)
    notices += missing_outputs(graph, results, names, made, rest if host else None)

    samples: list[list[Tensor]] = []
    gaps: dict[str, int] = {}
    if calibration is not None:
        calls, gaps = calibration_samples(model, calibration, graph, CallForm.of(model, example_inputs), steps)
        samples = [_network_inputs(model, call, graph, sources, tensors_in(example_inputs)) for call in calls]
        if len(samples) not in COUNTS:
            notices.append(f"The mapper gets {len(samples)} calibration inputs. Its vendor advises 20 to 50.")
        if far := [f"{name} ({gap:+} steps)" for name, gap in gaps.items() if abs(gap) > _MAX_GAP]:
            notices.append(
                f"The mapper will find other ranges than the model has, at {some(far)}. "
                "Give more images like those of training, or calibrate() on these."
            )

    network, mode = emitter.network, _mark_widths(emitter)
    hardware, by_name = Hardware(network, mode), dict(zip(network.inputs, sources, strict=True))
    cost, meanings = cost_of(hardware), _meanings(graph, by_name | made, bool(settings.outputs))
    steps_by_name = {each: step_of.get(value) for each, value in by_name.items()}
    handover = manifest.manifest(network, emitter.shapes, meanings, steps_by_name, in_yuv)
    file_names = {value: each for each, value in graph.named.items()}
    manifest.add_source_names(handover, {each: file_names.get(value) for each, value in (by_name | made).items()})
    if host is not None:
        handover["host"] = {"file": f"{name}.{HOST}", "inputs": host.inputs, "outputs": host.outputs}
    with staged(folder) as scratch:
        configs = []
        for index, (each, value) in enumerate(by_name.items()):
            stem = name if len(sources) == 1 else f"{name}.{index}"
            written = write_input(scratch, stem, value.shape[1], step_of.get(value), [x[index] for x in samples])
            configs.append(replace(written, image_type=YUV420SP) if each in in_yuv else written)
        config = Config(f"./{name}.prototxt", f"./{name}.caffemodel", f"./{name}", tuple(configs), mode)
        texts = {
            "cfg": config.text(),
            "prototxt": caffe.prototxt(network),
            "stock.prototxt": caffe.prototxt(stock_network(network, emitter.shapes)),
            MANIFEST: manifest.as_json(handover),
            HEADER: manifest.as_header(handover),
        }
        for suffix, text in texts.items():
            (scratch / f"{name}.{suffix}").write_text(text, newline="\n")
        (scratch / f"{name}.caffemodel").write_bytes(caffe.caffemodel(network))
        if host is not None:
            (scratch / f"{name}.{HOST}").write_bytes(host.file)
        simulator = Simulator(scratch / f"{name}.cfg")
        error, stand_in_error = verify_network(simulator, annotation, sources, made)
        notices += stand_ins(annotation, stand_in_error)
        verify_preprocessing(simulator, annotation, sources, step_of)
        if samples:
            device = next((x.device for x in model.parameters() if x.is_cuda), torch.device("cpu"))
            with without_cudnn(model):
                notices += lost_numbers(simulator, {layer.name: layer.lowered_from for layer in network.layers}, device)
        for notice in notices + too_deep(cost):
            warnings.warn(notice, BitwrightWarning, stacklevel=4)
    shapes = {each: emitter.shapes[each] for each in (*made, *network.outputs())}
    paths = folder / f"{name}.{MANIFEST}", folder / f"{name}.{HEADER}"
    export = Export(
        folder / f"{name}.cfg", network.inputs, shapes, error, gaps, *paths, cost, forms_in(hardware, in_yuv)
    )
    export = export if host is None else replace(export, host=folder / f"{name}.{HOST}", host_error=host.error)
    return replace(export, stand_in_error=stand_in_error)


def _yuv_inputs(inputs: dict[str, Value], steps: dict[Value, Preprocess | None]) -> list[str]:
    """Return the names of the inputs that are colour images."""
    found = {name: value.shape for name, value in inputs.items() if steps.get(value) and value.shape[1] == 3}
    if not found:
        raise ArgumentError("YUV input needs an image of three channels, and preprocess=. Give both, or leave YUV out.")
    for _, _, height, width in found.values():
        if height % 2 or width % 2:
            raise ArgumentError(f"The image is {height} x {width}, and YUV420SP needs even sides. Give another size.")
    return list(found)


def _meanings(graph: Graph, values: dict[str, Value], is_cut: bool) -> dict[str, str]:
    """Say what each of the network's inputs and outputs is to the model."""
    found = {}
    for name, value in values.items():
        if value.producer is None:
            found[name] = f"input {graph.inputs.index(value)} of the model"
        elif value in graph.outputs and not is_cut:
            found[name] = f"output {graph.outputs.index(value)} of the model, from {value.producer}"
        else:
            found[name] = f"the result of {value.producer}"
    return found


def _end_at(graph: Graph, paths: tuple[str, ...]) -> None:
    """Make these modules' results the graph's outputs, and drop what they do not need."""
    graph.outputs, graph.constant_outputs = graph.results_of(paths), 0
    needed = graph.needed_for(graph.outputs)
    graph.nodes = [node for node in graph.nodes if node in needed]
    for value in graph.inputs + [value for node in graph.nodes for value in node.outputs]:
        value.consumers = [node for node in value.consumers if node in needed]
        value.escapes = value in graph.outputs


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
    for layer, bits in emitter.widths.items():
        if bits == 16:
            layer.name += "_hp"
    return 2
