"""Our own convolutions, against torch's in float64, and in a model against plain autograd."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.kernels import convolution, gpu
from bitwright.kernels.backends import forced_backend
from bitwright.kernels.convolution import POINTWISE
from bitwright.kernels.epilogue import BackwardPass, empty_gate, gate_gradient
from bitwright.kernels.gfpq import BLOCKED
from tests.models import Net, assert_same_gradients, calibrated, conv, images, loss_of, relative_error, unit

pytestmark = [pytest.mark.gpu] if torch.cuda.is_available() else []
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAST = torch.channels_last


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(convolution, "MIN_STEM_PIXELS", 1)
    monkeypatch.setattr(convolution, "MIN_PRODUCT_PIXELS", 1)
    if DEVICE == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("these kernels are for an H100 or H200")
    with forced_backend("triton"):
        yield


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype, memory_format=LAST)


def random_codes(*shape):
    return torch.randint(256, shape).to(DEVICE, torch.uint8, memory_format=LAST)


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "stride", "padding", "dtype"),
    [
        (3, 64, (7, 7), (2, 2), (3, 3), torch.bfloat16),
        (3, 32, (6, 6), (2, 2), (2, 2), torch.bfloat16),
        (3, 16, (3, 3), (2, 2), (0, 0), torch.float16),
        (4, 72, (3, 5), (1, 3), (2, 1), torch.bfloat16),
        (2, 8, (2, 3), (4, 1), (0, 1), torch.bfloat16),
        (32, 24, (1, 1), (1, 1), (0, 0), torch.bfloat16),
        (136, 72, (1, 1), (1, 1), (0, 0), torch.bfloat16),
        (8, 136, (1, 1), (1, 1), (0, 0), torch.float16),
    ],
)
def test_the_result_and_the_weight_gradient(inputs, outputs, kernel, stride, padding, dtype):
    codes, tables = random_codes(2, inputs, 11, 70 * stride[1]), torch.randn(2, 256).to(DEVICE, dtype).float()
    x, weight = tables[1][codes.int()].contiguous(memory_format=LAST), normal(outputs, inputs, *kernel, dtype=dtype)
    geometry, exact = POINTWISE._replace(stride=stride, padding=padding), weight.double().requires_grad_()
    expected = F.conv2d(x.double(), exact, None, stride, padding)
    expected.backward((grad := normal(*expected.shape, dtype=dtype)).double())
    if kernel != (1, 1):
        assert relative_error(convolution.stem(x, weight, geometry), expected) < torch.finfo(dtype).eps / 2
        found = convolution.stem_weight_gradient(grad, codes, tables, 1, weight, geometry)
    else:
        found = convolution.product_weight_gradient(grad, codes, tables, 1)
    assert relative_error(found, exact.grad) < 1e-5


@pytest.mark.parametrize("mask", ["codes", "slopes", "gate", "split gate"])
@pytest.mark.parametrize(("inputs", "has_twin"), [(24, False), (264, True)])
def test_the_input_gradient_with_its_mask(mask, inputs, has_twin):
    grad, weight, codes = normal(2, 72, 7, 5), normal(72, inputs, 1, 1), random_codes(2, inputs, 7, 5)
    codes.masked_fill_(codes < 100, BLOCKED)
    plain = F.conv_transpose2d(grad.double(), weight.double()).to(grad.dtype, memory_format=LAST)
    twin = normal(2, inputs + 8, 7, 5)[:, 8:] if has_twin else None
    marks = (None, empty_gate(codes).random_()) if "gate" in mask else (codes, None)
    slopes = torch.rand(1, 256).to(DEVICE) if mask == "slopes" else None
    back = BackwardPass(plain, twin, *marks, slopes, [0, 2, 3, 1], 0, 0.0, 1, mask == "split gate")
    sums, *got = convolution.gated_input_gradient(grad, weight, back._replace(grad=torch.empty_like(plain)))
    expected_sums, *expected = gate_gradient(back)
    assert max(relative_error(*pair) for pair in zip(got, expected, strict=True)) < 1e-3
    assert relative_error(sums.sum(0), expected_sums.sum(0)) < 1e-3


def bottlenecks():
    def forward(m, x):
        y = m.stem(x)
        z = F.relu(m.widen(m.narrow(y)) + y)
        return m.head(torch.cat([m.left(z), m.right(z)], 1))

    narrow, widen = unit(32, 32, nn.SiLU, kernel=1), conv(32, 32, 1)
    sides = {"left": unit(32, 8, kernel=1), "right": unit(32, 8, kernel=1)}
    model = Net(forward, stem=unit(3, 32, stride=2), narrow=narrow, widen=widen, **sides, head=conv(16, 8, 1))
    return model.to(DEVICE, memory_format=LAST)


def trained(model, x, **options):
    model = calibrated(model, x, **options).train()
    bw.freeze(model)
    for _ in range(2):  # the first is a warm-up
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16):
            y = model(x)
        torch.autograd.grad(loss_of(y), model.right[0].weight, retain_graph=True)  # leaves an offer behind
        torch.autograd.grad(loss_of(y), model.head.weight, retain_graph=True)
        loss_of(y).backward()
    return model, y


@pytest.mark.thorough
def test_a_model_gives_the_unfused_values(target, monkeypatch):
    calls, kernel = [], gpu.gated_input_gradient
    monkeypatch.setattr(gpu, "gated_input_gradient", lambda *args: calls.append(1) or kernel(*args))
    model, x = bottlenecks(), images(2, 8, DEVICE).contiguous(memory_format=LAST)
    (got, y), (expected, exact) = trained(model, x), trained(model, x, fuse=False)
    assert torch.equal(y, exact)
    assert_same_gradients(got, expected, 2e-2)
    assert len(calls) >= 3


def keep(m, y):
    m.kept = y


def hook(m, y):
    y.register_hook(lambda grad: vars(m).update(seen=grad))


@pytest.mark.parametrize("look", [keep, pytest.param(hook, marks=pytest.mark.thorough)])
def test_whoever_can_ask_for_a_gradient_gets_it(look):
    def seen(**options):
        model = calibrated(plain, x, **options).train()
        for _ in range(2):
            with torch.autocast(DEVICE, torch.bfloat16):
                loss = loss_of(model(x))
            if look is keep:
                model.kept.register_hook(lambda grad: vars(model).update(seen=grad))
                del model.kept
            loss.backward()
        return model.seen

    def forward(m, x):
        z = m.b(y := m.a(x))
        if m.training:
            look(m, y)
        return z

    x = images(2, 8, DEVICE).contiguous(memory_format=LAST)
    plain = Net(forward, a=unit(3, 32), b=conv(32, 8, 1)).to(DEVICE, memory_format=LAST)
    assert relative_error(seen(), seen(fuse=False)) < 2e-2
