"""What a graph cannot hold runs eagerly, gives the same values, and is explained once."""

import dataclasses
import random
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitwright as bw
from bitwright.errors import BitwrightWarning
from tests.cuda_graphs.pairs import Loop, compare, replays, small
from tests.models import Net, calibrated, conv, images, loss_of, unit

GAIN = 1.0
OPTIONS = types.SimpleNamespace(gain=1.0, step=0)
KEPT = []


def ending_in(function):
    def build():
        random.seed(0)
        np.random.seed(0)
        model = Net(lambda m, x: function(m, m.b(m.a(x))) if m.training else m.b(m.a(x)), a=unit(3), b=conv())
        model.calls, model.history, model.own = 0, [], random.Random(0)
        model.register_buffer("total", torch.zeros(()))
        return model

    return build


def counting(m, y):
    m.calls += 1
    return y * m.calls


def keeping(m, y):
    m.last = y.detach()
    return y


OBSTACLES = {
    "item": (lambda m, y: y * y.mean().item(), "waits for the GPU"),
    "condition": (lambda m, y: y if y.mean() > 0 else -y, "waits for the GPU"),
    "mask": (lambda m, y: y[y > 0], "waits for the GPU"),
    "random": (lambda m, y: y * random.random(), "random numbers in Python"),
    "numpy": (lambda m, y: y * np.random.rand(), "random numbers in Python"),
    "own generator": (lambda m, y: y * m.own.random(), "changes 'model.own'"),
    "counter": (counting, "changes 'model.calls'"),
    "attribute": (keeping, "changes 'model.last'"),
    "list": (lambda m, y: m.history.append(y.detach()) or y, "changes 'model.history'"),
    "global list": (lambda m, y: KEPT.append(1) or y, "changes 'KEPT'"),
    "checkpoint": (lambda m, y: checkpoint(torch.sin, y, use_reentrant=False), "checkpointing"),
}
ON_A_GPU = {
    "CPU random": (lambda m, y: y * torch.rand(()).item(), "random numbers on the CPU"),
    "to the host": (lambda m, y: y * y.detach().cpu().mean(), "copies a tensor"),
    "from the host": (lambda m, y: y * torch.tensor([2.0], device=y.device), "capture failed"),
    "synchronize": (lambda m, y: torch.cuda.synchronize() or y, "capture failed"),
    "unique": (lambda m, y: y * len(y.detach().unique()), "capture failed"),
}


@pytest.mark.parametrize(("function", "reason"), OBSTACLES.values(), ids=OBSTACLES)
def test_a_forward_that_needs_python(device, function, reason):
    assert not replays(compare(lambda loop: loop.steps(6), device, ending_in(function), reason))


@pytest.mark.gpu
@pytest.mark.parametrize(("function", "reason"), ON_A_GPU.values(), ids=ON_A_GPU)
def test_a_forward_that_needs_the_host_leaves_the_gpu_usable(function, reason, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    build = ending_in(lambda m, y: F.dropout(function(m, y)))
    assert not replays(compare(lambda loop: loop.steps(6), "cuda", build, reason))
    assert replays(compare(lambda loop: loop.steps(4), "cuda", lambda: small(0.5))) == 2


def test_a_buffer_that_the_forward_writes_to(device):
    build = ending_in(lambda m, y: y * m.total.add_(1).clone())
    assert replays(compare(lambda loop: loop.steps(5), device, build)) == 3


def test_a_cache_that_fills_once(device):
    def cached(m, y):
        if getattr(m, "grid", torch.empty(0)).shape != y.shape[2:]:
            m.grid = torch.ones(y.shape[2:], device=y.device).cumsum(0)
        return y + m.grid

    assert replays(compare(lambda loop: [loop.steps(5, 2, size) for size in (8, 6, 8)], device, ending_in(cached))) >= 6


def test_globals_closures_and_options_that_the_loop_changes(device, monkeypatch):
    held = [None]

    def scenario(loop):
        monkeypatch.setitem(globals(), "GAIN", 1.0)
        OPTIONS.gain, held[0] = 1.0, torch.ones((), device=device)
        for change in [
            lambda: None,
            lambda: monkeypatch.setitem(globals(), "GAIN", 0.5),
            lambda: setattr(OPTIONS, "gain", 3.0),
            lambda: held.__setitem__(0, held[0] * 2),
        ]:
            change()
            for OPTIONS.step in range(3):  # which the forward does not read
                loop.steps(1)

    assert replays(compare(scenario, device, ending_in(lambda m, y: y * GAIN * OPTIONS.gain * held[0]))) == 4


def test_an_attribute_that_never_repeats(device):
    def scenario(loop):
        with torch.no_grad():
            for loop.model.calls in range(52):
                loop.forward(1, 4)

    compare(scenario, device, ending_in(lambda m, y: y * m.calls), "'model.calls' changes from call to call")


def test_a_hook_that_comes_and_goes(device):
    def scenario(loop):
        loop.steps(3)
        with loop.model.b.register_forward_hook(lambda module, args, y: loop.seen.append(y.detach().clone())):
            loop.steps(3)
        loop.steps(1)

    assert replays(compare(scenario, device, warns="'b' has a hook")) == 2


def test_a_hook_on_the_model_itself_runs_around_the_replay(device):
    def scenario(loop):
        loop.model.register_forward_hook(lambda module, args, y: loop.seen.append(y.detach().clone()))
        loop.steps(4)

    assert replays(compare(scenario, device)) == 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_around_the_model(device, reentrant):
    def scenario(loop):
        for _ in range(4):
            loss_of(checkpoint(loop.model, loop.images().requires_grad_(), use_reentrant=reentrant)).backward()
            loop.update()

    assert not replays(compare(scenario, device, warns="under checkpointing"))


def test_a_forward_that_writes_into_its_input(device):
    def build():
        return Net(lambda m, x: m.b(m.a(x.mul_(0.5))), a=unit(3), b=conv())

    assert not replays(compare(lambda loop: loop.steps(4), device, build, "writes into its input"))


def test_a_parameter_that_is_held_outside_the_modules(device):
    def scenario(loop):
        loop.model.history.append(nn.Parameter(torch.ones((), device=device)))
        loop.steps(4)
        loop.seen.append(loop.model.history[0].grad)

    assert not replays(compare(scenario, device, ending_in(lambda m, y: y * m.history[0]), "trains a tensor"))


def test_a_result_of_an_unknown_type(device):
    @dataclasses.dataclass
    class Result:
        y: torch.Tensor

    def scenario(loop):
        for _ in range(4):
            loss_of(loop.model(loop.images()).y).backward()
            loop.update()

    assert not replays(compare(scenario, device, ending_in(lambda m, y: Result(y)), "an object of type Result"))


def test_on_a_cpu():
    assert not replays(compare(lambda loop: loop.steps(3), "cpu", warns="it is on cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("is_host_bound", [True, False])
def test_only_a_loop_that_waits_for_python_gets_a_hint(is_host_bound):
    build = ending_in(lambda m, y: y if is_host_bound else torch.cuda._sleep(100_000_000) or y)
    loop = Loop(calibrated(build().cuda(), images(4, 8, "cuda"), target=bw.NNIE()), "cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BitwrightWarning)
        loop.steps(60)
    assert sum("cuda_graphs=True" in str(each.message) for each in caught) == is_host_bound
