"""nnieqat's own experiment: SqueezeNet 1.1 under NNIE's arithmetic. Run: python -m benchmarks.squeezenet DATA

DATA holds photos/ and weights/. The pretrained model is fine-tuned on the labels of photos/train, once in float and
once quantized, with the same batches. Each row is scored on photos/val, and compared with its own weights in float.
"""

import argparse
import copy
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from examples.imagenet_parts import Images, labelled_files, pretrained_model

from .timing import default_device, describe, print_row

WEIGHTS = "squeezenet1_1.caffe_fp16.safetensors"
PREPROCESS = bw.nnie.Preprocess((104, 117, 123), scale=1, order="BGR")
SIZE, TRAINING_SIZE = 224, 256
CALIBRATION_IMAGES = 50  # the most that the mapper's vendor advises


def spread(items, count):
    return items[:: max(1, len(items) // count)][:count] if count else items


def decoded(files, size, device):
    images = Images(files, size)
    with ThreadPoolExecutor(8) as pool:
        pixels, labels = zip(*pool.map(images.__getitem__, range(len(images))), strict=True)
    return torch.stack(pixels).to(device), torch.tensor(labels, device=device)


def as_input(pixels):
    return PREPROCESS(pixels).contiguous(memory_format=torch.channels_last)


def fine_tune(model, pixels, labels, args):
    generator = torch.Generator().manual_seed(args.seed)
    orders = [torch.randperm(len(labels), generator=generator) for _ in range(args.epochs)]
    batches = torch.cat(orders).to(labels.device).split(args.batch)
    optimizer = torch.optim.Adam(model.train().parameters(), args.rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for step, chosen in enumerate(batches):
        top, left = torch.randint(TRAINING_SIZE - SIZE + 1, (2,), generator=generator).tolist()
        crops = pixels[chosen, :, top : top + SIZE, left : left + SIZE]
        F.cross_entropy(model(as_input(crops.flip(3) if step % 2 else crops)), labels[chosen]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


@torch.no_grad()
def scores(model, pixels, labels, batch):
    def log_probabilities():
        return torch.cat([model(as_input(each)) for each in pixels.split(batch)]).log_softmax(1)

    model.eval()
    quantized = log_probabilities()
    with bw.float_mode(model):
        exact = log_probabilities()

    def share(logits, classes):
        return f"{(logits.argmax(1) == classes).float().mean():.2%}"

    divergence = F.kl_div(quantized, exact, reduction="batchmean", log_target=True)
    return share(exact, labels), share(quantized, labels), f"{divergence:.4f}", share(quantized, exact.argmax(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch", type=int, default=50)
    parser.add_argument("--rate", type=float, default=3e-6, help="of Adam")
    parser.add_argument("--images", type=int, help="of each split; by default, all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", type=torch.device, default=default_device())
    args = parser.parse_args()
    start, torch.backends.cudnn.allow_tf32 = time.perf_counter(), False
    training, validation = (
        decoded(spread(labelled_files(args.data / "photos", split), args.images), size, args.device)
        for split, size in (("train", TRAINING_SIZE), ("val", SIZE))
    )
    margin = (TRAINING_SIZE - SIZE) // 2
    calibration = as_input(spread(training[0], CALIBRATION_IMAGES)[:, :, margin:-margin, margin:-margin])
    pretrained = pretrained_model("torchvision:squeezenet1_1", 1000, args.data / "weights" / WEIGHTS)
    pretrained.classifier[0] = nn.Identity()  # with one photo a class, dropout would only add noise
    pretrained.to(args.device, memory_format=torch.channels_last)

    print(describe(args.device) + "\n")
    print_row("Fine-tuning", "Top-1 in float", "Top-1 on NNIE", "KL from float", "Same top class", header=True)
    for method in ("None", "Float", "Quantized"):
        model = copy.deepcopy(pretrained)
        if method == "Float":
            fine_tune(model, *training, args)
        bw.prepare(model, calibration[:1], preprocess=PREPROCESS)
        bw.calibrate(model, [calibration])
        if method == "Quantized":
            fine_tune(model, *training, args)
            bw.calibrate(model, [calibration])  # the mapper measures the ranges of the final weights
        print_row(method, *scores(model, *validation, args.batch))
    print(f"\n{time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    main()
