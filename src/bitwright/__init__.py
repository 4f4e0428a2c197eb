"""Quantization-aware training (QAT) and post-training quantization (PTQ) for PyTorch that match the chip."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import BitwrightError, BitwrightWarning

if TYPE_CHECKING:
    from . import extend, int8, nnie, reporting, tuning
    from .api import float_mode, freeze, prepare
    from .compress import compress_activations
    from .conversion import Conversion, convert
    from .folded_copy import fold_batchnorm
    from .formats import GFPQ, Affine, fake_quantize
    from .importers import load
    from .int8.target import Int8, export_onnx
    from .nnie.target import NNIE, export_nnie
    from .reporting.measure import report
    from .runtime.calibration import calibrate
    from .tuning.finetune import finetune

__version__ = "0.2.0"
__all__ = [
    "GFPQ",
    "NNIE",
    "Affine",
    "BitwrightError",
    "BitwrightWarning",
    "Conversion",
    "Int8",
    "calibrate",
    "compress_activations",
    "convert",
    "export_nnie",
    "export_onnx",
    "extend",
    "fake_quantize",
    "finetune",
    "float_mode",
    "fold_batchnorm",
    "freeze",
    "int8",
    "load",
    "nnie",
    "prepare",
    "report",
    "reporting",
    "tuning",
]

# Each name is imported at its first use, since most programs need only a part of the library.
_HOMES = {
    **dict.fromkeys(["float_mode", "freeze", "prepare"], "api"),
    **dict.fromkeys(["Conversion", "convert"], "conversion"),
    **dict.fromkeys(["GFPQ", "Affine", "fake_quantize"], "formats"),
    **dict.fromkeys(["Int8", "export_onnx"], "int8.target"),
    **dict.fromkeys(["NNIE", "export_nnie"], "nnie.target"),
    "calibrate": "runtime.calibration",
    "compress_activations": "compress",
    "finetune": "tuning.finetune",
    "fold_batchnorm": "folded_copy",
    "load": "importers",
    "report": "reporting.measure",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'bitwright' has no attribute {name!r}")
        module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
        return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return __all__
