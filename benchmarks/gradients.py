"""The cosine of compressed gradients to exact ones, on pretrained weights. Run: python -m benchmarks.gradients CSV"""

import argparse
import contextlib
import statistics
from pathlib import Path

import timm
import torch
import torch.nn.functional as F

import bitwright as bw
from bitwright.nnie import Preprocess
from examples.imagenet_parts import labelled_files

from .photos import evenly_spaced, load_photos
from .timing import default_device, describe, print_row

IMAGENET, CENTRED = Preprocess((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), Preprocess((0.5,) * 3, (0.5,) * 3)


def resnet():
    return timm.create_model("resnet50.a1_in1k", pretrained=True)


def vit():
    from transformers import ViTForImageClassification

    return ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")


RESNET_BITS = [(4, False), (2, False), (2, True)]
CASES = {
    "resnet50": (resnet, IMAGENET, torch.contiguous_format, RESNET_BITS),
    "resnet50-channels-last": (resnet, IMAGENET, torch.channels_last, RESNET_BITS),
    "vit": (vit, CENTRED, torch.contiguous_format, [(4, False)]),
}


def gradient(model, x, labels, context):
    with context:
        y = model(x)
    grads = torch.autograd.grad(F.cross_entropy(getattr(y, "logits", y), labels), list(model.parameters()))
    return torch.cat([each.flatten() for each in grads]).double()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a .csv with the header file,label, of ImageNet class indices")
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--device", type=torch.device, default=default_device())
    args = parser.parse_args()
    answers = dict(labelled_files(args.photos.parent, args.photos.stem))
    paths = evenly_spaced(sorted(answers), args.batch)
    pixels = load_photos(paths, 224, crop=0.875)
    labels = torch.tensor([answers[path] for path in paths], device=args.device)
    print(describe(args.device) + "\n")
    print_row("Model", "Bits", "Saved, times less", "Cosine: median", "Lowest", "Highest", header=True)
    for name in args.cases:
        build, preprocess, memory_format, widths = CASES[name]
        model = build().train().to(args.device, memory_format=memory_format)
        x = preprocess(pixels).to(args.device).contiguous(memory_format=memory_format)
        exact = gradient(model, x, labels, contextlib.nullcontext())
        for bits, adaptive in widths:
            compressor = bw.compress_activations(bits, adaptive=adaptive, seed=0)
            runs = (gradient(model, x, labels, compressor) for _ in range(adaptive + args.draws))
            cosines = [float(F.cosine_similarity(each, exact, 0)) for each in runs][adaptive:]  # after one warm-up run
            figures = (f"{each(cosines):.3f}" for each in (statistics.median, min, max))
            summary = compressor.summary()
            print_row(name, f"{bits}" + ", adaptive" * adaptive, f"{summary.before / summary.after:.1f}", *figures)


if __name__ == "__main__":
    main()
