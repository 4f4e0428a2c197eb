"""Any constant scale and shift of each channel folds, whatever it is called."""

import copy

import pytest
import timm.layers
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitwright as bw
from bitwright.runtime.prepared import runtime_of
from tests.models import (
    NOISE,
    Net,
    assert_same_gradients,
    calibrated,
    conv,
    gradients,
    images,
    loss_of,
    randomize_norms,
    relative_error,
    settle_norms,
)


class Statistics(nn.Module):
    def __init__(self, count):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(count))
        self.eps = 1e-5


class Functional(Statistics):
    """As in Detectron2, which spells it out only where a gradient must pass."""

    def forward(self, x):
        if not x.requires_grad:
            return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, False, 0.0, self.eps)
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        return x * scale.view(1, -1, 1, 1) + (self.bias - self.running_mean * scale).view(1, -1, 1, 1)


class Textbook(Statistics):
    def forward(self, x):
        x = (x - self.running_mean[:, None, None]) / torch.sqrt(self.running_var[:, None, None] + self.eps)
        return self.bias[:, None, None] + self.weight[:, None, None] * x


class InPlace(Statistics):
    def forward(self, x):
        x.sub_(self.running_mean.view(-1, 1, 1))
        x.mul_(self.weight.view(-1, 1, 1))
        return x


class Learned(nn.Module):
    def __init__(self, count):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(1, count, 1, 1)), nn.Parameter(torch.ones(1, count, 1, 1))

    def forward(self, x):
        return self.bias - x * self.weight


NORMS = [torchvision.ops.FrozenBatchNorm2d, timm.layers.FrozenBatchNormAct2d, Functional, Textbook, InPlace, Learned]
AROUND = {
    "after a BatchNorm": lambda count: nn.Sequential(nn.BatchNorm2d(count), Learned(count)),
    "before a BatchNorm": lambda count: nn.Sequential(Learned(count), nn.BatchNorm2d(count)),
}


@torch.no_grad()
def network(norm):
    model = nn.Sequential(conv(3), norm(8), nn.ReLU(), conv(bias=False), norm(8))
    for name, x in (*model[1].state_dict().items(), *model[4].state_dict().items()):
        if x.is_floating_point():
            x.uniform_(*((0.3, 2.0) if name.endswith(("weight", "var")) else (-0.5, 0.5)))
    return model.eval()


@pytest.mark.parametrize("norm", [*NORMS, *AROUND.values()])
def test_it_rounds_as_a_layer_with_the_folded_weights_does(norm, target, device):
    original, x = network(norm).to(device), images(device=device)
    fused, unfused = (calibrated(original, x, fuse=fuse).train() for fuse in (True, False))
    assert len([site for site in runtime_of(fused).plan.sites if site.inputs]) == 2
    for _ in range(2):
        outputs = [model(x) for model in (original, fused, unfused)]
        for y in outputs:
            loss_of(y).backward()
        assert NOISE < relative_error(outputs[1], outputs[0]) < 0.04
        assert torch.equal(outputs[1], outputs[2])
    assert_same_gradients(fused, unfused)
    assert max(relative_error(gradients(fused)[name], grad) for name, grad in gradients(original).items()) < 0.3


@pytest.mark.parametrize("norm", NORMS)
def test_the_files_and_the_folded_copy_have_no_layer_for_it(norm, tmp_path):
    original, x = network(norm), images()
    assert bw.export_nnie(calibrated(original, x), x, tmp_path).float_error < 1e-5
    types = [line.split('"')[1] for line in (tmp_path / "model.prototxt").read_text().splitlines() if "type:" in line]
    assert [each for each in types if each not in ("Input", "ReLU")] == ["Convolution"] * 2
    if norm is not timm.layers.FrozenBatchNormAct2d:  # which holds an activation too
        folded = bw.fold_batchnorm(original, x)
        assert [type(folded[index]) for index in (1, 4)] == [nn.Identity] * 2
        assert relative_error(folded(x), original(x)) < 1e-5


def test_the_int8_file_runs_it_inside_the_convolution(tmp_path):
    model = calibrated(network(Textbook), x := images(), target=bw.Int8())
    export = bw.export_onnx(model, x, tmp_path / "model.onnx")
    assert export.integer_layers == 2
    assert export.error < 0.005


def test_it_survives_checkpointing_compiling_and_live_statistics(target):
    inner, x = network(AROUND["after a BatchNorm"]), images()
    plain = calibrated(Net(lambda m, x: m.inner(x), inner=inner), x).train()
    checkpointed = calibrated(Net(lambda m, x: checkpoint(m.inner, x, use_reentrant=False), inner=inner), x).train()
    for model in (plain, checkpointed):
        loss_of(model(x)).backward()
    assert_same_gradients(checkpointed, plain)
    assert torch.equal(torch.compile(plain.eval(), backend="eager", fullgraph=True)(x), plain(x))
    live = calibrated(settle_norms(inner, x), x, batchnorm="live").train()
    assert NOISE < relative_error(live(x), copy.deepcopy(inner).train()(x)) < 0.05


def test_a_constant_that_changes_behind_the_plan_is_refused():
    model = calibrated(network(torchvision.ops.FrozenBatchNorm2d), x := images())
    model[1].eps = 0.5
    with pytest.raises(bw.BitwrightError, match="constant of 1: mul"):
        model(x)


def test_decoding_that_only_eval_mode_runs_is_not_folded():
    def forward(m, x):
        return m.a(x) if m.training else m.a(x) * m.anchors

    original = randomize_norms(Net(forward, a=conv(3), anchors=nn.Parameter(torch.arange(1.0, 9).view(8, 1, 1))))
    model = calibrated(original, x := images())
    assert relative_error(model.train()(x), original.train()(x)) < 0.03


class Scheduled(Learned):
    alpha = 1.0

    def forward(self, x):
        return x * (self.weight * self.alpha)


class ByHand(Statistics):
    def forward(self, x):
        mean = x.mean((0, 2, 3)) if self.training else self.running_mean
        return x - mean.view(-1, 1, 1)


@pytest.mark.parametrize("norm", [Scheduled, ByHand])
def test_what_may_differ_in_training_is_not_folded(norm):
    original = network(norm).train()
    model = calibrated(original, x := images())
    model[1].alpha = original[1].alpha = 0.5
    assert NOISE < relative_error(model(x), original(x)) < 0.05


def test_a_constant_that_is_computed_without_gradients_gets_none():
    class Held(Learned):
        def forward(self, x):
            with torch.no_grad():
                scale = self.weight.abs()
            return x * scale + self.bias

    model = calibrated(network(Held), x := images())
    loss_of(model(x)).backward()
    assert (model[1].weight.grad, model[1].bias.grad.any()) == (None, True)
