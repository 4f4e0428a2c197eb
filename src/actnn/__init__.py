"""ActNN's interface, on `bitwright.compress_activations`. Scripts that were written for ActNN run unchanged."""

from . import dataloader, ops, qbnscheme
from .conf import config, set_optimization_level
from .dataloader import DataLoader
from .layers import (
    QBatchNorm1d,
    QBatchNorm2d,
    QBatchNorm3d,
    QConv1d,
    QConv2d,
    QConv3d,
    QConvTranspose1d,
    QConvTranspose2d,
    QConvTranspose3d,
    QDropout,
    QLinear,
    QMaxPool2d,
    QReLU,
    QSyncBatchNorm,
)
from .module import QModule
from .qscheme import QBNScheme, QScheme
from .utils import compute_tensor_bytes, exp_recorder, get_memory_usage

__all__ = [
    "DataLoader",
    "QBNScheme",
    "QBatchNorm1d",
    "QBatchNorm2d",
    "QBatchNorm3d",
    "QConv1d",
    "QConv2d",
    "QConv3d",
    "QConvTranspose1d",
    "QConvTranspose2d",
    "QConvTranspose3d",
    "QDropout",
    "QLinear",
    "QMaxPool2d",
    "QModule",
    "QReLU",
    "QScheme",
    "QSyncBatchNorm",
    "compute_tensor_bytes",
    "config",
    "dataloader",
    "exp_recorder",
    "get_memory_usage",
    "ops",
    "qbnscheme",
    "set_optimization_level",
]
