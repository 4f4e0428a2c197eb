"""What `convert` says of its files, for each kind of model."""

import copy
import threading
from dataclasses import dataclass

import pytest
import torch
from PIL import Image
from torch import nn

import bitwright as bw
from benchmarks.detection import detections
from bitwright.int8.session import Session
from bitwright.io.images import Framing, ImageBatches, find_images
from bitwright.nnie import Preprocess, Simulator
from bitwright.plan.target import Target
from bitwright.reporting import Report
from bitwright.tasks.evaluator import FloatModel
from bitwright.tasks.scoring import Scoring, Wishes, float_copy
from bitwright.tasks.verdict import Effort, judge
from examples.boxes import map50, truth
from tests.models import Net, conv
from tests.writing import convert, save_photos, tiny

MARKUP = "<script>x</script>"


@pytest.fixture
def photos(tmp_path):
    return save_photos(tmp_path / "photos")


def squares():
    """A detector whose score is the brightness of each cell."""
    layer = nn.Conv2d(3, 1, 8, 8, bias=False)
    layer.weight.data.fill_(1 / 200)
    return layer


def bright_cells(y):
    rows, columns = (y[0, 0] > 0.6).nonzero().T
    return 8 * torch.stack([columns, rows, columns + 1, rows + 1], 1), y[0, 0, rows, columns], 0 * rows


def test_a_detector_against_labels_through_a_letterbox(run, tmp_path):
    (folder := tmp_path / "set").mkdir()
    for index in range(4):
        (image := Image.new("RGB", (64, 32))).paste("white", (16 * index, 16, 16 * index + 16, 32))
        image.save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"0 {index / 4 + 0.125} 0.75 0.25 0.5\n" + "0 .9 .1 .1 .1" * (index == 0))
    (folder / "classes.txt").write_text(MARKUP)
    given = ["--images", folder, "--labels", folder, "--out", tmp_path, "--size", 32, "--letterbox", "--steps", 0]
    code, text = run("convert", f"{__name__}:squares", *given, "--decode", f"{__file__}:bright_cells")
    report, page = Report.load(tmp_path / "model.report.json"), (tmp_path / "model.report.html").read_text()
    assert (code, text.count("Verdict: fine"), "in --images too" in text) == (0, 1, True), text
    first = report.evaluation.metrics[0]
    assert (first.original, first.quantized) == pytest.approx((0.8, 0.8), abs=0.01)  # four of five
    assert report.evaluation.pictures[1].quantized.boxes[0].corners == [8, 16, 16, 24]
    assert (page.count("<image "), page.count("&lt;script&gt;"), MARKUP in page) == (8, 8, False)


def test_a_detector_that_finds_nothing_is_not_called_perfect(photos, tmp_path):
    found = convert(photos, tmp_path / "out", decode=lambda y: ([], [], [])).report.evaluation
    assert (found.task, "finds nothing" in found.notes[0], found.loss > 0) == ("other", True, True)


@pytest.mark.parametrize("name", ["nnie", pytest.param("int8", marks=pytest.mark.thorough)])
def test_evaluate_gets_the_float_model_and_then_the_files(photos, tmp_path, name, device):
    model, pixels, seen = Net(lambda m, x: {"y": m.a(x)}, a=tiny()), torch.randint(256, (3, 3, 8, 8)), []

    def evaluate(run):
        seen.append(run(pixels / 255)["y"])
        return 1 / len(seen)

    with pytest.warns(bw.BitwrightWarning, match="not fine. It loses 0.5 of score"):
        done = convert(photos, tmp_path / "out", model, evaluate=evaluate, target=name, steps=2, device=device)
    if name == "nnie":
        (files,) = (simulator := Simulator(done.export.cfg)).run(simulator.from_pixels(pixels).to(device)).values()
    else:
        (files,) = Session(done.export.path)([pixels / 255])
    torch.testing.assert_close(seen, [model(pixels / 255)["y"], files.cpu()], atol=1e-6, rtol=0)
    assert str(done).endswith(str(done.report.verdict))


@pytest.mark.filterwarnings("ignore:The network ends")
def test_the_hosts_part_runs_too(photos, tmp_path):
    model = Net(lambda m, x: (m.a(x).cumsum(2), m.a(x)), a=tiny())
    done = convert(photos, tmp_path / "out", model)
    found = done.report.evaluation
    assert (done.export.host.exists(), found.source, 0 < found.loss < 0.05) == (True, "Exported files", True)


