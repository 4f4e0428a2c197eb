"""The int8 target, and `export_onnx`."""

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..errors import ArgumentError, require
from ..formats import Affine
from ..formats.base import Granularity
from ..graph.inputs import Inputs, tensors_in
from ..graph.nodes import Node
from ..graph.rescaled import GATED
from ..graph.signature import signature_of
from ..graph.ultralytics_models import deployed
from ..io.files import MIB, PathLike, read_bytes
from ..io.ownership import file_claim, is_ours, typed_path
from ..io.staging import claimed
from ..plan.target import CannotRun, QuantSpec, Rewrite, Target
from ..runtime.batches import split_batch
from ..runtime.prepared import runtime_of, unwrapped
from .export import Export, write_onnx
from .marks import BatchError
from .running import ExportRunner, as_file_takes

_VERIFIED_IMAGES = 8
_MAX_BYTES = 2048 * MIB  # protobuf's own limit
_SCALE_NAME = re.compile(r".*:\w+\d:(in\d+|out|weight)/scale", re.DOTALL)
_FLOAT = QuantSpec(unsupported="it has no integer form here, and runs in float between the quantized ops")
_OTHER_INTEGER_OPS = ("add", "mul", "maximum", "resize", "softmax", "prelu", "batch_norm")


@dataclass(frozen=True)
class Int8(Target):
    """FBGEMM's affine int8: uint8 activations, symmetric int8 weights and int32 biases.

    Args:
        per: Whether a layer's weights have one scale, one for each convolution group, or one for each output channel.
        reduce_range: Gives activations 7 bits, for x86 CPUs without VNNI, which add pairs of products in 16 bits.
    """

    per: Granularity = "channel"
    reduce_range: bool = False

    name = "int8"
    export_options = ("keep_names",)

    def __post_init__(self) -> None:
        Affine(per=self.per)  # refuses other words
        if not isinstance(self.reduce_range, bool):
            raise ArgumentError(f"reduce_range must be True or False, not {self.reduce_range!r}.")

    @property
    def activation_format(self) -> Affine:
        return Affine(7 if self.reduce_range else 8)

    @property
    def weight_format(self) -> Affine:
        return Affine(8, symmetric=True, per=self.per)

    def annotate(self, node: Node, sole_reader: bool) -> QuantSpec:
        op = node.op
        if node.name in ("div", "pad") or op.only_if_needed:
            return _FLOAT
        if node.name == "dropout":  # in training it scales the levels
            return QuantSpec("pass")
        if op.weighted:
            return QuantSpec("own", "own")
        if op.clamps:  # an engine clamps while it requantizes
            return QuantSpec()
        if node.kind == "rescaled":
            return QuantSpec(note="equalized: computed exactly from its rounded input, as the plain activation is")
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
    ) -> Export:
        inputs = [x.to(tensors_in(example)[0].device) for x in tensors_in(calibration[0] if calibration else example)]
        inputs = as_file_takes(inputs, signature_of(model))
        write = partial(export_onnx, model, path=folder / f"{name}.onnx", keep_names=keep_names)
        if any_batch:
            try:
                return write(split_batch(tuple(inputs), _VERIFIED_IMAGES)[0])
            except BatchError:  # if the batch was not the cause after all, it is raised again
                pass
        return write(split_batch(tuple(inputs), 1)[0], dynamic_batch=False)

    def load_export(self, export: Export, model: nn.Module, device: torch.device) -> ExportRunner:
        if not isinstance(export, Export):  # a subclass's own
            raise CannotRun(f"{self!r} has no load_export method for its files")
        return ExportRunner(export, model)

    def describe_export(self, export: Export, device: torch.device) -> str:
        lines = [
            f"onnxruntime runs {export.integer_layers} weighted layers in integers and {export.float_layers} in float."
        ]
        if export.error is not None:
            lines.append(f"Its outputs are {export.error:.1%} from the simulation's.")
        if not export.dynamic_batch:
            lines.append("The model could not be exported for any batch size, so the file takes one image at a time.")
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
    model: nn.Module, example_inputs: Any, path: PathLike, *, dynamic_batch: bool = True, keep_names: bool = False
) -> Export:
    """Write a model that was prepared for `Int8`, with int8 weights and the very scales that it trained with.

    The file is first run in onnxruntime against the model. On any error, `path` stays as it was.
    It replaces an earlier export or an empty file. Any other file there is an error.

    Args:
        example_inputs: A tensor, or a tuple of arguments. The file's inputs are the tensors among them.
        dynamic_batch: False keeps the example's batch size, for a model that can take no other.
        keep_names: For a model from `load`, names the inputs and outputs as its file does. A Caffe model's always are.
    """
    if not isinstance(target := runtime_of(model).settings.target, Int8):
        raise ArgumentError(
            f"The model was prepared for {target!r}. Use its exporter (export_nnie for NNIE), or prepare it for Int8()."
        )
    path = typed_path(path)
    with claimed(file_claim(path, _is_export, "an export", "another file name")), deployed(model):
        return write_onnx(unwrapped(model), example_inputs, path, dynamic_batch, keep_names)
