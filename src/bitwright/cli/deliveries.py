"""What `convert` writes for each target, and how it checks that."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import int8, nnie
from ..errors import ArgumentError, ExportError
from ..int8.export import export_onnx
from ..int8.target import Int8
from ..nnie import Preprocess, Simulator
from ..nnie.export import export_nnie
from ..nnie.target import NNIE
from ..qat.batches import Inputs
from ..qat.calibration import calibrate
from ..workflow import prepare
from .simulate import print_similarity

_VERIFIED = 8


@dataclass
class MapperFiles:
    target: NNIE
    name: str
    preprocess: Preprocess
    outputs: list[str] | None
    export: nnie.Export | None = None

    def options(self) -> dict[str, Any]:
        """For `prepare`."""
        return {"target": self.target, "preprocess": self.preprocess}

    def rehearse(self, network: nn.Module, example: Tensor, folder: Path) -> None:
        """Export the float model."""
        export_nnie(network, example, folder, name=self.name, preprocess=self.preprocess, outputs=self.outputs)

    def write(self, network: nn.Module, example: Tensor, folder: Path, calibration: list[Inputs]) -> None:
        self.export = export_nnie(
            network, example, folder, name=self.name, calibration=calibration, outputs=self.outputs
        )

    def print_checks(self, folder: Path, device: torch.device) -> None:
        """The files have moved to `folder`."""
        assert self.export is not None
        cfg = folder / self.export.cfg.name
        print(f"In float, the files match the model to a relative {self.export.float_error:.1e}.")
        simulator = Simulator(cfg)
        listed = list(simulator.calibration_inputs())
        gaps = ", ".join(f"{name} by {gap:+} steps" for name, gap in self.export.range_gaps.items())
        print(f"The {len(listed)} listed images give the ranges of training" + (f", except {gaps}." if gaps else "."))
        print_similarity(simulator, listed[:_VERIFIED], device)
        print(f"\nWrote {cfg}. Run the mapper in that folder: nnie_mapper {cfg.name}")


@dataclass
class OnnxFile:
    target: Int8
    name: str
    dynamic_batch: bool
    export: int8.Export | None = None

    def __post_init__(self) -> None:
        if not self.name or Path(self.name).name != self.name:
            raise ArgumentError(f"--name is {self.name!r}. Give the stem of a file's name, without folders.")

    def options(self) -> dict[str, Any]:
        return {"target": self.target}

    def rehearse(self, network: nn.Module, example: Tensor, folder: Path) -> None:
        trial = prepare(copy.deepcopy(network), example, self.target)
        calibrate(trial, [example, torch.rand_like(example) + example])  # the first image may be black
        try:
            export_onnx(trial, example, folder / "trial.onnx", dynamic_batch=self.dynamic_batch)
        except ExportError:
            if not self.dynamic_batch:
                raise
            self.dynamic_batch = False  # which `print_checks` says
            export_onnx(trial, example, folder / "trial.onnx", dynamic_batch=False)

    def write(self, network: nn.Module, example: Tensor, folder: Path, calibration: list[Inputs]) -> None:
        example = calibration[0][0][: _VERIFIED if self.dynamic_batch else 1].to(example.device)
        self.export = export_onnx(network, example, folder / f"{self.name}.onnx", dynamic_batch=self.dynamic_batch)

    def print_checks(self, folder: Path, device: torch.device) -> None:
        assert self.export is not None
        export = self.export
        print(
            f"onnxruntime runs {export.integer_layers} weighted layers in integers and {export.float_layers} in float."
        )
        if export.error is not None:
            print(f"Its outputs are {export.error:.1%} from the simulation's.")
        if not self.dynamic_batch:
            print("The model could not be exported for any batch size, so the file takes one image at a time.")
        print(f"\nWrote {folder / export.path.name}. Its input is the model's own, preprocessed as above.")
