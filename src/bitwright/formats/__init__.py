"""Number formats: a range gives qparams, and qparams round, encode and decode. No state and no models."""

from .affine import Affine
from .base import Format
from .fake_quant import fake_quantize, straight_through
from .gfpq import GFPQ

__all__ = ["GFPQ", "Affine", "Format", "fake_quantize", "straight_through"]
