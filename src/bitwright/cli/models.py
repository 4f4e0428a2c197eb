"""Builds the model that a command names, with what is known of its input."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from ..errors import ArgumentError
from ..extras import require
from ..nnie import Preprocess
from .onnx_input import from_onnx
from .source import Source
from .weights import load_weights


def load_model(spec: str, weights: Path | None, classes: int | None, size: tuple[int, int] | None = None) -> Source:
    library, _, name = spec.rpartition(":")
    options = {} if classes is None else {"num_classes": classes}
    if library in ("timm", "torchvision"):
        if options and weights is None:
            raise ArgumentError("--classes describes your own weights. Give them with --weights.")
        source = (_from_timm if library == "timm" else _from_torchvision)(name, weights is None, options)
    elif options:
        raise ArgumentError("--classes only applies to timm: and torchvision: models. Leave it out.")
    elif spec.lower().endswith(".onnx"):
        source = from_onnx(Path(spec), size)
    elif library and name:
        source = Source(_from_factory(library, name))
        if weights is None:
            print(f"There is no --weights, so the weights are those that {name} gives.")
    else:
        raise ArgumentError(
            f"{spec!r} names no model. Use timm:NAME, torchvision:NAME, module:factory, FILE.py:factory or FILE.onnx. "
            "A checkpoint goes in --weights."
        )
    if weights is not None:
        source.ranges = load_weights(source.model, weights)
    source.model.eval().float()
    return source


def _build(factory: Any, name: str, **options: Any) -> nn.Module:
    try:
        return factory(name, **options)
    except Exception as error:  # each hub and HTTP client has its own errors
        raise ArgumentError(
            f"Cannot load {name!r}: {str(error).strip().splitlines()[0][:300]}\n"
            "Check the name. Without a network, give the weights with --weights."
        ) from error


def _from_timm(name: str, pretrained: bool, options: dict[str, int]) -> Source:
    timm = require("timm", "models")
    model = _build(timm.create_model, name, pretrained=pretrained, **options)
    data = timm.data.resolve_model_data_config(model)
    channels, height, width = data["input_size"]
    return Source(model, (height, width), channels, Preprocess(data["mean"], data["std"]), min(data["crop_pct"], 1.0))


def _from_torchvision(name: str, pretrained: bool, options: dict[str, int]) -> Source:
    models = require("torchvision", "models").models
    if name not in models.list_models():
        raise ArgumentError(f"torchvision has no model {name!r}. See torchvision.models.list_models().")
    default = models.get_model_weights(name).DEFAULT
    classifies = name in models.list_models(models)
    extra = {} if classifies else {"weights_backbone": None}
    model = _build(models.get_model, name, weights=default if pretrained else None, **options, **extra)
    steps = default.transforms()
    source = Source(model, preprocess=Preprocess(getattr(steps, "mean", 0.0), getattr(steps, "std", 1.0)))
    if classifies:
        source.size, source.crop = (steps.crop_size[0],) * 2, steps.crop_size[0] / steps.resize_size[0]
    return source


def _imported(module: str) -> ModuleType:
    if not module.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(module)
    path = Path(module).resolve()
    if not path.is_file():
        raise ArgumentError(f"The file {module} is missing. Check the path.")
    sys.path.insert(0, str(path.parent))  # for the files beside it
    # By its name alone, another module might be found.
    name = f"{path.stem}_from_file" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    loaded = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def _from_factory(module: str, name: str) -> nn.Module:
    try:
        factory = getattr(_imported(module), name, None)
    except ModuleNotFoundError as error:
        raise ArgumentError(f"Cannot import {module}: {error}. Run from its folder, or give FILE.py:{name}.") from error
    if factory is None:
        raise ArgumentError(f"{module} has nothing named {name!r}. Check the spelling.")
    try:
        model = factory if isinstance(factory, nn.Module) else factory()
    except TypeError as error:
        raise ArgumentError(f"Cannot call {module}.{name}: {error}. Name one that takes no arguments.") from error
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{module}.{name} must be a function or class that takes no arguments and gives a model.")
    return model
