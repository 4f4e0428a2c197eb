"""Networks with the layers and control flow of YOLOv5s and YOLOv8n, for benchmarks and tests."""

import torch
from torch import nn


class Unit(nn.Module):
    def __init__(self, inputs, outputs, kernel=1, stride=1):
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, bias=False)
        self.bn = nn.BatchNorm2d(outputs, eps=1e-3)
        self.act = nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(self.bn(self.conv(x)))


class Bottleneck(nn.Module):
    def __init__(self, width, first_kernel, shortcut):
        super().__init__()
        self.body = nn.Sequential(Unit(width, width, first_kernel), Unit(width, width, 3))
        self.shortcut = shortcut

    def forward(self, x):
        return x + self.body(x) if self.shortcut else self.body(x)


class CrossStage(nn.Module):
    """YOLOv5's block: half of the channels go around the bottlenecks."""

    def __init__(self, inputs, outputs, depth, shortcut):
        super().__init__()
        half = outputs // 2
        self.deep = nn.Sequential(Unit(inputs, half), *(Bottleneck(half, 1, shortcut) for _ in range(depth)))
        self.around, self.merge = Unit(inputs, half), Unit(outputs, outputs)

    def forward(self, x):
        return self.merge(torch.cat([self.deep(x), self.around(x)], 1))


class SplitStage(nn.Module):
    """YOLOv8's block: every bottleneck's result is kept."""

    def __init__(self, inputs, outputs, depth, shortcut):
        super().__init__()
        half = outputs // 2
        self.enter, self.merge = Unit(inputs, outputs), Unit((2 + depth) * half, outputs)
        self.steps = nn.ModuleList(Bottleneck(half, 3, shortcut) for _ in range(depth))

    def forward(self, x):
        parts = list(self.enter(x).chunk(2, 1))
        for step in self.steps:
            parts.append(step(parts[-1]))
        return self.merge(torch.cat(parts, 1))


class PoolPyramid(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.enter, self.pool, self.merge = Unit(width, width // 2), nn.MaxPool2d(5, 1, 2), Unit(2 * width, width)

    def forward(self, x):
        parts = [self.enter(x)]
        for _ in range(3):
            parts.append(self.pool(parts[-1]))
        return self.merge(torch.cat(parts, 1))


def cell_centres(x):
    rows, columns = torch.meshgrid(*(torch.arange(n, device=x.device) for n in x.shape[2:4]), indexing="ij")
    return torch.stack([columns, rows], -1).to(x.dtype) + 0.5


class AnchorHead(nn.Module):
    """Returns raw maps in training, and decodes boxes in eval with a grid that is rebuilt when the size changes."""

    def __init__(self, widths, classes):
        super().__init__()
        self.predict = nn.ModuleList(nn.Conv2d(width, 3 * (classes + 5), 1) for width in widths)
        self.grids = [torch.empty(0)] * len(widths)

    def forward(self, maps):
        raw, boxes = [], []
        for level, x in enumerate(maps):
            x = self.predict[level](x)
            batch, channels, height, width = x.shape
            raw.append(x.view(batch, 3, channels // 3, height, width).permute(0, 1, 3, 4, 2).contiguous())
            if not self.training:
                if self.grids[level].shape[:2] != (height, width) or self.grids[level].device != x.device:
                    self.grids[level] = cell_centres(x)
                centre, size, scores = raw[-1].sigmoid().split([2, 2, channels // 3 - 4], 4)
                centre = (centre * 2 - 1 + self.grids[level]) * (8 << level)
                boxes.append(torch.cat([centre, (size * 2) ** 2 * (16 << level), scores], 4).flatten(1, 3))
        return raw if self.training else torch.cat(boxes, 1)


class DistributionHead(nn.Module):
    """Predicts 16 bins for each side of a box. In eval, a fixed convolution takes their expectation."""

    def __init__(self, widths, classes):
        super().__init__()

        def branch(width, hidden, outputs):
            return nn.Sequential(Unit(width, hidden, 3), Unit(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1))

        self.sides = nn.ModuleList(branch(width, 64, 64) for width in widths)
        self.scores = nn.ModuleList(branch(width, max(widths[0], classes), classes) for width in widths)
        self.expect = nn.Conv2d(16, 1, 1, bias=False).requires_grad_(False)
        self.expect.weight.data.copy_(torch.arange(16.0).view(1, 16, 1, 1))

    def forward(self, maps):
        raw = [torch.cat([self.sides[level](x), self.scores[level](x)], 1) for level, x in enumerate(maps)]
        if self.training:
            return raw
        joined = torch.cat([x.flatten(2) for x in raw], 2)
        bins, scores = joined.split([64, joined.shape[1] - 64], 1)
        near, far = self.expect(bins.unflatten(1, (4, 16)).transpose(1, 2).softmax(1))[:, 0].chunk(2, 1)
        centres = torch.cat([cell_centres(x).flatten(0, 1) for x in maps]).T
        return torch.cat([centres - near, centres + far, scores.sigmoid()], 1)


class Detector(nn.Module):
    def __init__(self, w, stem_kernel, block, depths, head, reduces, classes):
        super().__init__()

        def stage(inputs, depth):
            return nn.Sequential(Unit(inputs, 2 * inputs, 3, 2), block(2 * inputs, 2 * inputs, depth, True))

        self.to_8 = nn.Sequential(Unit(3, w, stem_kernel, 2), stage(w, depths[0]), stage(2 * w, depths[1]))
        self.to_16 = stage(4 * w, depths[2])
        self.to_32 = nn.Sequential(stage(8 * w, depths[3]), PoolPyramid(16 * w))
        w32, w16 = (8 * w, 4 * w) if reduces else (16 * w, 8 * w)
        self.side_32 = Unit(16 * w, w32) if reduces else nn.Identity()
        self.side_16 = Unit(8 * w, w16) if reduces else nn.Identity()
        self.up = nn.Upsample(scale_factor=2)
        self.mix_16, self.out_8 = block(w32 + 8 * w, 8 * w, 1, False), block(w16 + 4 * w, 4 * w, 1, False)
        self.down_8, self.out_16 = Unit(4 * w, 4 * w, 3, 2), block(4 * w + w16, 8 * w, 1, False)
        self.down_16, self.out_32 = Unit(8 * w, 8 * w, 3, 2), block(8 * w + w32, 16 * w, 1, False)
        self.head = head([4 * w, 8 * w, 16 * w], classes)

    def forward(self, x):
        at_8 = self.to_8(x)
        at_16 = self.to_16(at_8)
        at_32 = self.side_32(self.to_32(at_16))
        at_16 = self.side_16(self.mix_16(torch.cat([self.up(at_32), at_16], 1)))
        at_8 = self.out_8(torch.cat([self.up(at_16), at_8], 1))
        at_16 = self.out_16(torch.cat([self.down_8(at_8), at_16], 1))
        return self.head([at_8, at_16, self.out_32(torch.cat([self.down_16(at_16), at_32], 1))])


def yolov5s_style(width=32, classes=80):
    return Detector(width, 6, CrossStage, (1, 2, 3, 1), AnchorHead, True, classes)


def yolov8n_style(width=16, classes=80):
    return Detector(width, 3, SplitStage, (1, 2, 2, 1), DistributionHead, False, classes)
