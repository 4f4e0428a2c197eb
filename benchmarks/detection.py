"""FastestDet's decoding, and mAP50. Each image has a .txt beside it, with `class cx cy w h` in 0..1 for each box."""

import torch
from torchvision.ops import batched_nms, box_convert, box_iou


def on_host(presence, boxes, classes):
    """The model's last three ops, before which the exported network ends."""
    return torch.cat([presence.sigmoid(), boxes, classes.softmax(1)], 1)


def detections(output):
    """Boxes, scores and classes from one (85, cells, cells) map."""
    cells = output.shape[-1]
    rows, columns = torch.meshgrid(torch.arange(cells), torch.arange(cells), indexing="ij")
    confidence, classes = output[5:].max(0)
    scores = (output[0] ** 0.6 * confidence**0.4).flatten()
    centres = torch.stack([columns + output[1].tanh(), rows + output[2].tanh()]) / cells
    boxes = box_convert(torch.cat([centres, output[3:5].sigmoid()]).flatten(1).T, "cxcywh", "xyxy")
    kept = batched_nms(boxes, scores, classes.flatten(), 0.45)
    kept = kept[scores[kept] > 0.001]
    return boxes[kept], scores[kept], classes.flatten()[kept]


def truth(image):
    path = image.with_suffix(".txt")
    numbers = torch.tensor([float(each) for each in path.read_text().split()] if path.exists() else []).reshape(-1, 5)
    return box_convert(numbers[:, 1:], "cxcywh", "xyxy"), numbers[:, 0].long()


def map50(predicted, expected):
    """The mean over classes of precision at COCO's 101 recall levels, with a match at an IoU of 0.5."""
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
