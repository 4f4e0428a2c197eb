"""The quantization error of the forms that an op could take on NNIE. Run: python -m benchmarks.rewrites

The exported form runs as a prepared model. The alternative is written out with `fake_quantize`. It is unknown whether
the chip rounds what a Power layer reads, so forms that have one are given both ways.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw

from .timing import print_row


def quantized(x):
    return bw.fake_quantize(x, bw.GFPQ())


@torch.no_grad()
def as_exported(op, x):
    """Return `op(x)` under NNIE's arithmetic, calibrated on x.

    `prepare` needs a layer with weights, so an identity convolution follows. It quantizes the op's output.
    """
    channels = x.shape[1]
    identity = nn.Conv2d(channels, channels, 1, bias=False)
    nn.init.dirac_(identity.weight)
    model = bw.prepare(nn.Sequential(op, identity).eval(), x[:1])
    bw.calibrate(model, [x])
    return model(x)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def at_most(x, ceiling, read):
    """-max(-x, -ceiling), from three Power layers and an Eltwise. `read` is what a Power does to its input."""
    return -read(quantized(-read(x)).maximum(quantized(torch.full_like(x, -ceiling))))


def hardsigmoid(x, read):
    return at_most((read(x) / 6 + 0.5).relu(), 1, read)


def bilinear(x, factor):
    """A grouped deconvolution. Its weights are written as two terms, of which only the small one is rounded."""
    tent = 1 - (torch.arange(2 * factor) - factor + 0.5).abs() / factor
    weight = torch.outer(tent, tent).repeat(x.shape[1], 1, 1, 1)
    large = bw.fake_quantize(weight, bw.GFPQ(), (0, 1.1 * float(weight.max()))) * (1 + 2**-20)
    weight = quantized(torch.stack([large, weight - large])).sum(0)
    padded = F.pad(quantized(x), (1, 1, 1, 1), "replicate")
    return F.conv_transpose2d(padded, weight, stride=factor, padding=3 * factor // 2, groups=x.shape[1])


def gated(x):
    return x * F.adaptive_max_pool2d(x, 1).sigmoid()


def gated_by_deconvolution(x, read):
    return quantized(x) * quantized(F.adaptive_max_pool2d(quantized(x), 1).sigmoid())


# Each op's input deviation, its function, and the other form with its name.
CASES = {
    "ReLU6": (2, F.relu6, "Power and Eltwise MAX", lambda x, read: at_most(x.relu(), 6, read)),
    "ReLU6, wide input": (30, F.relu6, "Power and Eltwise MAX", lambda x, read: at_most(x.relu(), 6, read)),
    "Hard sigmoid": (3, F.hardsigmoid, "Power and Eltwise MAX", hardsigmoid),
    "Hard swish": (
        3,
        F.hardswish,
        "Power and Eltwise MAX",
        lambda x, read: quantized(x) * quantized(hardsigmoid(x, read)),
    ),
    "x * 0.0377 + 0.01": (1, lambda x: x * 0.0377 + 0.01, "Power", lambda x, read: read(x) * 0.0377 + 0.01),
    "x - tanh(x)": (
        2,
        lambda x: x - x.tanh(),
        "Eltwise with coefficients",
        lambda x, read: quantized(x) - quantized(quantized(x).tanh()),
    ),
    "Squeeze-and-excite": (1, gated, "Deconvolution of ones", gated_by_deconvolution),
    "Nearest, 2x": (
        1,
        partial(F.interpolate, scale_factor=2),
        "Deconvolution of ones",
        lambda x, read: F.interpolate(quantized(x), scale_factor=2),
    ),
    "Bilinear, 2x": (
        1,
        partial(F.interpolate, scale_factor=2, mode="bilinear"),
        "Deconvolution",
        lambda x, read: bilinear(x, 2),
    ),
    "Bilinear, 4x": (
        1,
        partial(F.interpolate, scale_factor=4, mode="bilinear"),
        "Deconvolution",
        lambda x, read: bilinear(x, 4),
    ),
}


def errors(deviation, op, other):
    """Return the relative error as exported, and of the other form if a Power rounds its input and if it does not."""
    x = torch.randn(8, 16, 32, 32, generator=torch.Generator().manual_seed(0)) * deviation
    results = as_exported(Function(op), x), quantized(other(x, quantized)), quantized(other(x, lambda x: x))
    return [float((y - op(x)).norm() / op(x).norm()) for y in results]


def main():
    print_row("Op", "As exported", "Other form", "Its error", "If Power reads linear values", header=True)
    for name, (deviation, op, form, other) in CASES.items():
        ours, theirs, linear = (f"{each:.2%}" for each in errors(deviation, op, other))
        print_row(name, ours, form, theirs, linear * ("Power" in form))


if __name__ == "__main__":
    main()
