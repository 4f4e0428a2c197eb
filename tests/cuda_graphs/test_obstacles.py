"""What a graph cannot hold runs eagerly, gives the same values, and is explained once."""

import collections
import dataclasses
import enum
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
from bitwright.cuda_graphs import replayer
from bitwright.errors import BitwrightWarning, PlanError
from bitwright.runtime.observers import Observers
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
    "item": (lambda m, y: y * y.mean().item(), "item() or a condition (test_obstacles.py, line"),
    "condition": (lambda m, y: y if y.mean() > 0 else -y, "waits for the GPU"),
    "mask": (lambda m, y: y[y > 0], "waits for the GPU"),
    "random": (lambda m, y: y * random.random(), "random numbers in Python"),
    "numpy": (lambda m, y: y * np.random.rand(), "random numbers in Python"),
    "own generator": (lambda m, y: y * m.own.random(), "changes 'model.own'"),
    "counter": (counting, "changes 'model.calls'"),
    "attribute": (keeping, "changes 'model.last'"),
    "list": (lambda m, y: m.history.append(y.detach()) or y, "changes 'model.history'"),
    "global list": (lambda m, y: KEPT.append(1) or y, "changes 'KEPT'"),
    "new memory": (lambda m, y: setattr(m.total, "data", m.total + 1) or y * m.total, "other memory"),
    "tensor hook": (lambda m, y: y.register_hook(lambda gradient: 2 * gradient) and y, "puts a hook on a tensor"),
    "checkpoint": (lambda m, y: checkpoint(torch.sin, y, use_reentrant=False), "checkpointing"),
}
ON_A_GPU = {
    "CPU random": (lambda m, y: y * torch.rand(()).item(), "random numbers on the CPU"),
    "to the host": (lambda m, y: y * y.detach().cpu().mean(), "copies a tensor"),
    "from the host": (lambda m, y: y * torch.tensor([2.0], device=y.device), "capture failed"),
    "generator": (lambda m, y: y * torch.rand((), device="cuda", generator=torch.Generator("cuda")), "of its own"),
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


def test_an_attribute_that_never_repeats(device, monkeypatch):
    monkeypatch.setattr(replayer, "_MAX_WARM_UPS", 4)

    def scenario(loop):
        with torch.no_grad():
            for loop.model.calls in range(12):
                loop.forward(1, 4)

    compare(scenario, device, ending_in(lambda m, y: y * m.calls), "'model.calls' keeps changing")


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


class Defaults:
    gain = 1.0

    def __call__(self, y):
        return y * self.gain


class Entries(dict):
    gain = 1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Reversal(torch.autograd.Function):
    gain = 1.0

    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -Reversal.gain * gradient


def set_gain(helper):
    helper.gain = 3.0


HELPERS = {
    "callable with a default": (Defaults, lambda m, y: m.helper(y), set_gain),
    "late attribute": (types.SimpleNamespace, lambda m, y: y * getattr(m.helper, "gain", 1.0), set_gain),
    "slots": (Slotted, lambda m, y: y * m.helper.gain, set_gain),
    "dict subclass": (Entries, lambda m, y: y * m.helper.gain, set_gain),
    "key": (lambda: {"a": 3.0}, lambda m, y: y * m.helper.get("b", 1.0), lambda d: d.update(b=d.pop("a"))),
    "UserDict": (collections.UserDict, lambda m, y: y * m.helper.get("b", 1.0), lambda d: d.update(b=3.0)),
    "backward": (lambda: setattr(Reversal, "gain", 1.0) or Reversal, lambda m, y: Reversal.apply(y), set_gain),
    "array": (lambda: np.ones(1), lambda m, y: y * float(m.helper[0]), lambda x: x.fill(3.0)),
}


@pytest.mark.parametrize(("make", "function", "change"), HELPERS.values(), ids=HELPERS)
def test_a_helper_that_the_loop_changes(device, make, function, change):
    def scenario(loop):
        loop.model.helper = make()
        loop.steps(3)
        change(loop.model.helper)
        loop.steps(3)

    assert replays(compare(scenario, device, ending_in(function))) == 2


@pytest.mark.gpu
def test_a_number_in_a_tensor_on_the_host():
    def scenario(loop):
        loop.model.helper = torch.ones(2)
        for _ in range(2):
            loop.steps(3)
            loop.model.helper += 1

    build = ending_in(lambda m, y: y * m.helper.tolist()[0] * m.helper[1])
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        assert replays(compare(scenario, "cuda", build)) == 2


def test_a_forward_that_writes_into_a_dict(device):
    def forward(m, x, memory=None):
        y = m.b(m.a(x))
        if memory is not None:
            memory["last"] = (y := y + memory["last"]).detach()
        return y

    def scenario(loop):
        memory = {"last": torch.zeros(4, 8, 8, 8, device=device)}
        for _ in range(5):
            loss_of(loop.model(loop.images(), memory)).backward()
            loop.update()

    assert not replays(compare(scenario, device, lambda: Net(forward, a=unit(3), b=conv()), "a list or dict"))


def test_enums_and_sizes_are_constants(device):
    kinds = enum.Enum("Kind", "plain")

    def scenario(loop):
        for _ in range(3):
            y, size = loop.model(loop.images(), kinds.plain)
            assert type(size) is torch.Size
            loss_of(y).backward()
            loop.update()

    assert replays(compare(scenario, device, lambda: Net(lambda m, x, *_: (m.a(x), x.shape), a=unit(3)))) == 1


def with_features():
    return Net(lambda m, x: (m.b(features := m.a(x)), features), a=unit(3), b=conv())


LOOKS = {
    "hook": lambda y, features: features.register_hook(lambda gradient: 0.1 * gradient),
    "retain_grad": lambda y, features: features.retain_grad(),
    "grad": lambda y, features: torch.autograd.grad(loss_of((y, features)), features, retain_graph=True),
}


@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_the_gradient_of_an_output_that_feeds_another(device, look):
    def step(loop):
        y, features = loop.forward()
        found = look(y, features)
        loss_of(y).backward()
        loop.seen.append(features.grad if features.retains_grad else found if isinstance(found, tuple) else None)
        loop.update()

    assert not replays(compare(lambda loop: [step(loop) for _ in range(4)], device, with_features, "computed from"))
    late = Loop(compare(lambda loop: loop.steps(4), device, with_features), device)
    with pytest.raises(PlanError, match="run it again"):
        step(late)
    with pytest.warns(BitwrightWarning, match="computed from"):
        step(late)


def test_hooks_that_an_eager_step_would_not_call(device):
    def scenario(loop):
        for step in range(6):
            if step == 4:
                loop.model.c.weight.register_hook(lambda gradient: 2 * gradient)
            y, unused = loop.forward()
            unused.register_hook(lambda gradient: 2 * gradient)
            loss_of(y).backward()
            loop.update()

    def build():
        return Net(lambda m, x: (m.b(y := m.a(x)), m.c(y)), a=unit(3), b=conv(), c=conv())

    assert replays(compare(scenario, device, build, "does not depend on has a hook")) == 2


def test_on_a_cpu():
    assert not replays(compare(lambda loop: loop.steps(3), "cpu", warns="it is on cpu"))


@pytest.mark.gpu
@pytest.mark.parametrize("is_host_bound", [True, False])
def test_only_a_loop_that_waits_for_python_gets_a_hint(is_host_bound, monkeypatch):
    if is_host_bound:  # whatever else shares the GPU, it is done by the end of the host's work
        update = Observers.update
        monkeypatch.setattr(Observers, "update", lambda *given: (update(*given), torch.cuda.synchronize()))
    build = ending_in(lambda m, y: y if is_host_bound else torch.cuda._sleep(100_000_000) or y)
    loop = Loop(calibrated(build().cuda(), images(4, 8, "cuda"), target=bw.NNIE()), "cuda")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", BitwrightWarning)
        loop.steps(60)
    assert sum("cuda_graphs=True" in str(each.message) for each in caught) == is_host_bound
