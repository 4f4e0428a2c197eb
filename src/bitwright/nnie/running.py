"""Run an export from its files: the cfg in the simulator, and then the host's part."""

import json
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..graph.signature import signature_of
from ..io.embedded import session_of
from ..io.onnx_export import numbered
from ..plan.target import CannotRun
from ..preprocess import Preprocess, to_pixels
from ..runtime.joining import OutputJoiner
from .export import Export
from .simulator import Simulator


class ExportRunner:
    """Takes the model's inputs, and gives its outputs. The manifest says which blob is which."""

    def __init__(self, export: Export, model: nn.Module, device: torch.device) -> None:
        if not isinstance(export, Export):  # a subclass's own
            raise CannotRun("the target has no load_export method for its files")
        self.manifest, self.signature = json.loads(export.manifest.read_text("utf-8")), signature_of(model)
        self.places = [_place(each, "input") for each in self.manifest["inputs"]]
        if None in self.places:
            raise CannotRun("the host has work to do before the chip")
        ends = {_place(each, "output"): each["name"] for each in self.manifest["outputs"]}
        self.outputs = [ends[place] for place in sorted(each for each in ends if each is not None)]
        self.host = None if export.host is None else session_of(export.host.read_bytes())
        if self.host is None and not self.outputs:
            raise CannotRun("the network ends early, and there is no file for the host's part")
        self.join = OutputJoiner(model)
        self.simulator = Simulator(export.cfg)
        self.simulator.chip.move_weights(device)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        fed = [self._fed(index, inputs[place or 0]) for index, place in enumerate(self.places)]
        made, count = self.simulator.run(*fed), len(fed[0])
        if self.host is None:
            return [made[name] for name in self.outputs]
        ports = self.host.get_inputs()
        given = [(made[port.name] if port.name in made else self._own(port.name, inputs)).cpu() for port in ports]
        rows = [
            self.host.run(
                None, {port.name: _row(x, index, count, port.shape) for port, x in zip(ports, given, strict=True)}
            )
            for index in range(count)  # the file takes one image
        ]
        outputs = [[torch.as_tensor(y) for y in each] for each in rows]
        return outputs[0] if count == 1 else self.join(outputs, inputs)

    def _fed(self, index: int, x: Tensor) -> Tensor:
        """Return what the cfg makes of the bytes that the board would be given."""
        entry = self.manifest["inputs"][index]
        if (step := entry.get("applied_on_chip")) is None:
            return x.float().reshape(-1, *entry["shape"][1:])
        if list(x.shape[1:]) != entry["shape"][1:]:
            raise ArgumentError(f"The export takes images of shape {entry['shape'][1:]}, and got {list(x.shape[1:])}.")
        return self.simulator.from_pixels(to_pixels(Preprocess(**step), x).round().clamp(0, 255), index)

    def _own(self, name: str, inputs: Sequence[Tensor]) -> Tensor:
        """Return the input of the model that the host's part reads under this name."""
        names = [port.name for port in self.signature.inputs] if self.signature else numbered("input", len(inputs))
        while name not in names and name.endswith("_host"):
            name = name.removesuffix("_host")
        return inputs[names.index(name)]


def _place(entry: dict[str, Any], kind: str) -> int | None:
    found = re.match(rf"{kind} (\d+) of the model", entry["meaning"])
    return int(found[1]) if found else None


def _row(x: Tensor, index: int, count: int, shape: list[int]) -> Any:
    """Return one image's part of a tensor, or all of one that has no batch axis."""
    own = x if x.numel() == torch.Size(shape).numel() else x.reshape(count, -1)[index]
    return own.reshape(shape).contiguous().numpy()
