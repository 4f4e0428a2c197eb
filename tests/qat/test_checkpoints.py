"""A state_dict knows its settings, and a pickled model holds settings and state, but nothing of the plan."""

import copy
import io
import pickle
import pickletools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from torch import nn

import bitwright as bw
from bitwright import pickles
from bitwright.extend import QuantSpec
from bitwright.nnie import Preprocess
from tests.models import Block, TinyResNet, assert_same_state, calibrated, conv, images, loss_of, unit

IMAGENET = Preprocess((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
INT8 = {"target": bw.Int8()}


@pytest.mark.parametrize(
    ("saved", "given", "named"),
    [
        (INT8, {}, r"target is Int8\(\), and the model's is NNIE\(\)"),
        (INT8, {"target": bw.Int8(reduce_range=True)}, "reduce_range=True"),
        ({"target": bw.Int8("tensor")}, INT8, "per='tensor'"),
        ({"target": bw.NNIE(16)}, {}, "bits=16"),
        ({"overrides": {"fc": None}}, {}, "overrides are {'fc': None}"),
        ({}, {"overrides": {"blocks.*": bw.NNIE(16)}}, r"the model's are {'blocks.\*': NNIE\(bits=16\)}"),
        ({"preprocess": IMAGENET}, {}, "its preprocess is .*0.485"),
        ({"preprocess": Preprocess(order="BGR")}, {"preprocess": Preprocess()}, "BGR"),
        ({**INT8, "preprocess": IMAGENET}, {**INT8, "preprocess": Preprocess()}, "its preprocess"),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_mismatch_is_named_and_loads_nothing(saved, given, named, strict):
    stored, model = (
        calibrated(TinyResNet(), images(), **saved).state_dict(),
        calibrated(TinyResNet(), images(), **given),
    )
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(bw.BitwrightError, match=named):
        model.load_state_dict(stored, strict=strict)
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize(
    ("saved", "given"),
    [
        ({"overrides": {"f?": None}}, {"overrides": {"fc": None}}),
        ({"preprocess": Preprocess(0.5, 0.25)}, {"preprocess": Preprocess((0.5,) * 3, (0.25,) * 3)}),
        ({**INT8, "preprocess": IMAGENET}, INT8),
        ({"batchnorm": "live", "ranges": "average", "fuse": False}, {}),
    ],
)
def test_settings_that_round_alike_load(saved, given):
    x = images()
    trained, fresh = calibrated(TinyResNet(), x, **saved), bw.prepare(TinyResNet(), images(1, 8), **given)
    fresh.load_state_dict(trained.state_dict())
    torch.testing.assert_close(fresh.eval()(x), trained.eval()(x))


@pytest.mark.parametrize(
    "handle",
    [
        lambda state: safetensors.torch.load(safetensors.torch.save(state)),
        lambda state: {key: x.bfloat16() if x.is_floating_point() else x for key, x in state.items()},
        lambda state: {key: 0.9 * x + 0.1 * x if x.is_floating_point() else x for key, x in state.items()},
    ],
    ids=["safetensors", "bfloat16", "average"],
)
def test_the_settings_survive_what_trainers_do_to_a_state_dict(handle):
    stored = handle(calibrated(TinyResNet(), images(), target=bw.Int8("tensor")).state_dict())
    with pytest.raises(bw.BitwrightError, match="per='tensor'"):
        bw.prepare(TinyResNet(), images(), bw.Int8()).load_state_dict(stored)


def test_damaged_settings_are_warned_of():
    trained, fresh = calibrated(TinyResNet(), x := images()).eval(), bw.prepare(TinyResNet(), images()).eval()
    with pytest.warns(bw.BitwrightWarning, match="damaged"):
        fresh.load_state_dict({**trained.state_dict(), "bitwright.settings": torch.zeros(512)})
    assert torch.equal(fresh(x), trained(x))


def network():
    return nn.Sequential(unit(3, activation=nn.SiLU), Block(), nn.AdaptiveAvgPool2d(2), conv())


def reloaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class WithConstants(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gain = network(), nn.Parameter(torch.tensor(0.7))
        self.register_buffer("offset", torch.tensor(0.3))

    def forward(self, x):
        return self.body(x - self.offset) * self.gain + torch.ones(1)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_graph_module_pickles_whole(target, is_nested):
    model, x = torch.fx.symbolic_trace(WithConstants().eval()), images()
    with torch.no_grad():
        exact = model(x)
    model = calibrated(nn.Sequential(model) if is_nested else model, x, target=target).eval()
    for twin in (reloaded(model), reloaded(reloaded(model)), reloaded(copy.deepcopy(model))):
        assert_same_state(twin.state_dict(), model.state_dict())
        assert torch.equal(twin(x), model(x))
        with bw.float_mode(twin):
            torch.testing.assert_close(twin(x), exact)
        assert not torch.equal(twin(x), exact)


def test_a_pickle_names_only_what_is_kept(target):
    model = calibrated(network(), images(), preprocess=IMAGENET)
    model(images()).sum().backward()
    names = {name for op, name, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL"}
    ours = {tuple(name.split()) for name in names if name.startswith("bitwright")}
    assert {name for module, name in ours if module != "bitwright.pickles"} == {type(target).__name__, "Preprocess"}
    assert {name for module, name in ours if module == "bitwright.pickles"} <= set(pickles.__all__)


def test_a_pickle_holds_nothing_of_the_example():
    x = images(8, 128)
    assert len(pickle.dumps(calibrated(network(), x))) < len(pickle.dumps(network())) + x[0].nbytes / 4


def test_a_half_precision_copy_pickles_as_yolo_trainers_save_it(device, target):
    x = images(device=device)
    model = calibrated(network().to(device), x)
    expected = copy.deepcopy(model).half().float().eval()(x)
    assert torch.equal(reloaded(copy.deepcopy(model).half()).float().eval()(x), expected)
    assert torch.equal(
        copy.deepcopy(reloaded(copy.deepcopy(model).half())).eval()(x.half()), model.half().eval()(x.half())
    )


@pytest.mark.parametrize("first", ["part", "compiled", "inference", "state", "report"])
def test_an_unpickled_model_plans_itself_whatever_is_done_first(target, first):
    x = images()
    model = calibrated(network(), x).eval()
    loaded = reloaded(model)
    if first == "part":
        assert torch.equal(loaded[0](x), model[0](x))
    elif first == "compiled":
        torch.testing.assert_close(torch.compile(loaded, backend="eager", fullgraph=True)(x), model(x))
    elif first == "inference":
        with torch.inference_mode():
            loaded(x)
    elif first == "state":
        loaded.load_state_dict(loaded.state_dict())
    else:
        assert bw.report(loaded).rows == bw.report(model).rows
    for each in (model, loaded):
        loss_of(each.train()(2 * x)).backward()
    assert_same_state(loaded.state_dict(), model.state_dict())
    torch.testing.assert_close(loaded[0][0].weight.grad, model[0][0].weight.grad)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = conv(3), conv()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, extra=None):
        y = self.body(x) if x.flatten()[0] > x.flatten()[1] else -x
        self.total = self.total + y.detach().mean()
        return self.head(y) + self.total


@pytest.mark.parametrize("change", ["nothing", "head", "part"])
def test_unpickling_does_not_run_the_model(target, change):
    x = images()
    x.view(-1)[:2] = torch.tensor([1.0, 0.0])
    model = bw.prepare(Stateful(), (x, threading.Lock()))
    bw.calibrate(model.eval(), [(x, None)])
    if change == "head":
        model.head = nn.Identity()
    saved = model.body if change == "part" else model
    assert torch.equal(reloaded(copy.deepcopy(saved))(x), saved(x))


def test_a_deep_model_pickles():
    model = calibrated(
        nn.Sequential(conv(3, 2, 1), *(conv(2, 2, 1) for _ in range(20)), *(nn.ReLU() for _ in range(1200))),
        x := images(1, 4),
    )
    assert torch.equal(reloaded(model.eval())(x), model(x))


def test_a_target_that_has_changed_since_is_refused(monkeypatch):
    loaded = reloaded(calibrated(network(), images(), **INT8))
    monkeypatch.setattr(bw.Int8, "annotate", lambda self, node, _: QuantSpec("own" if node.op.weighted else "float"))
    with pytest.raises(bw.BitwrightError, match="other quantizers"):
        loaded(images())


@pytest.mark.parametrize("exporter", ["ours", "torch's"])
def test_an_unpickled_model_exports_while_another_waits_unused(tmp_path, exporter):
    model = calibrated(nn.Sequential(unit(3), conv()), x := images(), **INT8, fuse=False).eval()
    stored = reloaded({"model": model, "ema": copy.deepcopy(model)})
    if exporter == "ours":
        assert bw.export_onnx(stored["ema"], x, tmp_path / "model.onnx").integer_layers == 2
    else:
        torch.testing.assert_close(torch.export.export(stored["ema"], (x,)).module()(x), model(x))
    assert all(torch.equal(each(x), model(x)) for each in stored.values())


def test_threads_can_share_a_model_that_was_just_unpickled():
    model = calibrated(network(), x := images(), fuse=False).eval()
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(y, model(x)) for y in pool.map(reloaded(model), [x] * 4))
