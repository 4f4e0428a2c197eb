"""The int8 target, and `export_onnx`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError, require
from ..formats import Affine, Format
from ..formats.base import Granularity
from ..graph.inputs import Inputs, tensors_in
from ..graph.nodes import Graph, Node
from ..graph.rescaled import GATED
from ..graph.signature import signature_of
from ..graph.ultralytics_models import deployed
from ..io.files import MIB, PathLike, read_bytes
from ..io.ownership import file_claim, is_ours, typed_path
from ..io.staging import claimed
from ..plan.builder import build_plan
from ..plan.plan import Plan
from ..plan.target import CannotRun, QuantSpec, Rewrite, Target
from ..runtime.batches import split_batch
from ..runtime.prepared import Runtime, runtime_of, unwrapped
from .engines import ONNXRUNTIME, Engine, engine_named
from .export import Export, write_onnx
from .ports import DynamicAxes, Ports, ShapeError
from .running import ExportRunner, as_file_takes

_VERIFIED_IMAGES = 8
_MAX_BYTES = 2048 * MIB  # protobuf's own limit
_SCALE_NAME = re.compile(r".*:\w+\d:(in\d+|out|weight)/scale", re.DOTALL)
_FLOAT = QuantSpec(unsupported="it has no integer form here, and runs in float between the quantized ops")
_BY_ENGINE = QuantSpec(unsupported="the engine joins it to the layer before it, or runs it in float")
_OTHER_INTEGER_OPS = ("add", "mul", "maximum", "resize", "softmax", "prelu", "batch_norm")


@dataclass(frozen=True)
class Int8(Target):
    """FBGEMM's affine int8: uint8 activations, symmetric int8 weights and int32 biases.

    Args:
        per: Whether a layer's weights have one scale, one for each convolution group, or one for each output channel.
        reduce_range: Gives activations 7 bits, for x86 CPUs without VNNI, which add pairs of products in 16 bits.
        symmetric: Makes activations signed, with a zero point of 0.
        weight_bits: From 4 to 8. With 4, the file holds two weights a byte.
        activation_bits: 8 or 16.
        engine: "onnxruntime", "openvino", "rknn", "qnn" or "tensorrt". It adds the settings that it needs, and decides
            where quantizers go and the form of the file.
    """

    per: Granularity = "channel"
    reduce_range: bool = False
    symmetric: bool = False
    weight_bits: int = 8
    activation_bits: int = 8
    engine: str = ONNXRUNTIME.name

    name = "int8"
    runs_transformers = True
    export_options = ("keep_names", "fixed_batch")

    def __post_init__(self) -> None:
        Affine(per=self.per)  # refuses other words
        for name in ("reduce_range", "symmetric"):
            if not isinstance(value := getattr(self, name), bool):
                raise ArgumentError(f"{name} must be True or False, not {value!r}.")
        if type(self.weight_bits) is not int or not 4 <= self.weight_bits <= 8:
            raise ArgumentError(f"weight_bits must be from 4 to 8, not {self.weight_bits!r}.")
        if type(self.activation_bits) is not int or self.activation_bits not in (8, 16):
            raise ArgumentError(f"activation_bits must be 8 or 16, not {self.activation_bits!r}.")
        engine = self.engine_spec
        if self.weight_bits == 4 and self.per not in engine.int4_ranges:
            cure = "Give them a scale for each channel" if engine.int4_ranges else "Quantize them to 8 bits"
            raise ArgumentError(f"{engine.title} takes no file with 4-bit weights per {self.per}. {cure}.")
        if self.activation_bits == 16 and not engine.has_int16:
            raise ArgumentError(f"{engine.title} takes no file with 16-bit activations. Quantize them to 8 bits.")
        if self.reduce_range and (self.symmetric or self.activation_bits == 16 or not engine.computes_on_codes):
            raise ArgumentError(
                "reduce_range is for unsigned 8-bit activations in onnxruntime. Leave it out. Against saturation, "
                "weight_bits=7 serves too, which OpenVINO gets by itself."
            )

    def __repr__(self) -> str:  # reports hold it, so the defaults of later fields stay unsaid
        later = [each.name for each in fields(self)[2:] if getattr(self, each.name) != each.default]
        shown = ", ".join(f"{name}={getattr(self, name)!r}" for name in ("per", "reduce_range", *later))
        return f"{type(self).__name__}({shown})"

    @property
    def engine_spec(self) -> Engine:
        return engine_named(self.engine)

    @property
    def activation_format(self) -> Affine:
        is_signed = self.symmetric or self.engine_spec.symmetric
        return Affine(7 if self.reduce_range else self.activation_bits, symmetric=is_signed, full_range=is_signed)

    @property
    def weight_format(self) -> Affine:
        return Affine(min(self.weight_bits, self.engine_spec.max_weight_bits), symmetric=True, per=self.per)

    @property
    def embedding_format(self) -> Affine:
        return Affine(8, symmetric=True, per="channel")

    def weight_format_of(self, node: Node) -> Affine:
        """No axis of a grouped transposed convolution's weight is its outputs, so its scales need a Reshape."""
        needs_reshape = node.kind == "deconv" and node.arguments["groups"] > 1
        is_refused = needs_reshape and self.engine_spec is not ONNXRUNTIME
        return replace(self.weight_format, per="tensor") if is_refused else self.weight_format

    def within(self, model_target: Target) -> "Int8":
        """A file is for one engine."""
        assert isinstance(model_target, Int8)
        if self.engine not in (model_target.engine, ONNXRUNTIME.name):
            raise ArgumentError(f"An override is for {self.engine}, and the model for {model_target.engine}. Give one.")
        return self if self.engine == model_target.engine else replace(self, engine=model_target.engine)

    def rounds_as(self, other: Target) -> bool:
        """The form of the file may differ."""
        if not isinstance(other, Int8) or type(other) is not type(self):
            return False
        mine, theirs = ((x.activation_format, x.weight_format, x.engine_spec.rounds_results) for x in (self, other))
        return mine == theirs

    def high_precision(self) -> "Int8 | None":
        return None if self.widens_to_float else replace(self, reduce_range=False, weight_bits=8, activation_bits=16)

    @property
    def widens_to_float(self) -> bool:
        return not self.engine_spec.has_int16

    @property
    def has_float_results(self) -> bool:
        return self.engine_spec.float_results

    def spared_layers(self, graph: Graph) -> "tuple[list[str], Int8] | None":
        """Four bits cost these most, and save least."""
        if self.weight_bits > 4:
            return None
        layers = [node for node in graph.nodes if node.op.weighted]
        later = graph.descendants(each for node in layers for each in node.consumers)
        earlier = graph.ancestors(each for node in layers for each in node.producers)
        is_depthwise = {node: node.kind == "conv" and node.arguments["weight"].shape[1] == 1 for node in layers}
        spared = (node.module for node in layers if node not in later or node not in earlier or is_depthwise[node])
        return list(dict.fromkeys(spared)), replace(self, weight_bits=8)

    def annotate(self, node: Node, sole_reader: bool) -> QuantSpec:
        op = node.op
        if node.name in ("div", "pad") or op.only_if_needed:
            return _FLOAT
        if node.name == "dropout":  # in training it scales the levels
            return QuantSpec("pass")
        if op.weighted:
            return QuantSpec("own", "own" if self.engine_spec.rounds_results else "open")
        if op.clamps:  # an engine clamps while it requantizes
            return QuantSpec()
        if node.kind == "rescaled":
            return QuantSpec(note="equalized: computed exactly from its rounded input, as the plain activation is")
        if not (self.engine_spec.rounds_results or op.view or op.pool or node.kind == "add"):
            return _BY_ENGINE
        if op.derivative is not None:
            return QuantSpec("own", rewrite=Rewrite.as_table(op))
        if node.kind == "cat":
            return QuantSpec("if_read", "derived")
        if op.copies:
            return QuantSpec("own" if op.reduces else "pass", "shared")
        return QuantSpec("own") if op.reduces or op.pointwise or node.kind in _OTHER_INTEGER_OPS else _FLOAT

    def rescaling_passes(self, function: str, after_depthwise: bool = False) -> tuple[int, int] | None:
        return (2, 4) if function in GATED else None  # a ReLU is a part of its layer, and must stay so

    def export(
        self,
        model: nn.Module,
        example: Any,
        folder: Path,
        name: str,
        calibration: list[Inputs],
        any_batch: bool,
        keep_names: bool = False,
        fixed_batch: bool = False,
    ) -> Export:
        inputs = [x.to(tensors_in(example)[0].device) for x in tensors_in(calibration[0] if calibration else example)]
        inputs = as_file_takes(inputs, signature_of(model))
        write = partial(export_onnx, model, path=folder / f"{name}.onnx", keep_names=keep_names)
        if any_batch and not (fixed_batch or self.engine_spec.fixed_shapes):
            try:
                return write(split_batch(tuple(inputs), _VERIFIED_IMAGES)[0])
            except ShapeError:  # if the batch was not the cause after all, it is raised again
                pass
        return write(split_batch(tuple(inputs), 1)[0], dynamic_batch=False)

    def load_export(self, export: Export, model: nn.Module, device: torch.device) -> ExportRunner:
        if not isinstance(export, Export):  # a subclass's own
            raise CannotRun(f"{self!r} has no load_export method for its files")
        return ExportRunner(export, model)

    def describe_export(self, export: Export, device: torch.device) -> str:
        counts, engine = (
            f"{export.integer_layers} weighted layers in integers and {export.float_layers}",
            self.engine_spec,
        )
        lines = [f"onnxruntime runs {counts} in float."]
        if engine is not ONNXRUNTIME:
            lines = [f"The file is for {engine.title}. {engine.evidence}", f"It has {counts} in float."]
        if export.error is not None:
            lines.append(f"In onnxruntime, its outputs are {export.error:.1%} from the simulation's.")
        if not export.dynamic_batch:
            lines.append("Its batch size is fixed: it takes one image at a time.")
        return "\n".join([*lines, f"\nWrote {export.path}. Its input is the model's own, preprocessed as above."])

    def replaced_paths(self, name: str) -> list[str]:
        return [f"{name}.onnx"]

    def exported_files(self, folder: Path, name: str) -> set[str]:
        return {f"{name}.onnx"} if is_ours(folder, f"{name}.onnx", _is_export) else set()


