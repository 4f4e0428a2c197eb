"""Split preprocessing between the mapper's cfg and the network."""

import math

from ..preprocess import Preprocess
from .limits import MIN_DATA_SCALE


def split_scale(preprocess: Preprocess) -> tuple[float, tuple[float, ...] | None]:
    """Return the cfg's `data_scale`, and the factor on each channel that the network must still apply, if any.

    The cfg has one scale for all channels. The mean stays in the cfg, so that zero padding stays right.
    """
    wanted = [preprocess.scale / std for std in preprocess.std]
    if len(set(wanted)) == 1 and wanted[0] > MIN_DATA_SCALE:
        return wanted[0], None
    data_scale = max(2.0 ** round(math.log2(max(wanted))), 2 * MIN_DATA_SCALE)
    return data_scale, tuple(each / data_scale for each in wanted)
