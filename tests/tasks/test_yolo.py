"""The built-in decoders, against Ultralytics' own head and torchvision's NMS."""

import pytest
import torch
from torch import nn
from torchvision.ops import batched_nms, box_convert

import bitwright as bw
from benchmarks.detectors import AnchorHead
from bitwright.tasks.boxes import Detections, suppressed
from bitwright.tasks.choice import Sample, chosen_task

SIZE, STRIDES = (64, 96), (8, 16, 32)


def maps(channels):
    return [torch.randn(2, channels, SIZE[0] // n, SIZE[1] // n) for n in STRIDES]


def task_of(outputs, decode=None, name=None, model=None, size=SIZE):
    return chosen_task(Sample(model or nn.Identity(), torch.rand(2, 3, *size), outputs, False), name, decode, False)


def assert_decodes(outputs, centres, scores, described, **options):
    """Compare the second image's boxes with what NMS keeps of these."""
    task, _ = task_of(outputs, **options)
    corners, (best, classes) = box_convert(centres[1], "cxcywh", "xyxy"), scores[1].max(1)
    kept = batched_nms(corners, best, classes, 0.45)[:20]
    found = task.decode(Sample(None, None, outputs, False).outputs, 2)[1]
    assert task.description.startswith(described)
    torch.testing.assert_close([x[:20] for x in found], [corners[kept], best[kept], classes[kept]], atol=1e-3, rtol=0)


def test_nms_is_torchvisions():
    corners = box_convert(torch.rand(400, 4) * 50 + 20, "cxcywh", "xyxy")
    found = Detections(corners, torch.rand(400) + 0.01, torch.randint(3, (400,)))
    assert torch.equal(suppressed(found).scores, found.scores[batched_nms(*found, 0.45)])


@torch.no_grad()
def test_yolov8():
    head = pytest.importorskip("ultralytics.nn.modules").Detect(nc=5, ch=(8, 8, 8)).eval()
    head.stride, features = torch.tensor(STRIDES).float(), [30 * x for x in maps(8)]
    returned = head(list(features))
    centres, scores = returned[0].mT.split([4, 5], 2)
    assert_decodes(returned, centres, scores, "YOLOv8's layout, decoded")
    with_masks = [torch.cat([returned[0], torch.randn(2, 32, 126)], 1), torch.randn(2, 32, 16, 24)]
    assert_decodes(with_masks, centres, scores, "YOLOv8's layout, decoded")
    assert_decodes(returned[0].mT, centres, scores, "YOLOv8's layout, decoded", decode="yolov8")
    raw = [branch[level](x) for level, x in enumerate(features) for branch in (head.cv2, head.cv3)]
    assert_decodes(raw, centres, scores, "YOLOv8's layout, raw", decode="yolov8")
    assert "--decode yolov5 or yolov8 or yolox" in task_of(raw)[1]  # 69 channels fit all three


def test_yolov8_end_to_end():
    rows = torch.tensor([[1.0, 2, 30, 40, 0.2, 3], [5, 6, 50, 60, 0.9, 1]]).expand(2, 2, 6)
    found = task_of(rows)[0].read([rows], 2)[0]
    assert (found.corners[0].tolist(), found.classes.tolist()) == ([5, 6, 50, 60], [1, 3])


@torch.no_grad()
def test_yolov5():
    head, features = AnchorHead([8] * 3, 4), maps(8)
    raw, decoded = head.train()(features), head.eval()(features)
    centres, scores = decoded[..., :4], decoded[..., 4:5] * decoded[..., 5:]
    assert_decodes((decoded, raw), centres, scores, "YOLOv5's layout, decoded")
    assert "default anchors" in task_of(raw, "yolov5")[0].description
    head.register_buffer("anchors", torch.full((3, 3, 2), 2.0))
    assert_decodes(raw, centres, scores, "YOLOv5's layout, raw, with its own", model=head)
    planar = [layer(x) for layer, x in zip(head.predict, features, strict=True)]
    assert_decodes(planar, centres, scores, "YOLOv5's layout, raw", model=head, decode="yolov5")


def test_yolox():
    levels = maps(9)
    logits = torch.cat([x.flatten(2) for x in levels], 2).mT
    raw = torch.cat([logits[..., :4], logits[..., 4:].sigmoid()], 2)
    cells = torch.tensor([(x, y, n) for n in STRIDES for y in range(SIZE[0] // n) for x in range(SIZE[1] // n)])
    centres = torch.cat([raw[..., :2] + cells[:, :2], raw[..., 2:4].exp()], 2) * cells[:, 2:]
    scores = raw[..., 4:5] * raw[..., 5:]
    assert_decodes(raw, centres, scores, "YOLOX's layout, raw")
    assert_decodes(torch.cat([centres, raw[..., 4:]], 2), centres, scores, "YOLOX's layout, decoded")
    for outputs in (levels, logits):
        assert task_of(outputs)[0].name == "other"
        assert_decodes(outputs, centres, scores, "YOLOX's layout, raw", decode="yolox")


@pytest.mark.parametrize(
    ("output", "name"),
    [
        (lambda: torch.randn(2, 10), "classification"),
        (lambda: nn.functional.normalize(torch.randn(2, 10)), "embedding"),
        (lambda: torch.randn(2, 5, *SIZE), "segmentation"),
        (lambda: torch.randint(5, (2, *SIZE)), "segmentation"),
        (lambda: torch.rand(2, 1, *SIZE).round(), "segmentation"),
        (lambda: torch.rand(2, 1, *SIZE), "other"),
        (lambda: torch.rand(2, 85, 4, 6), "other"),
        (lambda: torch.rand(2, 126, 9), "other"),
        (lambda: torch.tensor(1.0), "other"),
    ],
)
def test_the_guess(output, name):
    task, note = task_of(output())
    assert (task.name, "not recognized" in note) == (name, name == "other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decode": "yolox"}, "fit no YOLOX layout"),
        ({"name": "detection"}, "Give --decode FILE.py:function"),
        ({"name": "segmentation"}, "--task segmentation does not fit"),
        ({"decode": lambda y: y[0]}, "returns a Tensor"),
        ({"decode": lambda y: (torch.rand(3, 5), torch.rand(3), [0, 1, 2])}, r"shapes \[3, 5\]"),
        ({"decode": lambda y: ([[0.1, 0.1, 0.5, 0.5]], [0.9], [0])}, "shares of the image"),
        ({"decode": lambda y: ([[50, 50, 10, 10]], [0.9], [0])}, "held widths"),
        ({"decode": lambda y: y.boxes}, "raises AttributeError"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(bw.BitwrightError, match=message):
        task_of(torch.randn(2, 10), **options)
