"""The constants of GFPQ. Every level of every tensor is a rung 2^(n / steps) of one ladder."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Ladder(NamedTuple):
    steps: int  # levels in an octave
    top: int  # the highest code
    limit: int  # |z| goes no further
    sign: int  # the bit that marks a negative code; alone, it stands for zero


LADDERS = {8: Ladder(16, 127, 511, 0x80), 16: Ladder(128, 1407, 4095, 0x800)}

# A ReLU's output has no negative codes, so one of them is free to tell its two zeros apart: an input that was not
# positive blocks the gradient, while a small positive one that was flushed lets it through.
BLOCKED, FLUSHED = 0x80, 0x81

# Rows of `octave`.
THRESHOLD, LEVEL, FLOOR = range(3)


@cache
def octave(steps: int) -> NDArray[np.int32]:
    """Float32 bit patterns for the rungs in [1, 2). Other octaves differ in the exponent field only.

    THRESHOLD[k] is the least float32 that rounds to rung k + 1, LEVEL[k] the float32 nearest to rung k, and FLOOR[k]
    the greatest float32 not above it. Comparing bit patterns with these gives the float64 formula's result exactly.
    """
    rungs = np.exp2(np.arange(steps) / steps)
    halfway = np.exp2((np.arange(steps) + 0.5) / steps)
    levels, thresholds = rungs.astype(np.float32), halfway.astype(np.float32)
    return np.stack(
        [
            thresholds.view(np.int32) + (thresholds < halfway),
            levels.view(np.int32),
            levels.view(np.int32) - (levels > rungs),
        ]
    )
