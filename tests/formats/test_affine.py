"""`Affine` against FBGEMM's published examples and torch's own fake quantization."""

import math

import pytest
import torch
import torch.nn.functional as F

import bitwright as bw
from bitwright.kernels.backends import forced_backend


@pytest.mark.parametrize(
    ("bounds", "scale", "zero_point"),
    [
        ((0, 0), 0.1, 0),
        ((1, 3), 3 / 255, 0),
        ((-1, 3), 4 / 255, 64),
        ((-1, 509), 2, 0),
        ((-3, 507), 2, 2),
        ((-3, -1), 3 / 255, 255),
        ((-1e-4, 3e-4), 6.1e-5, 64),
        ((math.nan, math.inf), 0.1, 0),
    ],
)
def test_parameters_are_fbgemms(backend_device, bounds, scale, zero_point):
    fmt = bw.Affine()
    z = fmt.window(*torch.tensor(bounds, dtype=torch.float32, device=backend_device))
    assert (float(fmt.unit(z)), int(fmt.zero_point(z))) == (float(torch.tensor(scale)), zero_point)


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", range(2, 9))
def test_values_and_gradients_are_torchs(backend_device, bits, symmetric):
    fmt, spread = bw.Affine(bits, symmetric=symmetric, per="channel"), torch.logspace(-2, 2, 6)
    x = (torch.randn(6, 5, 3, 3 + bits % 2) * spread[:, None, None, None]).requires_grad_()
    low, high = -spread, 2 * spread
    top = 2 ** (bits - symmetric) - 1
    with forced_backend("reference"):
        z = fmt.window(low, high)
    expected = torch.fake_quantize_per_channel_affine(x, fmt.unit(z), fmt.zero_point(z), 0, -top * symmetric, top)
    given = x.to(backend_device, memory_format=torch.channels_last)
    got = bw.fake_quantize(given, fmt, (low, high))
    assert (torch.equal(got.cpu(), expected), got.stride()) == (True, given.stride())
    grads = [torch.autograd.grad(y.sum(), x)[0] for y in (got, expected)]
    assert (torch.equal(*grads), 0 < grads[0].mean() < 1) == (True, True)
    codes = fmt.encode(given, z.to(backend_device))
    assert (codes.dtype, int(codes.min()) >= -top * symmetric) == (torch.int8 if symmetric else torch.uint8, True)
    assert torch.equal(fmt.decode(codes, z.to(backend_device)), got)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_ties_go_to_even_and_special_values_pass(backend_device, dtype):
    x = torch.tensor(
        [-1.5, -0.5, 0.5, 1.5, 2.5, 600, math.inf, -math.inf, math.nan], dtype=dtype, device=backend_device
    )
    expected = torch.tensor([-2, 0, 0, 2, 2, 252, math.inf, -math.inf, math.nan], dtype=dtype)
    torch.testing.assert_close(bw.fake_quantize(x, bw.Affine(), (-3, 252)).cpu(), expected, equal_nan=True)
    assert bw.fake_quantize(x[:0], bw.Affine()).shape == (0,)


@pytest.mark.parametrize("per", ["tensor", "group", "channel"])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_each_scale_covers_its_own_outputs(device, axes, transposed, per):
    """The convolution itself says which weights make which output."""
    weight = torch.randn(6, 2, *[2] * axes, device=device).mul(3).exp().requires_grad_()
    convolve = getattr(F, f"conv{'_transpose' * transposed}{axes}d")
    y = convolve(weight.new_ones(1, 6, *[2] * axes), weight, groups=3).movedim(1, 0).flatten(1).sum(1)
    got = bw.fake_quantize(weight, bw.Affine(4, symmetric=True, per=per), groups=3, transposed=transposed)
    for outputs in y.split({"tensor": 6, "group": 2, "channel": 1}[per]):
        own = torch.autograd.grad(outputs.sum(), weight, retain_graph=True)[0] != 0
        step = weight[own].max() / 7
        torch.testing.assert_close(got[own], (weight[own] / step).round() * step)


def test_large_tensors_are_shared_among_threads(device):
    x, fmt = torch.randn(333, 1001, device=device), bw.Affine(per="channel")
    with forced_backend("reference"):
        expected = bw.fake_quantize(x, fmt)
    assert torch.equal(bw.fake_quantize(x, fmt), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bw.Affine(9), "from 2 to 8"),
        (lambda x: bw.Int8("layer"), '"channel"'),
        (lambda x: bw.fake_quantize(x, bw.Affine), "number format"),
        (lambda x: bw.fake_quantize(x, bw.Affine(per="group"), groups=2), "groups=2"),
        (lambda x: bw.fake_quantize(x, bw.Affine(per="channel"), (x[:2], x[:2])), "has 3 here"),
        (lambda x: bw.Affine().round(x, x), "window"),
        (lambda x: bw.Affine().decode(x, torch.ones(4)), "encode"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(bw.BitwrightError, match=message):
        call(torch.ones(3))
