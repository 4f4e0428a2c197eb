"""The device that a command runs on."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import torch
import torch.distributed as dist
import typer

from ..errors import ArgumentError

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one")]


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ArgumentError(
            f"Cannot use the device {name!r}: {str(error).splitlines()[0]} Try --device cpu."
        ) from error
    # TF32 has 10 bits of mantissa, which is enough to move a value onto another level.
    torch.backends.cudnn.allow_tf32 = False
    return device


@contextmanager
def joined_job(name: str | None) -> Iterator[torch.device]:
    """The device; and under `torchrun`, a process group in which each rank has a GPU of its own, if there are any."""
    device = choose_device(name)
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ or dist.is_initialized():
        yield device
        return
    if device.type == "cuda":
        device = choose_device(f"cuda:{os.environ.get('LOCAL_RANK', '0')}")
        torch.cuda.set_device(device)
    # Optimizers import this module, whose default arguments then keep the group of that time alive for good. Its
    # threads would outlast the interpreter, and can abort a rank as it exits, whereupon torchrun kills the others.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()
