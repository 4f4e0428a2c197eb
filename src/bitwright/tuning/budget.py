"""How much work fine-tuning does, given the device and the model's speed."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..qat.representatives import COUNTS

DEFAULT_STEPS = 400
CPU_SECONDS = 330.0  # leaves `convert` time to export and report within ten minutes


@dataclass(frozen=True)
class Budget:
    steps: int
    batch: int
    held_out: int  # examples
    survey: int  # examples on which ranges and moments are measured
    seconds: float  # for everything; infinite unless it is the default on a CPU
    start: float

    def is_timed(self) -> bool:
        return self.seconds < float("inf")

    def seconds_left(self) -> float:
        return self.start + self.seconds - time.monotonic()


def choose_budget(steps: int | None, device: torch.device, pace: Callable[[], float], start: float) -> Budget:
    """Only the default on a CPU depends on the clock. Any other run does the same work on every machine."""
    batch = 8 if device.type == "cpu" else 32
    if steps is not None or device.type != "cpu":
        return Budget(DEFAULT_STEPS if steps is None else steps, batch, 128, 256, float("inf"), start)

    seconds_an_example = pace()

    def within(seconds: float, least: int, most: int) -> int:
        return int(min(max(seconds / seconds_an_example, least), most))

    counts = within(5, 4, 128), within(10, COUNTS[0], 256)
    return Budget(DEFAULT_STEPS, within(2, 1, batch), *counts, CPU_SECONDS, start)
