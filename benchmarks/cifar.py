"""Test accuracy of a ResNet-9 trained on CIFAR-10 with compressed activations. Run: python -m benchmarks.cifar FILE.npz

A seed gives every method the same initial weights, order and augmentation.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import bitwright as bw
from examples.cifar10_parts import ResNet9, Split, accuracy, load, train

from .timing import default_device, describe, print_row


def name_of(bits):
    return f"{bits} bits" if bits else "float"


def run(decoded, bits, seed, epochs, device):
    """Return the test accuracy, and the compression ratio of the saved tensors."""
    start = time.perf_counter()
    torch.set_num_threads(1)  # the other runs need the other cores
    training, test = (Split(*each).to(device) for each in torch.load(decoded, mmap=True))
    torch.manual_seed(seed)
    model = ResNet9().to(device, memory_format=torch.channels_last)
    compressor = bw.compress_activations(bits, seed=seed) if bits else None

    def log(text):
        sys.stderr.write(f"{name_of(bits)}, seed {seed}, {time.perf_counter() - start:.0f} s: {text}\n")

    def log_loss(epoch, loss):
        if epoch % 5 == 1:
            log(f"loss {loss:.3f} in epoch {epoch}")

    train(model, training, epochs, seed=seed, around_forward=compressor, after_epoch=log_loss)
    score = accuracy(model, test)
    log(f"{score:.2f}%")
    return score, compressor.summary().before / compressor.summary().after if compressor else 1.0


def print_table(results):
    """Print the scores. `results` maps bits, or None for float, to each seed's result of `run`."""
    seeds = [f"Seed {seed}" for seed in range(len(results[None]))]
    print_row("Method", "Saved, times less", *seeds, "Mean", "Difference from float", header=True)
    means = {bits: statistics.mean(score for score, _ in runs) for bits, runs in results.items()}
    for bits, runs in results.items():
        scores = [f"{score:.2f}" for score, _ in runs]
        difference = f"{means[bits] - means[None]:+.2f}" if bits else ""
        print_row(name_of(bits), f"{runs[0][1]:.1f}", *scores, f"{means[bits]:.2f}", difference)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="CIFAR-10 as JPEGs; examples.cifar10_parts.load gives the format")
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 2], choices=range(1, 9))
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--images", type=int, help="of each split; by default, all")
    parser.add_argument("--seeds", type=int, default=3, help="how many")
    parser.add_argument("--workers", type=int, help="processes; by default, one for each run on a GPU, and else one")
    parser.add_argument("--device", type=torch.device, default=default_device())
    args = parser.parse_args()
    start, methods = time.perf_counter(), [None, *args.bits]
    workers = args.workers or (len(methods) * args.seeds if args.device.type == "cuda" else 1)
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool,  # CUDA does not survive a fork
    ):
        decoded = Path(folder) / "decoded.pt"  # a file, since containers often have little shared memory
        torch.save([tuple(load(args.file, name, args.images)) for name in ("train", "test")], decoded)
        runs = {
            bits: [pool.submit(run, decoded, bits, seed, args.epochs, args.device) for seed in range(args.seeds)]
            for bits in methods
        }
        results = {bits: [each.result() for each in futures] for bits, futures in runs.items()}
    print(f"{describe(args.device)}; {args.epochs} epochs; {time.perf_counter() - start:.0f} s in all\n")
    print_table(results)


if __name__ == "__main__":
    main()
