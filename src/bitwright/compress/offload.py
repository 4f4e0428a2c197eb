"""Offload saved data to pinned host memory during the forward, and prefetch it during the backward."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

Fetch = Callable[[], Tensor]  # returns kept data, on its device
Keep = Callable[[Tensor], Fetch]  # stores data, on the device or off it

_MIN_BYTES = 1 << 16
_BYTES_IN_FLIGHT = 128 << 20  # in each direction


def on_device(x: Tensor) -> Fetch:
    return lambda: x


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _HostCopy:
    """A tensor in pinned host memory. `others` lists the forward's copies in the order that they were made."""

    def __init__(self, x: Tensor, others: "list[weakref.ref[_HostCopy]]") -> None:
        self.device, self.others, self.number = x.device, others, len(others)
        others.append(weakref.ref(self))
        self.host = torch.empty_like(x, device="cpu", pin_memory=True)
        self.sent = self._copy(self.host, x)
        self.fetched: tuple[Tensor, torch.cuda.Event] | None = None

    def _copy(self, destination: Tensor, source: Tensor) -> torch.cuda.Event:
        stream = _copy_stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            destination.copy_(source, non_blocking=True)
        return stream.record_event()

    def prefetch(self) -> tuple[Tensor, torch.cuda.Event]:
        if self.fetched is None:
            x = torch.empty_like(self.host, device=self.device)
            x.record_stream(_copy_stream(self.device))  # it may be dropped unread
            self.fetched = (x, self._copy(x, self.host))
        return self.fetched

    def __call__(self) -> Tensor:
        """Return the tensor on its device, and prefetch the ones that were saved before it.

        It then stays there until autograd frees it, since a mask or a shared tensor is read twice.
        """
        x, arrived = self.prefetch()
        ahead, number = 0, self.number
        while ahead < _BYTES_IN_FLIGHT and number:
            number -= 1
            if (earlier := self.others[number]()) is not None:
                earlier.prefetch()
                ahead += earlier.host.nbytes
        torch.cuda.current_stream(self.device).wait_event(arrived)
        return x


class Offloader:
    """Offloads one forward's data. The next op may reuse a tensor's memory only once the GPU has awaited its copy."""

    def __init__(self) -> None:
        self.copies: list[weakref.ref[_HostCopy]] = []
        self.sending: deque[tuple[Tensor, torch.cuda.Event]] = deque()

    def keep(self, x: Tensor) -> Fetch:
        if not x.is_cuda or x.nbytes < _MIN_BYTES:
            return on_device(x)
        copy = _HostCopy(x, self.copies)
        self.release(_BYTES_IN_FLIGHT)
        self.sending.append((x, copy.sent))
        return copy

    def release(self, max_bytes: int = 0) -> None:
        """Drop the oldest device tensors, once their copies are done, until at most `max_bytes` are in flight."""
        while sum(x.nbytes for x, _ in self.sending) > max_bytes:
            x, sent = self.sending.popleft()
            torch.cuda.current_stream(x.device).wait_event(sent)
