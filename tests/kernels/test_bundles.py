import math
import random
from functools import partial

import pytest
import torch

from bitwright.kernels import bundles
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


@pytest.fixture
def launched(monkeypatch):
    """Runs the GPU's host code on CPU tensors, and lists each kernel's variant and arguments in place of a launch."""
    pytest.importorskip("triton")
    from bitwright.kernels.gpu import launch, packing, scales, tape

    def variant(kernel, device, programs, arguments, options):
        return kernel, [getattr(each, "dtype", None) for each in arguments]

    calls = []
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch.Kernel, "launch", variant)
    monkeypatch.setattr(launch, "triton_launcher", lambda kernel, _: (lambda *args: calls.append(args), (kernel,)))
    for module in (launch, tape):
        monkeypatch.setattr(module, "current_device", lambda: -1)
        monkeypatch.setattr(module, "current_stream", lambda device: 7)
    caches = [(packing, "_launch"), (scales, "_scale_launches"), (scales, "_row_launch"), (bundles, "_layout")]
    for module, name in caches:
        monkeypatch.setattr(module, name, launch.launch_cache(getattr(module, name).__wrapped__))
    with forced_backend("triton"):
        yield calls


def drawn(draw):
    """Return a tensor and the arguments of its layout, from so few kinds that those which differ in one way meet."""
    rows, width = draw([(64, 128), (128, 64)])
    x, scheme = (
        torch.empty(rows, width, dtype=draw([torch.float32, torch.bfloat16])),
        Scheme(draw([1, 4]), draw(range(99))),
    )
    given, widths = [torch.empty(count) for count in [draw([8, rows])] * 2], torch.ones(8, dtype=torch.int32)
    by_sample = scheme._replace(widths=widths, starts=widths.cumsum(0), row_groups=draw([1, 4]))
    masking = Scheme(1, levels=torch.empty(2), passes=(0.0, draw([0.0, 6.0])))
    curved = scheme._replace(levels=torch.empty(16), curve=torch.empty(CURVE_BINS))
    scales = draw([UNSCALED, Scales(0, width), Scales(width), Scales(width, width), Scales(width, 0, *given)])
    cases = [(scheme, scales, None), (by_sample, scales, draw([32, 128])), (masking, UNSCALED, None)]
    return x, *draw([*cases, (curved, UNSCALED, None)])


def test_a_repeat_gives_the_kernels_what_the_plain_code_would(launched, monkeypatch):
    from bitwright.kernels.gpu.tape import Tape

    draw, repeat, repeats = random.Random(0).choice, Tape.repeat, []

    def twice(work):
        """Return the launches of a repeat, and of the plain code."""
        found = []
        for method in (lambda *args: repeats.append(repeat(*args)) or repeats[-1], lambda *args: False):
            monkeypatch.setattr(Tape, "repeat", method)
            launched.clear()
            work()
            found.append(launched.copy())
        return found

    for _ in range(600):
        x, scheme, scales, planes = drawn(draw)
        layout = layout_for(x, scheme, scales, planes)
        data = layout.pack(x, scheme, scales)
        x.new_empty = lambda *args, data=data, **kwargs: data  # so that both write to one address
        first, mask = draw([0, 0, 3]), draw([None, torch.empty(1024, dtype=torch.uint8)])
        out = torch.empty(x.numel() - first * GROUP, dtype=draw([x.dtype, torch.float16]))
        layout.unpack_into(out.clone(), first, data.clone(), mask, scheme._replace(seed=100), scales)
        for work in partial(layout.pack, x), partial(layout.unpack_into, out, first, data, mask):
            repeated, plain = twice(partial(work, scheme, scales))
            assert repeated == plain != []
    assert sum(repeats) > 900
    unaligned = torch.empty(x.numel() + 1, dtype=x.dtype)[1:]
    twice(partial(layout.pack, unaligned, scheme, scales))
    assert repeats[-1] is False


def test_a_buffer_has_no_more_than_its_parts():
    with forced_backend("reference"):
        layout = layout_for(torch.empty(64, 256), Scheme(4), Scales(256, 256))
    assert layout.nbytes == 64 * (128 + 4 + 8) + 256 * 8
