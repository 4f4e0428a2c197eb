"""Train a small one-stage detector from scratch with quantization-aware training (QAT), and export it.

The chip gives two maps, with a box and class logits for each cell. The host turns those into detections.
"""

import math
from pathlib import Path

import torch
from torch import nn
from torchvision.ops import batched_nms, distance_box_iou_loss, sigmoid_focal_loss

import bitwright as bw

from . import targets
from .boxes import load_split, map50
from .options import new_parser, plain_errors, positive, stop_if_diverged

PREPROCESS = bw.nnie.Preprocess(mean=0.5, std=0.25)
CALIBRATION_IMAGES = 50
FROZEN_RATE_SHARE = 0.01  # frozen BatchNorm is only stable at a low rate


def unit(inputs, outputs, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


class Detector(nn.Module):
    """One cell for each 16 x 16 pixels. A branch at half that resolution sees the large objects."""

    def __init__(self, classes, width):
        super().__init__()
        w, wide = width, 8 * width
        self.fine = nn.Sequential(unit(3, w, 2), unit(w, 2 * w, 2), unit(2 * w, 4 * w, 2), unit(4 * w, wide, 2))
        self.coarse = nn.Sequential(unit(wide, wide, 2), unit(wide, wide), nn.Upsample(scale_factor=2))
        self.mix = unit(wide, wide)
        # Two layers, so that boxes do not share qparams with the much larger logits.
        self.boxes, self.classes = nn.Conv2d(wide, 4, 1), nn.Conv2d(wide, classes, 1)
        nn.init.constant_(self.classes.bias, math.log(0.01))  # nearly all cells are background

    def forward(self, x):
        x = self.fine(x)
        x = self.mix(x + self.coarse(x))
        return self.boxes(x), self.classes(x)


def decode(raw):
    """Turn (images, 4, cells, cells) into each cell's corners in 0..1, as (images, cells, cells, 4)."""
    cells = raw.shape[-1]
    steps = torch.arange(cells, device=raw.device)
    offsets, sizes = raw.permute(0, 2, 3, 1).sigmoid().chunk(2, 3)
    centres = (torch.stack(torch.meshgrid(steps, steps, indexing="xy"), 2) + offsets) / cells
    return torch.cat([centres - sizes / 2, centres + sizes / 2], 3)


def detection_loss(raw_boxes, logits, truths):
    """Return focal loss on the classes plus DIoU on the boxes. The cell that holds an object's centre predicts it."""
    boxes, labels = (torch.cat(each).to(logits.device) for each in zip(*truths, strict=True))
    images = torch.cat([torch.full_like(each, index) for index, (_, each) in enumerate(truths)]).to(logits.device)
    cells = logits.shape[-1]
    columns, rows = ((boxes[:, :2] + boxes[:, 2:]) / 2 * cells).long().clamp(0, cells - 1).T
    wanted = torch.zeros_like(logits)
    wanted[images, labels, rows, columns] = 1
    box_loss = distance_box_iou_loss(decode(raw_boxes)[images, rows, columns], boxes, reduction="sum")
    return (sigmoid_focal_loss(logits, wanted, reduction="sum") + box_loss) / max(len(boxes), 1)


def detections(raw_boxes, logits):
    """Yield each image's boxes, scores and classes, best first. This is the host's work, on the chip's two outputs."""
    for boxes, each in zip(decode(raw_boxes).flatten(1, 2), logits.flatten(2), strict=True):
        scores, classes = each.sigmoid().max(0)
        kept = batched_nms(boxes, scores, classes, 0.5)[:100]
        yield boxes[kept], scores[kept], classes[kept]


def train(model, pixels, truths, epochs, rate, batch):
    """Train, and yield each epoch's mean loss."""
    optimizer = torch.optim.AdamW(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * math.ceil(len(pixels) / batch))
    for _ in range(epochs):
        losses = []
        for chosen in torch.randperm(len(pixels)).split(batch):
            loss = detection_loss(*model(PREPROCESS(pixels[chosen])), [truths[index] for index in chosen])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            losses.append(loss.detach())
        yield torch.stack(losses).mean()


@torch.no_grad()
def score(model, pixels, truths, batch):
    model.eval()
    outputs = ([each.cpu() for each in model(PREPROCESS(part))] for part in pixels.split(batch))
    return map50([found for each in outputs for found in detections(*each)], truths)


def parse(argv):
    parser = new_parser(__doc__)
    add = parser.add_argument
    add("data", type=Path, help="holds train/ and val/; beside each image, a .txt with rows of: class cx cy w h")
    targets.add_arguments(parser, "detector")
    add("--size", type=positive, default=256, help="images are stretched to it; a multiple of 32")
    add("--width", type=positive, default=16, help="channels of the first layer")
    add("--epochs", type=positive, default=40, help="with live BatchNorm; one frozen epoch follows")
    add("--batch", type=positive, default=16, help="images a step")
    add("--rate", type=float, default=3e-3, help="of AdamW")
    args = parser.parse_args(argv)
    if args.size % 32 or args.size < 64:
        parser.error("--size must be a multiple of 32, and at least 64")
    return args


@plain_errors()
def main(argv=None):
    args = parse(argv)
    splits = {name: load_split(args.data / name, args.size, args.device) for name in ("train", "val")}
    pixels, truths = splits["train"]
    (args.out / args.target).mkdir(parents=True, exist_ok=True)  # a bad path should fail before training
    torch.manual_seed(args.seed)
    classes = 1 + int(torch.cat([labels for _, labels in truths]).max())
    model = Detector(classes, args.width).to(args.device)
    calibration = [PREPROCESS(pixels[torch.randperm(len(pixels))[:CALIBRATION_IMAGES]])]

    targets.prepare(model, calibration[0][:1], args.target, PREPROCESS, batchnorm="live")
    for epoch, loss in enumerate(train(model, pixels, truths, args.epochs, args.rate, args.batch), 1):
        print(f"Epoch {epoch}: loss {loss:.3f}", flush=True)
        stop_if_diverged(model)
    targets.freeze(model, calibration, args.target)
    (loss,) = train(model, pixels, truths, 1, args.rate * FROZEN_RATE_SHARE, args.batch)
    print(f"Epoch {args.epochs + 1}: loss {loss:.3f}")

    for name, split in splits.items():
        print(f"mAP50 on {name}: {score(model, *split, args.batch):.3f}")
    targets.export(model, calibration, args.target, args.out / args.target)


if __name__ == "__main__":
    main()
