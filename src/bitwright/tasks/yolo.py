"""Recognize and decode the output layouts of YOLOv5, YOLOv8 and YOLOX."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from .boxes import MAX_DETECTIONS, Detections, suppressed

FAMILIES = {"yolov5": "YOLOv5", "yolov8": "YOLOv8", "yolox": "YOLOX"}
Size = tuple[int, int]  # height and width
_STRIDES = [(8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32)]
_ANCHORS = 3  # in each cell of YOLOv5
_COCO_ANCHORS = [[10, 13, 16, 30, 33, 23], [30, 61, 62, 45, 59, 119], [116, 90, 156, 198, 373, 326]]
_BINS = 16  # for each side of a box in YOLOv8


@dataclass(frozen=True)
class Layout:
    """One way to read a model's outputs."""

    family: str
    variant: str
    classes: int | None
    decode: Callable[[list[Tensor]], list[Detections]]  # the outputs of a batch, to each image's boxes after NMS
    is_sure: bool = True  # False if other models' outputs look the same


def layouts_of(outputs: list[Tensor], size: Size, model: nn.Module) -> list[Layout]:
    """Return each layout that fits the shapes and values of the float model's outputs."""
    if not outputs or not outputs[0].is_floating_point():
        return []
    # Eval-mode heads return their feature maps too, and segmenters their prototypes, after the boxes.
    return list(_joined(outputs[0].float(), size) if outputs[0].dim() == 3 else _by_level(outputs, size, model))


def _joined(y: Tensor, size: Size) -> Iterator[Layout]:
    """Yield the layouts in which all levels are one tensor."""
    if y.shape[1] <= MAX_DETECTIONS and y.shape[2] == 6 and _are_shares(y[..., 4]) and not y[..., 5].frac().any():
        yield Layout("yolov8", "end to end", None, lambda ys: [_finished(each) for each in ys[0]])
        return
    for transposed in (False, True):
        rows = y.mT if transposed else y
        if rows.shape[2] < 5:
            continue
        # Mask coefficients and keypoints follow the scores.
        scores = next((n for n, each in enumerate(rows[..., 4:].unbind(2)) if not _are_shares(each)), rows.shape[2] - 4)
        decoded = partial(_from_rows, transposed, scores)
        if (cells := _cells(size, rows.shape[1], _ANCHORS)) is not None and scores > 1 and _is_decoded(rows, cells):
            yield Layout("yolov5", "decoded", scores - 1, partial(decoded, True, None))
        if (cells := _cells(size, rows.shape[1], 1)) is None:
            continue
        if scores and _is_decoded(rows, cells):
            # Only objectness keeps YOLOX's background down, since its class scores learn from objects alone.
            gated = scores > 1 and float(rows[..., 5 : 4 + scores].amax(2).median()) > 0.05
            yield Layout("yolov8", "decoded", scores, partial(decoded, False, None), transposed)
            if scores > 1:
                yield Layout("yolox", "decoded", scores - 1, partial(decoded, True, None), gated and not transposed)
        elif rows.shape[2] > 5 and float(rows[..., :4].abs().median()) < 4:
            squashed = scores == rows.shape[2] - 4
            is_sure = squashed and not transposed and bool((rows[..., :4] > 1).any() & (rows[..., :4] < 0).any())
            decode = partial(_from_rows, transposed, rows.shape[2] - 4, True, cells, logits=not squashed)
            yield Layout("yolox", "raw", rows.shape[2] - 5, decode, is_sure)


