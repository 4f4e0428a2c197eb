"""The accuracy after each PTQ stage of `bitwright.convert`. Run: python -m benchmarks.accuracy DATA

DATA holds photos/, coco128/ (each with train/ and val/) and weights/. The conversion sees only train/, without its
labels. The exported files are scored on val/ in the simulator, against the original float model.
"""

import argparse
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import bitwright as bw
from bitwright.nnie import Preprocess, Simulator
from examples.boxes import map50, truth

from .detection import detections, on_host
from .photos import find_photos, load_photos
from .timing import default_device, describe, print_row


@dataclass(frozen=True)
class Case:
    model: str
    weights: str | None
    preprocess: Preprocess
    images: str = "photos"
    size: int = 224
    crop: float | None = None  # the centre crop that the model's library states, and so `convert` uses

    def input_options(self):
        """Return the keywords of `convert` that state the preprocessing."""
        step = self.preprocess
        return {"mean": step.mean, "std": step.std, "scale": step.scale, "bgr": step.order == "BGR"}


CASES = {
    "resnet18": Case(
        "timm:resnet18.a1_in1k", None, Preprocess((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), crop=0.95
    ),
    "squeezenet": Case(
        "torchvision:squeezenet1_1",
        "squeezenet1_1.caffe_fp16.safetensors",
        Preprocess((104, 117, 123), scale=1, order="BGR"),
        crop=0.875,
    ),
    "efficientnet-lite0": Case(
        "timm:tf_efficientnet_lite0", "tf_efficientnet_lite0.fp16.safetensors", Preprocess(0.5, 0.5), crop=0.875
    ),
    "fastestdet": Case("FastestDet.onnx", None, Preprocess(order="BGR"), "coco128", 352),
}
# `steps=1` isolates GPTQ: the one step has a tenth of the learning rate, and moves no weight to another level.
STAGES = {"calibrated": {"steps": 0}, "gptq": {"steps": 1}, "distilled": {}}


def divergence(logits, exact):
    return F.kl_div(logits.log_softmax(1), exact.log_softmax(1), reduction="batchmean", log_target=True)


def scores(outputs, exact, paths):
    if outputs.dim() > 2:
        return "", "", f"{map50(map(detections, outputs), [truth(path) for path in paths]):.3f}"
    return f"{divergence(outputs, exact):.4f}", f"{(outputs.argmax(1) == exact.argmax(1)).float().mean():.1%}", ""


@torch.no_grad()
def measure(name, stages, data, device):
    case, step = CASES[name], CASES[name].preprocess
    model = str(data / "weights" / case.model) if case.model.endswith(".onnx") else case.model
    weights = data / "weights" / (case.weights or f"{name}.safetensors")
    weights = weights if case.weights or weights.exists() else None  # otherwise, from the hub
    paths = find_photos(data / case.images / "val")
    pixels = load_photos(paths, case.size).to(device).split(16)
    original = bw.load(model, weights=weights).to(device)
    exact = torch.cat([original(step(batch)) for batch in pixels]).cpu()
    if exact.dim() > 2:
        print_row(name, "float", *scores(exact, exact, paths), "")
    options = {"weights": weights, "device": device, "progress": False, **case.input_options()}
    for stage in stages:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            conversion = bw.convert(model, data / case.images / "train", folder, **options, **STAGES[stage])
            seconds = time.perf_counter() - start
            simulator = Simulator(conversion.export.cfg)
            results = [list(simulator.run(simulator.from_pixels(batch)).values()) for batch in pixels]
        outputs = torch.cat([on_host(*each) if len(each) > 1 else each[0].flatten(1) for each in results]).cpu()
        print_row(name, stage, *scores(outputs, exact, paths), f"{seconds:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--stages", nargs="+", choices=list(STAGES), default=list(STAGES))
    parser.add_argument("--device", type=torch.device, default=default_device())
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    print(describe(args.device) + "\n")
    print_row("Model", "Stage", "KL from float", "Same top class", "mAP50", "Seconds", header=True)
    for name in args.models:
        measure(name, args.stages, args.data, args.device)


if __name__ == "__main__":
    main()
