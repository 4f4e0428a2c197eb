"""What `convert` gives each input of a model: images from a folder, rows of an array, or fixed numbers."""

import inspect
import os
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .conversion_options import numbers_in
from .errors import ArgumentError, BitwrightWarning
from .graph.signature import Port, signature_of
from .io.files import MIB, check_file
from .io.images import Framing, ImageBatches, find_images
from .io.kinds import Kind, expecting
from .io.ownership import typed_path
from .preprocess import Preprocess

Given = Mapping[str, Any] | Sequence[str] | str | None
MAX_ARRAY_BYTES = 16384 * MIB


@dataclass(frozen=True)
class Feed:
    """One input. `load` takes the places of some images in the sorted `--images`, and gives their batch."""

    description: str
    load: Callable[[list[int]], Tensor]
    preprocess: Preprocess | None = None
    files: Sequence[Path] = ()
    is_fixed: bool = False  # whether it is the same for every image


@dataclass(frozen=True)
class Inputs:
    """All the inputs of a model, of which one takes `--images`."""

    feeds: list[Feed | None]  # None for that one
    lines: list[str]
    preprocess: Preprocess | list[Preprocess | None]

    def batches(self, images: ImageBatches, paths: Sequence[Path]) -> ImageBatches:
        """Add the other inputs to the batches of these images."""
        if len(self.feeds) == 1:
            return images
        places = {path: place for place, path in enumerate(paths)}

        def complete(x: Tensor, own: Sequence[Path]) -> tuple[Tensor, ...]:
            if any(path not in places for path in own) and not all(
                each is None or each.is_fixed for each in self.feeds
            ):
                raise ArgumentError("With --input, the images of --labels must be those of --images. Leave it out.")
            return tuple(x if each is None else each.load([places.get(path, 0) for path in own]) for each in self.feeds)

        return replace(images, complete=complete)


def chosen_inputs(
    model: nn.Module, given: Given, paths: list[Path], framing: Framing, preprocess: Preprocess
) -> Inputs:
    named = _by_name(given)
    ports = _ports(model, named)
    names = [port.name for port in ports]
    for name in named.keys() - set(names):
        raise ArgumentError(f"--input names {name!r}, and the model's inputs are {', '.join(names)}.")
    first = image_port(ports, named)
    _warn_of_another_size(model, first, framing)
    feeds = [None if port is first else _feed(port, named.get(port.name), paths, framing, preprocess) for port in ports]
    own = f"{framing.channels} x {framing.height} x {framing.width}{framing.described()}, {preprocess}"
    if len(ports) == 1:
        return Inputs(feeds, [f"Input: {own}"], preprocess)
    lines = [
        f"Input {name}: {own if each is None else each.description}" for name, each in zip(names, feeds, strict=True)
    ]
    return Inputs(feeds, lines, [preprocess if each is None else each.preprocess for each in feeds])


def _warn_of_another_size(model: nn.Module, port: Port, framing: Framing) -> None:
    """An ONNX file may hold its size in constants. Caffe's layers follow their input."""
    signature, (_, height, width) = signature_of(model), port.image_shape or (None,) * 3
    if signature and not signature.is_caffe and height and width and (height, width) != (framing.height, framing.width):
        message = (
            f"The file is for {height} x {width}, and was checked only at that size. Sizes that it holds, as in "
            f"Reshape, Resize or a pool, do not follow --size, so it may be another function at "
            f"{framing.height} x {framing.width}. Check the outputs' shapes, or export it again at this size."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=4)


def image_port(ports: Sequence[Port], named: Collection[str] = ()) -> Port:
    """Return the input that takes `--images`."""
    for port in ports:
        if port.image_shape and port.name not in named:
            return port
    shapes = ", ".join(f"{port.name} {list(port.shape or ())}" for port in ports)
    raise ArgumentError(
        f"--images has no input to go to among {shapes}. An image has 1 or 3 channels, and is not named in "
        "--input. For other models, use load, prepare, finetune and an export function."
    )


def _by_name(given: Given) -> dict[str, Any]:
    if given is None or isinstance(given, Mapping):
        return dict(given or {})
    entries = [given] if isinstance(given, str) else given
    if not isinstance(entries, list | tuple) or not all(isinstance(each, str) and "=" in each for each in entries):
        raise ArgumentError(f"--input is {given!r:.80}. Write NAME=VALUE, as in right=photos/right or scale=1,1.")
    return {name: value for name, _, value in (each.partition("=") for each in entries)}


