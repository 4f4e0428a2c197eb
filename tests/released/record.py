"""Record what users store, with whichever bitwright is installed. Run: python -m tests.released.record FOLDER

`tests/data/released` was made with commit 9ddebc7. It stands for users' files, so it is never written again. A release
that changes a format records a new folder beside it.
"""

import contextlib
import copy
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from PIL import Image
from torch import nn

import actnn
import bitwright as bw
import nnieqat
from bitwright.cli import main

from .models import (
    CASES,
    PREPROCESS,
    NormAndReLU,
    OtherLayers,
    Transformer,
    frozen_norms,
    imported,
    plain,
    training_step,
)


def record_prepared(folder, name, x):
    build, options = CASES[name]
    model = bw.prepare(build(), x[:2], **options)
    torch.save(copy.deepcopy(model).state_dict(), folder / f"{name}.untuned.pth")
    bw.finetune(model, x, steps=2, checkpoint=folder / f"{name}.resume", progress=False)
    if name == "int8_learned":
        dict(model.named_parameters())["0.bitwright.stretch"].data.fill_(-0.2)
    for _ in range(2):
        model.train()(x[:8]).sum().backward()
    model.zero_grad()
    if name == "nnie_frozen":
        bw.freeze(model)
    torch.save(model.state_dict(), folder / f"{name}.pth")
    torch.save(model, folder / f"{name}.pickle")
    bw.report(model, x[:4]).save(folder / f"{name}.json")
    with torch.no_grad():
        results = {"eval": model.eval()(x[:8])}
        with bw.float_mode(model):
            results["float"] = model(x[:8])
    results["train"], results["gradient"] = training_step(model, x[:8])
    return results


def record_frozen_norms(folder, x):
    for target in (bw.NNIE(), bw.Int8()):
        model = frozen_norms()
        for norm in (model[1], model[4]):
            norm.weight.uniform_(0.5, 2), norm.bias.uniform_(-1, 1)
        bw.calibrate(bw.prepare(model, x[:2], target), x)
        with torch.no_grad():
            stored = {"model": model, "state_dict": model.state_dict(), "eval": model.eval()(x[:8])}
        torch.save(stored, folder / f"frozen_norms_{type(target).__name__.lower()}.pickle")


def record_frozen_norms_resume(folder, x):
    for target in (bw.NNIE(), bw.Int8()):
        name = f"frozen_norms_{type(target).__name__.lower()}"
        model = frozen_norms()
        model.load_state_dict(torch.load(folder / f"{name}.pickle", weights_only=False)["state_dict"], strict=False)
        bw.finetune(bw.prepare(model, x[:2], target), x, steps=2, checkpoint=folder / f"{name}.resume", progress=False)


def record_other_layers(folder, x):
    model = bw.prepare(OtherLayers(), x[:2]).eval()
    bw.calibrate(model, x)
    with tempfile.TemporaryDirectory() as scratch:
        outputs = bw.export_nnie(model, x[:1], scratch).outputs
    torch.save({"state_dict": model.state_dict(), "outputs": outputs}, folder / "other_layers.pth")


def record_transformer(folder):
    torch.manual_seed(0)
    model, ids = Transformer().eval(), torch.randint(9, (16, 5))
    untuned = copy.deepcopy(model.state_dict())
    bw.prepare(model, ids, bw.Int8())
    bw.finetune(model, ids, steps=2, checkpoint=folder / "transformer.resume", progress=False)
    with torch.no_grad():
        stored = {"model": model, "state_dict": model.state_dict(), "untuned": untuned, "ids": ids, "eval": model(ids)}
    torch.save(stored, folder / "transformer.pickle")


def record_others(folder, x):
    """Whole models that hold our functions or classes in other ways."""
    compressed = plain()
    actnn.QModule.convert_layers(compressed)
    models = {
        "uncalibrated": bw.prepare(plain(), x),
        "graph_module": bw.prepare(torch.fx.symbolic_trace(plain()), x),
        "folded": bw.fold_batchnorm(nn.Sequential(nn.Conv2d(3, 4, 3), NormAndReLU(4)), x),
        "nnieqat": nnieqat.merge_freeze_bn(nnieqat.register_quantization_hook(plain())),
        "actnn": compressed,
    }
    bw.calibrate(models["graph_module"], x)
    torch.save({"preprocess": PREPROCESS, "compressor": bw.compress_activations(2)}, folder / "settings.pickle")
    for name, model in models.items():
        torch.save(model, folder / f"{name}.pickle")
    return {name: {"train": training_step(model, x[:8])[0]} for name, model in models.items()}


def record_imported(folder):
    """An ONNX file, the `.resume` files of its interrupted `convert`s, and its export's names. Needs onnx2torch."""
    path, names = folder / "imported.onnx", {}
    torch.onnx.export(imported(), (torch.rand(1, 3, 8, 8),), path, dynamo=False, opset_version=11)
    for target in ("nnie", "int8"):
        command = ["convert", path, "--images", folder / "images", "--name", f"imported_{target}", "--target", target]
        stopped = mock.patch.object(bw.reporting.Report, "save", side_effect=KeyboardInterrupt)
        with stopped, contextlib.suppress(SystemExit):
            main([*map(str, command), "--out", str(folder), "--steps", "3"])
    for flags in ((), ("--output", "act/Mul")):
        with tempfile.TemporaryDirectory() as out:
            with contextlib.suppress(SystemExit):
                main(["convert", str(path), "--images", str(folder / "images"), "--out", out, "--steps", "0", *flags])
            simulator = bw.nnie.Simulator(f"{out}/model.cfg")
            names[" ".join(flags)] = [*simulator.input_shapes, *simulator.run(torch.zeros(1, 3, 8, 8))]
    (folder / "imported.json").write_text(json.dumps(names) + "\n")


def record_convert(folder, pixels):
    """The `.resume` files that an interrupted `convert` leaves."""
    torch.save(plain().state_dict(), folder / "convert.pth")
    (images := folder / "images").mkdir()
    for index, image in enumerate(pixels[:8]):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(images / f"{index}.png")
    for target, flags in {"nnie": ["--output", "2"], "int8": []}.items():
        command = ["convert", "tests.released.models:plain", "--weights", folder / "convert.pth", "--images", images]
        command += ["--out", folder, "--name", f"convert_{target}", "--target", target, "--size", 8, "--steps", 3]
        with mock.patch.object(bw.reporting.Report, "save", side_effect=KeyboardInterrupt):
            try:
                main([*map(str, command), "--std", "0.2,0.3,0.4", *flags])
            except SystemExit:
                continue


if __name__ == "__main__":
    torch.manual_seed(0)
    out = Path(sys.argv[1])
    pixels = (torch.nn.functional.interpolate(torch.rand(24, 3, 3, 3), 8, mode="bilinear") * 255).byte()
    expected = {name: record_prepared(out, name, PREPROCESS(pixels)) for name in CASES}
    torch.save({"pixels": pixels, **expected, **record_others(out, PREPROCESS(pixels))}, out / "expected.pth")
    record_convert(out, pixels)
    record_imported(out)
    record_frozen_norms(out, PREPROCESS(pixels))
    record_frozen_norms_resume(out, PREPROCESS(pixels))
    record_other_layers(out, PREPROCESS(pixels))
    record_transformer(out)
