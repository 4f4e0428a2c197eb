"""The NNIE target, and `export_nnie`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from ..errors import ArgumentError
from ..formats import GFPQ
from ..graph.inputs import Inputs
from ..graph.nodes import Graph, Node
from ..graph.ultralytics_models import deployed
from ..io.files import PathLike
from ..io.ownership import Claim, typed_path
from ..io.staging import claimed
from ..plan.settings import Settings
from ..plan.target import TARGETS, QuantSpec, Target
from ..preprocess import Preprocess, PreprocessArgument, as_steps
from ..runtime.prepared import find_runtime, runtime_of, unwrapped
from . import released
from .calibration import Calibration, pick_examples
from .cost import MS_A_MAC, MS_A_VALUE
from .export import Export, write_mapper_files
from .limits import IMAGE_SIDES
from .lowering import spec_for
from .lowering.convolution import is_depthwise
from .lowering.rescaled import EXTRA_PASSES
from .patterns import join_for_nnie
from .preprocess import split_scale
from .running import ExportRunner
from .simulator import Simulator, compare_with_float
from .written import export_names, exported_files, record_export

_SIMULATED_IMAGES = 8


@dataclass(frozen=True)
class NNIE(Target):
    """HiSilicon's NNIE.

    Args:
        bits: The width of the activations and the weights, 8 or 16.
        per: Whether a convolution's weights have one range, or one for each output channel. The chip has one for a
            depthwise or transposed convolution and a Linear in either case.
    """

    bits: int = 8
    per: Literal["tensor", "channel"] = "tensor"

    name = "nnie"
    exports_ranges = False
    preprocesses = True
    cuts_network = True
    merges_branches = True
    scale_steps = 1
    max_extra_traffic = 0.08  # which keeps the estimated latency within a tenth
    macs_per_value = MS_A_VALUE / MS_A_MAC
    export_options = ("yuv", "keep_names")

    def __post_init__(self) -> None:
        GFPQ(self.bits)  # refuses other widths
        if self.per not in ("tensor", "channel"):
            raise ArgumentError(f'For NNIE, per (--per) must be "tensor" or "channel", not {self.per!r}.')

    def __repr__(self) -> str:  # reports hold it, so the default stays unsaid
        return f"{type(self).__name__}(bits={self.bits}" + (")" if self.per == "tensor" else f", per={self.per!r})")

    @property
    def activation_format(self) -> GFPQ:
        return GFPQ(self.bits)

    @property
    def weight_format(self) -> GFPQ:
        return GFPQ(self.bits)

    def weight_format_of(self, node: Node) -> GFPQ:
        """The mapper makes a hardware layer of each group, but only one of a DepthwiseConv."""
        groups = node.arguments.get("groups", 1)
        if node.kind == "conv" and is_depthwise(node.arguments["weight"], groups):
            return self.weight_format
        if node.kind == "conv" and self.per == "channel":  # no other layer takes a BatchNorm in
            return replace(self.weight_format, per="channel")
        return replace(self.weight_format, per="tensor" if groups == 1 else "group")

    def annotate(self, node: Node, sole_reader: bool) -> QuantSpec:
        return spec_for(node, sole_reader, self.bits)

    def join(self, graph: Graph, nodes: set[Node]) -> None:
        join_for_nnie(graph, nodes)

    def input_scales(self, preprocess: Preprocess) -> tuple[float, ...] | None:
        return split_scale(preprocess)[1]

    def rescaling_passes(self, function: str, after_depthwise: bool = False) -> tuple[int, int] | None:
        # No BatchNorm merges into a DepthwiseConv, so a plain ReLU6 after one has all the layers already.
        return (0, 0) if function == "relu6" and after_depthwise else EXTRA_PASSES[function]

    def released(self) -> "NNIE":
        return _ReleasedNNIE(self.bits, self.per)

    def high_precision(self) -> "NNIE":
        return replace(self, bits=16)

    def pick_calibration(self, model: nn.Module, examples: Sequence[Inputs], batch_size: int) -> list[Inputs]:
        return pick_examples(model, examples, batch_size)[0]

    def export(
        self,
        model: nn.Module,
        example: Any,
        folder: Path,
        name: str,
        calibration: list[Inputs],
        any_batch: bool,
        yuv: bool = False,
        keep_names: bool = False,
    ) -> Export:
        if not calibration:  # a dry run. A host's part that cannot be written only gives a warning
            settings = runtime_of(model).settings
            return write_mapper_files(model, example, folder, name, settings, None, yuv, keep_names, writes_host=False)
        return export_nnie(model, example, folder, name=name, calibration=calibration, yuv=yuv, keep_names=keep_names)

    def load_export(self, export: Export, model: nn.Module, device: torch.device) -> ExportRunner:
        return ExportRunner(export, model, device)

    def describe_export(self, export: Export, device: torch.device) -> str:
        simulator = Simulator(export.cfg)
        simulator.chip.move_weights(device)
        listed = list(simulator.listed())
        gaps = ", ".join(f"{name} by {gap:+} steps" for name, gap in export.range_gaps.items())
        stand_ins = "" if export.stand_in_error is None else ", with the stand-ins for its activations,"
        lines = [
            f"In float, the files match the model{stand_ins} to a relative {export.float_error:.1e}.",
            f"The {len(listed)} listed images give the ranges of training" + (f", except {gaps}." if gaps else "."),
            compare_with_float(simulator, listed[:_SIMULATED_IMAGES], device)[0],
            f"\nWrote {export.cfg}. Run the mapper in that folder: nnie_mapper {export.cfg.name}",
            f"{export.manifest.name} and {export.header.name} say what the board is fed, and how to read its outputs.",
        ]
        if export.host is not None:
            lines.append(
                f"{export.host.name} takes those to the model's outputs, which it matches to {export.host_error:.1e}."
            )
        return "\n".join(lines)

    def report_fields(self, export: Export) -> dict[str, Any]:
        return {"cost": export.cost, "forms": export.forms}

    def check_image_size(self, height: int, width: int) -> None:
        if height not in IMAGE_SIDES or width not in IMAGE_SIDES:
            raise ArgumentError(
                f"The input is {height} x {width}, and on NNIE its sides must be {IMAGE_SIDES[0]} to "
                f"{IMAGE_SIDES[-1]}. Give another --size."
            )

    def replaced_paths(self, name: str) -> list[str]:
        return export_names(name, preprocessed=True, calibrated=True)

    def exported_files(self, folder: Path, name: str) -> set[str]:
        return exported_files(folder, name)


class _ReleasedNNIE(NNIE):
    merges_branches = False

    def join(self, graph: Graph, nodes: set[Node]) -> None:
        pass

    def annotate(self, node: Node, sole_reader: bool) -> QuantSpec:
        return released.spec_for(node, sole_reader)

    def input_scales(self, preprocess: Preprocess) -> tuple[float, ...] | None:
        return super().input_scales(preprocess) if len(set(preprocess.std)) > 1 else None


del TARGETS[_ReleasedNNIE.name]  # it is for no user to choose


def export_nnie(
    model: nn.Module,
    example_inputs: Any,
    folder: PathLike,
    *,
    name: str = "model",
    preprocess: PreprocessArgument = None,
    calibration: Calibration | None = None,
    outputs: Sequence[str] | str | None = None,
    yuv: bool = False,
    keep_names: bool = False,
) -> Export:
    """Write `<name>.prototxt`, `.caffemodel`, `.cfg` and the board's files for a prepared or a float model.

    The files are read back and run against the float model first. On any error, `folder` stays as it was.
    An earlier export of this name is replaced as a whole. Any other file that is in the way is an error.

    Args:
        example_inputs: A tensor, or a tuple of arguments, of the size that the chip will run.
        preprocess: Makes the chip take 8-bit images. None means what `prepare` was given; failing that, the network
            takes the model's own input tensor.
        calibration: For the mapper: batches as for `calibrate`, image paths, or a folder of images. From more than
            50, those are picked that best reproduce the model's ranges.
        outputs: Paths of the modules whose results are the outputs, or names of tensors in the model's file.
            By default the network ends where `convert` was
            told to end it, where the model does, or before post-processing that the chip cannot run.
        yuv: Makes the chip take colour images as YUV420SP, as cameras give them, and not as B, G, R planes.
        keep_names: For a model from `load`, names the tensors as its file does. A Caffe model's always are.
    """
    runtime = find_runtime(model)
    settings = Settings(NNIE()) if runtime is None else runtime.settings
    if not isinstance(settings.target, NNIE):
        raise ArgumentError(
            f"The model was prepared for {settings.target!r}. Use its exporter (export_onnx for Int8), or prepare it "
            "for NNIE()."
        )
    if preprocess is not None:
        settings = replace(settings, preprocess=preprocess)
    if outputs is not None:
        if not (paths := (outputs,) if isinstance(outputs, str) else tuple(outputs)):
            raise ArgumentError("outputs= is empty. Name a module, or leave it out.")
        settings = replace(settings, outputs=paths)
    folder = typed_path(folder)
    names = export_names(name, bool(as_steps(settings.preprocess)), calibration is not None)
    earlier, seal = partial(exported_files, folder, name), partial(record_export, name=name)
    with claimed(Claim(folder, names, earlier, "another folder or name", seal=seal)), deployed(model):
        return write_mapper_files(
            unwrapped(model), example_inputs, folder, name, settings, calibration, yuv, keep_names
        )
