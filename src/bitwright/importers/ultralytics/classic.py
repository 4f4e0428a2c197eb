"""Open the YOLOv5 repository's checkpoints without its code. Ultralytics' package has all blocks but the head."""

import importlib
import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError


class Network(nn.Module):
    """Runs the blocks in order. Each has in `f` the number of the block that it reads, or a list of them."""

    model: nn.Sequential

    def forward(self, x: Tensor) -> Any:
        results: list[Any] = []
        for block in self.model:
            sources: Any = block.f
            known = results or [x]
            results.append(block(known[sources] if isinstance(sources, int) else [known[each] for each in sources]))
        return results[-1]


class AnchorHead(nn.Module):
    """Gives (N, boxes, 5 + classes + mask coefficients), with each box's centre and size in pixels."""

    m: nn.ModuleList
    anchors: Tensor  # (levels, anchors, 2), in strides
    stride: Tensor
    nc: int

    def forward(self, maps: list[Tensor]) -> Any:
        levels = zip(self.m, maps, self.anchors, self.stride.tolist(), strict=True)
        boxes = torch.cat([self._decoded(layer(x), anchors, stride) for layer, x, anchors, stride in levels], 1)
        return (boxes, self.get_submodule("proto")(maps[0])) if hasattr(self, "proto") else boxes

    def _decoded(self, y: Tensor, anchors: Tensor, stride: float) -> Tensor:
        height, width = y.shape[2:]
        y = y.unflatten(1, (len(anchors), -1)).permute(0, 1, 3, 4, 2)
        rows, columns = (torch.arange(count, device=y.device, dtype=y.dtype) for count in (height, width))
        cells = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1)
        shares = y[..., : 5 + self.nc].sigmoid()
        centres = (shares[..., :2] * 2 - 0.5 + cells) * stride
        sizes = (shares[..., 2:4] * 2) ** 2 * (anchors * stride)[:, None, None]
        coefficients = [y[..., 5 + self.nc :]] * (y.shape[-1] > 5 + self.nc)
        return torch.cat([centres, sizes, shares[..., 4:], *coefficients], -1).flatten(1, 3)


_OWN = dict.fromkeys(["Model", "DetectionModel", "SegmentationModel"], Network) | dict.fromkeys(
    ["Detect", "Segment"], AnchorHead
)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] not in ("models", "utils"):
            return super().find_class(module, name)
        found = _OWN.get(name) if module == "models.yolo" else None
        if module == "models.common" and name in _SHARED:
            found = getattr(importlib.import_module("ultralytics.nn.modules"), name)
        if found is None:
            raise ArgumentError(
                f"The checkpoint has {module}.{name}, which only its own code knows. Export it to ONNX there."
            )
        return found


# The blocks that compute the same there. Forks change others under the same names.
_SHARED = {"Conv", "DWConv", "Focus", "Bottleneck", "BottleneckCSP", "C3", "SPP", "SPPF", "Concat", "Proto"}
_SHARED |= {"GhostConv", "GhostBottleneck", "C3Ghost"}


def is_classic(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        return any(b"cmodels.yolo\n" in archive.read(name) for name in pickles[:1])


def load(path: Path) -> tuple[Any, dict[str, Any]]:
    """Return the model, and the arguments of its training."""
    pickling: Any = SimpleNamespace(__name__="pickle", Unpickler=_Unpickler, load=pickle.load)
    saved = torch.load(path, "cpu", pickling, weights_only=False)
    model = (saved.get("ema") or saved["model"]).float()
    for module in model.modules():
        if isinstance(module, nn.Upsample):  # which older versions of torch saved without this
            vars(module).setdefault("recompute_scale_factor", None)
    model.task = "segment" if hasattr(model.model[-1], "proto") else "detect"
    return model, saved.get("opt") or {}
