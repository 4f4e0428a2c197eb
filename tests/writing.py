"""What the tests of writing and stopping share."""

import numpy as np
import torch
from PIL import Image
from torch import nn

import bitwright as bw


def tiny(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 2, 1)).eval()


def other():
    return tiny(1).append(nn.ReLU()).append(nn.Conv2d(2, 3, 1))


def save_photos(folder, count=20, pattern="{}.png"):
    folder.mkdir(parents=True, exist_ok=True)
    for index, pixels in enumerate(np.random.default_rng(count).integers(0, 256, (count, 8, 8, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / pattern.format(index))
    return folder


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def export(folder, count=0, seed=0, **options):
    """Export with so many calibration images."""
    model = tiny(seed)
    x = torch.rand(max(count, 1), 3, 8, 8)
    options = {"preprocess": bw.nnie.Preprocess(), "calibration": x if count else None, **options}
    return bw.export_nnie(model, x[:1], folder, **options)


def convert(images, out, model=None, **options):
    options = {"size": 8, "steps": 0, "progress": False, "device": "cpu", **options}
    return bw.convert(tiny() if model is None else model, images, out, **options)
