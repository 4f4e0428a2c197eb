"""The error, after quantization, of the forms that an op could take on NNIE. Run: python -m benchmarks.rewrites"""

import torch
import torch.nn.functional as F

import bitwright as bw
from bitwright.nnie.lowering import pointwise, resizing
from bitwright.nnie.lowering.builder import Evaluator

from .timing import print_row


def rounded(x):
    return bw.fake_quantize(x, bw.GFPQ())


def as_exported(lowering, x, **arguments):
    x = rounded(x)
    return lowering(Evaluator([x], True, lambda step, y: rounded(y)), arguments, x)


def print_errors(op, exact, forms):
    for form, y in forms.items():
        print_row(op, form, f"{(rounded(y) - exact).norm() / exact.norm():.2%}")


def main():
    torch.manual_seed(0)
    noise = torch.randn(8, 16, 32, 32)
    print_row("Op", "Form", "Relative error", header=True)
    for spread in (2, 8):
        x = noise * spread
        r = rounded(x.relu())
        forms = {
            "-max(-relu(x), -6), as exported": as_exported(pointwise.relu6, x.relu()),
            "relu(x) - relu(x - 6)": r - rounded((r - 6).relu()),
            "relu(6 - relu(6 - x))": (6 - rounded((6 - x).relu())).relu(),
        }
        print_errors(f"ReLU6, x of deviation {spread}", F.relu6(x), forms)

    x = noise.relu()
    options = {"size": None, "recompute_scale_factor": None, "antialias": False, "align_corners": False}
    options.update(scale_factor=2, mode="bilinear")
    tent = torch.tensor([0.25, 0.75, 0.75, 0.25])
    weight, padded = rounded(torch.outer(tent, tent).repeat(16, 1, 1, 1)), F.pad(rounded(x), (1, 1, 1, 1), "replicate")
    forms = {
        "Weights in two terms, as exported": as_exported(resizing.interpolate, x, **options),
        "Weights in one": F.conv_transpose2d(padded, weight, stride=2, padding=3, groups=16),
    }
    print_errors("Bilinear, twice the size", F.interpolate(x, **options), forms)


if __name__ == "__main__":
    main()