def _by_level(outputs: list[Tensor], size: Size, model: nn.Module) -> Iterator[Layout]:
    """Yield the layouts that have feature maps for each level."""
    if not all(y.dim() in (4, 5) and y.is_floating_point() for y in outputs):
        return
    maps = _maps(outputs)
    strides = next((each for each in _STRIDES if [_sides(size, n) for n in each] == [y.shape[2:] for y in maps]), None)
    if strides is None or len({y.shape[1] for y in maps}) > 1:
        return
    channels, has_anchor_axis = maps[0].shape[1], outputs[0].dim() == 5
    own = _anchors_of(model, strides)
    if channels % _ANCHORS == 0 and channels // _ANCHORS > 5 and (own is not None or strides == _STRIDES[0]):
        anchors = torch.tensor(_COCO_ANCHORS).reshape(3, _ANCHORS, 2) if own is None else own
        variant = f"raw, with {'the default' if own is None else 'its own'} anchors"
        decode = partial(_from_anchor_maps, strides, anchors)
        yield Layout("yolov5", variant, channels // _ANCHORS - 5, decode, has_anchor_axis and own is not None)
    cells = _grid(size, strides, 1)
    if channels > 4 * _BINS and not has_anchor_axis:
        yield Layout("yolov8", "raw", channels - 4 * _BINS, partial(_from_bins, cells), False)
    if channels > 5 and not has_anchor_axis:
        logits = not _are_shares(_rows(outputs)[..., 4:])
        yield Layout(
            "yolox",
            "raw",
            channels - 5,
            lambda ys: _from_rows(False, channels - 4, True, cells, [_rows(ys)], logits),
            False,
        )


def _are_shares(x: Tensor) -> bool:
    return bool(((x >= 0) & (x <= 1)).all())


def _sides(size: Size, stride: int) -> Size:
    return -(-size[0] // stride), -(-size[1] // stride)


def _grid(size: Size, strides: tuple[int, ...], anchors: int) -> Tensor:
    """Return each prediction's column, row and stride."""
    levels = []
    for stride in strides:
        rows, columns = torch.meshgrid(*map(torch.arange, _sides(size, stride)), indexing="ij")
        levels += [torch.stack([columns, rows, torch.full_like(rows, stride)], 2).flatten(0, 1)] * anchors
    return torch.cat(levels).float()


def _cells(size: Size, count: int, anchors: int) -> Tensor | None:
    return next((grid for each in _STRIDES if len(grid := _grid(size, each, anchors)) == count), None)


def _is_decoded(rows: Tensor, cells: Tensor) -> bool:
    """Return whether the rows begin with a centre that follows its cell, in pixels, and a size that does not."""
    centres = (cells[:, :2] + 0.5) * cells[:, 2:]
    spread = centres - centres.mean(0)
    slopes = (rows[..., :4].mean(0) * spread.repeat(1, 2)).sum(0) / spread.square().sum(0).repeat(2)
    return bool(((slopes[:2] - 1).abs() < 0.4).all() & (slopes[2:].abs() < 0.6).all())


def _anchors_of(model: nn.Module, strides: tuple[int, ...]) -> Tensor | None:
    """Return the anchors in pixels. YOLOv5's head keeps them in cells."""
    for name, x in model.named_buffers():
        if name.rpartition(".")[2] == "anchors" and x.shape == (len(strides), _ANCHORS, 2):
            return x.float().cpu() * torch.tensor(strides).reshape(-1, 1, 1)
    return None


def _maps(outputs: list[Tensor]) -> list[Tensor]:
    """Return one (N, C, H, W) for each level, largest first. A level's branches are joined in their order."""
    levels: dict[torch.Size, list[Tensor]] = {}
    for y in (y.permute(0, 1, 4, 2, 3).flatten(1, 2) if y.dim() == 5 else y for y in outputs):
        levels.setdefault(y.shape[2:], []).append(y.float())
    return [torch.cat(levels[sides], 1) for sides in sorted(levels, reverse=True)]


def _rows(outputs: list[Tensor]) -> Tensor:
    return torch.cat([y.flatten(2) for y in _maps(outputs)], 2).mT


def _from_rows(
    transposed: bool, scores: int, objectness: bool, cells: Tensor | None, outputs: list[Tensor], logits: bool = False
) -> list[Detections]:
    """Decode rows of a box and its scores. With `cells`, the box is YOLOX's offset and logarithmic size."""
    rows = outputs[0].float().mT if transposed else outputs[0].float()
    centres, sizes, shares = rows[..., :2], rows[..., 2:4], rows[..., 4 : 4 + scores]
    if cells is not None:
        centres, sizes = (centres + cells[:, :2]) * cells[:, 2:], sizes.exp() * cells[:, 2:]
    shares = shares.sigmoid() if logits else shares
    shares = shares[..., :1] * shares[..., 1:] if objectness else shares
    return _selected(torch.cat([centres - sizes / 2, centres + sizes / 2], 2), shares)


def _from_anchor_maps(strides: tuple[int, ...], anchors: Tensor, outputs: list[Tensor]) -> list[Detections]:
    levels = []
    for y, stride, own in zip(_maps(outputs), strides, anchors, strict=True):
        y = y.unflatten(1, (_ANCHORS, -1)).permute(0, 1, 3, 4, 2).sigmoid()
        rows, columns = torch.meshgrid(*map(torch.arange, y.shape[2:4]), indexing="ij")
        centres = (2 * y[..., :2] - 0.5 + torch.stack([columns, rows], 2)) * stride
        sizes = (2 * y[..., 2:4]).square() * own[:, None, None]
        levels.append(torch.cat([centres, sizes, y[..., 4:]], 4).flatten(1, 3))
    return _from_rows(False, levels[0].shape[2] - 4, True, None, [torch.cat(levels, 1)])


def _from_bins(cells: Tensor, outputs: list[Tensor]) -> list[Detections]:
    rows, centres = _rows(outputs), cells[:, :2] + 0.5
    reach = rows[..., : 4 * _BINS].unflatten(2, (4, _BINS)).softmax(3) @ torch.arange(_BINS, dtype=torch.float32)
    corners = torch.cat([centres - reach[..., :2], centres + reach[..., 2:]], 2) * cells[:, 2:]
    return _selected(corners, rows[..., 4 * _BINS :].sigmoid())


def _selected(corners: Tensor, shares: Tensor) -> list[Detections]:
    return [suppressed(Detections(*each)) for each in zip(corners, *shares.max(2), strict=True)]


def _finished(rows: Tensor) -> Detections:
    return Detections(rows[:, :4].float(), rows[:, 4].float(), rows[:, 5].round().long()).best(MAX_DETECTIONS)
