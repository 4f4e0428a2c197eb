"""The accuracy of `bitwright.convert`, as each technique is added. Run: python -m benchmarks.accuracy DATA

DATA holds photos/ and coco128/ (each with train/ and val/), models/ and weights/. The conversion sees only train/,
without its labels. The exported files are scored on val/, by code that the library does not share.
"""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import bitwright as bw
from bitwright.nnie import Preprocess
from examples.boxes import map50, truth

from .detection import detections, yolox_detections
from .photos import find_photos, load_photos
from .timing import default_device, describe, print_row


@dataclass(frozen=True)
class Case:
    model: str
    weights: str | None
    preprocess: Preprocess
    images: str = "photos"
    size: tuple[int, int] = (224, 224)
    decode: Callable | None = None  # without it, a model of coco128 is scored by its outputs' error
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
    "yolox-nano": Case(
        "models/yolox_nano.onnx", None, Preprocess(scale=1, order="BGR"), "coco128", (416, 416), yolox_detections
    ),
    "fastestdet": Case("weights/FastestDet.onnx", None, Preprocess(order="BGR"), "coco128", (352, 352), detections),
    "yunet": Case("models/yunet.onnx", None, Preprocess(scale=1, order="BGR"), "coco128", (320, 320)),
    "ultraface": Case("models/ultraface_rfb.onnx", None, Preprocess(127, 128, scale=1), "coco128", (240, 320)),
}
# `steps=1` isolates GPTQ: the one step has a tenth of the learning rate, and moves no weight to another level.
STAGES = {
    "calibrated": {"steps": 0, "per": "tensor", "equalize": False},
    "per-channel": {"steps": 0, "equalize": False},
    "equalized": {"steps": 0},
    "gptq": {"steps": 1},
    "distilled": {},
    "max-loss": {"max_loss": 0.01},
    "distilled-alone": {"per": "tensor", "equalize": False},
}


def divergence(logits, exact):
    return F.kl_div(logits.log_softmax(1), exact.log_softmax(1), reduction="batchmean", log_target=True)


def figure(case, outputs, exact, paths):
    if case.decode is not None:
        return f"mAP50 {map50(map(case.decode, outputs[0]), [truth(path) for path in paths]):.3f}"
    if case.images == "photos":
        logits, wanted = outputs[0].flatten(1), exact[0]
        return f"KL {divergence(logits, wanted):.4f}, {(logits.argmax(1) == wanted.argmax(1)).float().mean():.1%} same"
    errors = [(got.reshape(each.shape) - each).norm() / each.norm() for got, each in zip(outputs, exact, strict=True)]
    return f"error {torch.stack(errors).mean():.2%}"


@torch.no_grad()
def outputs_of(run, batches, step):
    results = (run(step(batch)) for batch in batches)
    listed = ([each.cpu()] if isinstance(each, torch.Tensor) else [y.cpu() for y in each] for each in results)
    return [torch.cat(each) for each in zip(*listed, strict=True)]


def measure(name, stages, target, data, device):
    case = CASES[name]
    model = str(data / case.model) if case.model.endswith(".onnx") else case.model
    weights = data / "weights" / (case.weights or f"{name}.safetensors")
    weights = weights if case.weights or weights.exists() else None  # otherwise, from the hub
    paths = find_photos(data / case.images / "val")
    batches = load_photos(paths, case.size).to(device).split(16)
    exact = outputs_of(bw.load(model, weights=weights).to(device), batches, case.preprocess)
    if case.decode is not None:
        print_row(name, "float", figure(case, exact, exact, paths), "", "", "", "")
    options = {"weights": weights, "size": case.size, "device": device, "progress": False, **case.input_options()}
    for stage in stages:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            with warnings.catch_warnings(action="ignore", category=bw.BitwrightWarning):  # the verdict has a column
                done = bw.convert(
                    model, data / case.images / "train", folder, target=target, **options, **STAGES[stage]
                )
            seconds = time.perf_counter() - start
            run = {"nnie": bw.NNIE, "int8": bw.Int8}[target]().load_export(done.export, done.model, device)
            outputs = outputs_of(lambda x, run=run: run([x]), batches, case.preprocess)
        report = done.report
        latency, wide = report.cost and f"{report.cost.latency_ms:.2f}", sum("16" in row.format for row in report.rows)
        verdict = f"{'fine' if report.verdict.fine else 'not fine'}, {report.evaluation.loss:.3f}"
        print_row(name, stage, figure(case, outputs, exact, paths), verdict, latency or "", wide, f"{seconds:.0f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--stages", nargs="+", choices=list(STAGES), default=list(STAGES))
    parser.add_argument("--target", choices=["nnie", "int8"], default="nnie")
    parser.add_argument("--device", type=torch.device, default=default_device())
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False
    print(describe(args.device) + "\n")
    print_row("Model", "Stage", "On val", "Verdict, its loss", "Estimated ms", "16-bit inputs", "Seconds", header=True)
    for name in args.models:
        measure(name, args.stages, args.target, args.data, args.device)


if __name__ == "__main__":
    main()
