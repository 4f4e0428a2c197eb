"""The simulation's codes against real integer kernels."""

import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import nn

import bitwright as bw
from bitwright.int8.session import Session
from tests.models import Net, calibrated, conv

LAYERS = {
    "dense": lambda: conv(16, 24),
    "grouped": lambda: conv(16, 24, groups=4, stride=2),
    "depthwise": lambda: conv(16, 16, groups=16),
    "linear": lambda: nn.Linear(64, 96),
}


def side_by_side(m, maps, rows):
    return m.dense(maps), F.relu(m.grouped(maps)), m.depthwise(maps), m.linear(rows)


@pytest.fixture(
    scope="module", params=[(per, False) for per in ("tensor", "group", "channel")] + [("channel", True)], ids=str
)
def exported(request, tmp_path_factory):
    return export_side_by_side(bw.Int8(*request.param), tmp_path_factory.mktemp("onnx"))


def export_side_by_side(target, folder):
    """Every layer reads the model's input, so one code that differs cannot change others."""
    torch.manual_seed(0)
    layers = {name: make() for name, make in LAYERS.items()}
    for layer in layers.values():  # so that the granularities differ
        layer.weight.data *= torch.logspace(-1, 0, len(layer.weight)).reshape(-1, *[1] * (layer.weight.dim() - 1))
    inputs, path = (torch.randn(8, 16, 16, 16), torch.randn(256, 64)), folder / "model.onnx"
    model = calibrated(Net(side_by_side, **layers), inputs, target=target).eval()
    bw.export_onnx(model, inputs, path, dynamic_batch=False)
    inputs = tuple(1.2 * x for x in inputs)  # so that some values clip
    with torch.no_grad():
        return model, inputs, dict(zip(LAYERS, model(*inputs), strict=True)), path


def stored(path):
    return {each.name: torch.tensor(numpy_helper.to_array(each)) for each in onnx.load(path).graph.initializer}


def assert_same_codes(got, expected, scale, share=1e-3):
    steps = ((got - expected) / scale).round().abs()
    assert (steps.max() <= 1, steps.mean() < share, len(expected.unique()) > 50) == (True, True, True)


def output_rows(model):
    return dict(zip(LAYERS, [row for row in bw.report(model).rows if row.site.endswith("output")], strict=True))


def test_onnxruntime(exported):
    model, inputs, expected, path = exported
    runtime = Session(path)
    assert [runtime.ops[op] for op in ("QLinearConv", "QGemm", "Conv", "Gemm")] == [3, 1, 0, 0]
    for name, got in zip(LAYERS, runtime(inputs), strict=True):
        assert_same_codes(got, expected[name], output_rows(model)[name].scale)


@pytest.mark.parametrize(
    ("options", "integer_layers"),
    [({"symmetric": True}, 4), ({"weight_bits": 4}, 4), ({"activation_bits": 16}, 0)],
    ids=str,
)
def test_other_settings_in_onnxruntime(tmp_path, options, integer_layers):
    model, inputs, expected, path = export_side_by_side(bw.Int8(**options), tmp_path)
    runtime = Session(path)
    assert runtime.layer_counts() == (integer_layers, 4 - integer_layers)
    for name, got in zip(LAYERS, runtime(inputs), strict=True):
        # Float32's own error is a hundredth of a 16-bit step.
        assert_same_codes(got, expected[name], output_rows(model)[name].scale, 1e-3 if integer_layers else 0.03)


def test_the_file_has_the_trained_scales(exported):
    model, _, _, path = exported
    numbers, per = stored(path), bw.report(model).target.split("'")[1]
    activations = {float(each) for name, each in numbers.items() if name.endswith((":in0/scale", ":out/scale"))}
    assert activations == {row.scale for row in bw.report(model).rows}
    weight, scale = numbers["grouped:conv0:weight"], numbers["grouped:conv0:weight/scale"]
    assert (weight.dtype, len(scale.unique())) == (torch.int8, {"tensor": 1, "group": 4, "channel": 24}[per])
    expected = bw.fake_quantize(model.grouped.weight, bw.Int8(per).weight_format, groups=4)
    assert torch.equal(weight * scale.reshape(-1, 1, 1, 1), expected)


def saturates():
    """Whether FBGEMM adds pairs of products in 16 bits on this CPU, as it does without VNNI."""
    x = torch.quantize_per_tensor(torch.full((8, 64), 255.0), 1.0, 0, torch.quint8)
    weight = torch.quantize_per_tensor(torch.full((8, 64), 127.0), 1.0, 0, torch.qint8)
    y = torch.ops.quantized.linear(x, torch.ops.quantized.linear_prepack(weight, None), 64 * 127.0, 0)
    return int(y.int_repr().min()) < 255


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="FBGEMM is only for x86")
@pytest.mark.parametrize("name", LAYERS)
def test_fbgemm(exported, name, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "fbgemm")
    model, inputs, expected, path = exported
    layer, numbers, output = getattr(model, name), stored(path), output_rows(model)[name]
    source = next(row for row in bw.report(model).rows if row.site.startswith(name))
    stem, x, top = (
        f"{name}:{'linear' if name == 'linear' else 'conv'}0",
        inputs[name == "linear"],
        2 ** int(source.format[-1]) - 1,
    )
    if top == 255 and (name == "depthwise" or saturates()):
        # These kernels saturate on 8 bits, so they get the lower half of the codes.
        x = x.clamp(max=(127 - source.zero_point) * source.scale)
        with torch.no_grad():
            expected = {
                name: model(*[x if each.shape == x.shape else each for each in inputs])[list(LAYERS).index(name)]
            }
    codes = torch.quantize_per_tensor(
        x.clamp(max=(top - source.zero_point) * source.scale), source.scale, source.zero_point, torch.quint8
    )
    scales = numbers[f"{stem}:weight/scale"].expand(len(layer.weight))
    weight = torch.quantize_per_channel(layer.weight.detach(), scales, torch.zeros(len(scales)).long(), 0, torch.qint8)
    bias = numbers[f"{stem}:bias"] * numbers[f"{stem}:bias/scale"]
    ops = torch.ops.quantized
    if name == "linear":
        got = ops.linear(codes, ops.linear_prepack(weight, bias), output.scale, output.zero_point)
    else:
        packed = ops.conv2d_prepack(weight, bias, layer.stride, layer.padding, layer.dilation, layer.groups)
        got = (ops.conv2d_relu if name == "grouped" else ops.conv2d)(codes, packed, output.scale, output.zero_point)
    assert got.dtype == torch.quint8
    levels = (got.int_repr().clamp(max=top).float() - output.zero_point) * output.scale
    assert_same_codes(levels, expected[name], output.scale)
