"""`load`: build the model that a source names, with what is known of its input."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor, nn

from ..console import remark
from ..errors import ArgumentError
from ..preprocess import Preprocess
from ..runtime.install import uninstall
from ..runtime.prepared import find_runtime, unwrapped
from .checkpoints import Checkpoint, read_checkpoint
from .factories import from_factory
from .files import PathLike
from .images import Crop
from .kinds import expecting, holds_weights
from .libraries import from_timm, from_torchvision
from .weights import load_weights, observer_state

_NOTES = "_bitwright_source"  # the attribute in which `load` leaves the rest of a `Source` for `convert`
_CAFFE = (".prototxt", ".cfg")  # sources whose weights may be a caffemodel


@dataclass
class Source:
    """A float model, and what its source says of its input. None is unknown.

    Args:
        size: Height and width.
        crop: The share of the shorter side that a centre crop keeps. None stretches. timm's and torchvision's
            models have their library's whole recipe here.
        any_batch: False if the model takes only one image at a time.
    """

    model: nn.Module
    size: tuple[int, int] | None = None
    channels: int | None = None
    preprocess: Preprocess | None = None
    crop: float | Crop | None = None
    any_batch: bool = True
    observers: dict[str, Tensor] = field(default_factory=dict)  # from a prepared model's checkpoint
    check: str = ""  # how the model was checked against its file
    bits: int | None = None  # this and the next two are `convert`'s defaults for NNIE, from a mapper's cfg
    yuv: bool = False
    wide: list[str] = field(default_factory=list)  # the modules with 16 bits among those with 8
    files: list[Path] = field(default_factory=list)  # those that it was read from, beside the one that was named

    def __post_init__(self) -> None:
        if self.size is not None and not (isinstance(self.size, tuple | list) and len(self.size) == 2):
            raise ArgumentError(f"size must be (height, width), not {self.size!r}.")


@dataclass(frozen=True)
class Request:
    """What a loader is asked for.

    Args:
        name: What follows the prefix, or the whole path.
        pretrained: False if the user's own weights will be loaded afterwards.
        classes: With `size`, what the user gave, or None.
        must_check: Whether a model that cannot be checked against its file is an error.
        outputs: The modules or tensors at which the user ends the network, which the model must keep apart.
    """

    name: str
    pretrained: bool
    classes: int | None
    size: tuple[int, int] | None
    _weights: Checkpoint | None = field(default=None, repr=False, compare=False)  # their keys show the architecture
    caffemodel: Path | None = None
    must_check: bool = False
    outputs: tuple[str, ...] = ()


Loader = Callable[[Request], Source]
_LOADERS: dict[str, Loader] = {}


def model_source(pattern: str) -> Callable[[Loader], Loader]:
    """Register a loader for sources with a prefix such as "timm:", or with a file suffix such as ".onnx"."""
    if not isinstance(pattern, str) or not (pattern.endswith(":") or pattern.startswith(".")):
        raise ArgumentError(f'Write @model_source("prefix:") or @model_source(".suffix"). Got {pattern!r}.')

    def register(loader: Loader) -> Loader:
        _LOADERS[pattern] = loader
        return loader

    return register


def load(source: PathLike, *, weights: PathLike | None = None, classes: int | None = None) -> nn.Module:
    """Return the float model that a source names, in eval mode. `convert` finds its size and preprocessing on it.

    Args:
        source: `timm:NAME`, `torchvision:NAME`, `module:factory`, `FILE.py:factory`, `FILE.onnx`, `FILE.prototxt`,
            a mapper's `FILE.cfg`, or `ultralytics:FILE.pt`. Only the last runs pickled code.
        weights: A safetensors file or a torch checkpoint, of a float or a prepared model; or a prototxt's caffemodel.
        classes: How many classes those weights have, for timm's and torchvision's models.
    """
    found = _from_name(source, weights, classes)
    vars(found.model)[_NOTES] = (
        {name: each for name, each in vars(found).items() if name != "model"},
        _checksum(found.model),
    )
    return found.model


def open_source(
    source: nn.Module | PathLike,
    weights: PathLike | None,
    classes: int | None,
    size: tuple[int, int] | None,
    outputs: tuple[str, ...] = (),
) -> Source:
    """Return a float model that the caller may change: a new one, or a copy of the user's own."""
    if not isinstance(source, nn.Module):
        found = _from_name(source, weights, classes, size, True, outputs)
        if weights is None and _loader_for(str(source)) is None:
            remark(f"There is no --weights, so the weights are those that {str(source).rpartition(':')[2]} gives.")
        return found
    refuse_classes(classes)
    module = unwrapped(source)
    if isinstance(module, torch.jit.ScriptModule):
        raise ArgumentError("A scripted model hides its calls. Give the torch.nn.Module that it was made from.")
    if any(x.is_meta for x in module.parameters()):
        raise ArgumentError("The model's parameters are on the meta device, and have no values. Build it on the CPU.")
    runtime = find_runtime(module)
    notes, checksum = vars(module).get(_NOTES, ({}, None))
    try:
        found = Source(copy.deepcopy(module), **notes)
    except (RuntimeError, TypeError) as error:
        raise ArgumentError(
            f"convert works on a copy, and the model cannot be copied: {error}\nName it as module:factory instead."
        ) from error
    vars(found.model).pop(_NOTES, None)
    if runtime is not None:
        found.observers = observer_state(found.model.state_dict())
        uninstall(found.model)
    elif found.observers and checksum != _checksum(module):
        found.observers = _without_ranges(found.observers)
    own, found = found.observers, _with_weights(found, weights)
    if weights is not None:
        if runtime is not None:
            runtime.observers.check_checkpoint(found.observers, "")
        found.observers = _without_ranges(own) | found.observers
    return found


