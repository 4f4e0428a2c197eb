"""timm's and torchvision's models, with their own preprocessing.

Some builders make another network when they are to load their pretrained weights. The user's weights nearly always
descend from those, so they get that network too, unless their keys show otherwise.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import nn

from ..console import remark
from ..errors import ArgumentError, require
from ..preprocess import Preprocess
from .checkpoints import Checkpoint
from .images import Crop

Loaded = tuple[nn.Module, tuple[int, int] | None, int | None, Preprocess, Crop | None]  # as the fields of a `Source`
_NO_EPS = {f"{name}_resnet50_fpn" for name in ("fasterrcnn", "keypointrcnn", "maskrcnn", "retinanet")}


def from_timm(name: str, classes: int | None, weights: Checkpoint | None) -> Loaded:
    timm = require("timm", "models")
    model = _build(timm.create_model, name, classes, pretrained=weights is None)
    if weights is not None and getattr(model, "pretrained_cfg", {}).get("architecture") == "fbnetc_100":
        _assume("BatchNorm's eps is 0.001")
        for norm in (each for each in model.modules() if isinstance(each, nn.BatchNorm2d)):
            norm.eps = 1e-3
    data = timm.data.resolve_model_data_config(model)
    channels, height, width = data["input_size"]
    crop = Crop(data["crop_pct"], data["interpolation"], data["crop_mode"], tuple(round(255 * x) for x in data["mean"]))
    return model, (height, width), channels, Preprocess(data["mean"], data["std"]), crop


def from_torchvision(name: str, classes: int | None, weights: Checkpoint | None) -> Loaded:
    models = require("torchvision", "models").models
    if name not in models.list_models():
        raise ArgumentError(f"torchvision has no model {name!r}. See torchvision.models.list_models().")
    published = models.get_model_weights(name)
    classifies = name in models.list_models(models)
    options: dict[str, Any] = {} if classifies else {"weights_backbone": None}
    if weights is None:
        origin, model = published.DEFAULT, _build(models.get_model, name, classes, weights="DEFAULT", **options)
    else:
        options |= _options(name, weights)
        origin = _origin(published, weights, options.get("image_size"))
        model = _build(models.get_model, name, classes, weights=None, **options)
        _fit_auxiliary_head(model, weights)
        if name.endswith("_fpn") and not _has_trained_norms(weights):
            if name in _NO_EPS:
                _assume("the frozen BatchNorm's eps is 0")
            _freeze_norms(model.get_submodule("backbone"), 0.0 if name in _NO_EPS else 1e-5)
    steps = origin.transforms()
    preprocess = Preprocess(getattr(steps, "mean", 0.0), getattr(steps, "std", 1.0))
    if not classifies:
        return model, None, None, preprocess, None
    side = options.get("image_size", steps.crop_size[0])
    share = steps.crop_size[0] / (steps.resize_size[0] + 1e-6)  # so that dividing by it does not fall just short
    return model, (side, side), None, preprocess, Crop(share, steps.interpolation.value)


def _build(factory: Callable[..., nn.Module], name: str, classes: int | None, **options: Any) -> nn.Module:
    try:
        return factory(name, **({} if classes is None else {"num_classes": classes}), **options)
    except Exception as error:  # each hub and HTTP client has its own errors
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
        raise ArgumentError(
            f"Cannot load {name!r}: {cause}\nCheck the name. Without a network, give the weights with --weights."
        ) from error


def _assume(setting: str) -> None:
    remark(f"As for the pretrained weights, {setting}. If yours began from scratch, name the model as module:factory.")


def _options(name: str, weights: Checkpoint) -> dict[str, Any]:
    if name in ("googlenet", "inception_v3"):
        _assume("transform_input is on")
        has_head = weights.shape(".AuxLogits.fc.weight") is not None  # GoogLeNet's builder drops its own two
        return {"transform_input": True, "init_weights": False, "aux_logits": has_head}
    if name.startswith(("deeplabv3_", "fcn_")):
        return {"aux_loss": weights.shape(".aux_classifier.4.weight") is not None}
    if name.startswith("vit_") and len(shape := weights.shape(".encoder.pos_embedding") or ()) == 3 and shape[1] > 1:
        return {"image_size": math.isqrt(shape[1] - 1) * int(name.rpartition("_")[2])}  # patches, and a class token
    return {}


def _origin(published: Any, weights: Checkpoint, side: int | None) -> Any:
    """Return the published weights whose preprocessing applies: by the file's name, by the size, or the default."""
    named = [each for each in published if each.url.endswith(f"/{weights.path.name}")]
    sized = [each for each in (published.DEFAULT, *published) if side and each.transforms().crop_size == [side]]
    return (named or sized or [published.DEFAULT])[0]


def _fit_auxiliary_head(model: nn.Module, weights: Checkpoint) -> None:
    """Give it the file's number of classes, since fine-tuning often replaces the main head alone."""
    for name, layer in list(model.named_modules()):
        if name in ("AuxLogits.fc", "aux_classifier.4") and (shape := weights.shape(f".{name}.weight")):
            width = layer.get_parameter("weight").shape[1]
            fitted = nn.Linear(width, shape[0]) if isinstance(layer, nn.Linear) else nn.Conv2d(width, shape[0], 1)
            model.set_submodule(name, fitted)


def _has_trained_norms(weights: Checkpoint) -> bool:
    return any(weights.shape(f".body.{first}.num_batches_tracked") is not None for first in ("bn1", "0.1"))


def _freeze_norms(backbone: nn.Module, eps: float) -> None:
    frozen = require("torchvision", "models").ops.FrozenBatchNorm2d
    for name, norm in list(backbone.named_modules()):
        if isinstance(norm, nn.BatchNorm2d):
            backbone.set_submodule(name, frozen(norm.num_features, eps))
