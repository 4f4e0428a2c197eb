import pytest
import torch

import bitwright as bw


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("seed", range(5))
def test_properties(bits, seed):
    torch.manual_seed(seed)
    fmt, x = bw.GFPQ(bits), (torch.randn(5000) * 10 ** torch.empty(()).uniform_(-4, 4)).sort().values
    bounds, steps = (x.min(), x.max()), 16 if bits == 8 else 128
    y = bw.fake_quantize(x, fmt, bounds)
    assert torch.equal(y, bw.fake_quantize(x, fmt))
    assert torch.equal(y, bw.fake_quantize(y, fmt, bounds))
    assert torch.equal(y * 4, bw.fake_quantize(x * 4, fmt))
    assert (y.diff() >= 0).all()
    inside = (x.abs() > x.abs().max() / 200) & (x.abs() < y.abs().max())
    assert ((y / x)[inside].log2().abs() <= 0.5 / steps + 1e-6).all()


def test_the_gradient_passes_straight_through(device):
    x = torch.tensor([-9.0, 1e-6, 0.3], device=device, requires_grad=True)
    y = bw.fake_quantize(x, bw.GFPQ(), (-1, 1))
    y.mul_(torch.tensor([1.0, 2.0, 3.0], device=device)).sum().backward()
    assert x.grad.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: bw.GFPQ(4), "bits=8"),
        (lambda x: bw.fake_quantize(x.long(), bw.GFPQ()), "int64"),
        (lambda x: bw.fake_quantize(x, 8), "number format"),
        (lambda x: bw.fake_quantize(x, bw.GFPQ(), (1, -1)), "low <= high"),
        (lambda x: bw.fake_quantize(x, bw.GFPQ(), (x, x)), "one range a tensor"),
        (lambda x: bw.GFPQ().round(x, torch.zeros(2, dtype=torch.int32)), "equal rows"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(bw.BitwrightError, match=message):
        call(torch.ones(3))