def _without_ranges(observers: dict[str, Tensor]) -> dict[str, Tensor]:
    """Keep only the settings, which still hold for other weights."""
    return {key: x for key, x in observers.items() if key == "settings"}


def _checksum(model: nn.Module) -> int:
    return sum(int(x.detach().float().reshape(-1).view(torch.int32).sum()) for x in model.parameters())


def _from_name(
    source: PathLike,
    weights: PathLike | None,
    classes: int | None,
    size: tuple[int, int] | None = None,
    must_check: bool = False,
    outputs: tuple[str, ...] = (),
) -> Source:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            f"A source is a name or a path, not a {type(source).__name__}. convert also takes a module, so call a "
            "factory first."
        )
    if classes is not None and weights is None:
        raise ArgumentError("--classes describes your own weights. Give them with --weights.")
    text = os.fspath(source)
    loader, name = _loader_for(text) or (_from_factory, text)
    is_caffe = name.lower().endswith(_CAFFE) and isinstance(weights, str | os.PathLike) and not holds_weights(weights)
    checkpoint, caffemodel = (None, Path(weights)) if is_caffe and weights else (_read(weights), None)
    found = loader(Request(name, weights is None, classes, size, checkpoint, caffemodel, must_check, outputs))
    if not isinstance(found, Source):
        raise ArgumentError(f"The loader of {text!r} returned a {type(found).__name__}. Return extend.Source(model).")
    return _with_weights(found, checkpoint)


def _loader_for(text: str) -> tuple[Loader, str] | None:
    for pattern, loader in _LOADERS.items():
        if pattern.endswith(":") and text.startswith(pattern):
            return loader, text.removeprefix(pattern)
    return next(((loader, text) for pattern, loader in _LOADERS.items() if text.lower().endswith(pattern)), None)


def _read(weights: PathLike | None) -> Checkpoint | None:
    if not isinstance(weights, str | os.PathLike | None):
        raise ArgumentError(
            f"weights must be a file's path, not a {type(weights).__name__}. Load those into the module."
        )
    return None if weights is None else read_checkpoint(Path(weights))


def _with_weights(source: Source, weights: PathLike | Checkpoint | None) -> Source:
    if (checkpoint := weights if isinstance(weights, Checkpoint) else _read(weights)) is not None:
        source.observers = load_weights(source.model.float(), checkpoint)
    source.model.eval().float()
    return source


def refuse_classes(classes: int | None) -> None:
    if classes is not None:
        raise ArgumentError("--classes only applies to timm: and torchvision: models. Leave it out.")


@model_source("timm:")
def _from_timm(request: Request) -> Source:
    return Source(*from_timm(request.name, request.classes, request._weights))


@model_source("torchvision:")
def _from_torchvision(request: Request) -> Source:
    return Source(*from_torchvision(request.name, request.classes, request._weights))


def _from_factory(request: Request) -> Source:
    module, _, name = request.name.rpartition(":")
    if not (module and name) or os.path.isfile(request.name):  # noqa: PTH113 (never raises)
        forms = ", ".join(f"{each}NAME" if each.endswith(":") else f"FILE{each}" for each in _LOADERS)
        forms += ", module:factory or FILE.py:factory"
        forms = forms.replace("ultralytics:NAME", "ultralytics:FILE.pt")
        if request.name.lower().endswith(".pt") and holds_weights(request.name):
            raise ArgumentError(
                f"{request.name} names no model. If it is Ultralytics', and you trust it to run code, write "
                f"ultralytics:{request.name}. Other weights belong in --weights, after one of {forms}."
            )
        with expecting(Path(request.name), f"a model ({forms})"):
            raise ArgumentError(f"{request.name!r} names no model. Use {forms}. A checkpoint goes in --weights.")
    refuse_classes(request.classes)
    return Source(from_factory(module, name))
