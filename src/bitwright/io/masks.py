"""Read mask images, whose pixels are class numbers."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from ..console import remark
from ..errors import ArgumentError
from .images import MAX_PIXELS, Framing, find_images, open_image
from .placement import image_size, placement

IGNORED = -1
_VOID = 255
_FORM = "Save each mask as a PNG with one channel or a palette, whose values are class numbers, or 255 to ignore."


@dataclass(frozen=True)
class Mask:
    """One image's mask, which is read when it is needed."""

    path: Path
    image: Path
    framing: Framing
    white: int  # what 255 stands for

    def load(self) -> Tensor:
        """Return the class of each pixel of the model's input, or IGNORED."""
        values = _values(self.path)
        values[values == _VOID] = self.white
        left, top, width, height = placement(self.framing, image_size(self.image))
        rows = np.floor((np.arange(self.framing.height) + 0.5 - top) / height * values.shape[0]).astype(int)
        columns = np.floor((np.arange(self.framing.width) + 0.5 - left) / width * values.shape[1]).astype(int)
        inside = np.ix_(rows.clip(-1, values.shape[0]) + 1, columns.clip(-1, values.shape[1]) + 1)
        return torch.from_numpy(np.pad(values, 1, constant_values=IGNORED)[inside]).long()


def read_masks(folder: Path, images: Path, framing: Framing, classes: int) -> dict[Path, Mask]:
    """Pair masks with the images of the same name: those in `images`, unless the folder has images/ and masks/."""
    cure = ", or give --labels a folder with images/ and masks/"
    if (folder / "images").is_dir() and (folder / "masks").is_dir():
        folder, images, cure = folder / "masks", folder / "images", ""
    by_name = {path.relative_to(images).with_suffix(""): path for path in find_images(images)}
    pairs, used = {}, set[int]()
    for path in find_images(folder):
        image = by_name.get(path.relative_to(folder).with_suffix(""))
        if image is None or image.samefile(path):
            raise ArgumentError(
                f"The mask {path} has no image of its name in {images}. Name them alike but for the ending{cure}."
            )
        used.update(np.unique(_values(path)).tolist())
        if wrong := [each for each in used if each != _VOID and not 0 <= each < classes]:
            raise ArgumentError(f"{path} has the value {wrong[0]}, but the model has {classes} classes. {_FORM}")
        pairs[image] = path
    is_binary = used == {0, _VOID} and classes <= _VOID
    remark(f"Masks for {len(pairs)} images in {images}" + "; 255 is the foreground" * is_binary)
    white = _VOID if classes > _VOID else 1 if is_binary else IGNORED
    return {image: Mask(path, image, framing, white) for image, path in pairs.items()}


def _values(path: Path) -> np.ndarray:
    try:
        with open_image(path, ["PNG", "BMP", "GIF", "PPM", "TIFF"]) as file:
            if file.width * file.height > MAX_PIXELS:
                raise ValueError(f"it has over {MAX_PIXELS:,} pixels")
            upright = ImageOps.exif_transpose(file)
            values = np.atleast_3d(np.asarray(upright))[..., : 1 if upright.mode == "LA" else 3]
    except UnidentifiedImageError as error:
        raise ArgumentError(f"The mask {path} is damaged, or in no lossless format. {_FORM}") from error
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        raise ArgumentError(f"Cannot read the mask {path}: {error}. {_FORM}") from error
    if (values != values[..., :1]).any():
        raise ArgumentError(f"The mask {path} is in colour. {_FORM}")
    return values[..., 0].astype(np.int32)
