"""The decoding of FastestDet and of YOLOX, to boxes from 0 to 1."""

import torch
from torchvision.ops import batched_nms, box_convert


def detections(output):
    """Return boxes, scores and classes from one (85, cells, cells) map."""
    cells = output.shape[-1]
    rows, columns = torch.meshgrid(torch.arange(cells), torch.arange(cells), indexing="ij")
    confidence, classes = output[5:].max(0)
    scores = (output[0] ** 0.6 * confidence**0.4).flatten()
    centres = torch.stack([columns + output[1].tanh(), rows + output[2].tanh()]) / cells
    boxes = box_convert(torch.cat([centres, output[3:5].sigmoid()]).flatten(1).T, "cxcywh", "xyxy")
    kept = batched_nms(boxes, scores, classes.flatten(), 0.45)
    kept = kept[scores[kept] > 0.001]
    return boxes[kept], scores[kept], classes.flatten()[kept]


def yolox_detections(output, side=416):
    """Return boxes, scores and classes from one (cells, 85) table."""
    grids = [(torch.arange(side // stride), stride) for stride in (8, 16, 32)]
    cells = torch.cat([torch.cartesian_prod(each, each).flip(1) for each, _ in grids])
    steps = torch.cat([torch.full((len(each) ** 2, 1), stride / side) for each, stride in grids])
    boxes = box_convert(torch.cat([output[:, :2] + cells, output[:, 2:4].exp()], 1) * steps, "cxcywh", "xyxy")
    scores, classes = (output[:, 4:5] * output[:, 5:]).max(1)
    boxes, scores, classes = (each[scores > 0.001] for each in (boxes, scores, classes))
    kept = batched_nms(boxes, scores, classes, 0.45)
    return boxes[kept], scores[kept], classes[kept]
