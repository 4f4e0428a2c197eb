"""Find and load the images in a user's folder."""

import math
import os
import random
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..errors import ArgumentError
from ..preprocess import Preprocess
from .kinds import Kind, expecting

SUFFIXES = frozenset(
    {".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
FORMATS = ["BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP"]  # whatever the suffix claims
MAX_PIXELS = 150_000_000
MAX_FILES = 5_000_000
MAX_DEPTH = 32


def find_images(folder: Path) -> list[Path]:
    """Return every image in the folder and below, sorted. Other files, and hidden ones, are passed over."""
    if not folder.is_dir():
        with expecting(folder, "a folder of images"):
            raise ArgumentError(f"{folder} is not a folder. Give a folder of images.")
    found, entries, visited = [], 0, set()
    for root, folders, names in os.walk(folder, followlinks=True):
        here = Path(root)
        if (real := here.resolve()) in visited:  # a link that leads in a circle
            folders.clear()
            continue
        visited.add(real)
        entries += len(names) + len(folders)
        if entries > MAX_FILES or len(here.parts) - len(folder.parts) > MAX_DEPTH:
            raise ArgumentError(f"{folder} has over {MAX_FILES:,} files or {MAX_DEPTH} levels. Give a smaller folder.")
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        found += [here / name for name in names if Path(name).suffix.lower() in SUFFIXES and not name.startswith(".")]
    if not found:
        raise ArgumentError(f"{folder} holds no images. Their names must end in one of {', '.join(sorted(SUFFIXES))}.")
    return sorted(found)


def evenly(paths: list[Path], count: int) -> list[Path]:
    """Return at most `count`, from all over the list, since folders are often sorted by class."""
    return paths if len(paths) <= count else [paths[index * len(paths) // count] for index in range(count)]


@dataclass(frozen=True)
class Crop:
    """The resizing and centre crop of timm and torchvision, to the pixel.

    Args:
        share: The network's size over the resized image's.
        interpolation: The name of a filter in Pillow.
        mode: What is resized to fit: the shorter side for "center", the longer for "border", or both for "squash".
        fill: The colour of that border.
    """

    share: float
    interpolation: str
    mode: str = "center"
    fill: tuple[int, ...] = (0,)

    def __call__(self, image: Image.Image, size: tuple[int, int]) -> Image.Image:
        resized, (left, top) = self.place(image.size, size)
        if math.prod(resized) > MAX_PIXELS:
            raise ValueError(f"resized for its crop, it would have over {MAX_PIXELS:,} pixels")
        image = image.resize((resized[0], resized[1]), Image.Resampling[self.interpolation.upper()])
        canvas = Image.new(image.mode, size, (self.fill * 3)[: len(image.getbands())] if self.mode == "border" else 0)
        canvas.paste(image, (left, top))
        return canvas

    def place(self, own: tuple[int, int], size: tuple[int, int]) -> tuple[list[int], list[int]]:
        """Return the width and height to which an image is resized, and where its left and top then go."""
        resized = self._resized(own, [math.floor(side / self.share) for side in size])
        return resized, [(a - b) // 2 if a > b else -round((b - a) / 2) for a, b in zip(size, resized, strict=True)]

    def _resized(self, size: tuple[int, int], wanted: list[int]) -> list[int]:
        if self.mode == "squash":
            return wanted
        if self.mode != "border" and wanted[0] == wanted[1]:
            return [int(wanted[0] * side / min(size)) for side in size]
        ratio = (max if self.mode == "border" else min)(size[0] / wanted[0], size[1] / wanted[1])
        return [max(round(side / ratio), 1) for side in size]


LETTERBOX = Crop(1.0, "bilinear", "border", (114,))  # the whole image, centred on the grey that YOLO trains with


@dataclass(frozen=True)
class Framing:
    """How an image of any size becomes one of the network's size. Only a `Crop` changes one that has that size."""

    channels: int
    height: int
    width: int
    crop: float | Crop | None = None  # a float is the share of the shorter side that is kept; None stretches

    def described(self) -> str:
        return ", letterboxed on grey 114" if self.crop == LETTERBOX else ""

    def load(self, path: Path) -> Tensor:
        """Return uint8 (C, H, W), RGB or grey."""
        with expecting(path, Kind.IMAGE):
            image = _open(path, "L" if self.channels == 1 else "RGB")
        size = (self.width, self.height)
        if isinstance(self.crop, Crop):
            try:
                image = self.crop(image, size)
            except ValueError as error:
                raise ArgumentError(f"The image {path} is too narrow: {error}. Remove it.") from error
        elif image.size != size and self.crop is None:
            image = image.resize(size, Image.Resampling.BILINEAR)
        elif image.size != size and self.crop is not None:
            image = ImageOps.fit(image, size, Image.Resampling.BICUBIC, bleed=(1 - self.crop) / 2)
        # In NumPy, since torch would start a team of threads for each thread that decodes.
        return torch.from_numpy(np.atleast_3d(np.asarray(image)).transpose(2, 0, 1).copy())

    def load_all(self, paths: Sequence[Path]) -> Tensor:
        """Return uint8 (N, C, H, W), decoded in parallel."""
        # Each thread swaps the warning filters, so they are put right here.
        with warnings.catch_warnings(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.stack(list(pool.map(self.load, paths)))


@dataclass(frozen=True)
class ImageBatches:
    """Image files as preprocessed batches, read anew on each pass. With `labels`, each batch is a pair."""

    paths: Sequence[Path]
    framing: Framing
    preprocess: Preprocess
    size: int
    labels: Mapping[Path, int] | None = None
    complete: Callable[[Tensor, Sequence[Path]], Any] = lambda x, paths: x  # adds the model's other inputs

    def load(self, paths: Sequence[Path]) -> Any:
        return self.complete(self.preprocess(self.framing.load_all(paths)), paths)

    def __iter__(self) -> Iterator[Any]:
        order = random.Random(0).sample(self.paths, len(self.paths))  # fixed, but not the folder's, often by class
        for start in range(0, len(order), self.size):
            x = self.load(paths := order[start : start + self.size])
            yield x if self.labels is None else (x, torch.tensor([self.labels[path] for path in paths]))


def open_image(path: Path, formats: Sequence[str]) -> Image.Image:
    try:
        return Image.open(path, formats=list(formats))
    except ImportError as error:  # Ultralytics patches Pillow to try a HEIF plugin on each file that it refuses
        raise OSError("it is damaged, or no image") from error


def _open(path: Path, mode: str) -> Image.Image:
    try:
        with warnings.catch_warnings(action="ignore"), open_image(path, FORMATS) as file:
            if file.width * file.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16-bit grey, which Pillow would clip and not scale
                image = Image.fromarray(
                    ((np.asarray(image).clip(0, 65535).astype(np.int32) + 128) // 257).astype(np.uint8)
                )
            elif image.mode == "F":
                raise ValueError("its floating-point pixels have no fixed scale")
            return image.convert(mode)
    except Image.DecompressionBombError as error:
        raise ArgumentError(f"The image {path} has over {MAX_PIXELS:,} pixels. Shrink or remove it.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ArgumentError(f"Cannot read the image {path}: {error}. Replace or remove it.") from error


def save_image(pixels: Tensor, path: Path) -> None:
    """Write uint8 (C, H, W) pixels."""
    Image.fromarray(pixels.permute(1, 2, 0).squeeze(2).cpu().numpy()).save(path)
