"""On several GPUs, SyncBatchNorm runs an autograd function of its own."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules._functions import SyncBatchNorm

import bitwright as bw
from tests.compress.test_rules import step
from tests.models import relative_error

AXES = (0, 2, 3)


def spread(x):
    return 1 if x is None else x[:, None, None]


def statistics(x, eps):
    return x.mean(AXES), (x.var(AXES, correction=0) + eps).rsqrt()


def reduce(grad, x, mean, factor, *_):
    total, moment = grad.sum(AXES), (grad * (x - spread(mean))).sum(AXES)
    return total, moment, moment * factor, total


def backward(grad, x, mean, factor, gain, total, moment, counts):
    shared = spread(total) + (x - spread(mean)) * spread(factor**2 * moment)
    return (grad - shared / counts.sum()) * spread(factor) * spread(gain)


# What it calls exists only for CUDA.
FOR_THE_CPU = {
    "stats": statistics,
    "gather_stats_with_counts": lambda x, means, factors, *_: (means[0].clone(), factors[0].clone()),
    "elemt": lambda x, gain, bias, mean, factor, _: (x - spread(mean)) * spread(factor) * spread(gain) + spread(bias),
    "backward_reduce": reduce,
    "backward_elemt": backward,
}


class Synced(nn.BatchNorm2d):
    """The module itself takes the ordinary path when there is one rank."""

    def forward(self, x):
        running = self.running_mean, self.running_var
        return SyncBatchNorm.apply(x, self.weight, self.bias, *running, self.eps, 0.1, dist.group.WORLD, 1)


@pytest.fixture
def _job(device, tmp_path, monkeypatch):
    if device == "cpu":
        for name, function in FOR_THE_CPU.items():
            monkeypatch.setattr(torch, f"batch_norm_{name}", function)
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo" if device == "cpu" else "nccl", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("_job")
@pytest.mark.parametrize("affine", [True, False])
def test_it_is_compressed_as_batchnorm_is(device, affine):
    x, found = torch.randn(8, 8, 16, 16, device=device), []
    for norm in (nn.BatchNorm2d, Synced):
        torch.manual_seed(0)
        widening = nn.Conv2d(8, 32, 1, bias=False), norm(32, affine=affine), nn.ReLU(inplace=True)
        model = nn.Sequential(*widening, nn.Conv2d(32, 8, 3, bias=False), norm(8, affine=affine), nn.ReLU()).to(device)
        compressor = bw.compress_activations(4, seed=0)
        exact, got = (step(model, [x], each)[1] for each in (None, compressor))
        assert compressor.summary().before > 4 * compressor.summary().after
        found.append((compressor.summary().after, max(map(relative_error, got, exact))))
    (size, error), (synced_size, synced_error) = found
    assert (synced_size, synced_error) == (size, pytest.approx(error, rel=0.2))
