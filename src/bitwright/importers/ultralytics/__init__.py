"""Load Ultralytics' checkpoints. They are whole pickled models, so only `ultralytics:FILE.pt` ever opens one."""

import os
import pickle
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...errors import ArgumentError, BitwrightError, require
from ...graph.signature import SIGNATURE, Port, Signature
from ...graph.ultralytics_models import switch_heads
from ...io.checkpoints import MAX_BYTES
from ...io.files import check_file
from ...io.images import LETTERBOX, Crop
from ...io.kinds import Kind, expecting
from ...io.ownership import typed_path
from ...io.sources import Request, Source, model_source, refuse_classes
from ...io.weights import observer_state
from ...runtime.install import uninstall
from ...runtime.prepared import find_runtime
from . import classic, training


@model_source("ultralytics:")
def from_ultralytics(request: Request) -> Source:
    refuse_classes(request.classes)
    check_file(path := typed_path(request.name), MAX_BYTES)  # its loader would download a file that is missing
    if "ultralytics" not in sys.modules:  # which reads these once, and would else go online and install packages
        os.environ.setdefault("YOLO_OFFLINE", "1")
        os.environ.setdefault("YOLO_AUTOINSTALL", "0")
    require("ultralytics", "ultralytics")
    with expecting(path, Kind.WEIGHTS):
        model, arguments = _load(path)
    observers = observer_state(model.state_dict()) if find_runtime(model) else {}
    uninstall(model)
    training.release(model)
    switch_heads(model)
    for name, parameter in model.named_parameters():  # a finished checkpoint has them all frozen
        parameter.requires_grad_(".dfl." not in name)
    first = next(each for each in model.modules() if isinstance(each, nn.Conv2d))
    channels, task = getattr(model, "yaml", {}).get("channels") or min(first.in_channels, 3), getattr(model, "task", "")
    sides = request.size or arguments.get("imgsz") or 640
    size = (sides, sides) if isinstance(sides, int) else (sides[0], sides[-1])
    stride = int(max(getattr(model, "stride", [1])))
    if task != "classify" and (size[0] % stride or size[1] % stride):
        raise ArgumentError(f"This model needs sides that are multiples of {stride}, not {size}. Give another --size.")
    outputs = ("output0", "output1")[: 1 + (task == "segment")]
    metadata = {"stride": stride, "task": task, "imgsz": list(size), "batch": 1, "channels": channels}
    metadata |= {name: getattr(model, name) for name in ("names", "end2end", "kpt_shape") if hasattr(model, name)}
    image = Port("images", (None, channels, None, None), torch.float32)
    vars(model)[SIGNATURE] = Signature((image,), outputs, metadata={key: str(each) for key, each in metadata.items()})
    crop = Crop(1.0, "bilinear") if task == "classify" else LETTERBOX
    return Source(model, size, channels, crop=crop, observers=observers, files=[path])


def _load(path: Path) -> tuple[Any, dict[str, Any]]:
    """Return the model, and the arguments of its training."""
    from ultralytics.nn.tasks import load_checkpoint

    try:
        if classic.is_classic(path):
            return classic.load(path)
        model, _ = load_checkpoint(str(path.absolute()))
    except BitwrightError:
        raise
    except ModuleNotFoundError as error:
        raise ArgumentError(
            f"{path} was pickled with the module {error.name!r}, which is missing. Install that, or export the model "
            "to ONNX in the code that trained it."
        ) from error
    except (
        pickle.UnpicklingError,
        ImportError,
        AttributeError,
        TypeError,
        RuntimeError,
        KeyError,
        EOFError,
        AssertionError,
    ) as error:
        raise ArgumentError(
            f"Cannot load {path} as a model of Ultralytics: {str(error).strip().splitlines()[0][:300]}\n"
            "Give the .pt file that its trainer wrote, or export the model to ONNX in the code that trained it."
        ) from error
    if hasattr(head := model.model[-1], "kpt_shape"):
        model.kpt_shape = list(head.kpt_shape)
    return model, model.args
