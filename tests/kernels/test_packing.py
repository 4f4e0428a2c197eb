import math

import pytest
import torch

from bitwright.kernels.backends import forced_backend
from bitwright.kernels.packing import (
    CURVE_BINS,
    GROUP,
    Scheme,
    channel_scales,
    group_count,
    pack,
    row_scales,
    unpack_into,
)


def round_trip(x, scheme, mask=None, first=0):
    planes = (
        group_count(len(x)) * scheme.bits if scheme.widths is None else int(scheme.widths.sum()) * scheme.row_groups
    )
    codes, bounds = pack(x, scheme, planes)
    out = torch.empty_like(x[first * GROUP :])
    unpack_into(out, first, codes, bounds, mask, scheme)
    return out


def on(device, scheme):
    return Scheme(*[each.to(device) if isinstance(each, torch.Tensor) else each for each in scheme])


def standardized(channels, inner):
    return Scheme(2, 5, centres=torch.randn(channels), factors=torch.rand(channels) + 0.5, inner=inner)


def by_row(rows):
    return {"row_centres": torch.randn(rows), "row_factors": torch.rand(rows) + 1}


SCHEMES = {
    **{f"{bits} bits": lambda bits=bits: Scheme(bits, 2**31 - 1 - bits) for bits in range(1, 9)},
    "rows": lambda: Scheme(0, 3, torch.tensor([8, 1, 5], dtype=torch.int32), torch.tensor([0, 8, 9]), 7),
    "across channels": lambda: standardized(24, 1),
    "along channels": lambda: standardized(5, 49),
    "whole runs of channels": lambda: standardized(5, 24),
    "odd channels": lambda: standardized(3, 2),
    "tokens and channels": lambda: standardized(24, 1)._replace(**by_row(5040 // 24)),
    "tokens and odd channels": lambda: standardized(15, 1)._replace(**by_row(5040 // 15)),
    "curve": lambda: Scheme(3, 9, levels=torch.randn(8), curve=torch.rand(CURVE_BINS) * 7),
    "mask": lambda: Scheme(1, levels=torch.tensor([0.0, 2.0]), passes=(0.0, math.nan)),
}


@pytest.mark.parametrize("name", SCHEMES)
def test_back_ends_agree(backend_device, name):
    dtypes = [torch.float32, torch.bfloat16, torch.float16] if name in ("2 bits", "mask") else [torch.float32]
    for dtype, count in zip(dtypes, [5003 if "channels" not in name else 5040, 4096, 2560], strict=False):
        x, scheme = (torch.randn(count) * 3).to(dtype), SCHEMES[name]()
        with forced_backend("reference"):
            expected = round_trip(x, scheme)
        assert (expected != x).float().mean() > 0.5
        for first in (0, 9):
            got = round_trip(x.to(backend_device), on(backend_device, scheme), first=first).cpu()
            # A fused multiply-add can tip a value that lies on a threshold.
            assert (~got.isclose(expected[first * GROUP :], rtol=0, atol=4e-6)).sum() <= 2


@pytest.mark.parametrize("bits", [1, 2, 8])
def test_the_error_is_unbiased_uniform_and_independent(device, bits):
    x = (torch.randn(GROUP) * 0.01 + 3).to(device)  # so narrow that rounding the bounds inward would show
    errors = (round_trip(x.repeat(4000), Scheme(bits, 1)).view(-1, GROUP) - x).double()
    low, high = pack(x, Scheme(bits), bits)[1][0].double()
    step = float(high - low) / (2**bits - 1)
    assert (low <= x.min(), x.max() <= high, errors.abs().max() <= 0.502 * step) == (True, True, True)
    assert errors.mean(0).abs().max() < 4.5 * step / math.sqrt(12 * 4000)
    assert float(errors.var()) == pytest.approx(step**2 / 12, rel=0.02)
    assert (errors.T.corrcoef() - torch.eye(GROUP, device=device)).abs().max() < 0.09


def test_special_groups_and_masked_zeros(backend_device):
    x = torch.randn(5, GROUP).relu()
    x[0], x[1], x[2, 7], x[3, 9] = 0, 1.5, math.nan, math.inf
    x = x.flatten().to(backend_device)
    mask, _ = pack(x, on(backend_device, SCHEMES["mask"]()), 5)
    out = round_trip(x, Scheme(2), mask)
    assert torch.equal(out[: 2 * GROUP], x[: 2 * GROUP])
    assert torch.equal(out == 0, x == 0)
    assert out.isfinite().view(5, -1).all(1).tolist() == [True, True, False, False, True]


@pytest.mark.parametrize("shape", [(50, 24), (5000, 19)])
def test_channel_scales(backend_device, shape):
    x = (torch.rand(shape) + 3) * torch.linspace(1, 4, shape[1])
    centres, factors = (each.cpu() for each in channel_scales(x.to(backend_device), shape[1]))
    low, high = ((x - centres) * factors).aminmax(dim=0)
    assert (low.abs().max() < 0.01, high.min() > 0.75, high.max() < 1) == (True, True, True)
    with forced_backend("reference"):
        torch.testing.assert_close((centres, factors), channel_scales(x, shape[1]))


@pytest.mark.parametrize("shape", [(70, 24), (4200, 19), (9, 1300)])
def test_rows_are_standardized_before_the_channels_are_measured(backend_device, shape):
    x = (torch.randn(shape) + 100) * torch.logspace(-2, 3, shape[0])[:, None]
    x[3] = 0
    rows = row_scales(x.to(backend_device), shape[1])
    standardized = (x - rows[0].cpu()[:, None]) * rows[1].cpu()[:, None]
    torch.testing.assert_close(standardized, torch.layer_norm(x, shape[1:], eps=1e-30), rtol=0, atol=1e-3)
    got = [each.cpu() for each in channel_scales(x.to(backend_device), shape[1], rows)]
    with forced_backend("reference"):
        torch.testing.assert_close(got, list(channel_scales(standardized, shape[1])))
