"""The ways to find ranges, and the verbs that work on them."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import bitwright as bw
from bitwright.reporting import Report
from bitwright.runtime.prepared import runtime_of
from tests.models import (
    TinyResNet,
    conv,
    images,
    loss_of,
    photos,
    ranges,
    relative_error,
    settle_norms,
    unit,
)


def prepared(**options):
    return bw.prepare(nn.Sequential(nn.Linear(8, 8)), torch.ones(2, 8), bw.Int8(), **options)


def test_a_percentile_is_torchs_quantile(device):
    x, model = torch.randn(40000, 8).exp().sub(1.5).to(device), prepared().to(device)
    bw.calibrate(model, iter(x.split(5000)), method="percentile", percentile=99.9)
    torch.testing.assert_close(ranges(model)[0], x.quantile(x.new_tensor([0.001, 0.999])), rtol=0.04, atol=0)
    with bw.float_mode(model):
        assert ranges(model)[1].tolist() == pytest.approx([each.item() for each in model(x).aminmax()], rel=1e-5)


def test_the_least_error_is_that_of_a_search():
    x, model = (
        torch.distributions.Laplace(0, 1).sample((40000, 8)),
        prepared(overrides={"0": bw.Int8(reduce_range=True)}),
    )
    bw.calibrate(model, x.split(5000), method="error")

    def error(bounds):
        return relative_error(bw.fake_quantize(x, bw.Affine(7), bounds), x)

    searched = min(error((-end, end)) for end in torch.linspace(4, 14, 41).tolist())
    assert error(ranges(model)[0].tolist()) < min(1.01 * searched, 0.9 * error(None))


def test_the_average_moves_a_tenth_of_the_way_in_both_directions():
    model, x = prepared(ranges="average"), torch.linspace(-1, 2, 16).view(2, 8)
    for factor, expected in [(1, 1), (1.5, 1.05), (0.55, 1), (1e6, 2)]:
        model(factor * x)
        assert float(ranges(model)[0, 1]) == pytest.approx(2 * expected)


def test_a_learned_scale_gets_torchs_gradient(device):
    x, model = torch.randn(64, 8).to(device), prepared(ranges="learned").to(device)
    bw.calibrate(model, x / 2)
    loss_of(model(x)).backward()
    rows, layer, y = bw.report(model).rows, model[0], x
    scales = [x.new_tensor([row.scale], requires_grad=True) for row in rows]
    for row, scale in zip(rows, scales, strict=True):
        y = torch._fake_quantize_learnable_per_tensor_affine(y, scale, x.new_tensor([row.zero_point]), 0, 255)
        y = y @ bw.fake_quantize(layer.weight, bw.Int8().weight_format).T + layer.bias if row.weights else y
    expected = torch.cat(torch.autograd.grad(loss_of(y), scales)) * torch.cat(scales)
    torch.testing.assert_close(runtime_of(model).observers.stretch.grad, expected, rtol=0.02, atol=1e-5)


def test_learned_scales_improve_stay_positive_and_are_saved():
    x, model = torch.randn(256, 8), prepared(ranges="learned")
    bw.calibrate(model, x / 4)
    stretch = runtime_of(model).observers.stretch
    with torch.no_grad(), bw.float_mode(model):
        wanted = model(x)
    before, optimizer = relative_error(model(x), wanted), torch.optim.Adam([stretch], 0.1)
    for _ in range(40):
        optimizer.zero_grad()
        (model(x) - wanted).square().mean().backward()
        optimizer.step()
    assert relative_error(model(x), wanted) < before / 10
    for fresh in (prepared(ranges="learned"), prepared(fuse=False)):
        fresh.load_state_dict(model.state_dict())
        assert torch.equal(fresh.eval()(x), model(x))
    frozen, expected = copy.deepcopy(model), model(x)
    bw.freeze(frozen)
    for each in (frozen, model):
        runtime_of(each).observers.stretch.data -= 1e4
    assert torch.equal(frozen(x), expected)
    assert runtime_of(model).observers.amax().amax(1).gt(0).all()


def test_finetuning_leaves_frozen_ranges():
    x, model = torch.randn(64, 8), prepared()
    bw.calibrate(model, x / 4)
    bw.freeze(model)
    before = runtime_of(model).observers.min_max.clone()
    bw.finetune(model, x, steps=2, progress=False)
    assert torch.equal(runtime_of(model).observers.min_max, before)


@pytest.mark.parametrize("per", ["tensor", "channel"])
def test_finetuning_and_its_report(device, per, tmp_path):
    x = photos(96).to(device)
    model = bw.prepare(settle_norms(TinyResNet().to(device), x), x, bw.Int8(per))
    tuned = bw.finetune(model, x, steps=4, progress=False)
    assert tuned.error < 0.95 * tuned.calibrated_error
    report = bw.report(model, [x])
    assert report.stages[2].sqnr > report.stages[1].sqnr > 20
    assert ("uint8" in str(report), report.rows[-1].site) == (True, "fc: linear, output")
    report.save(tmp_path / "report.html")
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report


def test_an_optimizer_without_the_learned_ranges_is_noticed():
    model, x = prepared(ranges="learned"), torch.randn(4, 8)
    with pytest.warns(bw.BitwrightWarning, match="have not moved"):
        sum(model(x) for _ in range(101))


def test_scores_before_a_softmax_keep_their_extremes():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)), torch.randn(4000, 8)
    extremes = [each.item() for each in model[0](x).aminmax()]
    bw.calibrate(bw.prepare(model, x, bw.Int8()), x, method="percentile", percentile=99)
    assert ranges(model)[1].tolist() == pytest.approx(extremes)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: bw.prepare(m, x, ranges="learned"), "cannot be learned"),
        (lambda m, x: bw.prepare(m, x, ranges="mean"), '"average"'),
        (lambda m, x: bw.prepare(m, x, overrides={"1": bw.Int8()}), "one chip"),
        (lambda m, x: bw.calibrate(bw.prepare(m, x, bw.Int8()), x, percentile=99), "no effect"),
        (lambda m, x: bw.calibrate(bw.prepare(m, x), x, method="error"), "measure the extremes"),
        (lambda m, x: bw.calibrate(bw.prepare(m, x, bw.Int8()), x, method="entropy"), '"percentile"'),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(bw.BitwrightError, match=message):
        call(nn.Sequential(unit(3), conv()), images())


def test_a_stored_state_with_learned_ranges_opens():
    state = load_file(Path(__file__).parents[1] / "data/state_v1_int8.safetensors")
    x, expected = state.pop("input"), state.pop("output")
    model = bw.prepare(nn.Sequential(conv(3, 4), nn.ReLU(), conv(4, 2)), x, bw.Int8(), ranges="learned")
    model.load_state_dict(state)
    with bw.float_mode(model):
        unrounded = model.eval()(x)
    assert relative_error(model(x), expected) < relative_error(unrounded, expected) / 3
    assert dict(model.named_parameters()).keys() <= state.keys()
