"""Notice a training loop whose GPU waits for Python, without ever waiting for the GPU."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..errors import BitwrightWarning

_FIRST, _LAST = 10, 30  # the steps that are looked at. Earlier ones compile kernels
_MIN_IDLE = 16


class HostBoundHint:
    """Warns once if the GPU has finished most forwards as soon as the host has."""

    def __init__(self) -> None:
        self.steps = self.idle = 0

    @contextmanager
    def after_forward(self, device: torch.device) -> Iterator[None]:
        """Wrap the short host work that ends a training forward. A GPU that is the limit is still busy after it."""
        self.steps += 1
        looks = _FIRST < self.steps <= _LAST and not torch.cuda.is_current_stream_capturing()
        event = torch.cuda.current_stream(device).record_event() if looks else None
        yield
        if event is not None and event.query():
            self.idle += 1
            if self.idle == _MIN_IDLE:
                message = (
                    "The GPU is waiting for Python in this training loop. To replay the steps as CUDA graphs, pass "
                    "cuda_graphs=True to bitwright.prepare()."
                )
                warnings.warn(message, BitwrightWarning, stacklevel=1)
