"""Small pictures for the report."""

import base64
import io

from PIL import Image
from torch import Tensor

from .figures import View

_MAX_SIDE, _QUALITY = 448, 75


def view_of(pixels: Tensor) -> View:
    """Encode (1 or 3, H, W) pixels from 0 to 255."""
    image = Image.fromarray(
        pixels.float().nan_to_num().round().clamp(0, 255).byte().permute(1, 2, 0).squeeze(2).numpy()
    )
    image.thumbnail((_MAX_SIDE, _MAX_SIDE))
    image.save(file := io.BytesIO(), "JPEG", quality=_QUALITY)
    return View(image.width, image.height, base64.b64encode(file.getvalue()).decode())


def hue_of(category: int) -> int:
    """Return degrees. The golden angle keeps neighbouring classes apart."""
    return (category * 137 + 50) % 360
