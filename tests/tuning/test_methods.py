"""Each method against a slow, plain way to the same answer."""

import copy

import pytest
import torch
from torch import nn

import bitwright as bw
from bitwright.formats.base import qparams_of
from bitwright.nnie import Preprocess
from bitwright.nnie.calibration import cover
from bitwright.runtime.prepared import runtime_of
from bitwright.tuning import gptq
from bitwright.tuning.gptq import compensated, round_layer
from bitwright.tuning.layers import tunable_layers
from bitwright.tuning.mixed_precision import benefits_of_widening, most_sensitive_modules, overrides_for
from bitwright.tuning.teacher import Teacher, snapshot
from tests.models import Net, TinyResNet, calibrated, conv, photos, randomize_norms, relative_error, settle_norms

LAYERS = {
    "strided": (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 0), bias=False), (5, 4, 9, 8)),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2, bias=False), (5, 4, 7, 7)),
    "same": (lambda: nn.Conv1d(4, 4, 4, padding="same", groups=4, bias=False), (5, 4, 11)),
    "reflected": (lambda: nn.Conv3d(2, 3, 2, padding=1, padding_mode="reflect", bias=False), (3, 2, 4, 4, 4)),
    "linear": (lambda: nn.Linear(7, 3, bias=False), (5, 6, 7)),
}


def measured(model, x):
    return list(gptq.layer_hessians(Teacher(model, snapshot(model)), tunable_layers(model), [(x,)]))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("kind", LAYERS)
@torch.no_grad()
def test_the_hessian_predicts_the_layers_squared_output(kind):
    layer, x = LAYERS[kind][0](), bw.fake_quantize(torch.randn(LAYERS[kind][1]), bw.GFPQ(), (-8, 8))
    x.view(-1)[0] = 8
    ((_, found),) = measured(calibrated(layer, x), x)
    rows = layer.weight.reshape(getattr(layer, "groups", 1), -1, layer.weight[0].numel())
    assert float(((rows @ found.products[0]) * rows).sum()) == pytest.approx(float(layer(x).square().sum()), rel=1e-4)


@pytest.mark.parametrize("width", [1, 9, 150])
def test_compensation_equals_solving_anew_after_each_column(width):
    fmt, rows = bw.GFPQ(), torch.randn(1, 6, width).double()
    x = torch.randn(600, width).double() @ torch.randn(width, width).double()
    products, z = x.T @ x, qparams_of(fmt, rows)
    got = compensated(rows, products[None], fmt, z)[0]
    diagonal = products.diagonal()
    damped = products + torch.diag(1.01 * (diagonal + 0.01 * diagonal.mean()) - diagonal)
    order = (diagonal * rows[0].square().sum(0)).argsort(descending=True)
    expected = rows[0].clone()
    for count, column in enumerate(order, 1):
        expected[:, column] = fmt.round(expected[:, column], z)
        done, rest = order[:count], order[count:]
        pull = damped[rest][:, done] @ (rows[0] - expected)[:, done].T
        expected[:, rest] = rows[0][:, rest] + torch.linalg.solve(damped[rest][:, rest], pull).T
    assert torch.equal(got, expected)


@torch.no_grad()
def test_rounded_weights_survive_folding_and_the_mappers_own_z(device, monkeypatch):
    monkeypatch.setattr(gptq, "MAX_WIDTH", 20)
    monkeypatch.setattr(gptq, "MAX_BYTES", 1)
    step = Preprocess(0.4, (0.2, 0.3, 0.4))
    exact = randomize_norms(nn.Sequential(conv(3), nn.BatchNorm2d(8), nn.ReLU(), conv())).eval().to(device)
    exact[1].weight[0] = 0
    x = photos(32).to(device)
    model = calibrated(exact, x, preprocess=step)
    before = relative_error(model(x), exact(x))
    for layer, found in measured(model, x):
        round_layer(layer, found)
        folded = layer.folded()
        apart = (bw.fake_quantize(folded, bw.GFPQ()) - folded).abs() / folded.abs().clamp(min=1e-9)
        assert (apart[folded.abs() < 0.99 * folded.abs().max()].max() < 1e-5, apart.max() < 0.012) == (True, True)
    assert torch.equal(model[0].weight[0], exact[0].weight[0])
    assert relative_error(model(x), exact(x)) < 0.85 * before


