"""Tasks whose figure is how close the outputs are to the float model's: embeddings, images, and all others."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .figures import Metric, View
from .task import Task
from .views import view_of

_USUAL_PSNR, _MAX_PSNR = 30.0, 120.0
_MAX_ERROR = 1e6  # for outputs that are not finite, since JSON has no infinity


class Embedding(Task[Tensor]):
    name, figure, limit = "embedding", "cosine", 0.02
    description = "one vector for each image"

    def read(self, outputs: list[Tensor], count: int) -> list[Tensor]:
        return list(outputs[0].reshape(count, -1).double().nan_to_num(0.0, 0.0, 0.0))

    def against_float(self, exact: Sequence[Tensor], got: Sequence[Tensor]) -> tuple[list[Metric], float]:
        cosines = F.cosine_similarity(torch.stack(list(exact)), torch.stack(list(got)), eps=1e-30).clamp(max=1)
        mean = float(cosines.mean())
        return [Metric("Mean cosine", None, mean), Metric("Lowest cosine", None, float(cosines.min()))], 1 - mean


class ImageOutput(Task[Tensor]):
    name, figure, limit = "image", "PSNR", 1.0
    description = "an image"

    def __init__(self, is_bgr: bool) -> None:
        self.is_bgr = is_bgr

    def read(self, outputs: list[Tensor], count: int) -> list[Tensor]:
        y = outputs[0] if outputs[0].dim() == 4 else outputs[0][:, None]
        return list(y.float().nan_to_num(0.0, 0.0, 0.0))

    def against_float(self, exact: Sequence[Tensor], got: Sequence[Tensor]) -> tuple[list[Metric], float]:
        """The loss is that of a model which scores the usual PSNR itself, and whose errors are independent of these."""
        span = max(float(y.max()) for y in exact) - min(float(y.min()) for y in exact) or 1.0
        error = sum(float((a.double() - b).square().mean()) for a, b in zip(exact, got, strict=True)) / len(exact)
        psnr = -10 * math.log10(max(error / span**2, 10 ** (-_MAX_PSNR / 10)))
        return [Metric("PSNR, dB", None, psnr)], 10 * math.log10(1 + 10 ** ((_USUAL_PSNR - psnr) / 10))

    def views(self, pixels: Tensor, exact: Tensor, got: Tensor) -> tuple[View, View]:
        low, span = exact.min(), (exact.max() - exact.min()).clamp(min=1e-20)
        a, b = (255 * ((y.flip(0) if self.is_bgr else y) - low) / span for y in (exact, got))
        return view_of(a), view_of(b)


class OutputError(Task[list[Tensor]]):
    """A result is all the outputs of a batch."""

    name, figure, limit = "other", "output error", 0.3
    description = "plain tensors"

    def read(self, outputs: list[Tensor], count: int) -> list[list[Tensor]]:
        return [outputs]

    def against_float(self, exact: Sequence[list[Tensor]], got: Sequence[list[Tensor]]) -> tuple[list[Metric], float]:
        error = output_error(exact, got)
        return [Metric("Relative output error", None, error)], error


def output_error(exact: Sequence[list[Tensor]], got: Sequence[list[Tensor]]) -> float:
    """Return the root mean square, over the outputs, of each one's error relative to its size.

    An integer counts as right or wrong. Where an output has another shape, as boxes after NMS may, all of it is wrong.
    """
    sums = torch.zeros(len(exact[0]), 2, dtype=torch.float64)
    for wanted, found in zip(exact, got, strict=True):
        for row, a, b in zip(sums, wanted, found, strict=True):
            if a.is_floating_point():
                size = a.double().nan_to_num(0.0, 0.0, 0.0).square().sum()
                row[0] += (a.double() - b).where(a.isfinite(), 0).square().sum() if a.shape == b.shape else size
                row[1] += size
            else:
                row += torch.tensor([int((a != b).sum()) if a.shape == b.shape else a.numel(), a.numel()])
    error = (sums[:, 0] / sums[:, 1].clamp(min=1e-30)).mean().sqrt()
    return float(error.nan_to_num(_MAX_ERROR).clamp(max=_MAX_ERROR))
