"""Everything that nnieqat's module of this name had."""

from typing import Any

import torch
from torch import Tensor

from bitwright import GFPQ, BitwrightError
from bitwright.errors import ArgumentError
from bitwright.formats.base import qparams_of

from ._folding import freeze_bn, merge_freeze_bn
from ._hooks import register_quantization_hook
from ._pickled import _quantizing_activation, _quantizing_data, _quantizing_weight
from ._weights import quant_dequant_weight, unquant_weight

__all__ = [
    "QuantAndDeQuantGPU",
    "_quantizing_activation",
    "_quantizing_data",
    "_quantizing_weight",
    "freeze_bn",
    "merge_freeze_bn",
    "quant_dequant_weight",
    "register_quantization_hook",
    "test",
    "unquant_weight",
]

_INIT, _UPDATE, _APPLY_ONLY = range(3)


class QuantAndDeQuantGPU:
    """Rounds tensors in place as the vendor's library does, on any device. The two paths are not used."""

    def __init__(
        self, libquant_path: Any = None, libcublas_path: Any = None, bit_width: int = 8, param_mode: int = 0
    ) -> None:
        self._format = GFPQ(bit_width)
        self._z: Tensor | None = None

    def __call__(self, tensor: Any, mode: int = _INIT) -> Any:
        """Mode 0 takes the range from the tensor, 1 keeps the larger of that and the last, and 2 keeps the last."""
        if mode not in (_INIT, _UPDATE, _APPLY_ONLY):
            raise ArgumentError(f"mode must be 0, 1 or 2, not {mode!r}.")
        if mode == _APPLY_ONLY and self._z is None:
            raise ArgumentError("Mode 2 keeps the range, and there is none yet. Call with mode 0 first.")
        for x in tensor if isinstance(tensor, tuple | list) else [tensor]:
            z = qparams_of(self._format, x)
            if self._z is not None and mode != _INIT:
                z = self._z.to(x.device).maximum(z) if mode == _UPDATE else self._z.to(x.device)
            self._z = z
            x.data.copy_(self._format.round(x.detach(), z))
        return tensor


def test() -> None:
    """Checks the kernels of the default device against the format's formula, and says so."""
    x = torch.arange(10.0, device="cuda" if torch.cuda.is_available() else "cpu")
    expected = torch.exp2((16 * x.double().log2()).round().clamp(max=50) / 16).float()  # 2^(50/16) is the last under 9
    if not torch.equal(QuantAndDeQuantGPU()(x), expected):
        raise BitwrightError(f"On {x.device}, rounding gave {x.tolist()}. Please report this as a bug.")
    print(f"QuantAndDeQuantGPU success, on {x.device}.")
