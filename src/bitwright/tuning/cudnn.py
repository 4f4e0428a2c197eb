"""Keep cuDNN to the passes that repeat.

It plans each convolution anew for each batch size, which takes seconds a model.
Torch's own convolutions start at once, and in float32 they are not much slower.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import nn

from ..distributed import tf32
from ..torch_internals import ConvBase

_is_set_aside = ContextVar("is_set_aside", default=False)


@contextmanager
def _cudnn(is_enabled: bool) -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, is_enabled
    token = _is_set_aside.set(_is_set_aside.get() or before)
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before
        _is_set_aside.reset(token)


@contextmanager
def without_cudnn(model: nn.Module) -> Iterator[None]:
    """Set cuDNN aside for a block, unless the model has grouped convolutions, which torch runs a group at a time."""
    has_groups = any(1 < each.groups < each.in_channels for each in model.modules() if isinstance(each, ConvBase))
    with _cudnn(torch.backends.cudnn.enabled and has_groups):
        yield


@contextmanager
def with_cudnn() -> Iterator[None]:
    """Bring cuDNN back for gradient descent, with TF32, whose noise is far below the rounding's."""
    with _cudnn(torch.backends.cudnn.enabled or _is_set_aside.get()), tf32(True):
        yield
