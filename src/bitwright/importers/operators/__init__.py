"""ONNX's operators as torch functions. Caffe's layers are put in these terms too."""

from . import layers, moving, pointwise, pooling, recurrent, reductions, resizing
from .table import OPERATORS, RefusedError

__all__ = [
    "OPERATORS",
    "RefusedError",
    "layers",
    "moving",
    "pointwise",
    "pooling",
    "recurrent",
    "reductions",
    "resizing",
]
