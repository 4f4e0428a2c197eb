"""Numba's threads are used only where that pays and is safe."""

import multiprocessing
import os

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


@pytest.mark.skipif(not hasattr(os, "fork") or torch.cuda.is_available(), reason="needs fork, which CUDA forbids")
def test_a_forked_process_does_not_enter_the_pool():
    use_every_kernel()
    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(120)
    assert child.exitcode == 0
