"""The epilogue on pairs of bfloat16, for every such number, against the plain-torch steps."""

import pytest
import torch

import bitwright as bw
from bitwright.kernels.backends import forced_backend
from bitwright.kernels.epilogue import EpilogueArgs, empty_gate, epilogue_into, join_into

pytestmark = [pytest.mark.gpu] if torch.cuda.is_available() else []
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FORMATS = {"gfpq": bw.GFPQ(), "affine": bw.Affine()}
ACTIVATIONS = {"none": (None, None), "relu": (0.0, None), "relu6": (0.0, 6.0), "leaky": (0.1, None)}


def every_number(seed):
    bits = torch.arange(-(1 << 15), 1 << 15, dtype=torch.int16)[
        torch.randperm(1 << 16, generator=torch.manual_seed(seed))
    ]
    x = bits.view(torch.bfloat16)
    x = x.where((x.abs() > 1e-37) | (x == 0) | x.isnan(), 1.0)  # the interpreter does not convert subnormal numbers
    return x.view(4, 16, 16, 64).permute(0, 3, 1, 2).to(DEVICE)


def results(backend, run, x, fmt, peak, activation=(None, None), bias=None, other=None, tables=None):
    qparams = fmt.window(torch.tensor([-0.7 * peak, -0.2 * peak]), torch.tensor([0.5 * peak, peak])).to(DEVICE)
    written = torch.empty_like(x), torch.empty_like(x, dtype=torch.uint8), empty_gate(x), torch.zeros(2, 2).to(DEVICE)
    with forced_backend(backend):
        run(EpilogueArgs(*written, x, bias, other, qparams, tables, 1, 0, 1, 0, True, *activation))
    return written


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
@pytest.mark.parametrize("extra", ["", "bias", "other", "tables"])
def test_every_number(fmt, activation, extra):
    x = every_number(0)
    given = {"bias": torch.randn(64).to(DEVICE), "other": torch.randn_like(x), "tables": torch.randn(1, 256).to(DEVICE)}
    for peak in [7.3, 1e-3, 4e4][: 3 if DEVICE == "cuda" else 1]:
        arguments = lambda args: epilogue_into(*args), x, fmt, peak, activation
        options = {extra: given[extra]} if extra else {}
        got, expected = (results(backend, *arguments, **options) for backend in ("triton", "reference"))
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format], ids=str)
@pytest.mark.parametrize("widths", [(8, 24, 16), (8, 3)], ids=str)
def test_pieces_are_rounded_into_their_concatenation(fmt, layout, widths):
    pieces = [torch.randn(3, width, 5, 6).to(DEVICE, torch.bfloat16, memory_format=layout) for width in widths]
    whole = torch.cat(pieces, 1)
    got = results("triton", lambda args: join_into(pieces, args._replace(source=args.out)), whole, fmt, 2.0)
    expected = results("reference", lambda args: epilogue_into(*args), whole, fmt, 2.0)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
