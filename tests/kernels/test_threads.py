"""Numba's threads are used only where that pays and is safe."""

import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import bitwright as bw
from tests.models import TinyResNet, calibrated, images, loss_of


def use_every_kernel():
    for target in (bw.NNIE(), bw.Int8()):
        model = calibrated(TinyResNet(), images(), target=target).train()
        for _ in range(2):
            with bw.compress_activations():
                loss_of(model(images())).backward()


def in_child():
    torch.set_num_threads(1)  # as a DataLoader's worker does
    use_every_kernel()


def fork_after_use():
    use_every_kernel()
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0


@pytest.mark.skipif(not hasattr(os, "fork") or torch.cuda.is_available(), reason="needs fork, which CUDA forbids")
def test_a_forked_process_does_not_enter_the_pool():
    """Runs in a new interpreter: once another test has started autograd's threads, a fork cannot run backward."""
    command = [sys.executable, "-c", "from tests.kernels.test_threads import fork_after_use; fork_after_use()"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
