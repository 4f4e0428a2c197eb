"""Quantized training for PyTorch that matches the chip."""

from . import nnie, reporting, tuning
from .compress import compress_activations
from .errors import BitwrightError, BitwrightWarning
from .formats import GFPQ, fake_quantize
from .nnie.export import export_nnie
from .nnie.target import NNIE
from .qat.calibration import calibrate
from .qat.folded_copy import fold_batchnorm
from .reporting.measure import report
from .tuning.finetune import finetune
from .workflow import float_mode, freeze, prepare

__version__ = "0.1.0"

__all__ = [
    "GFPQ",
    "NNIE",
    "BitwrightError",
    "BitwrightWarning",
    "calibrate",
    "compress_activations",
    "export_nnie",
    "fake_quantize",
    "finetune",
    "float_mode",
    "fold_batchnorm",
    "freeze",
    "nnie",
    "prepare",
    "report",
    "reporting",
    "tuning",
]
