"""The rules that compiled files show, each against the rule written out, in the simulator and in training."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.nnie import Preprocess, Simulator
from bitwright.nnie.chip import Chip
from bitwright.nnie.config import read_config
from bitwright.nnie.fixed_point import in_two_steps, truncated
from bitwright.nnie.layers import Layer, Network
from bitwright.runtime.prepared import runtime_of
from tests.models import Net, calibrated, conv, images, photos, randomize_norms, relative_error
from tests.nnie.agreement import check_export

GEOMETRY = {"kernel": (3, 3), "stride": (1, 1), "pad": (0, 0), "dilation": (1, 1), "num_output": 4}


def rounded(x, bits=8):
    return bw.fake_quantize(x, bw.GFPQ(bits))


def on_chip(x, *layers, mode=0):
    """Run layers one after another. All but the first two are in place."""
    for number, layer in enumerate(layers):
        layer.name, layer.bottoms, layer.tops = str(number), [str(min(number, 2))], [str(min(number + 1, 2))]
    chip = Chip(Network("", {"0": (1, *x.shape[1:])}, list(layers)), mode)
    chip.calibrate([[x]])
    return next(iter(chip.run([x], quantized=True).values()))


def assert_equal_words(got, expected):
    assert (got - truncated(expected)).abs().max() <= 1 / 4096


def norm(factor, shift):
    return Layer("BatchNorm", {"eps": 0.0}, [-shift / factor, factor**-2, torch.ones(1)])


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("kind", ["Convolution", "Deconvolution", "DepthwiseConv"])
def test_each_group_has_its_own_z_but_a_depthwise_layer_has_one(kind, bits):
    x, weight = torch.randn(2, 4, 6, 6), torch.randn(4, 1, 3, 3) * torch.tensor([9, 1, 0.1, 0.003]).reshape(4, 1, 1, 1)
    parts = [weight] if kind == "DepthwiseConv" else weight.split(1)
    run = F.conv_transpose2d if kind == "Deconvolution" else F.conv2d
    expected = run(rounded(x, bits), torch.cat([rounded(each, bits) for each in parts]), groups=4)
    assert_equal_words(on_chip(x, Layer(kind, GEOMETRY | {"group": 4}, [weight]), mode=bits // 16), expected)


def test_a_norm_after_a_convolution_acts_on_the_sum_of_raw_weights():
    x, weight, factor, shift = (
        torch.randn(2, 3, 6, 6),
        torch.randn(4, 3, 3, 3),
        torch.tensor([1, 0.3, 0.0377, 1e-3]),
        torch.randn(4),
    )
    layers = (
        Layer("Convolution", GEOMETRY | {"group": 1}, [weight]),
        norm(factor, shift),
        Layer("Scale", {}, [-torch.ones(4)]),
    )
    expected = -(
        F.conv2d(rounded(x), rounded(weight)) * factor[:, None, None] + (shift[:, None, None] * 4096).round() / 4096
    )
    assert_equal_words(on_chip(x, *layers), expected)


def test_standalone_layers_read_linear_values_and_truncate_their_numbers():
    x = 100 * torch.randn(2, 1, 6, 6)
    layers = Layer("ReLU", {"negative_slope": 0.5}), norm(torch.tensor([0.0377]), torch.tensor([-0.3]))
    got = on_chip(x, *layers, Layer("Scale", {}, [torch.tensor([0.7])]), Layer("PReLU", {}, [torch.tensor([0.25])]))
    assert_equal_words(got, F.leaky_relu((F.leaky_relu(x, 0.5) * 154 / 4096 - 1228 / 4096) * 2867 / 4096, 0.25))


def test_the_two_steps_of_an_exported_norm_lose_almost_nothing_to_truncation():
    scale = torch.cat([torch.randn(500), torch.tensor([0, 1, -1, 0.0377, 300, 1 / 6, 1e-30])]).double()
    shift = torch.randn_like(scale) * (torch.arange(len(scale)) % 5)
    a, p, b, q = in_two_steps(scale, shift)
    torch.testing.assert_close((a * b, p * b + q), (scale, shift))
    a, p, b, q = (truncated(each.float()).double() for each in (a, p, b, q))
    assert ((a * b - scale).abs() <= 1e-6 + 1e-5 * scale.abs()).all()
    assert (p * b + q - shift).abs().median() < 1e-6


@pytest.mark.parametrize("fuse", [True, False])
def test_a_bias_saturates_in_training_and_in_the_files(fuse, device, tmp_path):
    layer, x = conv(3, 2), images(20)
    layer.weight.data *= 1e-6
    layer.bias.data = torch.tensor([50.0, -50.0])
    limit = 2**31 * float(rounded(layer.weight.data).abs().max() * rounded(x).abs().max()) * 2 ** (-254 / 16)
    model = calibrated(layer.to(device), x.to(device), fuse=fuse)
    with pytest.warns(bw.BitwrightWarning, match="32 bits cannot hold the bias of"):
        export = bw.export_nnie(model, x[:1].to(device), tmp_path, calibration=x)
    for y in (model(x.to(device)).cpu(), *Simulator(export.cfg).run(x).values()):
        torch.testing.assert_close(y.mean((0, 2, 3)), torch.tensor([limit, -limit]), rtol=0, atol=3e-4)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_fused_kernels_give_each_group_its_own_z(layout, backend_device):
    model = randomize_norms(nn.Sequential(conv(4, 8, groups=4), nn.BatchNorm2d(8), conv(groups=8), conv(groups=2)))
    for layer in (model[0], *model[2:]):
        layer.weight.data *= torch.logspace(0, -3, 8).reshape(8, 1, 1, 1)
    model, x = model.to(backend_device, memory_format=layout), torch.randn(2, 4, 8, 8).to(backend_device)
    fused, reference = (calibrated(model, x, fuse=fuse).eval() for fuse in (True, False))
    assert [site.weights.format.per for site in runtime_of(fused).plan.schedule.batched] == ["group", "tensor", "group"]
    torch.testing.assert_close(fused(x), reference(x), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("target", [bw.NNIE(), bw.NNIE(16)])
def test_gptq_leaves_each_group_on_its_own_levels(target):
    exact = nn.Sequential(conv(3, 8), nn.ReLU(), conv(8, 8, groups=2))
    exact[2].weight.data[4:] *= 1e-3
    model = bw.prepare(copy.deepcopy(exact), photos(1), target)
    run = bw.extend.TuningRun(model, photos(40), 1, False, None)
    with torch.no_grad():
        bw.extend.STAGES[0](run)
    for weight, before in zip(model[2].weight.chunk(2), exact[2].weight.chunk(2), strict=True):
        assert relative_error(rounded(weight, target.bits), weight) < 0.4 * relative_error(
            rounded(before, target.bits), before
        )


@pytest.mark.parametrize(
    "layer", [conv(16, 16, 1, groups=4), conv(16, 32, groups=16), nn.ConvTranspose2d(16, 8, 2, groups=2)]
)
def test_a_grouped_layer_is_tuned_and_reported(layer):
    model = bw.prepare(nn.Sequential(conv(3, 16), copy.deepcopy(layer)), photos(1))
    model[1].weight.data[:4] *= 0.01
    bw.finetune(model, photos(24), steps=2, progress=False)
    assert [each.clipped for each in bw.report(model, photos(4)).histograms if each.kind == "weight"] == [0, 0]


def focus(m, x):
    return m.a(torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1))


@pytest.mark.parametrize("step", [Preprocess(), Preprocess(0.45, 0.225), Preprocess(scale=1e-5)])
@pytest.mark.parametrize("build", [lambda: nn.Sequential(conv(3)), lambda: Net(focus, a=conv(12))])
def test_data_scale_is_whole_and_the_weights_take_the_rest(build, step, tmp_path):
    x = step(torch.randint(256, (2, 3, 16, 16)))
    export = bw.export_nnie(build(), x, tmp_path, preprocess=step)
    scale = read_config(export.cfg).inputs[0].data_scale
    assert (scale * 4096 % 1, "BatchNorm" in export.cfg.with_suffix(".prototxt").read_text()) == (0, False)
    check_export(build(), (x,), tmp_path, preprocess=step, host=lambda x: x * (scale * step.std[0] / step.scale))


def test_another_data_scale_runs_as_whole_4096ths(tmp_path):
    cfg = bw.export_nnie(conv(3), images(), tmp_path, preprocess=Preprocess()).cfg
    cfg.write_text(cfg.read_text().replace("0.00390625", str(1 / 255)))
    with pytest.warns(bw.BitwrightWarning, match="16/4096, which is -0.39% off"):
        simulator = Simulator(cfg)
    white = torch.full((1, 3, 16, 16), 255)
    assert [float(simulator.from_pixels(white, quantized=x).max()) for x in (True, False)] == [255 / 256, 1]


CONCATS = {  # and how many of its inputs are rounded
    "read as codes": (lambda m, x: m.c(torch.cat([m.a(x), 9 * m.b(x)], 1)), 2),
    "read by a norm": (lambda m, x: m.c(m.norm(torch.cat([m.a(x), m.b(x)], 1))), 0),
    "read both ways": (lambda m, x: m.c(y := torch.cat([m.a(x), m.b(x)], 1)) + m.d(m.norm(y)), 0),
    "of a tensor with another reader": (lambda m, x: m.c(m.norm(torch.cat([y := m.a(x), m.e(y)], 1))), 1),
    "of one tensor twice": (lambda m, x: torch.cat([y := m.a(x), y], 1), 2),
    "of one that is reshaped for each": (lambda m, x: torch.cat([y := m.a(x).flatten(2).relu(), y], 2), 0),
}


def test_a_concats_range_does_not_reach_the_other_readers_of_its_input(tmp_path):
    def forward(m, x):
        small, large = m.a(x).mean((2, 3)), 200 * m.b(x).mean((2, 3))
        return m.f(small), m.g(torch.cat([small, large], 1))

    model, x = Net(forward, a=conv(3), b=conv(3), f=nn.Linear(8, 4, bias=False), g=nn.Linear(16, 4)), images()
    assert relative_error(calibrated(model, x)(x)[0], model(x)[0]) < 0.03


def test_a_concat_with_readers_of_two_widths_is_not_rounded():
    def forward(m, x):
        return m.c(y := torch.cat([m.a(x), m.b(x)], 1)), m.d(y)

    model = Net(forward, a=conv(3), b=conv(3), c=conv(16), d=conv(16))
    rows = bw.report(bw.prepare(model, images(), overrides={"d": bw.NNIE(16)})).rows
    assert [row.site for row in rows] == [f"{name}: conv" for name in "abcd"]


@pytest.mark.parametrize("name", CONCATS)
def test_what_a_concat_rounds(name, tmp_path):
    forward, count = CONCATS[name]
    model = Net(forward, a=conv(3), b=conv(3), c=conv(16), d=conv(16), e=conv(), norm=nn.BatchNorm2d(16))
    check_export(randomize_norms(model), (images(),), tmp_path)
    rows = [row for row in bw.report(model).rows if ": cat" in row.site]
    assert (len(rows), len({row.z for row in rows})) == (count, min(count, 1))
