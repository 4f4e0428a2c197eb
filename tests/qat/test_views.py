"""Views and in-place writes mean in a prepared model what they mean in PyTorch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from tests.models import NOISE, Net, assert_same_gradients, calibrated, conv, gradients, images, loss_of, relative_error


def set_channels(y):
    y[:, :4] = 0


def through_chunks(y):
    first, second = y.detach().chunk(2, 1)
    first.relu_()
    second.mul_(-2)


def into_the_base(y):
    part = y[:, :4]
    y.relu_()
    return torch.cat([part, part], 1)


def into_a_sibling(y):
    left, right = y[:, :6], y[:, 2:]
    left.mul_(-1)
    return torch.cat([right, right[:, :2]], 1)


def with_out(y):
    with torch.no_grad():
        torch.neg(y[:, 4:], out=y[:, :4])


def into_a_buffer(y):
    buffer = y.new_zeros(y.shape)
    buffer[:, 4:].copy_(y[:, :4])
    return buffer


def after_a_pool_of_one(y):
    return F.avg_pool2d(y, 1).mul_(3) + y[:, :8]


WRITES = {
    "relu_": lambda y: y[:, :4].relu_() is None,
    "zero_": lambda y: y[:, :4].zero_() is None,
    "copy_": lambda y: y[:, :4].copy_(y[:, 4:]) is None,
    "a view of a view": lambda y: y[:, :6][:, 2:].flatten(2).neg_() is None,
    "split": torch.no_grad()(lambda y: y.detach().split([3, 5], 1)[1].mul_(-1) is None),
    "one part into another": lambda y: y[:, :4].add_(y[:, 4:]) is None,
    "rows": lambda y: y[:, :, ::2].zero_() is None,
    "permuted": lambda y: y.permute(0, 2, 3, 1)[..., :4].neg_() is None,
    "every other channel": lambda y: y[:, ::2].neg_() is None,
    "data": lambda y: y.data[:, :4].neg_() is None,
    "inplace=True": lambda y: F.hardswish(y[:, :4], inplace=True) is None,
    **{
        each.__name__: each
        for each in (set_channels, through_chunks, into_the_base, into_a_sibling, with_out, into_a_buffer)
    },
    "after_a_pool_of_one": after_a_pool_of_one,
}


def writing(write):
    def forward(m, x):
        y = m.a(x)
        result = write(y)
        return m.b(result if isinstance(result, torch.Tensor) else y)

    return Net(forward, a=conv(3), b=conv())


@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_every_tensor_that_shares_the_memory(name, target):
    original, x = writing(WRITES[name]), images()
    fused, unfused = (calibrated(original, x, fuse=fuse) for fuse in (True, False))
    for _ in range(2):  # the first step is the fused executor's warm-up
        outputs = [model(x) for model in (original, fused, unfused)]
        for y in outputs:
            loss_of(y).backward()
        assert NOISE < relative_error(outputs[1], outputs[0]) < 0.04
        assert torch.equal(outputs[1], outputs[2])
    assert_same_gradients(fused, unfused)
    assert relative_error(gradients(fused)["a.weight"], gradients(original)["a.weight"]) < 0.25


def test_a_write_that_only_training_makes_is_never_lost():
    def forward(m, x):
        part = (y := m.a(x))[:, :4]
        if m.training:
            part.zero_()
        return m.b(y) + m.c(part)

    original, x = Net(forward, a=conv(3), b=conv(), c=conv(4)), images()
    with pytest.raises(bw.BitwrightError, match="writes through the view"):
        calibrated(original, x, fuse=False)(x)


def test_the_caller_gets_its_input_back_written_but_not_rounded():
    model, x = calibrated(nn.Sequential(nn.ReLU(inplace=True), conv(3)), images(), target=bw.Int8()), images()
    expected = x.relu()
    model.eval()(x)
    assert torch.equal(x, expected)


def test_an_export_names_a_write_through_a_view(tmp_path):
    with pytest.raises(bw.BitwrightError, match=r"write through a view.*torch\.cat"):
        bw.export_nnie(calibrated(writing(WRITES["relu_"]), x := images()), x, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_model_may_write_into_its_input(target):
    original = Net(lambda m, x: m.b(m.a(x.div_(4))), a=conv(3), b=nn.Sequential(nn.ReLU(), conv()))
    x = images(8)
    kept = x.clone()
    model = bw.prepare(copy.deepcopy(original), x)
    bw.calibrate(model, [x])
    bw.report(model, [x])
    assert torch.equal(x, kept)
    assert NOISE < relative_error(model.eval()(x.clone()), original(x.clone())) < 0.04
