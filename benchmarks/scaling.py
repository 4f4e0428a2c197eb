"""How set-up work grows with the model and the data. Run: python -m benchmarks.scaling

Each figure comes from a process of its own, after the same work on a tiny model has loaded the libraries. Memory is the
most that the process held beyond what it held before, sampled each millisecond. It needs Linux.
"""

import gc
import os
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from torchvision.models.resnet import Bottleneck, ResNet

import bitwright as bw

from .timing import describe, print_row

BLOCKS, SIZE = (3, 4, 6, 3), 64  # 11 times the blocks has 533 convolutions, to 53


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def cost(work):
    """Return the CPU seconds that `work` takes, and the peak bytes that it adds."""
    gc.collect()
    before = peak = resident()
    thread, start = threading.Thread(target=work), time.process_time()
    thread.start()
    while thread.is_alive():
        peak = max(peak, resident())
        time.sleep(0.001)
    return time.process_time() - start, peak - before


def task(verb, blocks, images, folder):
    """Set up, and return the work to measure."""
    model, x = ResNet(Bottleneck, blocks, zero_init_residual=True).eval(), torch.randn(1, 3, SIZE, SIZE)
    if verb == "prepare":
        return lambda: bw.prepare(model, x)
    bw.prepare(model, x, bw.NNIE() if verb in ("export_nnie", "calibrate") else bw.Int8())
    if verb.startswith("calibrate"):
        batches = (torch.randn(8, 3, SIZE, SIZE) for _ in range(images // 8))
        return lambda: bw.calibrate(model, batches, method="minmax" if verb == "calibrate" else "error")
    bw.calibrate(model, x)
    return lambda: getattr(bw, verb)(model, x, Path(folder) / verb)


def measure(verb, depth, images):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        task(verb, (1, 1, 1, 1), 8, folder)()
        work, done = task(verb, [depth * count for count in BLOCKS], images, folder), []
        figures = cost(lambda: done.append(work()))
    if not done:
        raise RuntimeError(f"{verb} failed")
    return figures


def main():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # so that freed tensors leave the process
    print(describe(torch.device("cpu")) + "\n")
    print_row("Work", "Ten times the", "CPU seconds", "Ratio", "MiB", "Ratio", header=True)
    cases = dict.fromkeys(["prepare", "export_nnie", "export_onnx"], ("layers", (11, 0)))
    cases |= dict.fromkeys(["calibrate", "calibrate by error"], ("images", (1, 640)))
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for verb, (what, larger) in cases.items():
            (seconds, size), (more_seconds, more_size) = (
                pool.submit(measure, verb, *each).result() for each in ((1, 64), larger)
            )
            times = f"{seconds:.2f} to {more_seconds:.2f}", f"{more_seconds / seconds:.1f}"
            print_row(verb, what, *times, f"{size >> 20} to {more_size >> 20}", f"{more_size / size:.1f}")


if __name__ == "__main__":
    main()
