"""Ultralytics' checkpoints, and its trainer. Models are built from local descriptions, and images made here."""

import sys
from types import ModuleType

import pytest
import torch
from PIL import Image
from torch import nn

import bitwright as bw
from bitwright.errors import ArgumentError, BitwrightWarning
from bitwright.runtime.prepared import find_runtime
from tests.importers.files import in_onnxruntime, on_chip_and_host, photos
from tests.models import relative_error

ultralytics = pytest.importorskip("ultralytics")
SIZE = 64


def checkpoint(name, folder):
    """Random weights, with the statistics that make each layer's output depend on the image."""
    yolo = ultralytics.YOLO(f"{name}.yaml")
    for norm in (each for each in yolo.model.modules() if isinstance(each, nn.BatchNorm2d)):
        norm.momentum = 1.0
    with torch.no_grad():
        yolo.model.train()(torch.rand(8, 3, SIZE, SIZE))
    yolo.save(path := folder / "best.pt")
    return path


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


@pytest.mark.parametrize(
    ("name", "outputs"), [("yolov8n-seg", 10), slow("yolov8n", 6), slow("yolov8n-pose", 9), slow("yolov5n", 6)]
)
def test_to_nnie(name, outputs, tmp_path):
    path, pixels = checkpoint(name, tmp_path), torch.randint(256, (1, 3, SIZE, SIZE))
    with pytest.warns(BitwrightWarning):
        done = bw.convert(f"ultralytics:{path}", photos(tmp_path / "photos"), tmp_path / "out", size=SIZE, steps=0)
    assert (len(done.export.outputs), "letterboxed" in str(done)) == (outputs, True)
    theirs = ultralytics.YOLO(path).model(pixels / 255)[0]
    theirs = list(theirs) if isinstance(theirs, tuple) else [theirs]
    assert max(map(relative_error, on_chip_and_host(done.export, pixels), theirs)) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["yolo11n", "yolov8n", "yolov8n-seg", "yolov8n-pose", "yolov5n"])
def test_to_int8_which_its_own_predictor_runs(name, tmp_path, recwarn):
    path, folder = checkpoint(name, tmp_path), photos(tmp_path / "photos")
    export = bw.convert(f"ultralytics:{path}", folder, tmp_path / "out", size=SIZE, steps=0, target="int8").export
    assert export.dynamic_batch
    assert len(in_onnxruntime(export.path, torch.rand(2, 3, SIZE, SIZE))) == 1 + ("seg" in name)
    (result,) = ultralytics.YOLO(export.path).predict(Image.new("RGB", (200, 50)), device="cpu")
    assert result.names == ultralytics.YOLO(path).names


def dataset(folder):
    for part in ("images", "labels"):
        (folder / part).mkdir()
    for index in range(8):
        image = Image.effect_noise((SIZE, SIZE), 30).convert("RGB")
        image.paste((255, 0, 0), (16, 16, 48, 48))
        image.save(folder / f"images/{index}.png")
        (folder / f"labels/{index}.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    (path := folder / "data.yaml").write_text(f"path: {folder}\ntrain: images\nval: images\nnames: [square]\n")
    return path


def test_prepare_then_train_validate_and_export(tmp_path, monkeypatch, device, recwarn):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # which would download one
    yolo, rounded = ultralytics.YOLO(checkpoint("yolov8n", tmp_path)), []
    bw.prepare(yolo, x := torch.rand(1, 3, SIZE, SIZE), preprocess=bw.nnie.Preprocess())
    yolo.add_callback(
        "on_train_batch_end", lambda trainer: rounded.append(find_runtime(trainer.model).observers.has_ranges())
    )
    options = {"imgsz": SIZE, "batch": 4, "nbs": 4, "workers": 0, "plots": False, "amp": False, "device": device}
    metrics = yolo.train(data=dataset(tmp_path), epochs=1, project=tmp_path / "runs", **options)
    assert (rounded, "metrics/mAP50(B)" in metrics.results_dict) == ([True, True], True)
    assert find_runtime(yolo.trainer.ema.ema).observers.has_ranges()
    with bw.float_mode(yolo):
        in_float = yolo.model(x)[1]["boxes"]
    assert 1e-4 < relative_error(yolo.model(x)[1]["boxes"], in_float) < 1
    assert len(bw.export_nnie(yolo, x, tmp_path / "python").outputs) == 6
    done = bw.convert(f"ultralytics:{yolo.trainer.best}", tmp_path / "images", tmp_path / "out", steps=0)
    assert (done.export.inputs, len(done.export.outputs)) == ({"data": (1, 3, SIZE, SIZE)}, 6)
    assert not [each for each in recwarn if "rounds otherwise" in str(each.message)]


def test_a_checkpoint_of_the_yolov5_repository(tmp_path, monkeypatch):
    """Its classes are stand-ins of the same names. Only their fields are in the file."""
    for name in ("models", "models.yolo", "models.common"):
        monkeypatch.setitem(sys.modules, name, ModuleType(name))

    def named(module, name, like):
        kind = vars(sys.modules[module]).setdefault(name, type(name, (nn.Module,), {"__module__": module}))
        vars(made := kind()).update(vars(like))
        return made

    stem, head = (
        named("models.common", "Conv", ultralytics.nn.modules.Conv(3, 8, 8, 8, 0)),
        named("models.yolo", "Detect", nn.Module()),
    )
    stem.f, head.f, head.nc, head.stride, head.m = -1, [0], 1, torch.tensor([8.0]), nn.ModuleList([nn.Conv2d(8, 12, 1)])
    head.register_buffer("anchors", torch.tensor([[[1.0, 2.0], [3.0, 4.0]]]))
    nn.init.zeros_(head.m[0].weight), nn.init.zeros_(head.m[0].bias)
    network = named("models.yolo", "Model", nn.Module())
    network.model = nn.Sequential(stem, head)
    torch.save({"model": network.half()}, path := tmp_path / "v5.pt")
    boxes = bw.load(f"ultralytics:{path}")(torch.rand(1, 3, 16, 24))
    assert boxes[0, [1, 11]].tolist() == [[12, 4, 8, 16, 0.5, 0.5], [20, 12, 24, 32, 0.5, 0.5]]


def test_only_the_explicit_form_opens_a_pickle_and_nothing_is_downloaded(tmp_path):
    with pytest.raises(ArgumentError, match="ultralytics:"):
        bw.load(checkpoint("yolov8n", tmp_path))
    with pytest.raises(ArgumentError, match=r"yolov8n\.pt is missing"):
        bw.load("ultralytics:yolov8n.pt")
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "plain.pt")
    with pytest.raises(ArgumentError, match="as a model of Ultralytics"):
        bw.load(f"ultralytics:{tmp_path / 'plain.pt'}")
