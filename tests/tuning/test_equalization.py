"""Equalization keeps the float function, whatever lies between the layers, and lowers the error where it can."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.graph.inputs import tensors_in
from bitwright.graph.rescaled import Rescaled
from bitwright.runtime.prepared import runtime_of
from bitwright.tuning.equalization import Estimate, choose_rescaling, rescale, rescale_if_better, survey
from bitwright.tuning.equalization.channels import FIXED, follow_channels
from tests.differential.generator import generate
from tests.models import Net, TinyResNet, assert_same_state, conv, photos, relative_error, settle_norms, unit

TARGETS = {"nnie": bw.NNIE(per="channel"), "int8": bw.Int8()}


class Swish(nn.Module):
    def forward(self, x):
        return x * x.sigmoid()


def scaled_at_random(model, inputs):
    """Give every channel that may have a scale one. Check the outputs, and return how many scales layers read."""
    with torch.no_grad():
        expected = tensors_in(model.eval()(*copy.deepcopy(inputs)))
    runtime, channels = runtime_of(bw.prepare(model, inputs)), follow_channels(model, inputs)
    estimate = Estimate(runtime.plan, runtime.settings.target, channels, {})
    estimate.scales = 2.0 ** torch.randint(1, 4, (channels.count,))
    estimate.scales[FIXED] = 1
    rescale(model, estimate.rescaling(), lambda: None)
    with torch.no_grad():
        torch.testing.assert_close(tensors_in(model(*inputs)), expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    read = (channels.variables[layer.input] for layer in channels.layers if layer.input in channels.variables)
    return len({each for own in read for each in own.tolist()} - {FIXED})


BETWEEN = {  # a function of two layers' results, and how many scales reach the layer after it
    "relu and a pool": (lambda a, b: F.max_pool2d(a.relu(), 2), 8),
    "a sum": (lambda a, b: F.leaky_relu(a - b), 8),
    "a concatenation, split again": (lambda a, b: torch.cat([a, b], 1)[:, 4:12], 8),
    "a sum of halves": (lambda a, b: torch.add(*torch.cat([a, b], 1).chunk(2, 1)), 8),
    "side by side": (lambda a, b: torch.cat([a, b], 3), 8),
    "a shuffle": (lambda a, b: a.view(-1, 2, 4, 16, 16).transpose(1, 2).reshape(-1, 8, 16, 16), 8),
    "a gate": (lambda a, b: a * b.mean((2, 3), keepdim=True).sigmoid(), 8),
    "resizing and padding": (lambda a, b: F.pad(F.interpolate(a, scale_factor=2, mode="bilinear"), (1, 0, 1, 0)), 8),
    "padding with ones": (lambda a, b: F.pad(a, (1, 1), value=1.0), 0),
    "a product": (lambda a, b: a * b, 0),
    "a constant": (lambda a, b: torch.cat([a, b], 1)[:, :8].relu() + 1, 0),
    "a functional silu": (lambda a, b: F.silu(a) + b, 0),
    "a mean of channels": (lambda a, b: a - a.mean(1, keepdim=True), 0),
    "swapped axes": (lambda a, b: F.avg_pool2d(a, 2).transpose(1, 2), 0),
    "a reshape": (lambda a, b: a.reshape(-1, 16, 8, 16).relu().reshape(-1, 8, 16, 16), 0),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_scales_pass_through_what_they_can(name):
    function, count = BETWEEN[name]
    model = Net(lambda m, x: m.c(function(m.a(x), m.b(x))), a=unit(3, activation=nn.Identity), b=conv(3), c=conv())
    assert scaled_at_random(settle_norms(model, photos(4)), (photos(2),)) == count


@pytest.mark.parametrize("activation", [nn.SiLU, nn.Hardswish, nn.ReLU6, Swish])
def test_an_activation_is_known_by_its_values_even_if_layers_share_it(activation):
    shared = activation()
    model = nn.Sequential(nn.Sequential(conv(3), shared), nn.Sequential(conv(groups=8), shared), conv())
    assert scaled_at_random(model, (5 * photos(2),)) == 16
    assert [type(each[1]) for each in model[:2]] == [Rescaled, Rescaled]


def test_outputs_and_tied_weights_stay():
    model = Net(lambda m, x: (y := m.a(x), m.c(m.b(m.b(y).relu()))), a=conv(3), b=conv(), c=conv())
    assert scaled_at_random(model, (photos(2),)) == 0


def test_random_networks_keep_their_function():
    counts = []
    for seed in range(60):
        case = generate(seed).case()
        counts.append(scaled_at_random(case.model(), tuple(case.inputs(1))))
    assert sum(map(bool, counts)) >= 5


def lopsided(activation, groups=1):
    """Half of the channels are tiny, and count as much as the others."""
    model = nn.Sequential(conv(3), activation(), conv(groups=groups), activation(), conv(kernel=1)).eval()
    with torch.no_grad():
        model[0].weight[:4] *= 30
        model[0].weight[4:] /= 10
        model[0].bias[4:] /= 10
        (model[2].weight if groups > 1 else model[2].weight.transpose(0, 1))[:4] /= 300
    return model


def with_means(activation, reader=None):
    """The channels hardly vary, and the next layer takes their means out again."""
    reader = reader or conv(kernel=1)
    model = nn.Sequential(conv(3), activation(), reader, nn.BatchNorm2d(8), nn.ReLU(), conv(8, 64)).eval()
    with torch.no_grad():
        model[0].weight /= 5
        model[0].bias.copy_(torch.linspace(3, 5, 8))
    return settle_norms(model, photos(16))


def edges(groups, **options):
    """Padded filters that give nothing for a constant. They are symmetric, so that rounded weights keep that."""
    layer = nn.Conv2d(8, 8, 3, padding=1, groups=groups, **options)
    with torch.no_grad():
        layer.weight.copy_(layer.weight - layer.weight.flip(2, 3))
    return layer


CASES = {
    "relu": (lambda: lopsided(nn.ReLU), TARGETS),
    "silu": (lambda: lopsided(nn.SiLU), TARGETS),
    "hardswish, depthwise": (lambda: lopsided(nn.Hardswish, 8), TARGETS),
    "silu with means": (lambda: with_means(nn.SiLU), TARGETS),
    "relu with means": (lambda: with_means(nn.ReLU), ["nnie"]),
    "relu6 with means": (lambda: with_means(nn.ReLU6), ["nnie"]),
    "means under padding": (lambda: with_means(nn.Identity, edges(1)), ["nnie"]),
    "means under padding, relu6 and depthwise": (lambda: with_means(nn.ReLU6, edges(8)), ["nnie"]),
    "means under padding, silu and groups": (lambda: with_means(nn.SiLU, edges(2, bias=False)), ["nnie"]),
    "means alone": (lambda: with_means(nn.Identity), ["nnie"]),
}


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name, (_, kinds) in CASES.items() for kind in kinds])
def test_the_error_falls_on_other_images(name, kind, device, monkeypatch):
    monkeypatch.setattr(type(TARGETS[kind]), "max_extra_traffic", 1.0)
    model, x, others = CASES[name][0]().to(device), photos(16).to(device), photos(16).to(device)
    expected, errors = model(others), []

    def prepare():
        bw.calibrate(bw.prepare(model, x[:1], TARGETS[kind]), [x, others])
        errors.append(float((model(others) - expected).detach().std()))

    prepare()
    assert rescale_if_better(model, choose_rescaling(survey(model, [(x,)])), prepare, [(x,)])
    assert not runtime_of(model).observers.has_ranges()
    with bw.float_mode(model):
        assert relative_error(model(others), expected) < 1e-4
    assert errors[1] < errors[0] / 2


@pytest.mark.parametrize(("kind", "groups"), [("nnie", 1), ("nnie", 3), ("int8", 1)])
def test_a_mean_passes_padding_only_with_a_constant_channel(kind, groups, monkeypatch):
    monkeypatch.setattr(type(TARGETS[kind]), "max_extra_traffic", 1.0)
    model, x = nn.Sequential(nn.Conv2d(3, 6, 3, groups=groups), conv(6)).eval(), photos(16)
    model[0].bias.data += 20
    found = choose_rescaling(survey(bw.prepare(model, x, TARGETS[kind]), [(x,)]))
    assert ("0/output_shift" in found, "1/input_constant" in found) == ((kind, groups) == ("nnie", 1),) * 2


def test_a_forward_that_counts_channels_is_left_alone(monkeypatch):
    monkeypatch.setattr(bw.NNIE, "max_extra_traffic", 1.0)

    def forward(m, x):
        y = m.first(x)
        assert y.shape[1] == 8
        return m.rest(y)

    plain, x = with_means(nn.ReLU6, edges(8)), photos(16)
    model = bw.prepare(Net(forward, first=plain[:2], rest=plain[2:]), x[:1])
    found, before = choose_rescaling(survey(model, [(x,)])), copy.deepcopy(model.rest.state_dict())
    assert rescale_if_better(model, found, lambda: bw.prepare(model, x[:1]), [(x,)]) is None
    assert_same_state(model.rest.state_dict(), before)
    assert (plain[0].out_channels, plain[2].groups, model(x).shape[1]) == (8, 8, 64)


def test_new_layers_keep_to_their_budget():
    model, x = with_means(nn.SiLU), photos(16)
    assert "1/shift" not in choose_rescaling(survey(bw.prepare(model, x, TARGETS["nnie"]), [(x,)]))


def test_what_does_not_help_is_undone():
    model, x = bw.prepare(TinyResNet().eval(), photos(1)), photos(8)
    before, harmful = copy.deepcopy(dict(model.named_parameters())), torch.tensor([1.0] * 7 + [4096])
    found = {"blocks.0.first.0/output_scale": harmful, "blocks.0.second.0/input_scale": harmful}
    assert rescale_if_better(model, found, lambda: bw.prepare(model, x[:1]), [(x,)]) is None
    assert_same_state(dict(model.named_parameters()), before)


def test_a_forward_that_relies_on_an_activation_in_place_is_left_alone():
    a, act, b = lopsided(nn.SiLU)[:3]
    act.inplace, x = True, photos(16)
    model = bw.prepare(Net(lambda m, x: m.b((y := m.a(x), m.act(y))[0]), a=a, act=act, b=b), x[:1])
    with pytest.warns(bw.BitwrightWarning, match="would change this model's outputs"):
        rescale_if_better(model, choose_rescaling(survey(model, [(x,)])), lambda: bw.prepare(model, x[:1]), [(x,)])
    assert type(model.act) is nn.SiLU


def test_a_shared_activation_is_replaced_where_it_is_called():
    act = nn.SiLU()
    model = nn.Sequential(nn.Sequential(conv(3), act, conv(8, 12)), nn.Sequential(act, conv(12, 16), act, conv(16)))
    assert scaled_at_random(model, (photos(2),)) == 36
    aliased = Net(lambda m, x: m.body(x), act=act, body=nn.Sequential(conv(3), act, conv()))
    assert (scaled_at_random(aliased, (photos(2),)), aliased.act) == (8, act)


@pytest.mark.parametrize(
    ("padding", "is_padded"), [(1, True), (0, False), ([0, 1], True), ("same", True), ("valid", False)]
)
def test_padding_is_seen_however_it_is_given(padding, is_padded):
    class Own(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight, self.bias, padding=padding)

    x = photos(1)
    assert follow_channels(bw.prepare(Own(3, 8, 3), x), (x,)).layers[0].is_padded == is_padded
