"""YUV input. The chip's own conversion is not published, so this assumes BT.601 in video range, as cameras give it."""

import torch
import torch.nn.functional as F
from torch import Tensor

_RED, _BLUE = 0.299, 0.114
_LUMA = torch.tensor([_RED, 1 - _RED - _BLUE, _BLUE], dtype=torch.float64, device="cpu")
_BLUE_AND_RED = torch.eye(3, dtype=torch.float64, device="cpu")[[2, 0]]
_CHROMA = (_BLUE_AND_RED - _LUMA) / (2 - 2 * _BLUE_AND_RED @ _LUMA[:, None])
_TO_YUV = torch.cat([_LUMA[None] * 219, _CHROMA * 224]) / 255
_OFFSETS = torch.tensor([16.0, 128.0, 128.0], dtype=torch.float64, device="cpu").reshape(3, 1, 1)


def through_yuv(pixels: Tensor, rows: int) -> Tensor:
    """Return (N, 3, H, W) RGB pixels after a round trip through bytes of YUV.

    Blocks that are two pixels wide and `rows` high share their U and V.
    """
    yuv = torch.einsum("yc,nchw->nyhw", _TO_YUV.to(pixels.device), pixels.double()) + _OFFSETS.to(pixels.device)
    chroma = F.avg_pool2d(yuv[:, 1:], (rows, 2)).repeat_interleave(rows, 2).repeat_interleave(2, 3)
    centred = torch.cat([yuv[:, :1], chroma], 1).round() - _OFFSETS.to(pixels.device)
    return torch.einsum("cy,nyhw->nchw", _TO_YUV.inverse().to(pixels.device), centred).round().clamp(0, 255).float()
