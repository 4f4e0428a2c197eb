"""Split preprocessing between the mapper's cfg and the network."""

import math

from ..preprocess import Preprocess
from .fixed_point import ONE

_MIN_STEPS = 2  # a data_scale must be above 1/4096


def split_scale(preprocess: Preprocess) -> tuple[float, tuple[float, ...] | None]:
    """Return the cfg's `data_scale`, and the factor on each channel that the network must still apply, if any.

    The cfg has one scale for all channels, which the chip holds in whole 4096ths. The mean stays in the cfg, so that
    zero padding stays right.
    """
    wanted = [preprocess.scale / std for std in preprocess.std]
    near = wanted[0] if len(set(wanted)) == 1 else 2.0 ** round(math.log2(max(wanted)))
    data_scale = max(round(near * ONE), _MIN_STEPS) / ONE
    factors = tuple(each / data_scale for each in wanted)
    return data_scale, None if all(math.isclose(each, 1, rel_tol=1e-7) for each in factors) else factors
