"""Quantized training for PyTorch that matches the chip."""

from . import int8, nnie, reporting, tuning
from .compress import compress_activations
from .errors import BitwrightError, BitwrightWarning
from .formats import GFPQ, Affine, fake_quantize
from .int8.export import export_onnx
from .int8.target import Int8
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
    "Affine",
    "BitwrightError",
    "BitwrightWarning",
    "Int8",
    "calibrate",
    "compress_activations",
    "export_nnie",
    "export_onnx",
    "fake_quantize",
    "finetune",
    "float_mode",
    "fold_batchnorm",
    "freeze",
    "int8",
    "nnie",
    "prepare",
    "report",
    "reporting",
    "tuning",
]
