import math

import pytest
import torch

from bitwright.kernels.backends import forced_backend
from bitwright.kernels.bundles import UNSCALED, Scales, layout_for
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

ROWS, WIDTH = 70, 72
KINDS = ["plain", "channels", "rows", "rows and channels", "given runs", "given rows and channels", "widths", "curve"]


def case(kind, device, seed):
    """Return a tensor, the arguments of its layout, and a scheme that holds the same scales in tensors of its own."""
    x = torch.randn(ROWS, WIDTH, device=device) * torch.rand(ROWS, 1, device=device) * torch.arange(WIDTH).to(device)
    scheme, scales, planes, tables = Scheme(3, seed), UNSCALED, None, {}
    given = torch.randn(ROWS, 1, device=device), torch.rand(ROWS, 1, device=device) + 1
    rows = tuple(each.flatten() for each in given) if "given" in kind else row_scales(x, WIDTH)
    if kind == "widths":
        widths = torch.tensor([8, 1, 5, 2], dtype=torch.int32, device=device)[torch.randperm(4)]
        scheme, planes = scheme._replace(widths=widths, starts=widths.cumsum(0) - widths, row_groups=5), 16 * 5
    elif kind == "curve":
        scheme = scheme._replace(levels=torch.randn(8, device=device), curve=torch.rand(CURVE_BINS, device=device) * 7)
    elif kind == "channels":
        scales, tables = Scales(0, WIDTH), dict(zip(("centres", "factors"), channel_scales(x, WIDTH), strict=True))
    elif "channels" in kind:
        scales, found = Scales(WIDTH, WIDTH), (*channel_scales(x, WIDTH, rows), *rows)
        tables = dict(zip(("centres", "factors", "row_centres", "row_factors"), found, strict=True))
    elif kind != "plain":
        scales, tables = Scales(WIDTH), {"centres": rows[0], "factors": rows[1], "inner": WIDTH}
    if "given" in kind:
        scales = scales._replace(centres=given[0], factors=given[1])
    return x, (scheme, scales, planes), scheme._replace(**tables)


def in_separate_tensors(x, scheme, planes, mask, dtype):
    codes, bounds = pack(x.flatten(), scheme, planes or group_count(x.numel()) * scheme.bits)
    unpack_into(out := x.new_empty(x.numel(), dtype=dtype), 0, codes, bounds, mask, scheme)
    return out


@pytest.mark.parametrize("kind", KINDS)
def test_one_buffer_restores_what_separate_tensors_do(backend_device, kind):
    """On a GPU, all but the first of each kind repeat recorded launches."""
    for seed in range(8 if backend_device == "cuda" else 2):
        x, (scheme, scales, planes), full = case(kind, backend_device, seed)
        if seed == 5:  # at an address that the recorded kernels were not compiled for
            x = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
        masking = Scheme(1, levels=x.new_ones(2), passes=(0.0, math.nan))
        mask = layout_for(x, masking, UNSCALED).pack(x, masking, UNSCALED) if seed % 4 == 1 else None
        layout, dtype = layout_for(x, scheme, scales, planes), torch.bfloat16 if seed % 4 == 3 else torch.float32
        data, expected = layout.pack(x, scheme, scales), in_separate_tensors(x, full, planes, mask, dtype)
        for first in (0, 3):
            layout.unpack_into(out := torch.empty_like(expected[first * GROUP :]), first, data, mask, scheme, scales)
            torch.testing.assert_close(out, expected[first * GROUP :], rtol=0, atol=1e-4 if seed == 5 else 0)


def test_a_recording_gives_the_kernels_what_the_code_would(monkeypatch):
    pytest.importorskip("triton")
    from bitwright.kernels.gpu import launch, packing, recording, scales

    calls = []
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch.Kernel, "launch", lambda kernel, *args: kernel)
    monkeypatch.setattr(launch, "triton_launcher", lambda kernel, _: (lambda *args: calls.append(args), (kernel,)))
    for module in (launch, recording):
        monkeypatch.setattr(module, "current_device", lambda: -1)
        monkeypatch.setattr(module, "current_stream", lambda device: 7)
    for module, name in [(packing, "_launch"), (scales, "_scale_launches"), (scales, "_row_launch")]:
        monkeypatch.setattr(module, name, launch.launch_cache(getattr(module, name).__wrapped__))

    def work(x, data, seed):
        centres, factors, bounds = data[:280].view(torch.float32), data[288:568].view(torch.float32), data[576:656]
        scales.row_scales_into(centres, factors, x)
        packing.pack_into(data[656:], bounds, x, Scheme(2, seed, centres=centres, factors=factors, inner=WIDTH))

    first, second = ((torch.empty(ROWS * WIDTH), torch.empty(2000, dtype=torch.uint8)) for _ in range(2))
    recorded = recording.record(lambda: work(*first, 1), first)
    work(*second, 2)
    assert recorded.repeat(second, 2)
    assert (len(calls), calls[2:]) == (4, calls[:2])
    assert not recorded.repeat((torch.empty(ROWS * WIDTH + 1)[1:], second[1]), 2)
    assert len(calls) == 4


def test_a_buffer_has_no_more_than_its_parts():
    with forced_backend("reference"):
        layout = layout_for(torch.empty(64, 256), Scheme(4), Scales(256, 256))
    assert layout.nbytes == 64 * (128 + 4 + 8) + 256 * 8
