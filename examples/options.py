"""What the examples' command lines share."""

import argparse
import contextlib
import sys

import torch

import bitwright as bw


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"must be 1 or more, not {number}")
    return number


def device(text):
    if text.partition(":")[0] not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"must be cpu, cuda or cuda:N, not {text}")
    if text != "cpu" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("torch finds no CUDA device")
    return torch.device(text)


def new_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--seed", type=int, default=0, help="of new weights, the order and the augmentation")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=device, default=default, help="cpu, cuda or cuda:N")
    return parser


def stop_if_diverged(model):
    """Exit if a weight is not finite, before broken weights can replace good files."""
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        sys.exit("error: Training diverged, and the weights are no longer finite. Lower --rate.")


@contextlib.contextmanager
def plain_errors():
    """Exit with the message, and no traceback, on a missing file or a bitwright error."""
    try:
        yield
    except (OSError, bw.BitwrightError) as error:
        sys.exit(f"error: {error}")
