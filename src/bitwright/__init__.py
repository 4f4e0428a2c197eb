"""Quantized training for PyTorch that matches the chip."""

from .errors import BitwrightError
from .formats import GFPQ, fake_quantize

__version__ = "0.1.0"
