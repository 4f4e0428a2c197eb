"""`NNIE(per="channel")`, and the layers of equalized activations: against the rule, OpenCV and the simulator."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.graph.rescaled import FUNCTIONS, Rescaled
from bitwright.nnie import Simulator
from tests.models import (
    Net,
    assert_same_gradients,
    calibrated,
    conv,
    images,
    loss_of,
    relative_error,
    settle_norms,
    unit,
)
from tests.nnie.agreement import check_export

BY_CHANNEL = bw.NNIE(per="channel")
SCALE, SHIFT = 2.0 ** torch.tensor([0, 7, 3, 1, 0, 5, 2, 0]), torch.tensor([0, 0.5, 2, 0, 3, 0, 0, 1])


@torch.no_grad()
def uneven(layer, octaves=7):
    for x in layer.parameters():
        x.mul_(2 ** -torch.linspace(0, octaves, len(x)).reshape(-1, *[1] * (x.dim() - 1)))
    return layer


AFTER = {
    "nothing": nn.Identity,
    "relu": nn.ReLU,
    "relu6, whose norm is merged": nn.ReLU6,
    "hardsigmoid": nn.Hardsigmoid,
    "silu": nn.SiLU,
    "a norm": lambda: settle_norms(nn.BatchNorm2d(8), torch.randn(2, 8, 4, 4)),
    "groups": lambda: uneven(conv(groups=2)),
    "depthwise": lambda: uneven(conv(groups=8), 3),
    "transposed": lambda: nn.ConvTranspose2d(8, 8, 2, 2),
}


@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize("bits", [8, 16])
def test_the_files_round_as_training_does(after, bits, tmp_path):
    model = nn.Sequential(uneven(conv(3)), AFTER[after](), uneven(conv(kernel=1), 3))
    plain = bw.export_nnie(copy.deepcopy(model), images(), tmp_path / "plain")
    export = check_export(model, (images(),), tmp_path / "own", target=bw.NNIE(bits, "channel"))
    assert (export.outputs, export.cost.hardware_layers) == (plain.outputs, plain.cost.hardware_layers)


def test_each_channel_has_the_levels_under_the_one_nearest_to_its_largest_weight(tmp_path):
    layer, x, fmt = uneven(conv(3, bias=False)), images(), bw.GFPQ()
    exponents = 16 * layer.weight.detach().abs().amax((1, 2, 3)).double().log2()
    weight = fmt.round(layer.weight.detach(), exponents.round().clamp(max=exponents.max().floor()).int() - 127)
    expected = F.conv2d(bw.fake_quantize(x, fmt), weight, padding=1)
    model = calibrated(layer, x, target=BY_CHANNEL)
    assert relative_error(model(x)[:, -1], expected[:, -1]) < 1e-5
    assert relative_error(calibrated(layer, x)(x)[:, -1], expected[:, -1]) > 0.1
    with pytest.warns(bw.BitwrightWarning, match="4 calibration inputs"):
        simulator = Simulator(bw.export_nnie(model, x[:1], tmp_path, calibration=x).cfg)
    assert (next(iter(simulator.run(x).values())) - expected).abs().max() <= 1.01 / 4096
    assert 0 < simulator.chip.network.layers[-1].blobs[0].min() < simulator.chip.network.layers[-1].blobs[0].max() == 1


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("size", [0, 1e-9])
def test_a_dead_channel_keeps_its_bias(fuse, size, device):
    layer, x = conv(3).to(device), images(device=device)
    with torch.no_grad():
        layer.weight[0], layer.bias[0] = size, 0.7
    assert (calibrated(layer, x, target=BY_CHANNEL, fuse=fuse)(x)[:, 0] - 0.7).abs().max() < 1e-4


def test_fused_training_equals_the_reference(device):
    layers = unit(3), uneven(conv(groups=2), 12), Rescaled("silu", SCALE, SHIFT), uneven(conv(groups=8), 3), unit()
    model, x = settle_norms(nn.Sequential(*layers).to(device), images(device=device)), images(device=device)
    twins = [calibrated(model, x, target=BY_CHANNEL, fuse=fuse).train() for fuse in (True, False)]
    for _ in range(2):
        outputs = [each(x) for each in twins]
        for y in outputs:
            loss_of(y).backward()
    assert relative_error(*outputs) < 1e-5
    assert_same_gradients(*twins)


def test_a_checkpoint_of_the_other_kind_is_refused():
    trained, other = (calibrated(conv(3), images(), target=each) for each in (BY_CHANNEL, bw.NNIE()))
    with pytest.raises(bw.BitwrightError, match="per='channel'"):
        other.load_state_dict(trained.state_dict())
    with pytest.raises(bw.BitwrightError, match='"tensor" or "channel"'):
        bw.NNIE(per="group")


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("shift", [None, SHIFT], ids=["scaled", "centred"])
@pytest.mark.parametrize("groups", [1, 8])
def test_an_equalized_activation_has_exact_layers(function, shift, groups, tmp_path):
    layers = {"a": conv(3), "b": conv(groups=groups), "act": Rescaled(function, SCALE, shift), "c": conv(kernel=1)}
    with torch.no_grad():
        layers["b"].weight.mul_(10 * SCALE.sqrt().reshape(-1, 1, 1, 1))
    check_export(Net(lambda m, x: m.c(m.act(m.b(m.a(x)))), **layers), (images(),), tmp_path, target=BY_CHANNEL)
