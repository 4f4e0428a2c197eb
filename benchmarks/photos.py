"""Load photos as RGB pixels, resized and cropped as `bitwright.convert` does it."""

import torch
from PIL import Image, ImageOps
from torchvision.datasets.folder import IMG_EXTENSIONS, pil_loader
from torchvision.transforms.functional import pil_to_tensor


def find_photos(folder):
    """Return the paths of the images in the folder and below, sorted."""
    paths = sorted(path for path in folder.rglob("[!.]*") if path.suffix.lower() in IMG_EXTENSIONS)
    if not paths:
        raise SystemExit(f"error: {folder} is not a folder of images.")
    return paths


def evenly_spaced(items, count):
    """Return at most `count` items from all over the list, since folders are often sorted by class."""
    return items if len(items) <= count else [items[index * len(items) // count] for index in range(count)]


def load_photos(paths, size, crop=None):
    """Return uint8 (N, 3, height, width), given one side or both. A photo of that size is left as it is.

    `crop` is the share of the shorter side that a centre crop keeps. None stretches the whole photo.
    """
    sides = (size, size) if isinstance(size, int) else size[::-1]
    return torch.stack([pil_to_tensor(_resized(pil_loader(path), sides, crop)) for path in paths])


def _resized(image, size, crop):
    image = ImageOps.exif_transpose(image)
    if image.size == size:
        return image
    if crop is None:
        return image.resize(size, Image.Resampling.BILINEAR)
    return ImageOps.fit(image, size, Image.Resampling.BICUBIC, bleed=(1 - crop) / 2)
