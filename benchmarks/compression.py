"""Time and memory of a training step with compressed activations, on a GPU. Run: python -m benchmarks.compression"""

import argparse
from functools import partial

import torch

import bitwright as bw

from .steps import Case, Trainer, build, checkpointed, measure, release
from .timing import describe, print_row

GIB = 1 << 30
FP32 = Case("resnet50", 256, "float32", channels_last=False)
CASES = {
    "resnet50-fp32": (FP32, ["2 bits", "4 bits", "2 bits, adaptive", "2 bits, offloaded"]),
    "resnet50": (Case("resnet50", 256), ["2 bits"]),
    "vit": (Case("vit_b_16", 256), ["4 bits"]),
}


def compressed(model, x, **options):
    model.forward = partial(forward_inside, bw.compress_activations(**options), model.forward)
    return model


def forward_inside(context, forward, x):
    with context:
        return forward(x)


METHODS = {
    "float": lambda model, x: model,
    "checkpointing": checkpointed,
    "2 bits": partial(compressed, bits=2),
    "4 bits": partial(compressed, bits=4),
    "2 bits, adaptive": partial(compressed, bits=2, adaptive=True),
    "2 bits, offloaded": partial(compressed, bits=2, offload=True),
}


def print_steps(names, device):
    print_row("Case", "Method", "Time (ms)", "Saved, times less (MiB)", "Peak, times less (MiB)", header=True)
    for case, methods in map(CASES.get, names):
        rows = measure(case, {name: METHODS[name] for name in ["float", "checkpointing", *methods]}, device)
        plain = rows["float"]
        for name, row in rows.items():
            time = f"{row['seconds'] / plain['seconds']:.2f} ({row['seconds'] * 1e3:.1f})"
            sizes = (f"{plain[key] / row[key]:.1f} ({row[key] >> 20})" for key in ("saved", "peak"))
            print_row(case if row is plain else "", name, time, *sizes)
        release()


def fits(trainer, batch):
    """Return whether two steps in a row run."""
    try:
        trainer.x = torch.randn(batch, *trainer.x.shape[1:], device=trainer.x.device)
        trainer.step()
        trainer.step()
    except torch.OutOfMemoryError:
        return False
    return True


def print_largest_batches(cap, device):
    bw.compress_activations(defragment=True)  # for every method alike
    torch.cuda.set_per_process_memory_fraction(cap * GIB / torch.cuda.get_device_properties(device).total_memory)
    print_row("Method", f"Largest batch in {cap} GiB", "Times float's", header=True)
    largest = {}
    for name in ("float", "checkpointing", "2 bits", "2 bits, offloaded"):
        model, x = build(Case("resnet50", 4, "float32", channels_last=False), device)
        trainer, low, high = Trainer(METHODS[name](model, x), x, FP32), 8 * cap, 128 * cap
        while high > 1.015 * low + 1:
            batch = int((low * high) ** 0.5)
            low, high = (batch, high) if fits(trainer, batch) else (low, batch)
            trainer.x = x
            trainer.optimizer.zero_grad()
            release()
        largest[name] = low
        print_row(name, low, f"{low / largest['float']:.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default, all")
    parser.add_argument("--cap", type=int, metavar="GIB", help="find ResNet-50's largest float32 batch instead")
    args, device = parser.parse_args(), torch.device("cuda")
    if not torch.cuda.is_available():
        parser.error("This needs a GPU.")
    print(describe(device) + "\n")
    if args.cap:
        print_largest_batches(args.cap, device)
    else:
        torch.backends.cudnn.benchmark = True
        print_steps(args.cases or CASES, device)


if __name__ == "__main__":
    main()
