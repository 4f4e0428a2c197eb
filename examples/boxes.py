"""YOLO-format data, and mAP50. Each image has a .txt beside it, with `class cx cy w h` in 0..1 for each box."""

import torch
from torchvision.datasets.folder import IMG_EXTENSIONS, pil_loader
from torchvision.ops import box_convert, box_iou
from torchvision.transforms.functional import pil_to_tensor


def truth(image):
    """Return the corners and classes of an image's boxes. Without a .txt, it has none."""
    path = image.with_suffix(".txt")
    try:
        rows = [[float(each) for each in line.split()] for line in path.read_text().splitlines() if line.strip()]
    except FileNotFoundError:
        rows = []
    except ValueError:
        raise SystemExit(f"error: {path} must hold only numbers.") from None
    if not all(len(row) == 5 and row[0] >= 0 and all(0 <= each <= 1 for each in row[1:]) for row in rows):
        raise SystemExit(f"error: each row of {path} must be a class index, and then cx cy w h from 0 to 1.")
    numbers = torch.tensor(rows).reshape(-1, 5)
    return box_convert(numbers[:, 1:], "cxcywh", "xyxy"), numbers[:, 0].long()


def load_split(folder, size, device):
    """Return all of a folder's images as RGB bytes, stretched to a square, and each one's `truth`."""
    paths = sorted(path for path in folder.iterdir() if path.suffix.lower() in IMG_EXTENSIONS)
    truths = [truth(path) for path in paths]
    if not any(len(labels) for _, labels in truths):
        raise SystemExit(f"error: {folder} has no image with boxes in a .txt beside it.")
    return torch.stack([pil_to_tensor(pil_loader(path).resize((size, size))) for path in paths]).to(device), truths


def map50(predicted, expected):
    """Return the mean over classes of precision at COCO's 101 recall levels, with a match at an IoU of 0.5."""
    found = []
    for (boxes, scores, classes), (wanted, labels) in zip(predicted, expected, strict=True):
        overlaps = box_iou(boxes, wanted) * (classes[:, None] == labels)
        for row, score, label in zip(overlaps, scores.tolist(), classes.tolist(), strict=True):
            hit = bool(len(row)) and bool(row.max() >= 0.5)
            if hit:
                overlaps[:, row.argmax()] = 0
            found.append((score, label, hit))
    found.sort(reverse=True)
    averages = []
    for label, count in zip(*torch.cat([labels for _, labels in expected]).unique(return_counts=True), strict=True):
        hits = torch.tensor([hit for _, each, hit in found if each == int(label)] + [False]).cumsum(0)
        precision, recall = hits / torch.arange(1, len(hits) + 1), hits / count
        averages.append(((recall >= torch.linspace(0, 1, 101)[:, None]) * precision).amax(1).mean())
    return float(torch.stack(averages).mean())
