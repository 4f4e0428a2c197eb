"""Runs a function on two gloo ranks, on loopback."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist


def on_two_ranks(work, folder):
    """What `work(rank, folder)` returns on each."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1])
        patch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        torch.multiprocessing.spawn(_one_rank, (work, folder), nprocs=2)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def _one_rank(rank, work, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), world_size=2, rank=rank)
    torch.save(work(rank, folder), folder / f"{rank}.pt")
    dist.barrier()
    os._exit(0)  # wrappers and meshes keep gloo's threads alive, and those can abort an interpreter that is closing
