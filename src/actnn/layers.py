"""Torch's layers, each of which compresses what it saves. `group` picks its entry of the config's bits."""

from typing import Any

from torch import Tensor, nn

from ._compression import run_compressed
from .qscheme import add_scheme


class _Compressing(nn.Module):
    group = 0

    def forward(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return run_compressed(self, self.group, super().forward, input, *args, **kwargs)


class _Grouped(_Compressing):
    _group_at: int  # ActNN takes `group` where torch has since put `device`

    def __init_subclass__(cls, group_at: int = -1) -> None:
        super().__init_subclass__()
        if group_at >= 0:
            cls._group_at = group_at

    def __init__(self, *args: Any, group: int = 0, **kwargs: Any) -> None:
        super().__init__(*args[: self._group_at], **kwargs)
        (self.group,) = args[self._group_at :] or (group,)
        add_scheme(self, self.group)


class QConv1d(_Grouped, nn.Conv1d, group_at=9): ...


class QConv2d(_Grouped, nn.Conv2d, group_at=9): ...


class QConv3d(_Grouped, nn.Conv3d, group_at=9): ...


class QConvTranspose1d(_Grouped, nn.ConvTranspose1d, group_at=10): ...


class QConvTranspose2d(_Grouped, nn.ConvTranspose2d, group_at=10): ...


class QConvTranspose3d(_Grouped, nn.ConvTranspose3d, group_at=10): ...


class QBatchNorm1d(_Grouped, nn.BatchNorm1d, group_at=5): ...


class QBatchNorm2d(_Grouped, nn.BatchNorm2d, group_at=5): ...


class QBatchNorm3d(_Grouped, nn.BatchNorm3d, group_at=5): ...


class QSyncBatchNorm(_Grouped, nn.SyncBatchNorm, group_at=6): ...


class QLinear(_Compressing, nn.Linear):
    def __init__(self, input_features: int, output_features: int, bias: bool = True, group: int = 0) -> None:
        super().__init__(input_features, output_features, bias)
        self.group = group
        add_scheme(self, group)


class QReLU(_Compressing, nn.ReLU):
    inplace = False  # for one that ActNN pickled

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()  # ActNN's never works in place, and scripts may rely on that


class QDropout(_Compressing, nn.Dropout): ...


class QMaxPool2d(_Compressing, nn.MaxPool2d): ...


class QAvgPool2d(_Compressing, nn.AvgPool2d): ...
