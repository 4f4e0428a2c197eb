"""Keep the processes of a `torchrun` job in step, each on its device. In a single process no collective runs."""

import importlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .errors import ArgumentError

T = TypeVar("T")


def is_job() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if is_job() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def all_sum(x: Tensor) -> Tensor:
    """Sum x over all ranks, in place."""
    if world_size() > 1:
        dist.all_reduce(x)
    return x


def all_reduce(x: Tensor, op: str, groups: Iterable[Any]) -> Tensor:
    """Reduce x over each of the process groups, in place."""
    for group in groups:
        dist.all_reduce(x, getattr(dist.ReduceOp, op), group)
    return x


def broadcast_object(value: T) -> T:
    """Return rank 0's value."""
    box: list[Any] = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


@torch.no_grad()
def broadcast(tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with rank 0's."""
    if world_size() > 1:
        for x in tensors:
            dense = x.detach().contiguous()
            dist.broadcast(dense, 0)
            x.copy_(dense)


@contextmanager
def exact_device(name: str | torch.device | None) -> Iterator[torch.device]:
    """Yield the named device, or the GPU if there is one, with TF32 off.

    TF32 has 10 bits of mantissa, which is enough to move a value onto another level.
    """
    default = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.zeros(1, device=default if name in (None, "") else name).device
    except (RuntimeError, AssertionError) as error:
        cause = str(error).splitlines()[0]
        raise ArgumentError(f"Cannot use the device {name!r}: {cause} Try --device cpu.") from error
    with tf32(False):
        yield device


@contextmanager
def tf32(is_allowed: bool) -> Iterator[None]:
    """Let convolutions on a GPU use TF32 in a block, or forbid it."""
    cudnn: Any = torch.backends.cudnn

    def choose(for_convolutions: str, for_rnns: str) -> None:
        cudnn.allow_tf32 = for_convolutions == "tf32"  # torch refuses to read this older flag unless it agrees
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = for_convolutions, for_rnns

    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    choose(*["tf32" if is_allowed else "ieee"] * 2)
    try:
        yield
    finally:
        choose(*before)


@contextmanager
def joined_job(device: torch.device) -> Iterator[torch.device]:
    """Under `torchrun`, start a process group unless there is one, and yield this rank's own GPU, if it uses one."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    if device.type == "cuda":
        with exact_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}") as device:
            torch.cuda.set_device(device)
    # Optimizers import this module, whose default arguments then keep the group of that time alive for good. Its
    # threads would outlast the interpreter, and can abort a rank as it exits, whereupon torchrun kills the others.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()
