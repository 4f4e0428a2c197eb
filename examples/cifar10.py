"""Train a ResNet-9 on CIFAR-10 from scratch with quantization-aware training (QAT), and export it.

With --target float, the same seed and recipe give the float baseline to compare with.
"""

from functools import partial
from pathlib import Path

import torch

import bitwright as bw

from . import targets
from .cifar10_parts import MEAN, STD, ResNet9, accuracy, as_input, load, train
from .options import new_parser, plain_errors, positive, stop_if_diverged

PREPROCESS = bw.nnie.Preprocess(MEAN, STD, scale=1)
CALIBRATION_IMAGES = 512
# A frozen BatchNorm no longer cancels a change in its input's mean or scale, so only a low rate is stable.
FROZEN_RATE_SHARE = 0.001


def parse(argv):
    parser = new_parser(__doc__)
    parser.add_argument("file", type=Path, help="CIFAR-10 as JPEGs; examples.cifar10_parts.load gives the format")
    targets.add_arguments(parser, "cifar10")
    parser.add_argument("--epochs", type=positive, default=15, help="with live BatchNorm; one frozen epoch follows")
    parser.add_argument("--images", type=positive, help="of each split, if not all")
    parser.add_argument("--batch", type=positive, default=512, help="images a step")
    parser.add_argument("--rate", type=float, default=0.4, help="the peak learning rate")
    parser.add_argument("--width", type=positive, default=32, help="channels of the first layer")
    return parser.parse_args(argv)


def end_epoch(model, epoch, loss):
    print(f"Epoch {epoch}: loss {loss:.3f}", flush=True)
    stop_if_diverged(model)


@plain_errors()
def main(argv=None):
    args = parse(argv)
    try:
        training, test = (load(args.file, name, args.images).to(args.device) for name in ("train", "test"))
    except (KeyError, TypeError, ValueError):
        raise SystemExit(f"error: {args.file} is not an .npz file as examples.cifar10_parts.load describes.") from None
    (args.out / args.target).mkdir(parents=True, exist_ok=True)  # a bad path should fail before training
    torch.manual_seed(args.seed)
    model = ResNet9([args.width * each for each in (1, 4, 8, 16)]).to(args.device, memory_format=torch.channels_last)
    spread = training.pixels[:: max(1, len(training.pixels) // CALIBRATION_IMAGES)]  # the file may be sorted by class
    calibration = as_input(spread).split(128)
    fit = partial(train, model, training, batch=args.batch, bfloat16=args.device.type == "cuda")

    targets.prepare(model, calibration[0][:1], args.target, PREPROCESS, batchnorm="live")
    fit(args.epochs, rate=args.rate, seed=args.seed, after_epoch=partial(end_epoch, model))

    # The rate has fallen to zero, so the running statistics have caught up with the weights.
    targets.freeze(model, calibration, args.target)
    print(f"Test accuracy at the freeze: {accuracy(model, test):.2f}%")
    fit(
        1,
        rate=args.rate * FROZEN_RATE_SHARE,
        seed=args.seed + 1,
        after_epoch=lambda _, loss: end_epoch(model, args.epochs + 1, loss),
    )
    print(f"Final test accuracy ({args.target}): {accuracy(model, test):.2f}%", flush=True)
    targets.export(model, calibration, args.target, args.out / args.target)


if __name__ == "__main__":
    main()