@dataclass(frozen=True)
class Unreadable(bw.NNIE):
    load_export = Target.load_export


def test_a_target_that_cannot_run_its_files_says_so(photos, tmp_path):
    done = convert(photos, tmp_path / "out", target=Unreadable())
    assert (done.report.evaluation.source, "has no load_export method" in str(done)) == ("Simulation", True)


def brighter():
    layer = nn.Conv2d(3, 3, 1)
    layer.weight.data, layer.bias.data = torch.eye(3)[..., None, None], torch.zeros(3)
    return layer


@pytest.mark.parametrize(
    ("build", "given", "task", "pictures"),
    [(brighter, None, "image", 2), (lambda: conv(3), None, "segmentation", 2), (tiny, "embedding", "embedding", 0)],
)
def test_other_tasks(photos, tmp_path, build, given, task, pictures):
    done = convert(photos, tmp_path / "out", build(), task=given, bits=16)
    assert (done.report.evaluation.task, len(done.report.evaluation.pictures)) == (task, pictures)
    assert Report.load(tmp_path / "out/model.report.json") == done.report


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "pose"}, "Give one of classification"),
        ({"decode": "yolov9"}, "or FILE.py:function"),
        ({"decode": "yolox", "task": "image"}, "Leave one out"),
        ({"evaluate": 3}, "must be a function"),
        ({"evaluate": lambda run: None}, "Return one finite number"),
        ({"labels": __file__}, "does not suit this model"),
    ],
)
def test_bad_options_stop_it_before_the_work(photos, tmp_path, monkeypatch, options, message):
    monkeypatch.delattr("bitwright.conversion.Tuner")
    with pytest.raises(bw.BitwrightError, match=message):
        convert(photos, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_model_that_cannot_be_copied_is_built_again():
    (model := tiny(1)).lock = threading.Lock()
    assert torch.equal(float_copy(model, tiny)[0].weight, model[0].weight)


def fastestdet_boxes(y):
    corners, scores, classes = detections(y[0])
    return 352 * corners, scores, classes


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:The network ends")
def test_the_reported_map_agrees_with_an_independent_one(outside_data, tmp_path):
    path, folder, step = outside_data("weights/FastestDet.onnx"), outside_data("coco128"), Preprocess(order="BGR")
    options = {"bgr": True, "size": None, "labels": folder / "val", "decode": fastestdet_boxes, "batch": 8}
    done = convert(folder / "train", tmp_path, path, **options)
    model, simulator, paths = bw.load(path), Simulator(done.export.cfg), find_images(folder / "val")
    with torch.no_grad():
        exact = [model(step(simulator.pixels_of(each)))[0] for each in paths]
    maps = (map(simulator.run(simulator.load(each)).get, done.export.outputs) for each in paths)
    files = [torch.cat([presence.sigmoid(), boxes, classes.softmax(1)], 1)[0] for presence, boxes, classes in maps]
    theirs = [map50(list(map(detections, each)), list(map(truth, paths))) for each in (exact, files)]
    reported = done.report.evaluation.metrics[0]
    assert [reported.original, reported.quantized] == pytest.approx(theirs, abs=0.001)


@pytest.mark.thorough
@torch.no_grad()
def test_without_labels_a_damaged_yolox_is_not_fine(outside_data):
    model, folder = bw.load(outside_data("models/yolox_nano.onnx")), outside_data("coco128/train")
    images = ImageBatches(find_images(folder)[:8], Framing(3, 416, 416), Preprocess(scale=1, order="BGR"), 2)
    scoring = Scoring(FloatModel(model, torch.device("cpu"), images.preprocess), images, folder, Wishes())
    evaluator, verdicts = scoring.evaluator((x,) for x in images), []
    for noise in (0.005, 0.04):
        damaged = copy.deepcopy(model)
        for weight in (x for x in damaged.parameters() if x.dim() == 4):
            weight.mul_(1 + noise * torch.randn_like(weight))
        verdicts.append(judge(evaluator(damaged), Effort(8, 0, True)).fine)
    assert (scoring.task.description, verdicts) == ("YOLOX's layout, raw", [True, False])