def _ports(model: nn.Module, named: Mapping[str, Any]) -> list[Port]:
    """Return a file's inputs, or else the arguments of a forward: those that it needs, and those that were named."""
    if (signature := signature_of(model)) is not None:
        return list(signature.inputs)
    parameters = inspect.signature(model.forward).parameters.values()
    plain = [each for each in parameters if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)]
    count = max((n for n, each in enumerate(plain, 1) if each.default is each.empty or each.name in named), default=1)
    for each in (each for each in plain[1:count] if each.default is not each.empty and each.name not in named):
        raise ArgumentError(f"--input skips {each.name!r}, and inputs are given in order. Give that one too.")
    return [Port(name, None, torch.float32) for name in [each.name for each in plain[:count]] or ["input"]]


def _feed(port: Port, value: Any, paths: list[Path], framing: Framing, preprocess: Preprocess) -> Feed:
    if value is None and port.image_shape:
        shifted = paths[1:] + paths[:1]  # the same image twice would leave the ranges of a difference at zero
        return _images(port, shifted, "the next image of --images", framing, preprocess)
    if value is None:
        raise ArgumentError(
            f"The model's input {port.name!r}, of shape {list(port.shape or ())}, is no image. Give it with --input "
            f"{port.name}=NUMBERS, with commas between them, or {port.name}=FILE.npy."
        )
    is_path = isinstance(value, str | os.PathLike)
    if is_path and typed_path(value).is_dir() and port.image_shape:
        if len(own := find_images(typed_path(value))) != len(paths):
            raise ArgumentError(
                f"{value} has {len(own)} images, and --images {len(paths)}. They are paired in sorted order, so give "
                "equally many."
            )
        return _images(port, own, str(value), framing, preprocess)
    if is_path and str(value).lower().endswith(".npy"):
        return _rows(port, _read_array(path := typed_path(value)), len(paths), str(value), [path])
    if isinstance(value, Tensor | np.ndarray):
        return _rows(port, torch.as_tensor(value).detach().cpu().numpy(), len(paths), "an array", [])
    try:
        numbers = np.array(numbers_in("input", str(value) if is_path else value))
        shape = [len(numbers)] if port.shape is None else [n or -1 for n in port.shape[1:] or port.shape]
        row = np.full(list(map(abs, shape)), numbers[0]) if len(numbers) == 1 else numbers.reshape(shape)
    except ValueError as error:
        raise ArgumentError(
            f"--input gives {value!r:.80} for {port.name!r}, of shape {list(port.shape or ())}. Give numbers that "
            f"fill it, or an .npy file{', or a folder of images that exists' * bool(port.image_shape)}."
        ) from error
    return _rows(port, row if port.shape is not None and len(port.shape) < 2 else row[None], len(paths), str(value), [])


def _images(port: Port, paths: list[Path], source: str, framing: Framing, preprocess: Preprocess) -> Feed:
    sides = zip(port.image_shape or (), (framing.channels, framing.height, framing.width), strict=True)
    own = Framing(*(n or other for n, other in sides), framing.crop)  # type: ignore[call-arg]
    if own.channels == 1:
        mean, std = (float(np.mean(each)) for each in (preprocess.mean, preprocess.std))
        preprocess = Preprocess(mean, std, scale=preprocess.scale)
    described = f"{own.channels} x {own.height} x {own.width}, {preprocess}, from {source}"
    return Feed(described, lambda places: preprocess(own.load_all([paths[n] for n in places])), preprocess, paths)


def _read_array(path: Path) -> np.ndarray:
    check_file(path, MAX_ARRAY_BYTES)
    with expecting(path, Kind.NUMPY):
        try:
            return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
        except (ValueError, OSError, EOFError) as error:
            raise ArgumentError(f"Cannot read {path}: {error}. Save plain numbers with numpy.save.") from error


def _rows(port: Port, array: np.ndarray, count: int, source: str, files: list[Path]) -> Feed:
    """An array has a row for each image, or one for all."""
    if port.shape is not None and array.ndim == len(port.shape) - 1:
        array = array[None]
    sides = zip((port.shape or ())[1:], array.shape[1:], strict=False)
    fits = port.shape is None or (array.ndim == len(port.shape) and all(n in (None, m) for n, m in sides))
    # An input without a batch axis takes the array as it is.
    is_whole = port.shape is not None and len(port.shape) < 2 and (not array.ndim or len(array) != count)
    if array.dtype.kind not in "biuf" or not fits or not (is_whole or (array.ndim and len(array) in (1, count))):
        raise ArgumentError(
            f"{source} gives {array.dtype} {list(array.shape)}, and the input {port.name!r} takes numbers of shape "
            f"{list(port.shape or ())}. Give one row, or one for each of the {count} images."
        )
    dtype = torch.int64 if port.shape is None and array.dtype.kind in "iu" else port.dtype
    dtype = torch.float32 if dtype.is_floating_point else dtype

    def load(places: list[int]) -> Tensor:
        rows = array if is_whole and array.shape != (1,) else array[[n % len(array) for n in places]]
        return torch.tensor(np.array(rows)).to(dtype)

    return Feed(source, load, files=files, is_fixed=is_whole or len(array) == 1)
