"""BatchNorm folding, for real in `fold_batchnorm` and in the arithmetic of a prepared model."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import bitwright as bw
from bitwright.graph.inputs import tensors_in
from tests.models import (
    NOISE,
    Net,
    TinyResNet,
    assert_same_gradients,
    assert_same_state,
    calibrated,
    conv,
    gradients,
    images,
    loss_of,
    norms_of,
    randomize_norms,
    relative_error,
)

pytestmark = pytest.mark.usefixtures("target")
MAPS = (4, 8, 6, 6)


def wired(function, tied=False):
    model = Net(function, a=conv(), b=conv(), p=nn.BatchNorm2d(8), q=nn.BatchNorm2d(8))
    if tied:
        model.b.weight, model.b.bias = model.a.weight, model.a.bias
    return model


def pair(layer, norm=None):
    return nn.Sequential(layer, norm or nn.BatchNorm2d(8))


# The model, its input's shape, and how many of its BatchNorms fold.
CASES = {
    "activation between": (lambda: wired(lambda m, x: m.p(m.a(x).relu())), MAPS, 0),
    "in-place activation between": (lambda: wired(lambda m, x: m.p(m.a(x).relu_())), MAPS, 0),
    "declared out of order": (lambda: wired(lambda m, x: m.p(m.b(m.q(m.a(x))))), MAPS, 2),
    "read twice": (lambda: wired(lambda m, x: m.p(y := m.a(x)) + y), MAPS, 0),
    "also returned": (lambda: wired(lambda m, x: (m.p(y := m.a(x)), y)), MAPS, 0),
    "two norms": (lambda: wired(lambda m, x: (m.p(y := m.a(x)), m.q(y))), MAPS, 0),
    "tied": (lambda: wired(lambda m, x: (m.p(m.a(x)), m.q(m.b(x))), tied=True), MAPS, 2),
    "tied to a bare layer": (lambda: wired(lambda m, x: (m.p(m.a(x)), m.b(x)), tied=True), MAPS, 1),
    "conv1d": (lambda: pair(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6)), (4, 4, 9), 1),
    "conv3d": (lambda: pair(nn.Conv3d(4, 6, 3), nn.BatchNorm3d(6)), (2, 4, 5, 5, 5), 1),
    "linear": (lambda: pair(nn.Linear(6, 6), nn.BatchNorm1d(6)), (16, 6), 1),
    "linear on sequences": (lambda: pair(nn.Linear(6, 6), nn.BatchNorm1d(6)), (4, 6, 6), 0),
    "unbatched conv": (lambda: pair(nn.Conv2d(4, 6, 3), nn.BatchNorm1d(6)), (4, 8, 8), 0),
    "transposed": (lambda: pair(nn.ConvTranspose2d(8, 8, 3)), MAPS, 1),
    "grouped transposed": (
        lambda: pair(nn.ConvTranspose2d(8, 12, 3, 2, 1, output_padding=1, groups=2, dilation=2), nn.BatchNorm2d(12)),
        MAPS,
        1,
    ),
    "synchronized": (lambda: pair(conv(), nn.SyncBatchNorm(8)), MAPS, 1),
    "same with an even kernel": (lambda: pair(conv(kernel=4, padding="same")), MAPS, 1),
    "reflect": (lambda: pair(conv(padding_mode="reflect")), MAPS, 1),
    "no statistics": (lambda: pair(conv(bias=False), nn.BatchNorm2d(8, track_running_stats=False)), MAPS, 0),
}


def folded_count(model):
    return sum(" with " in row.weights for row in bw.report(model).rows)


def assert_trains_like_float(original, x, **options):
    """Rounding accounts for a few percent. A fold on the wrong axis or partner is off by tens."""
    model = bw.prepare(copy.deepcopy(original), x, **options).train()
    bw.calibrate(model, [x, 1.1 * x])  # with room, since one clipped value would change a small gradient a lot
    original = copy.deepcopy(original).eval()
    loss_of(expected := original(x)).backward()
    for _ in range(2):
        model.zero_grad()
        loss_of(got := model(x)).backward()
        for a, b in zip(tensors_in(got), tensors_in(expected), strict=True):
            assert a.shape == b.shape
            assert NOISE < relative_error(a, b) < 0.06
        assert_same_gradients(model, original, 0.3)
    return model


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("case", CASES)
class TestPairs:
    def test_folded_copy(self, device, case):
        build, shape, folds = CASES[case]
        model, x = randomize_norms(build()).to(device).eval(), torch.randn(shape).to(device)
        before = copy.deepcopy(model.state_dict())
        with nullcontext() if folds else pytest.warns(bw.BitwrightWarning, match="not folded"):
            folded = bw.fold_batchnorm(model, x)
        assert len(norms_of(model)) - len(norms_of(folded)) == folds
        torch.testing.assert_close(folded(x), model(x), rtol=1e-4, atol=1e-5)
        assert_same_state(model.state_dict(), before)

    @pytest.mark.parametrize("fuse", [True, False])
    def test_prepared(self, device, case, fuse):
        build, shape, folds = CASES[case]
        model, x = randomize_norms(build()).to(device), torch.randn(shape).to(device)
        assert folded_count(assert_trains_like_float(model, x, fuse=fuse)) == folds


def test_one_layer_called_with_two_norms_folds_only_in_the_arithmetic():
    model, x = randomize_norms(wired(lambda m, x: (m.p(m.a(x)), m.q(m.a(2 * x))))).eval(), torch.randn(MAPS)
    with pytest.warns(bw.BitwrightWarning, match="another partner"):
        torch.testing.assert_close(bw.fold_batchnorm(model, x)(x), model(x))
    assert folded_count(assert_trains_like_float(model, x)) == 2


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("trains", [False, True])
def test_missing_and_frozen_parameters(bias, affine, trains):
    model = randomize_norms(nn.Sequential(conv(bias=bias), nn.BatchNorm2d(8, affine=affine), conv())).eval()
    model[0].requires_grad_(trains)
    x = torch.randn(MAPS)
    folded = bw.fold_batchnorm(model, x)
    torch.testing.assert_close(folded(x), model(x))
    assert folded[0].weight.requires_grad == folded[0].bias.requires_grad == trains
    prepared = assert_trains_like_float(model, x)
    assert [each.requires_grad for each in prepared.parameters()] == [each.requires_grad for each in model.parameters()]


def test_a_norm_without_statistics_is_reported():
    model, x = CASES["no statistics"][0](), torch.randn(MAPS)
    with pytest.warns(bw.BitwrightWarning, match="1: it keeps no running statistics"):
        bw.fold_batchnorm(model, x)
    report = bw.report(bw.prepare(model, x))
    assert "statistics" in dict(report.floats + report.rewrites)["1: batch_norm"]


@pytest.mark.parametrize("way", ["copy", "frozen", "unfused", "live"])
def test_vanishing_and_negative_gamma(device, way):
    original, x = randomize_norms(pair(conv(3, 4, bias=False), nn.BatchNorm2d(4))).to(device), images(device=device)
    original[1].weight.data.copy_(torch.tensor([0, 1e-12, -1, 1]))
    if way == "copy":
        model = bw.fold_batchnorm(original, x)
    else:
        model = calibrated(original, x, fuse=way != "unfused", batchnorm="live" if way == "live" else "frozen")
    loss_of(expected := original.train(way == "live")(x)).backward()
    for _ in range(2):
        model.zero_grad()
        loss_of(y := model(x)).backward()
        assert (relative_error(y, expected) > NOISE) == (way != "copy")
        assert relative_error(y, expected) < 0.05
        step = 0 if way == "copy" else bw.report(model).rows[-1].scale or 0  # int8 rounds the output too
        torch.testing.assert_close(y[:, 0], original[1].bias[0].expand_as(y[:, 0]), rtol=0, atol=1e-3 + step)
        assert all(grad.isfinite().all() for grad in gradients(model).values())
        if way != "copy":  # a channel that starts switched off must be able to come back
            torch.testing.assert_close(model[1].weight.grad[:2], original[1].weight.grad[:2], rtol=0.3, atol=1e-3)


@pytest.mark.parametrize("batchnorm", ["frozen", "live"])
def test_statistics_stay_frozen_in_train_mode(batchnorm):
    x = images()
    model = calibrated(TinyResNet(), x, batchnorm=batchnorm)
    start = model.stem[1].running_mean.clone()
    model(x)
    assert torch.equal(model.stem[1].running_mean, start) == (batchnorm == "frozen")
    bw.freeze(model)
    before, expected = copy.deepcopy(model.state_dict()), model.eval()(2 * x)
    for _ in range(2):
        assert torch.equal(model.train()(2 * x), expected)
    with bw.float_mode(model):
        model(x)
    assert_same_state(model.state_dict(), before)


def test_a_folded_subclass_keeps_its_activation_and_ignores_train_mode():
    model, x = randomize_norms(pair(conv(3), pytest.importorskip("timm").layers.BatchNormAct2d(8))), images()
    folded = bw.fold_batchnorm(model, x)
    before = copy.deepcopy(folded.state_dict())
    torch.testing.assert_close(folded.train()(x), model.eval()(x))
    assert_same_state(folded.state_dict(), before)


def test_fusing_a_prepared_model_is_refused():
    model = calibrated(randomize_norms(nn.Sequential(conv(3), nn.BatchNorm2d(8), conv())), x := images()).eval()
    model[0], model[1] = nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity()
    with pytest.raises(bw.BitwrightError, match="folds it already"):
        model(x)