def _is_export(path: Path) -> bool:
    """Know the file by its scales, which are named after their quantizers, as in `stem/0:conv0:in0/scale`."""
    data = read_bytes(path, _MAX_BYTES)
    model = require("onnx", "int8").load_model_from_string(data)
    return model.producer_name == "pytorch" and any(_SCALE_NAME.fullmatch(x.name) for x in model.graph.initializer)


def export_onnx(
    model: nn.Module,
    example_inputs: Any,
    path: PathLike,
    *,
    dynamic_batch: bool = True,
    dynamic_axes: DynamicAxes | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    keep_names: bool = False,
    engine: str | None = None,
) -> Export:
    """Write a model that was prepared for `Int8`, with integer weights and the very scales that it trained with.

    The file is first run in onnxruntime against the model. On any error, `path` stays as it was.
    It replaces an earlier export or an empty file. Any other file there is an error.

    Args:
        example_inputs: A tensor, or a tuple of arguments. The file's inputs are the tensors among them.
        dynamic_batch: False keeps the example's batch size. So does an engine that needs fixed shapes.
        dynamic_axes: By the name of an input, its other free axes: `{"input": {2: "height", 3: "width"}}`, or a list
            of them. By default the length of token ids is free, if the model and the engine allow it.
        input_names: One for each tensor among the arguments. Keyword arguments otherwise keep their own.
        output_names: One for each tensor that the model returns.
        keep_names: For a model from `load`, names the inputs and outputs as its file does. A Caffe model's always are.
        engine: By default the target's. Another must need no other settings than the model has.
    """
    if not isinstance(target := runtime_of(model).settings.target, Int8):
        raise ArgumentError(
            f"The model was prepared for {target!r}. Use its exporter (export_nnie for NNIE), or prepare it for Int8()."
        )
    path, record = typed_path(path), target.engine_spec if engine is None else engine_named(engine)
    if record is not target.engine_spec:
        _check_suits(runtime_of(model), record)
    ports = Ports(record, dynamic_batch, dynamic_axes, input_names, output_names, keep_names)
    with claimed(file_claim(path, _is_export, "an export", "another file name")), deployed(model):
        return write_onnx(unwrapped(model), example_inputs, path, record, ports)


def _check_suits(runtime: Runtime, engine: Engine) -> None:
    """Plan the model for the engine, and refuse if that has a rounding which the model lacks."""

    def moved(target: Target | None) -> Any:
        return replace(target, engine=engine.name) if isinstance(target, Int8) else target

    def roundings(plan: Plan) -> list[tuple[str, Format]]:
        weights = [(f"the weights of {site.label}", site.weights.format) for site in plan.sites if site.weights]
        return weights + [(each.name, each.format) for each in plan.quantizers]

    cure, settings = f"Prepare it with Int8(engine={engine.name!r}), and calibrate it again.", runtime.settings
    if runtime.plan.graph is None:
        raise ArgumentError(f"The model was pickled by version 0.1, which knew no engines. {cure}")
    overrides = {glob: moved(each) for glob, each in settings.overrides.items()}
    needed = build_plan(
        runtime.plan.graph, runtime.modules, replace(settings, target=moved(settings.target), overrides=overrides)
    )
    present = set(roundings(runtime.plan))
    for name, fmt in (each for each in roundings(needed) if each not in present):
        raise ArgumentError(f"{engine.title} needs {fmt} for {name}, which the model does not have. {cure}")
