"""Boxes and masks as users save them, and where they land in the network's input."""

import json

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from torchvision.ops import masks_to_boxes

import bitwright as bw
from bitwright.io.boxes import BoxLabels
from bitwright.io.coco_labels import read_coco
from bitwright.io.images import LETTERBOX, Crop, Framing
from bitwright.io.masks import IGNORED, read_masks
from bitwright.io.yolo_labels import read_yolo_dataset, read_yolo_folder

BOX = (0.25, 0.25, 0.75, 0.5, 2, False)
ROW = "2 0.5 0.375 0.5 0.25"


def put(path, content=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        Image.new("RGB", (40, 20)).save(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def by_name(labels):
    return {path.stem: rows for path, rows in labels.by_image.items()}


@pytest.mark.parametrize("sideways", [False, True])
@pytest.mark.parametrize("crop", [None, 0.8, LETTERBOX, Crop(0.875, "bilinear"), Crop(0.9, "bicubic", "squash")])
def test_labels_land_where_the_pixels_do(tmp_path, crop, sideways):
    painted, exif, framing = np.zeros((100, 200), np.uint8), Image.Exif(), Framing(1, 64, 80, crop)
    painted[30:60, 10:120], exif[ExifTags.Base.Orientation] = 255, 6 if sideways else 1
    Image.fromarray(np.rot90(painted, sideways)).save(image := put(tmp_path / "images/a.png"), exif=exif)
    Image.fromarray(painted).save(put(tmp_path / "masks/a.png"))
    white = framing.load(image) > 180
    objects = BoxLabels({image: [(0.05, 0.3, 0.6, 0.6, 0, False)]}).framed(framing)[image]
    assert (objects.corners - masks_to_boxes(white) - torch.tensor([0, 0, 1, 1])).abs().max() < 1
    mask = read_masks(tmp_path, tmp_path, framing, 2)[image].load()
    assert (masks_to_boxes(mask[None] == 1) - masks_to_boxes(white)).abs().max() <= 1
    assert bool((mask == IGNORED).any()) == (crop == LETTERBOX)


def test_a_box_that_the_crop_cuts_away_is_dropped(tmp_path):
    labels = BoxLabels({(image := put(tmp_path / "a.png")): [(0, 0, 0.2, 1, 0, False), BOX]})
    assert labels.framed(Framing(3, 16, 16, 1.0))[image].classes.tolist() == [2]


@pytest.mark.parametrize(
    ("images", "labels", "given"),
    [
        ("val", "val", "val"),
        ("set/images", "set/labels", "set"),
        ("images/val", "labels/val", "images/val"),
        ("images/val", "labels/val", "labels/val"),
        ("photos", "texts", "texts"),
        ("set/images/val", "set/labels/val", "path: set\nval: images/val\nnames: [a, b, c]"),
        ("valid/images", "valid/labels", "val: ../valid/images"),
    ],
)
def test_yolo_layouts(tmp_path, images, labels, given):
    for name in ("full", "empty", "missing"):
        put(tmp_path / images / f"{name}.jpg")
    put(tmp_path / labels / "full.txt", ROW)
    put(tmp_path / labels / "empty.txt", "")
    if ":" in given:
        found = read_yolo_dataset(put(tmp_path / "data.yaml", given), 3)
    else:
        found = read_yolo_folder(tmp_path / given, tmp_path / "photos", 3)
    assert (by_name(found), bool(found.names)) == ({"full": [BOX], "empty": [], "missing": []}, "names" in given)


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{ROW}\r\n\r\n",
        ROW.replace(" ", "\t").encode("utf-16"),
        f"# by hand\n{ROW}\n{ROW}",
        "2.000e+00 5e-1 3.75e-1 .5 .25",
        "2 0.25 0.25 0.75 0.3 0.5 0.5",
    ],
)
def test_yolo_rows(tmp_path, content):
    put(put(tmp_path / "a.png").with_suffix(".txt"), content)
    assert by_name(read_yolo_folder(tmp_path, tmp_path, 3)) == {"a": [BOX]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "gives no boxes"),
        (f"{ROW}\n2 20 10 8 8", "line 2 has numbers outside 0 to 1"),
        ("2 nan 0.5 0.5 0.5", "outside 0 to 1"),
        ("cat 0.5 0.5 0.5 0.5", "more than numbers"),
        ("3 0.5 0.5 0.5 0.5", "class 3, but the model has 3"),
        (f"{ROW} 0.9", "Write a class number"),
    ],
)
def test_bad_yolo_rows(tmp_path, content, message):
    put(put(tmp_path / "a.png").with_suffix(".txt"), content)
    with pytest.raises(bw.BitwrightError, match=message):
        read_yolo_folder(tmp_path, tmp_path, 3)


def coco(tmp_path, **changes):
    content = {
        "images": [{"id": n, "file_name": put(tmp_path / f"val2017/{n}.jpg").name} for n in (7, 9)],
        "categories": [{"id": n, "name": f"n{n}"} for n in (90, 1, 13)],
        "annotations": [
            {"image_id": 7, "category_id": 90, "bbox": [10, 5, 20, 5]},
            {"image_id": 7, "category_id": 1, "bbox": [0, 0, 40, 20], "iscrowd": 1},
        ],
    }
    return put(tmp_path / "annotations/instances_val2017.json", json.dumps(content | changes))


def test_coco(tmp_path):
    found = read_coco(coco(tmp_path), tmp_path / "annotations", 3)
    assert (by_name(found), found.names[2]) == ({"7": [BOX, (0, 0, 1, 1, 0, True)], "9": []}, "n90")
    with_parent = coco(tmp_path, categories=[{"id": n} for n in (0, 1, 13, 90)])
    assert read_coco(with_parent, tmp_path, 3).by_image == found.by_image


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"categories": [{"id": 1}, {"id": 90}]}, "2 categories, but the model has 3"),
        ({"images": [{"id": 7, "file_name": "gone.jpg"}]}, "neither beside it"),
        ({"annotations": [{"image_id": 7, "category_id": 1}]}, "'bbox' is missing"),
        ({"annotations": []}, "has no boxes"),
    ],
)
def test_bad_coco(tmp_path, changes, message):
    with pytest.raises(bw.BitwrightError, match=message):
        read_coco(coco(tmp_path, **changes), tmp_path, 3)


@pytest.mark.parametrize(
    ("name", "colour", "message"), [("a", (9, 9, 9), "value 9"), ("a", (1, 0, 0), "in colour"), ("b", 0, "no image")]
)
def test_bad_masks(tmp_path, name, colour, message):
    put(tmp_path / "images/a.jpg")
    Image.new("RGB", (4, 4), colour).save(put(tmp_path / f"masks/{name}.png"))
    with pytest.raises(bw.BitwrightError, match=message):
        read_masks(tmp_path / "masks", tmp_path / "images", Framing(3, 8, 8), 3)
