"""Time and memory of a training step with compressed activations. Run: python -m benchmarks.compression

With --photos CSV, it measures the cosine to the exact gradient instead, on pretrained weights. That needs no GPU.
"""

import argparse
import contextlib
import statistics
from functools import partial
from pathlib import Path

import timm
import torch
import torch.nn.functional as F

import bitwright as bw
from bitwright.cli.labels import read_labels
from bitwright.images import Framing, evenly
from bitwright.nnie import Preprocess

from .timing import default_device, describe, print_row
from .training import Case, checkpointed, measure, print_case

CASES = {
    "resnet50-fp32": (Case("resnet50", 256, "float32", channels_last=False), (2, 4)),
    "resnet50": (Case("resnet50", 256), (2,)),
    "vit": (Case("vit_b_16", 256), (4,)),
}


def compressed(bits, model, x):
    model.forward = partial(forward_inside, bw.compress_activations(bits), model.forward)
    return model


def forward_inside(context, forward, x):
    with context:
        return forward(x)


def gradient(model, x, labels, context):
    with context:
        loss = F.cross_entropy(model(x), labels)
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))]).double()


def print_cosines(table, batch, draws, device):
    answers = read_labels(table, table.parent).numbered(1000)
    paths = evenly(sorted(answers), batch)
    x = Preprocess((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))(Framing(3, 224, 224, 0.875).load_all(paths)).to(device)
    labels = torch.tensor([answers[path] for path in paths], device=device)
    print_row("Layout", "Bits", "Saved, times less", "Cosine: median", "Lowest", "Highest", header=True)
    for name, layout in [("Contiguous", torch.contiguous_format), ("Channels-last", torch.channels_last)]:
        model = timm.create_model("resnet50.a1_in1k", pretrained=True).train().to(device, memory_format=layout)
        exact = gradient(model, x, labels, contextlib.nullcontext())
        for bits, adaptive in [(4, False), (2, False), (2, True)]:
            compressor = bw.compress_activations(bits, adaptive=adaptive)
            runs = (gradient(model, x, labels, compressor) for _ in range(adaptive + draws))
            cosines = [float(F.cosine_similarity(each, exact, 0)) for each in runs][adaptive:]  # it learns in the first
            figures = (f"{each(cosines):.3f}" for each in (statistics.median, min, max))
            summary = compressor.summary()
            print_row(name, f"{bits}" + ", adaptive" * adaptive, f"{summary.before / summary.after:.1f}", *figures)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--photos", type=Path, help="a table of photos and their ImageNet classes")
    parser.add_argument("--batch", type=int, default=8, help="of photos")
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--device", type=torch.device, default=default_device())
    args = parser.parse_args()
    print(describe(args.device) + "\n")
    if args.photos:
        print_cosines(args.photos, args.batch, args.draws, args.device)
        return
    if args.device.type != "cuda":
        parser.error("Time and memory are measured on a GPU. Without one, give --photos.")
    print_row("Case", "Method", "Time (ms)", "", "Saved (MiB)", "Peak (MiB)", header=True)
    for name in args.cases or CASES:
        case, widths = CASES[name]
        methods = {"float": lambda model, x: model, "checkpointing": checkpointed}
        print_case(
            case, measure(case, methods | {f"{bits} bits": partial(compressed, bits) for bits in widths}, args.device)
        )


if __name__ == "__main__":
    main()
