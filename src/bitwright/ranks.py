"""Keeps the processes of a `torchrun` job in step. In a single process, each of these does nothing."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def is_job() -> bool:
    return dist.is_available() and dist.is_initialized()


def world_size() -> int:
    return dist.get_world_size() if is_job() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def summed(x: Tensor) -> Tensor:
    """In place."""
    if world_size() > 1:
        dist.all_reduce(x)
    return x


def reduced(x: Tensor, op: str, groups: Iterable[Any]) -> Tensor:
    """In place, over each of the process groups."""
    for group in groups:
        dist.all_reduce(x, getattr(dist.ReduceOp, op), group)
    return x


def from_first(value: T) -> T:
    box: list[Any] = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box)
    return box[0]


@torch.no_grad()
def copy_from_first(tensors: Iterable[Tensor]) -> None:
    if world_size() > 1:
        for x in tensors:
            dense = x.detach().contiguous()
            dist.broadcast(dense, 0)
            x.copy_(dense)
