"""What an ordinary training loop does for a prepared ResNet-18. Run: python -m benchmarks.own_loop TRAIN VAL

TRAIN and VAL are folders of photos. No labels are used.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import torch

import bitwright as bw
from bitwright.cli.models import load_model
from bitwright.images import Framing, evenly, find_images
from bitwright.nnie.opencv import run_in_opencv
from bitwright.nnie.preprocess import chip_step

from .accuracy import divergence
from .timing import default_device, describe, print_row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path)
    parser.add_argument("val", type=Path)
    parser.add_argument("--weights", type=Path, help="a local copy of timm's resnet18.a1_in1k")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--device", type=torch.device, default=default_device())
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    source = load_model("timm:resnet18.a1_in1k", args.weights, None)
    teacher, preprocess = source.model.to(args.device), source.preprocess
    framing = Framing(3, 224, 224, source.crop)
    train, val = (framing.load_all(find_images(each)) for each in (args.train, args.val))

    @torch.no_grad()
    def logits(function, pixels):
        return torch.cat([function(preprocess(batch.to(args.device))) for batch in pixels.split(16)])

    def score(name, function):
        found = logits(function, val)
        print_row(name, f"{divergence(found, exact):.4f}", f"{(found.argmax(1) == exact.argmax(1)).float().mean():.1%}")

    exact, taught = logits(teacher, val), logits(teacher, train)
    calibration = preprocess(train[evenly(list(range(len(train))), 50)]).to(args.device)
    model = bw.prepare(copy.deepcopy(teacher), calibration[:1], preprocess=preprocess)
    bw.calibrate(model, calibration.split(10))
    print(f"{describe(args.device)}; {len(val)} photos\n")
    print_row("Model", "KL from float", "Same top class as float", header=True)
    score("Calibrated", model)

    with tempfile.TemporaryDirectory() as folder:
        export = bw.export_nnie(model, calibration[:1], folder, calibration=calibration)
        gains = torch.tensor(chip_step(preprocess)[1], device=args.device).reshape(-1, 1, 1)
        simulator = bw.nnie.Simulator(export.cfg)
        score("Its exported files, simulated", lambda x: simulator.run(x / gains)["fc"])

        optimizer = torch.optim.Adam(model.train().parameters(), 3e-6)
        for batch in torch.randint(len(train), (args.steps, args.batch)):
            optimizer.zero_grad()
            divergence(model(preprocess(train[batch].to(args.device))), taught[batch]).backward()
            optimizer.step()
        score(f"After {args.steps} steps of Adam toward the float outputs", model.eval())
        try:
            in_opencv = run_in_opencv(export, preprocess(val[:16].to(args.device)) / gains)[0]
        except bw.BitwrightError as error:
            raise SystemExit(f"\nThe export was not run in OpenCV. {error}") from None
        print(f"\nOpenCV is within {(in_opencv - exact[:16].cpu()).abs().max():.1e} of the float logits.")


if __name__ == "__main__":
    main()
