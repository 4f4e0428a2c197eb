"""Outlier channels at a transformer's layers move into the weights, and that travels with the ranges."""

import copy
import io
from types import SimpleNamespace
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitwright as bw
from bitwright.conversion_tuning import Tuner, TuningOptions
from bitwright.int8.session import Session
from bitwright.runtime.prepared import runtime_of
from tests.models import NOISE, Net, assert_same_gradients, calibrated, loss_of, relative_error
from tests.qat import test_fused

INT8 = {"target": bw.Int8()}


def forward(m, x):
    y = m.norm(x)
    return m.out(m.a(y) * m.b(y))


def with_outliers(function=forward):
    """Two channels are 300 times the others, and are read with small weights, as in trained models."""
    torch.manual_seed(1)
    model = Net(function, norm=nn.LayerNorm(16), a=nn.Linear(16, 16), b=nn.Linear(16, 16), out=nn.Linear(16, 4))
    model.norm.weight.data[:2] = 300
    for layer in (model.a, model.b):
        layer.weight.data[:, :2] /= 300
    return model.eval()


def tokens(device="cpu"):
    return torch.randn(16, 6, 16).to(device)


@pytest.mark.parametrize("method", ["minmax", "error"])
def test_calibration_smooths_only_where_it_pays(device, method):
    original, x = with_outliers().to(device), tokens(device)
    model = bw.prepare(copy.deepcopy(original), x, bw.Int8())
    model.train()(x)  # which sets ranges, and smooths nothing
    assert relative_error(model.eval()(x), original(x)) > 0.3
    bw.calibrate(model, iter(x.split(4)), method=method)
    assert relative_error(model(x), original(x)) < 0.04
    state = model.state_dict()
    assert [bool(state[f"bitwright.{name}:linear0:in0:smoothing"].any()) for name in ("a", "out")] == [True, False]
    with bw.float_mode(model):
        assert torch.equal(model(x), original(x))


def test_it_is_stored_copied_and_kept_by_another_prepare():
    model, x = calibrated(with_outliers(), tokens(), **INT8), tokens()
    loaded = bw.prepare(with_outliers(), x, bw.Int8())
    loaded.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    torch.save(model, file := io.BytesIO())
    unpickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for other in (loaded, unpickled, copy.deepcopy(model), bw.prepare(copy.deepcopy(model), x, bw.Int8())):
        assert torch.equal(other(x), model(x))


def test_an_average_that_began_before_calibration_has_it():
    average, model = bw.prepare(with_outliers(), x := tokens(), bw.Int8()), calibrated(with_outliers(), x, **INT8)
    for name, mean in average.state_dict().items():
        if mean.is_floating_point():
            mean.lerp_(model.state_dict()[name], 0.25)
    assert relative_error(average(x), model(x)) < NOISE


def test_a_failed_calibration_leaves_it():
    model, x = calibrated(with_outliers(), tokens(), **INT8), tokens()
    expected = model(x)
    with pytest.raises(bw.BitwrightError, match="failed on a batch"):
        bw.calibrate(model, [x, x[..., :3]])
    assert torch.equal(model(x), expected)


def test_it_trains_fused_and_its_readers_share_one_rounding(device, monkeypatch):
    test_fused.step_both(with_outliers().to(device), x := tokens(device), **INT8)
    model, rounded = calibrated(with_outliers().to(device), x, fuse=False, **INT8).train(), []
    real = bw.Affine.round_with_mask
    monkeypatch.setattr(bw.Affine, "round_with_mask", lambda *args: rounded.append(args[1]) or real(*args))
    model(x)
    assert len(rounded) == 2


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_hold_one_of_two_readers(reentrant):
    def partly(m, x):
        y = m.norm(x)
        return m.out(m.a(y) * (checkpoint(m.b, y, use_reentrant=reentrant) if m.training else m.b(y)))

    pair = [calibrated(with_outliers(each), x := tokens(), **INT8).train() for each in (partly, forward)]
    for model in pair:
        bw.freeze(model)
        for _ in range(2):
            loss_of(model(x)).backward()
    assert_same_gradients(*pair)


def test_finetuning_smooths_and_the_file_follows(tmp_path):
    model, x = bw.prepare(with_outliers(), tokens(), bw.Int8()), torch.cat([tokens() for _ in range(8)])
    tuned = bw.finetune(model, x, steps=4, progress=False)
    assert tuned.error < tuned.calibrated_error < 0.04**2
    assert runtime_of(model).observers.smoothing.any()
    session = Session(bw.export_onnx(model, x[:2], tmp_path / "model.onnx").path)
    assert (session.layer_counts(), session.ops["Mul"]) == ((3, 0), 2)  # the model's own, and one for both readers
    assert relative_error(session([x])[0], model(x)) < NOISE


def test_a_search_for_wide_layers_leaves_the_ranges_and_their_factors():
    model, x = calibrated(with_outliers(), tokens(), **INT8), tokens()
    tuner = Tuner(
        model,
        x,
        [tokens() * torch.linspace(0, 9, 16)],
        TuningOptions(1, False, False, False, 0, 1e-9),
        lambda: None,
        True,
    )
    expected, tuned = model(x), SimpleNamespace(steps=1)
    with mock.patch("bitwright.conversion_tuning.cautious_loss", return_value=1.0):
        tuner._more_wide(lambda network: None, tuned)
    assert torch.equal(model(x), expected)