def test_sensitivity_matches_rounding_one_layer_at_a_time(device):
    exact = nn.Sequential(conv(3), conv(), conv()).eval().to(device)
    x = photos(32).to(device)
    with torch.no_grad():
        exact[0].bias += 2  # a large offset makes the next input's rounding coarse
        y, expected = exact(x), {}
        for index, layer in enumerate(exact):
            given, rest = exact[:index](x), exact[index + 1 :]
            coarse = copy.deepcopy(layer)
            coarse.weight.copy_(bw.fake_quantize(layer.weight, bw.GFPQ()))
            results = rest(layer(bw.fake_quantize(given, bw.GFPQ()))), rest(coarse(given))
            expected[f"{index}: conv"] = [float((each - y).square().mean() / y.var()) for each in results]
    found = bw.report(calibrated(exact.requires_grad_(False), x), x).sensitivity
    assert [each.site for each in found] == sorted(expected, key=lambda site: -sum(expected[site]))
    for each in found:
        assert [each.activations, each.weights] == pytest.approx(expected[each.site], rel=0.45)


def widened(model, x, count):
    narrow = bw.prepare(copy.deepcopy(model), x)
    overrides = overrides_for(
        narrow,
        runtime_of(narrow).settings,
        most_sensitive_modules(benefits_of_widening(narrow, [x]), count),
        bw.NNIE(16),
    )
    rows = bw.report(bw.prepare(copy.deepcopy(model), x, overrides=overrides)).rows
    return {row.site.split(",")[0] for row in rows if row.format == "GFPQ-16"}


def test_mixed_precision_finds_the_layer_and_takes_a_pools_reader_along():
    parts = {"a": conv(3), "pool": nn.MaxPool2d(2), "b": conv(kernel=1), "c[0]": conv()}
    model, x = Net(lambda m, x: getattr(m, "c[0]")(m.b(m.pool(m.a(x)))), **parts).eval(), photos(16)
    with torch.no_grad():
        model.a.bias += 30
        model.b.bias -= 30 * model.b.weight.sum((1, 2, 3))
    assert widened(model, x, 2) == {"pool: max_pool", "b: conv"}
    assert "pool: max_pool" not in widened(model, x, 1)
    assert len(widened(model, x, 99)) == 4


def test_widening_a_block_leaves_its_children():
    x = photos(8)
    model = settle_norms(TinyResNet(), x)
    for count in (3, 6):
        assert len({site.split(":")[0] for site in widened(model, x, count)}) == count


@pytest.mark.parametrize("seed", range(3))
def test_cover_finds_rows_that_were_planted(seed):
    torch.manual_seed(seed)
    gaps = -torch.randint(1, 9, (300, 40))
    gaps[torch.randint(200, (40,)), torch.arange(40)] = 0
    gaps[200:], gaps[200:, 0] = 0, 5  # tempting, but too large in one place
    chosen = cover(gaps)
    assert (20 <= len(chosen) <= 50, gaps[chosen].amax(0).tolist()) == (True, [0] * 40)


def test_export_lists_the_images_that_give_the_models_ranges(tmp_path, monkeypatch):
    monkeypatch.setattr("bitwright.nnie.calibration._MAX_BYTES", 100_000)
    x = photos(120) * torch.linspace(0.2, 1, 120).reshape(-1, 1, 1, 1)
    model = calibrated(TinyResNet().eval(), x)
    export = bw.export_nnie(model, x[:1], tmp_path, calibration=x.split(7))
    listed = [each for (each,) in bw.nnie.Simulator(export.cfg).calibration_inputs()]
    expected = [row.z for row in bw.report(model).rows]
    with pytest.warns(bw.BitwrightWarning, match="other ranges"):
        gaps = bw.export_nnie(model, x[:1], tmp_path, calibration=x[:20]).range_gaps
    bw.calibrate(model, listed)
    assert (20 <= len(listed) <= 50, export.range_gaps, [row.z for row in bw.report(model).rows]) == (
        True,
        {},
        expected,
    )
    bw.calibrate(model, x[:20])
    assert gaps["stem/0:conv0:in0"] == bw.report(model).rows[0].z - expected[0] < -8
