"""Number formats: bounds give parameters, and parameters round, encode and decode. No state and no models."""

from .gfpq import GFPQ
from .straight_through import fake_quantize, substitute

__all__ = ["GFPQ", "fake_quantize", "substitute"]
