"""Timing that waits for the device, and Markdown tables."""

import platform
import statistics
import time
from pathlib import Path

import torch


def wait(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def interleaved_seconds(functions, device, rounds, calls):
    """Return each function's median time a call. They take turns, so a drifting machine affects all alike."""
    times = {name: [] for name in functions}
    for warm_up in [True] + [False] * rounds:
        for name, function in functions.items():
            wait(device)
            start = time.perf_counter()
            for _ in range(calls):
                function()
            wait(device)
            if not warm_up:
                times[name].append((time.perf_counter() - start) / calls)
    return {name: statistics.median(each) for name, each in times.items()}


def describe(device):
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(": ")[1] for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    )
    return f"{(names or [platform.processor()])[0]}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def print_row(*cells, header=False):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if header:
        print("|---" * len(cells) + "|")


def default_device():
    return "cuda" if torch.cuda.is_available() else "cpu"
