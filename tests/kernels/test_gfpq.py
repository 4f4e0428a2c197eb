"""Each back end against HiSilicon's recorded outputs, and against the reference where the vendor has none."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

import bitwright as bw
from bitwright.kernels.backends import forced_backend
from bitwright.kernels.gfpq import GFPQ_SPECS, gfpq_decode, gfpq_encode, gfpq_round, gfpq_z

VECTORS = np.load(Path(__file__).parents[1] / "data" / "vendor_vectors.npz")
CASES = sorted(key[:-2] for key in VECTORS if key.endswith("/x"))
FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]


def bits_of(x):
    return x.cpu().contiguous().view({2: torch.int16, 4: torch.int32, 8: torch.int64}[x.element_size()])


def z_tensor(*values, device="cpu"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def by_reference(function, *args):
    with forced_backend("reference"):
        return function(*(arg.cpu() if isinstance(arg, torch.Tensor) else arg for arg in args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_vendor_vectors_bit_for_bit(backend_device, dtype):
    assert len(CASES) == 81
    for case in CASES:
        mode, bits, _ = case.split("/")
        fmt = bw.GFPQ(int(bits))
        x, y = (torch.from_numpy(VECTORS[f"{case}/{name}"]).to(backend_device, dtype) for name in "xy")
        z = z_tensor(VECTORS[f"{case}/z"].item(), device=backend_device)
        if mode == "init":
            assert fmt.window(x.min(), x.max()) == z, case
            assert torch.equal(bits_of(bw.fake_quantize(x, fmt)), bits_of(y)), case
        assert torch.equal(bits_of(fmt.round(x, z)), bits_of(y)), case
        assert torch.equal(bits_of(fmt.decode(fmt.encode(x, z), z, dtype)), bits_of(y)), case


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_finite_half_value(backend_device, dtype, bits):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    spec = GFPQ_SPECS[bits]
    # The ranges overlap, so every exponent is met, and the stride is odd, so they start all over the octave.
    stride = 1 if backend_device == "cuda" and bits == 8 else spec.top * 3 // 4 | 1
    z = z_tensor(*range(-spec.limit, spec.limit, stride), spec.limit, device=backend_device)
    x = x[x.isfinite()].repeat(len(z), 1).to(backend_device)
    expected = by_reference(gfpq_round, x, z, bits)
    assert torch.equal(bits_of(gfpq_round(x, z, bits)), bits_of(expected))
    codes = gfpq_encode(x, z, bits).cpu()
    assert torch.equal(codes, by_reference(gfpq_encode, x, z, bits))
    assert torch.equal(by_reference(gfpq_decode, codes, z, bits, dtype), expected)


@pytest.mark.parametrize("bits", [8, 16])
def test_float32_around_every_threshold(backend_device, bits):
    spec = GFPQ_SPECS[bits]
    for z in torch.randint(-spec.limit, spec.limit, (4,)).tolist():
        half_exponents = torch.arange(2 * (z - spec.steps - 2), 2 * (z + spec.top + 2), dtype=torch.float64)
        centres = torch.exp2(half_exponents / (2 * spec.steps)).float().view(torch.int32)
        sizes = (centres[:, None] + torch.arange(-2, 3, dtype=torch.int32)).view(torch.float32)
        x, zs = torch.cat([sizes, -sizes]).to(backend_device), z_tensor(z, device=backend_device)
        expected = by_reference(gfpq_round, x, zs, bits)
        assert len(expected.unique()) == 2 * (spec.top + 1)  # every level, and zero
        assert torch.equal(bits_of(gfpq_round(x, zs, bits)), bits_of(expected))


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("dtype", FLOATS)
def test_non_finite_values_pass_and_set_no_range(backend_device, dtype, bits):
    x = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 2.0, -0.5], dtype=dtype, device=backend_device)
    fmt = bw.GFPQ(bits)
    y = bw.fake_quantize(x, fmt).cpu()
    assert y[0].isnan()
    assert y[1:].tolist() == [torch.inf, -torch.inf, 0.0, 2.0, -0.5]
    assert not y[3].signbit()
    spec = GFPQ_SPECS[bits]
    codes = fmt.encode(x, z_tensor(0, device=backend_device))
    assert codes[:4].tolist() == [spec.sign, spec.top, spec.sign + spec.top, spec.sign]


@pytest.mark.parametrize("bits", [8, 16])
def test_z_of_a_maximum_on_or_beside_a_level(backend_device, bits):
    """CUDA's log2 is not exact for powers of two, and a float32 level can lie just under its exact value."""
    spec = GFPQ_SPECS[bits]
    exponents = torch.arange(-20 * spec.steps, 20 * spec.steps)
    exact = torch.exp2(exponents.double() / spec.steps)
    peaks = (exact.float().view(torch.int32) + torch.arange(-1, 2, dtype=torch.int32)[:, None]).view(torch.float32)
    expected = exponents - (peaks < exact).int() - spec.top
    for dtype in (torch.float32, torch.float64):
        assert torch.equal(gfpq_z(peaks.to(backend_device, dtype), bits).cpu(), expected.int())


LAYOUTS = {
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "chunk": lambda x: x.chunk(2, 1)[1],
    "permuted": lambda x: x.permute(3, 0, 2, 1),
    "strided": lambda x: x[..., ::2],
    "expanded": lambda x: x[:1].expand(3, -1, -1, -1),
    "unaligned": lambda x: x.flatten()[1:],
    "scalar": lambda x: x[0, 0, 0, 0],
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_any_strides(backend_device, dtype, layout):
    x = LAYOUTS[layout](torch.randn(3, 6, 5, 7).to(backend_device, dtype))
    before = x.clone()
    y = bw.fake_quantize(x, bw.GFPQ())
    assert torch.equal(y.cpu(), by_reference(bw.fake_quantize, x.contiguous(), bw.GFPQ()))
    assert (y.dtype, y.stride()) == (dtype, before.stride())
    assert torch.equal(x, before)
    assert x.numel() <= 1 or not torch.equal(y, x)


@pytest.mark.parametrize("bits", [8, 16])
def test_threads_share_the_work_without_gaps(bits):
    x, threads = torch.randn(200_003), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fmt, z = bw.GFPQ(bits), z_tensor(-100)
        assert torch.equal(bw.fake_quantize(x, fmt), by_reference(bw.fake_quantize, x, fmt))
        assert torch.equal(fmt.decode(fmt.encode(x, z), z), by_reference(fmt.round, x, z))
    finally:
        torch.set_num_threads(threads)


def test_more_than_2_to_the_31_elements(device):
    if device == "cpu" and "BITWRIGHT_HUGE" not in os.environ:
        pytest.skip("needs 12 GB of memory: set BITWRIGHT_HUGE=1")
    x = torch.zeros(2**31 + 4099, dtype=torch.bfloat16, device=device)
    tail = torch.randn(8000).to(device, torch.bfloat16)
    x[-8000:] = tail
    x[-1] = tail[-1] = 9.0
    fmt = bw.GFPQ()
    expected = bw.fake_quantize(tail, fmt)
    assert torch.equal(bw.fake_quantize(x, fmt)[-8000:], expected)
    z = fmt.window(tail.min(), tail.max())
    assert torch.equal(fmt.decode(fmt.encode(x, z), z, x.dtype)[-8000:], expected)
