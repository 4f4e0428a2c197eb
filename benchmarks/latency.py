"""Fit the cost report's latency to published figures. Run: python -m benchmarks.latency DATA

The networks are rebuilt, exported and counted. DATA holds `wk/mnet`, from hanson-young/nniefacelib.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
import torch
from scipy.optimize import linprog
from torchvision import models

import bitwright as bw

from .timing import print_row

# SenseTime's, on a Hi3559A at 224 pixels, in milliseconds.
REGNETS = {"002": 3.77, "004": 4.80, "006": 5.17, "008": 6.04, "016": 8.72, "032": 11.86, "040": 14.09, "064": 18.38}
RESNETS = {8: 1.61, 4: 2.26, 2: 2.58}  # by how many times narrower
GOOGLENET = 5.70
MS_A_MAC = 1e-9
MNET = {8: 17.0, 16: 34.0}  # a porter's, on a Hi3516DV300 at 640 pixels, by bits


def narrow_resnet18(divisor):
    widths = tuple(width // divisor for width in (64, 128, 256, 512))
    model = timm.create_model("resnet18", channels=widths)
    model.conv1, model.bn1 = torch.nn.Conv2d(3, widths[0], 7, 2, 3, bias=False), torch.nn.BatchNorm2d(widths[0])
    model.layer1[0] = timm.models.resnet.BasicBlock(widths[0], widths[0])
    return model


NETWORKS = {
    **{
        f"RegNetX {int(size) / 10}G": (partial(timm.create_model, f"regnetx_{size}"), ms)
        for size, ms in REGNETS.items()
    },
    "GoogLeNet": (partial(models.googlenet, aux_logits=False, init_weights=False), GOOGLENET),
    **{f"ResNet-18, 1/{divisor} wide": (partial(narrow_resnet18, divisor), ms) for divisor, ms in RESNETS.items()},
}


def exported_cost(model):
    with tempfile.TemporaryDirectory() as folder:
        return bw.export_nnie(model.eval(), torch.randn(1, 3, 224, 224), folder).cost


def mnet_cost(data, bits):
    stem = Path(data).absolute() / "wk/mnet/mnet"
    with tempfile.TemporaryDirectory() as folder:
        (cfg := Path(folder) / "mnet.cfg").write_text(
            f"[prototxt_file] {stem}.prototxt\n[caffemodel_file] {stem}.caffemodel\n[compile_mode] {int(bits == 16)}\n"
            "[image_list] unused.txt\n[image_type] 1\n"
        )
        return bw.nnie.Simulator(cfg).cost


def fit(terms, macs, published):
    """Return the coefficients whose worst relative error is least.

    In these networks MACs and values rise together, so a free fit gives MACs no cost. Their rate is set beforehand.
    """
    units = terms.mean(0)
    shares, wanted, ones = terms / units / published[:, None], 1 - MS_A_MAC * macs / published, np.ones((len(macs), 1))
    bounds = np.block([[shares, -ones], [-shares, -ones]]), np.concatenate([wanted, -wanted])
    return linprog([0] * len(units) + [1], *bounds).x[:-1] / units


def main(data):
    cases = {name: (exported_cost(build()), 8, ms) for name, (build, ms) in NETWORKS.items()}
    cases |= {f"RetinaFace mnet, {bits} bits, DV300": (mnet_cost(data, bits), bits, ms) for bits, ms in MNET.items()}
    counts = np.array(
        [[each * bits / 8 for each in (x.macs, x.values_moved, x.hardware_layers)] for x, bits, _ in cases.values()]
    )
    macs, published = counts[:, 0], np.array([ms for *_, ms in cases.values()])
    terms = np.column_stack([np.ones(len(cases)), counts[:, 1:]])
    print("ms to start, a value and a layer:", *(f"{each:.3g}" for each in fit(terms, macs, published)))
    print_row("Network", "Published, ms", "Estimate", "Error", "Error when left out of the fit", header=True)
    for index, (name, (cost, _, ms)) in enumerate(cases.items()):
        others = (np.delete(each, index, 0) for each in (terms, macs, published))
        left_out = terms[index] @ fit(*others) + MS_A_MAC * macs[index]
        print_row(name, ms, f"{cost.latency_ms:.2f}", f"{cost.latency_ms / ms - 1:+.0%}", f"{left_out / ms - 1:+.0%}")


if __name__ == "__main__":
    main(sys.argv[1])
