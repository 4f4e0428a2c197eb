"""How tensors lie in the board's memory: rows that are padded to a stride, of bytes or of 20.12 words."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import ArgumentError
from .fixed_point import from_fixed_point

ALIGNMENT = 16  # the vendor's samples use this; 32 is legal too
WORD = 4  # bytes


def blob_sides(shape: Sequence[int]) -> tuple[int, int, int]:
    """Return the channels, height and width of the blob for a tensor's shape. A vector has its length in the width."""
    channels, height, width = (*shape[1:], 1, 1)[:3]
    return (1, 1, channels) if len(shape) == 2 else (channels, height, width)


def row_stride(width: int, element: int = WORD) -> int:
    return -(-width * element // ALIGNMENT) * ALIGNMENT


def decode_blob(data: Any, shape: Sequence[int], stride: int | None = None) -> Tensor:
    """Return the float32 values of an output blob as the board or the vendor's simulator leaves it.

    Args:
        data: Its bytes, or an array of them or of its words, for one image or several.
        shape: As in `Export.outputs` or the manifest. The first size is replaced by the number of images.
        stride: The bytes from one row to the next. By default, a row's own rounded up to 16.

    >>> decode_blob(bytes([0, 16, 0, 0, 0, 8, 0, 0, *[0] * 8]), (1, 2))
    tensor([[1.0000, 0.5000]])
    """
    if not (isinstance(shape, Sequence) and 2 <= len(shape) <= 4 and all(type(n) is int and n > 0 for n in shape)):
        raise ArgumentError(f"shape must be 2 to 4 positive sizes, with the batch first, not {shape!r}.")
    *rows, width = blob_sides(shape)
    stride = row_stride(width) if stride is None else stride
    if type(stride) is not int or stride < WORD * width or stride % WORD:
        raise ArgumentError(f"A stride of {stride!r} cannot hold {width} words. Give the blob's own, in bytes.")
    raw, each = _bytes_of(data), math.prod(rows) * stride
    if not len(raw) or len(raw) % each:
        raise ArgumentError(
            f"A blob of shape {list(shape)} with a stride of {stride} has {each} bytes an image, and this has "
            f"{len(raw)}. Check that it is this output's, and give stride= if the board aligns rows to 32."
        )
    words = np.frombuffer(raw, "<i4").reshape(-1, stride // WORD)[:, :width]
    return from_fixed_point(torch.from_numpy(words.astype(np.int32))).reshape(-1, *shape[1:])


def _bytes_of(data: Any) -> bytes:
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    array = data.cpu().numpy() if isinstance(data, Tensor) and not data.is_floating_point() else data
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "iu" or array.itemsize not in (1, WORD):
        raise ArgumentError("data must be bytes, or an array of bytes or of 32-bit integers. Use Path.read_bytes().")
    return array.tobytes()
