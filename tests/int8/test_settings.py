"""Symmetric, 4-bit and 16-bit settings: their levels, and the fused path."""

import pytest
import torch

import bitwright as bw
from bitwright.runtime.prepared import runtime_of
from tests.models import TinyResNet, images, randomize_norms
from tests.qat import test_fused

SETTINGS = {
    "symmetric": bw.Int8(symmetric=True),
    "4-bit": bw.Int8(weight_bits=4),
    "16-bit": bw.Int8(activation_bits=16),
}


@pytest.mark.parametrize("name", ["resnet", "relu6", "silu", "gated"])
@pytest.mark.parametrize("setting", ["symmetric", "4-bit"])
def test_fused_equals_reference(device, setting, name):
    model = randomize_norms(test_fused.MODELS[name]()).to(device)
    test_fused.step_both(model, images(3, 12, device), target=SETTINGS[setting])


def test_all_settings_in_one_model(backend_device):
    overrides = {"stem": bw.Int8(), "blocks.0": SETTINGS["16-bit"], "fc": bw.Int8(symmetric=True)}
    overrides["blocks.1.first"] = bw.Int8(weight_bits=7)
    model, x = TinyResNet().to(backend_device), images(3, 12, backend_device)
    test_fused.step_both(model, x, target=SETTINGS["4-bit"], overrides=overrides)
    batched = runtime_of(bw.prepare(model, x, SETTINGS["4-bit"], overrides=overrides)).plan.schedule.batched
    assert {site.weights.format.bits for site in batched} == {4, 7, 8}


@pytest.mark.parametrize(
    ("fmt", "low", "high", "dtype"),
    [
        (bw.Int8(symmetric=True).activation_format, -128, 127, torch.int8),
        (bw.Affine(4, symmetric=True), -7, 7, torch.int8),
        (bw.Affine(16), 0, 65535, torch.uint16),
        (bw.Int8(symmetric=True, activation_bits=16).activation_format, -32768, 32767, torch.int16),
    ],
    ids=str,
)
def test_levels_are_torchs(backend_device, fmt, low, high, dtype):
    x = torch.randn(4000).to(backend_device) / 100
    z = fmt.window(x.new_tensor(-0.01), x.new_tensor(0.015))
    scale, zero = float(fmt.unit(z)), int(fmt.zero_point(z))
    assert scale == pytest.approx(0.015 / high if fmt.symmetric else 0.025 / high)
    expected, codes = torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high), fmt.encode(x, z)
    torch.testing.assert_close([fmt.round(x, z), fmt.decode(codes, z)], [expected] * 2, rtol=0, atol=scale / 100)
    assert (codes.dtype, codes.float().min(), codes.float().max()) == (dtype, low, high)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_bits": 3}, "from 4 to 8"),
        ({"activation_bits": 12}, "8 or 16"),
        ({"symmetric": "yes"}, "True or False"),
        ({"engine": "tflite"}, "onnxruntime, openvino, rknn, qnn, tensorrt"),
        ({"engine": "tensorrt", "weight_bits": 4}, "TensorRT takes no file with 4-bit"),
        ({"engine": "rknn", "activation_bits": 16}, "no file with 16-bit"),
        ({"engine": "qnn", "reduce_range": True}, "reduce_range is for"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(bw.BitwrightError, match=message):
        bw.Int8(**options)
