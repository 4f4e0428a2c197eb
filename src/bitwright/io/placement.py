"""Where an image lies in the network's input, so that its labels can follow it."""

import warnings
from pathlib import Path

from PIL import ExifTags, Image

from ..errors import ArgumentError
from .images import FORMATS, Crop, Framing, open_image
from .kinds import Kind, expecting

_SIDEWAYS = (5, 6, 7, 8)  # EXIF's orientations


def image_size(path: Path) -> tuple[int, int]:
    """Return the upright width and height."""
    with expecting(path, Kind.IMAGE):
        try:
            with warnings.catch_warnings(action="ignore"), open_image(path, FORMATS) as file:
                width, height = file.size
                return (height, width) if file.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS else file.size
        except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
            raise ArgumentError(f"Cannot read the image {path}: {error}. Replace or remove it.") from error


def placement(framing: Framing, size: tuple[int, int]) -> tuple[float, float, float, float]:
    """Return the left, top, width and height of a whole image of this size, in the pixels of `framing.load`."""
    frame, crop = (framing.width, framing.height), framing.crop
    if isinstance(crop, Crop):
        (width, height), (left, top) = crop.place(size, frame)
        return left, top, width, height
    if crop is None or size == frame:
        return 0, 0, *frame
    scale = max(frame[0] / size[0], frame[1] / size[1]) / crop
    return (frame[0] - scale * size[0]) / 2, (frame[1] - scale * size[1]) / 2, scale * size[0], scale * size[1]
