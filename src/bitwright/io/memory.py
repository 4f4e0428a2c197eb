"""Refuse work that cannot fit in memory. On a CPU, the system would rather kill the process than fail a request."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from ..errors import ArgumentError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def memory_of(device: torch.device) -> float:
    """Return the bytes that a device has in all, or infinity if that is unknown."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return torch.inf
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), int(limit) if limit.isdigit() else torch.inf)


def require_memory(needed: float, device: torch.device, work: str, cure: str) -> None:
    if needed > (total := memory_of(device)):
        raise ArgumentError(
            f"{work} needs at least {needed / 2**30:.1f} GiB of memory, and {device} has {total / 2**30:.1f}. {cure}"
        )


@contextmanager
def explaining_no_memory(cure: str) -> Iterator[None]:
    """Name a failed allocation, also where it has been taken for a fault of the model or the inputs."""
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None:
            # torch has no class for it on a CPU.
            if isinstance(cause, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(cause):
                where = "GPU" if isinstance(cause, torch.OutOfMemoryError) else "machine"
                raise ArgumentError(f"The {where} ran out of memory. {cure}") from error
            cause = cause.__cause__
        raise
