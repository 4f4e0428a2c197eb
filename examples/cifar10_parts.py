"""What it takes to train on CIFAR-10: the data, a ResNet-9 and a loop that never waits for the device."""

import contextlib
import io
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

SIZE, MAX_SHIFT = 32, 4
MEAN, STD = 120.0, 64.0  # of the pixels, from 0 to 255


class Split(NamedTuple):
    pixels: torch.Tensor  # uint8, (images, height, width, RGB)
    labels: torch.Tensor

    def to(self, device):
        return Split(self.pixels.to(device), self.labels.to(device))


def load(path, name, count=None):
    """Return the "train" or "test" split, or `count` images spread over it.

    The .npz file holds `{name}_bytes`, `_offsets` and `_labels`. Image i is the JPEG `bytes[offsets[i]:offsets[i+1]]`.
    """
    with np.load(path) as file:
        data, offsets, labels = (file[f"{name}_{part}"] for part in ("bytes", "offsets", "labels"))
    chosen = np.linspace(0, len(labels) - 1, min(count or len(labels), len(labels))).round().astype(int)
    pixels = [np.asarray(Image.open(io.BytesIO(data[offsets[i] : offsets[i + 1]])).convert("RGB")) for i in chosen]
    return Split(torch.from_numpy(np.stack(pixels)), torch.from_numpy(labels[chosen]).long())


def as_input(pixels):
    """Return standardized floats, channels-last."""
    return ((pixels.float() - MEAN) / STD).permute(0, 3, 1, 2)


def augmented(pixels, generator):
    """Flip and crop each image at random, with reflection padding, all in one gather."""
    count, device, last = len(pixels), pixels.device, SIZE - 1
    shifts = torch.randint(-MAX_SHIFT, MAX_SHIFT + 1, (2, count, 1), generator=generator, device=device)
    places = torch.arange(SIZE, device=device) + shifts
    rows, columns = last - (last - places.abs()).abs()
    flips = torch.rand(count, 1, generator=generator, device=device) < 0.5
    columns = torch.where(flips, last - columns, columns)
    return pixels[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None, :]]


def unit(inputs, outputs, pool=False):
    """Return a conv-BatchNorm-ReLU block. The pool comes before the norm, which then has a quarter of the work."""
    pools = [nn.MaxPool2d(2)] if pool else []
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    return nn.Sequential(convolution, *pools, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.branch = nn.Sequential(unit(width, width), unit(width, width))

    def forward(self, x):
        return x + self.branch(x)


class ResNet9(nn.Module):
    """After David Page's network for DAWNBench."""

    def __init__(self, widths=(32, 128, 256, 512), classes=10):
        super().__init__()
        first, second, third = (unit(*pair, pool=True) for pair in pairwise(widths))
        self.features = nn.Sequential(
            unit(3, widths[0]), first, Residual(widths[1]), second, third, Residual(widths[3]), nn.MaxPool2d(4)
        )
        self.classifier = nn.Linear(widths[3], classes)

    def forward(self, x):
        # Maxima are large, and unscaled logits would diverge at a rate that suits the other layers.
        return self.classifier(self.features(x).flatten(1)) * 0.125


def train(model, data, epochs, *, rate=0.4, batch=512, seed=0, bfloat16=True, around_forward=None, after_epoch=None):
    """Train with Nesterov SGD. The learning rate rises for a fifth of the steps, and then falls to zero.

    `seed` alone decides the order and the augmentation. Each forward runs inside the context manager `around_forward`.
    `after_epoch` is called with the number of epochs done and their last one's mean loss, a tensor on the device.
    """
    device, count = data.labels.device, len(data.labels)
    batch = min(batch, count)
    batches = count // batch
    steps = epochs * batches
    warm_up = max(steps // 5, 1)
    optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.9, weight_decay=5e-4, nesterov=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))
    )
    generator = torch.Generator(device).manual_seed(seed)
    for epoch in range(epochs):
        model.train()
        total = torch.zeros((), device=device)
        for chosen in torch.randperm(count, generator=generator, device=device)[: batches * batch].split(batch):
            x = as_input(augmented(data.pixels[chosen], generator))
            with torch.autocast(device.type, torch.bfloat16, bfloat16), around_forward or contextlib.nullcontext():
                logits = model(x)
            loss = F.cross_entropy(logits.float(), data.labels[chosen], label_smoothing=0.2)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            total += loss.detach()
        if after_epoch:
            after_epoch(epoch + 1, total / batches)


@torch.no_grad()
def accuracy(model, data, batch=500):
    """Return the accuracy in percent, and leave the model in eval mode."""
    model.eval()
    guesses = torch.cat([model(as_input(pixels)).argmax(1) for pixels in data.pixels.split(batch)])
    return 100 * int((guesses == data.labels).sum()) / len(guesses)
