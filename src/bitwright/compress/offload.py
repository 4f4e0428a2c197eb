"""Moves saved data to pinned host memory behind the forward, and brings it back ahead of the backward."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Fetch = Callable[[], Tensor]

_LEAST_BYTES = 1 << 16
_BYTES_IN_FLIGHT = 128 << 20  # in each direction


def on_device(x: Tensor) -> Fetch:
    return lambda: x


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _Parcel:
    def __init__(self, x: Tensor, others: "list[weakref.ref[_Parcel]]") -> None:
        self.device, self.others, self.number = x.device, others, len(others)
        others.append(weakref.ref(self))
        self.host = torch.empty_like(x, device="cpu", pin_memory=True)
        self.sent = self._copy(self.host, x)
        self.returning: tuple[Tensor, torch.cuda.Event] | None = None

    def _copy(self, destination: Tensor, source: Tensor) -> torch.cuda.Event:
        stream = _copy_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            destination.copy_(source, non_blocking=True)
        return stream.record_event()

    def recall(self) -> tuple[Tensor, torch.cuda.Event]:
        if self.returning is None:
            x = torch.empty_like(self.host, device=self.device)
            x.record_stream(_copy_stream(self.device))  # it may be dropped unread
            self.returning = (x, self._copy(x, self.host))
        return self.returning

    def __call__(self) -> Tensor:
        """It then stays until autograd lets go of it, since a mask or a shared tensor is read twice."""
        x, arrived = self.recall()
        ahead, number = 0, self.number
        while ahead < _BYTES_IN_FLIGHT and number:
            number -= 1
            if (earlier := self.others[number]()) is not None:
                earlier.recall()
                ahead += earlier.host.nbytes
        torch.cuda.current_stream(self.device).wait_event(arrived)
        return x


class Offloader:
    """For one forward. A tensor's memory is free for the next op only once the GPU has waited for its copy."""

    def __init__(self) -> None:
        self.parcels: list[weakref.ref[_Parcel]] = []
        self.leaving: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def keep(self, x: Tensor) -> Fetch:
        if not x.is_cuda or x.nbytes < _LEAST_BYTES:
            return on_device(x)
        parcel = _Parcel(x, self.parcels)
        self.release(_BYTES_IN_FLIGHT)
        self.leaving.append((x, parcel.sent))
        return parcel

    def release(self, most: int = 0) -> None:
        while sum(x.nbytes for x, _ in self.leaving) > most:
            x, sent = self.leaving.popleft()
            torch.cuda.current_stream(x.device).wait_event(sent)
