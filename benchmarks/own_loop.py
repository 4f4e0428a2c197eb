"""QAT of ResNet-18 in an ordinary training loop. Run: python -m benchmarks.own_loop TRAIN VAL

TRAIN and VAL are folders of photos. No labels are used: the loss is the KL divergence from the float teacher.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import torch

import bitwright as bw

from .accuracy import CASES, divergence
from .photos import evenly_spaced, find_photos, load_photos
from .timing import default_device, describe, print_row


def run_in_opencv(export, x):
    """Return the float output of an export with one input and one output, from OpenCV's Caffe runtime."""
    try:
        import cv2

        read = cv2.dnn.readNetFromCaffe
    except (ImportError, AttributeError):
        raise SystemExit('\nThe export was not run in OpenCV. Run: pip install "opencv-python-headless<5"') from None
    net, rows = read(*(str(export.cfg.with_suffix(each)) for each in (".stock.prototxt", ".caffemodel"))), []
    for sample in x.cpu().split(1):
        net.setInput(sample.contiguous().numpy())
        rows.append(torch.tensor(net.forward()).flatten())
    return torch.stack(rows)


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
    case = CASES["resnet18"]
    teacher, preprocess = bw.load(case.model, weights=args.weights).to(args.device), case.preprocess
    train, val = (load_photos(find_photos(each), case.size, case.crop) for each in (args.train, args.val))

    @torch.no_grad()
    def logits(function, pixels, to_input=preprocess):
        return torch.cat([function(to_input(batch.to(args.device))) for batch in pixels.split(16)])

    def score(name, function, to_input=preprocess):
        found = logits(function, val, to_input)
        print_row(name, f"{divergence(found, exact):.4f}", f"{(found.argmax(1) == exact.argmax(1)).float().mean():.1%}")

    exact, teacher_logits = logits(teacher, val), logits(teacher, train)
    calibration = preprocess(train[evenly_spaced(list(range(len(train))), 50)]).to(args.device)
    model = bw.prepare(copy.deepcopy(teacher), calibration[:1], preprocess=preprocess)
    bw.calibrate(model, calibration.split(10))
    print(f"{describe(args.device)}; {len(val)} photos\n")
    print_row("Model", "KL from float", "Same top class as float", header=True)
    score("Calibrated", model)

    with tempfile.TemporaryDirectory() as folder:
        export = bw.export_nnie(model, calibration[:1], folder, calibration=calibration)
        simulator = bw.nnie.Simulator(export.cfg)
        score("Its exported files, simulated", lambda x: simulator.run(x)["fc"], simulator.from_pixels)

        optimizer = torch.optim.Adam(model.train().parameters(), 3e-6)
        for batch in torch.randint(len(train), (args.steps, args.batch)):
            optimizer.zero_grad()
            divergence(model(preprocess(train[batch].to(args.device))), teacher_logits[batch]).backward()
            optimizer.step()
        score(f"After {args.steps} steps of Adam toward the float teacher", model.eval())
        in_opencv = run_in_opencv(export, simulator.from_pixels(val[:16]))
        print(f"\nOpenCV is within {(in_opencv - exact[:16].cpu()).abs().max():.1e} of the float logits.")


if __name__ == "__main__":
    main()
