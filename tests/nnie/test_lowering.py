"""Each entry of the lowering table, against OpenCV and against training."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.graph.trace import trace
from bitwright.nnie.lowering import LOWERINGS
from tests.models import Net, conv, randomize_norms
from tests.nnie.agreement import check_export

CHANNEL = torch.linspace(0.5, 2.25, 8).reshape(8, 1, 1)  # whole 4096ths, which a merged shift can hold


def prelu(count):
    module = nn.PReLU(count)
    nn.init.uniform_(module.weight, -0.5, 0.5)
    return module


def shuffled(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, c, h, w)


def resize(**options):
    return partial(F.interpolate, **options)


# By table entry. Each gets 8 channels of 12 x 10. A class, or a partial of one, is a module to build.
VARIANTS = {
    "conv": {
        "strided": partial(nn.Conv2d, 8, 6, (3, 5), (2, 1), (0, 2)),
        "dilated": partial(nn.Conv2d, 8, 6, 3, 1, 2, (2, 1)),
        "grouped": partial(nn.Conv2d, 8, 6, 3, groups=2, bias=False),
        "depthwise": partial(nn.Conv2d, 8, 8, 3, groups=8),
        "multiplier": partial(nn.Conv2d, 8, 16, 3, groups=8),
        "same": partial(nn.Conv2d, 8, 6, (2, 4), padding="same"),
        "same_dilated": partial(nn.Conv2d, 8, 6, 2, padding="same", dilation=3),
    },
    "deconv": {
        "plain": partial(nn.ConvTranspose2d, 8, 6, 4, 2, 1),
        "output_padding": partial(nn.ConvTranspose2d, 8, 6, 3, 2, 1, (1, 0)),
        "grouped_dilated": partial(nn.ConvTranspose2d, 8, 6, 3, 2, groups=2, dilation=2),
    },
    "linear": {
        "last": partial(nn.Sequential, nn.Flatten(), nn.Linear(960, 50)),
        "inner": partial(
            nn.Sequential, nn.Flatten(), nn.Linear(960, 50), nn.BatchNorm1d(50), nn.ReLU(), nn.Linear(50, 9)
        ),
    },
    "batch_norm": {
        "folded": partial(nn.BatchNorm2d, 8),
        "alone": partial(nn.Sequential, nn.ReLU(), nn.BatchNorm2d(8), nn.ReLU()),
        "no_affine": partial(nn.Sequential, nn.ReLU(), nn.BatchNorm2d(8, affine=False)),
    },
    "relu": {"merged": F.relu, "shared": lambda x: x.relu() - x, "clamp": lambda x: x.clamp(min=0)},
    "leaky_relu": {"merged": partial(nn.LeakyReLU, 0.1, True), "shared": lambda x: F.leaky_relu(x, 0.2) + x},
    "prelu": {"one": partial(nn.Sequential, prelu(1)), "each": partial(nn.Sequential, prelu(8))},
    "sigmoid": {"merged": torch.sigmoid, "shared": lambda x: x.sigmoid() + x},
    "tanh": {"merged": torch.tanh, "after_relu": lambda x: x.relu().tanh()},
    "softmax": {"map": lambda x: x.softmax(1), "vector": lambda x: x.flatten(1).softmax(-1)},
    "relu6": {"merged": nn.ReLU6, "shared": lambda x: F.relu6(x) + x, "other_ceiling": lambda x: x.clamp(0, 2)},
    "silu": {"plain": F.silu, "in_place": partial(nn.SiLU, True)},
    "hardsigmoid": {"plain": F.hardsigmoid},
    "hardswish": {"plain": F.hardswish, "in_place": partial(nn.Hardswish, True)},
    "neg": {"plain": lambda x: -x},
    "add": {
        "itself": lambda x: x + x,
        "alpha": lambda x: torch.add(x, x.tanh(), alpha=3),
        "number": lambda x: 2 + x,
        "channel": lambda x: x + CHANNEL,
        "broadcast": lambda x: x.mean(2, keepdim=True) + x.mean(3, keepdim=True),
    },
    "sub": {"tensors": lambda x: x - x.tanh(), "from_channel": lambda x: CHANNEL - x},
    "rsub": {"number": lambda x: 1 - x},
    "mul": {
        "number": lambda x: x * 0.3,
        "channel": lambda x: CHANNEL * x,
        "excite": lambda x: x * F.adaptive_avg_pool2d(x, 1).sigmoid(),
    },
    "div": {"number": lambda x: x / 3, "channel": lambda x: x / CHANNEL},
    "maximum": {"tensors": lambda x: torch.maximum(x, x.tanh())},
    "max_pool": {
        "even": partial(nn.MaxPool2d, 2),
        "floor": partial(nn.MaxPool2d, 3, 2),
        "padded": partial(nn.MaxPool2d, 3, 2, 1),
        "ceil": partial(nn.MaxPool2d, 3, 2, 1, ceil_mode=True),
        "oblong": partial(nn.MaxPool2d, (3, 2), (2, 3), (1, 0)),
        "sparse": partial(nn.MaxPool2d, 1, 2),
        "gaps": partial(nn.MaxPool2d, 2, (4, 3)),
        "gaps_on_the_unpadded_axis": partial(nn.MaxPool2d, 2, 3, (0, 1), ceil_mode=True),
    },
    "avg_pool": {
        "even": partial(nn.AvgPool2d, 2),
        "floor": partial(nn.AvgPool2d, 3, 2),
        "padded": partial(nn.AvgPool2d, 3, 2, 1),
        "ceil": partial(nn.AvgPool2d, 3, 2, 1, ceil_mode=True),
        "padding_not_counted": partial(nn.AvgPool2d, 3, 1, 1, count_include_pad=False),
        "sparse": partial(nn.AvgPool2d, 1, 2),
        "gaps": partial(nn.AvgPool2d, 2, (4, 5), ceil_mode=True),
        "larger_than_the_map": partial(nn.AvgPool2d, (3, 13), (3, 4), (0, 1), ceil_mode=True),
    },
    "lp_pool": {"square": partial(nn.LPPool2d, 2, 2), "floor": partial(nn.LPPool2d, 2, 3, 2)},
    "adaptive_avg_pool": {
        "global": partial(nn.AdaptiveAvgPool2d, 1),
        "divides": partial(nn.AdaptiveAvgPool2d, (3, None)),
        "uneven": partial(nn.AdaptiveAvgPool2d, 7),
        "large": lambda x: F.adaptive_avg_pool2d(F.interpolate(x, scale_factor=(22, 2)), 1),
    },
    "adaptive_max_pool": {
        "global": partial(nn.AdaptiveMaxPool2d, 1),
        "divides": partial(nn.AdaptiveMaxPool2d, 2),
        "large": lambda x: F.adaptive_max_pool2d(F.interpolate(x, scale_factor=(22, 2)), 1),
    },
    "mean": {"both": lambda x: x.mean((2, 3)), "rows": lambda x: x.mean(2)},
    "amax": {"both": lambda x: x.amax((-2, -1), keepdim=True), "columns": lambda x: x.amax(3)},
    "resize": {
        "nearest": resize(scale_factor=(2, 3)),
        "nearest_uneven": resize(size=(17, 7)),
        "bilinear": resize(scale_factor=2, mode="bilinear"),
        "bilinear_odd": resize(scale_factor=(3, 1), mode="bilinear"),
        "aligned": resize(scale_factor=2, mode="bilinear", align_corners=True),
        "smaller": resize(scale_factor=0.5, mode="bilinear"),
        "bicubic": resize(scale_factor=2, mode="bicubic"),
    },
    "cat": {
        "channels": lambda x: torch.cat([x, x.tanh()], 1),
        "columns": lambda x: torch.cat([x, x.tanh(), x], -1),
        "many": lambda x: torch.cat([x] * 35, 1),
    },
    "split": {
        "chunks": lambda x: torch.mul(*x.chunk(2, 1)),
        "rows": lambda x: torch.cat(x.split([5, 7], 2)[::-1], 2),
        "unused_piece": lambda x: x.split([3, 5], 1)[1],
    },
    "slice": {
        "channels": lambda x: x[:, 2:7],
        "window": lambda x: x[:, 1::2, 1:-2, 3:],
        "focus": lambda x: torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2], x[..., ::2, 1::2], x[..., 1::2, 1::2]], 1),
    },
    "pad": {
        "even": lambda x: F.pad(x, (2, 2, 2, 2)).tanh(),
        "uneven": lambda x: F.max_pool2d(F.pad(x, (0, 1, 2, 0)), 2),
    },
    "pick_channels": {"shuffle": shuffled},
    "channel_shuffle": {"plain": partial(nn.ChannelShuffle, 4)},
    "pixel_shuffle": {"plain": partial(nn.PixelShuffle, 2)},
    "pixel_unshuffle": {"plain": partial(nn.PixelUnshuffle, 2)},
    "permute": {
        "channels_last": lambda x: x.permute(0, 2, 3, 1),
        "back": lambda x: x.permute(0, 3, 1, 2),
        "tokens": lambda x: x.flatten(2).transpose(1, 2),
    },
    "reshape": {"map": lambda x: x.reshape(-1, 4, 24, 10), "flatten": nn.Flatten},
    "identity": {"dropout": nn.Dropout, "clone": torch.clone},
}
CASES = [pytest.param(entry, op, id=f"{entry}-{name}") for entry, ops in VARIANTS.items() for name, op in ops.items()]


def around(op, x):
    """The op after a convolution, and before one if it gives a map."""
    op = copy.deepcopy(op()) if isinstance(getattr(op, "func", op), type) else op
    model = randomize_norms(Net(lambda m, x: m.last(m.op(m.first(x))), first=conv(3), op=op, last=nn.Identity())).eval()
    y = model(x)
    if y.dim() == 4:
        model.last = conv(y.shape[1], 4, 1)
    return model


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(("entry", "op"), CASES)
def test_lowering(entry, op, bits, tmp_path):
    x = 6 * torch.randn(2, 3, 12, 10)  # large enough to reach the ceiling of ReLU6
    model = around(op, x)
    assert any(entry in (node.kind, node.name) for node in trace(model, x).nodes)
    check_export(model, (x,), tmp_path, target=bw.NNIE(bits))


def test_padding_before_a_convolution_joins_it(tmp_path):
    model = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(3, 4, 3, 2))
    export = check_export(model, (torch.randn(2, 3, 12, 10),), tmp_path)
    assert export.cfg.with_suffix(".prototxt").read_text().count("layer {") == 1


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("size", [(1, 1), (1, 5), (5, 1)])
def test_depthwise_on_a_thin_map(size, stride, tmp_path):
    """SSDLite ends in these, and OpenCV needs help with them."""
    check_export(nn.Sequential(conv(groups=8, stride=stride)), (torch.randn(2, 8, *size),), tmp_path)


def test_the_check_notices_a_rounding_that_training_lacks(tmp_path, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "lp_pool", replace(LOWERINGS["lp_pool"], stepwise=False))
    with pytest.raises(AssertionError, match="too few codes"):
        check_export(nn.Sequential(conv(3), nn.LPPool2d(2, 2), conv()), (torch.randn(2, 3, 12, 10),), tmp_path)
