"""The arithmetic of BatchNorm folding and of bias rounding, for one layer's vectors or for many layers' joined."""

from torch import Tensor


def fold_vectors(
    gamma: Tensor, beta: Tensor, mean: Tensor, variance: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The weights' factor and the folded bias; then the deviation and the centred bias, which backward needs.

    `variance` includes eps. Nothing is divided by gamma, so a zero is harmless.
    """
    deviation, centred = variance.sqrt(), bias - mean
    scale = gamma / deviation
    return scale, centred * scale + beta, deviation, centred


def round_bias(bias: Tensor, step: Tensor) -> Tensor:
    return (bias / step).round() * step
