"""A layer's numbers as the mapper rounds them: weights, biases, and the factors of BatchNorm and Scale."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..formats import GFPQ
from ..formats.base import qparams_of
from ..kernels.gfpq import GFPQ_SPECS
from ..kernels.weights import round_bias
from .fixed_point import ONE, truncated
from .layers import Layer, run_layer


def weight_z(layer: Layer, fmt: GFPQ) -> Tensor:
    """Return a z for each hardware layer. A deconvolution too keeps each group's weights together."""
    z = qparams_of(fmt, layer.blobs[0], layer.groups).reshape(-1)
    # For weights that are all 1, the mapper's levels begin an octave lower, and do not end there.
    return z.masked_fill((layer.blobs[0].reshape(layer.groups, -1) == 1).all(1), -GFPQ_SPECS[fmt.bits].steps)


def bias_steps(layer: Layer, fmt: GFPQ, input_z: Tensor) -> Tensor:
    """Return, for each output channel, the step that its sum and its bias count in."""
    steps = fmt.scale(weight_z(layer, fmt).to(input_z.device)) * fmt.scale(input_z)
    return steps.repeat_interleave(layer.params["num_output"] // layer.groups)


def rounded_weights(layer: Layer, fmt: GFPQ, input_z: Tensor) -> list[Tensor]:
    """Return the weight and any bias of a layer with weights, on the device of `input_z`."""
    weight, *bias = (blob.to(input_z.device) for blob in layer.blobs)
    rounded = fmt.round(weight, weight_z(layer, fmt).to(input_z.device))
    return [rounded, *(round_bias(each.flatten(), bias_steps(layer, fmt, input_z)) for each in bias)]


def factor_and_shift(norms: Sequence[Layer]) -> tuple[Tensor, Tensor]:
    """Return float64 k and s for each channel, such that these BatchNorm and Scale layers together give k x + s."""
    count = norms[0].blobs[0].numel()
    y = torch.arange(2.0, dtype=torch.float64, device="cpu").reshape(2, 1, 1, 1).expand(2, count, 1, 1)
    for layer in norms:
        (y,) = run_layer(layer, [y])
    shift, one = y.flatten(1)
    return one - shift, shift


def merged_norm(norms: Sequence[Layer]) -> list[Tensor]:
    """Return the factor and shift that a convolution applies to its sum. The factor has 32 bits, and stays."""
    factor, shift = factor_and_shift(norms)
    return [factor.float(), ((shift * ONE).round() / ONE).float()]


def standalone_norm(layer: Layer) -> list[Tensor]:
    """Return the factor and shift of a BatchNorm by itself, or the blobs of such a Scale or Bias."""
    if layer.type != "BatchNorm":
        return [truncated(blob) for blob in layer.blobs]
    return [truncated(each.float()) for each in factor_and_shift([layer])]
