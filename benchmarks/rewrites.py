"""The quantization error of the forms that an op could take on NNIE. Run: python -m benchmarks.rewrites

The exported form runs as a prepared model. The alternatives are written out with `fake_quantize`.
"""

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


def print_errors(op, exact, forms):
    for form, y in forms.items():
        print_row(op, form, f"{(y - exact).norm() / exact.norm():.2%}")


def main():
    torch.manual_seed(0)
    noise = torch.randn(8, 16, 32, 32)
    print_row("Op", "Form", "Relative error", header=True)
    for spread in (2, 8):
        x = noise * spread
        r = quantized(x.relu())
        forms = {
            "-max(-relu(x), -6), as exported": as_exported(nn.ReLU6(), x.relu()),
            "relu(x) - relu(x - 6)": quantized(r - quantized((r - 6).relu())),
            "relu(6 - relu(6 - x))": quantized((6 - quantized((6 - x).relu())).relu()),
        }
        print_errors(f"ReLU6, x of deviation {spread}", F.relu6(x), forms)

    x, upsample = noise.relu(), nn.Upsample(scale_factor=2, mode="bilinear")
    exact, tent = upsample(x), torch.tensor([0.25, 0.75, 0.75, 0.25])
    weight = quantized(torch.outer(tent, tent).repeat(16, 1, 1, 1))
    padded = F.pad(quantized(x), (1, 1, 1, 1), "replicate")
    forms = {
        "Weights in two terms, as exported": as_exported(upsample, x),
        "Weights in one": quantized(F.conv_transpose2d(padded, weight, stride=2, padding=3, groups=16)),
    }
    print_errors("Bilinear, twice the size", exact, forms)


if __name__ == "__main__":
    main()
