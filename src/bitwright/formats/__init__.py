"""Number formats: bounds give parameters, and parameters round, encode and decode. No state and no models."""

from .affine import Affine
from .base import Format
from .gfpq import GFPQ
from .straight_through import fake_quantize, substitute

__all__ = ["GFPQ", "Affine", "Format", "fake_quantize", "substitute"]
