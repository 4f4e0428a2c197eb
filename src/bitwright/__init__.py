"""Quantized training for PyTorch that matches the chip."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import BitwrightError, BitwrightWarning

if TYPE_CHECKING:
    from . import int8, nnie, reporting, tuning
    from .compress import compress_activations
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

# Each name is imported at its first use, since most programs need only a part of the library.
_HOMES = {
    "compress_activations": "compress",
    **dict.fromkeys(["GFPQ", "Affine", "fake_quantize"], "formats"),
    "export_onnx": "int8.export",
    "Int8": "int8.target",
    "export_nnie": "nnie.export",
    "NNIE": "nnie.target",
    "calibrate": "qat.calibration",
    "fold_batchnorm": "qat.folded_copy",
    "report": "reporting.measure",
    "finetune": "tuning.finetune",
    **dict.fromkeys(["float_mode", "freeze", "prepare"], "workflow"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'bitwright' has no attribute {name!r}")
        module = importlib.import_module(f".{_HOMES.get(name, name)}", __name__)
        return globals().setdefault(name, getattr(module, name) if name in _HOMES else module)


def __dir__() -> list[str]:
    return __all__
