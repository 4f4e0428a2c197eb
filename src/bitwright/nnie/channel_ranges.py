"""Give each output channel of a convolution a weight range of its own, though the mapper finds only one.

Each channel is written scaled up to the layer's range, and a merged BatchNorm and Scale scale its sum down again. The
factors are whole steps of the format, so a channel rounds just as it would with its own z.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ..formats import GFPQ
from ..kernels.gfpq import GFPQ_SPECS
from .hardware import Hardware
from .layers import Layer, Network
from .lowering.recorder import NORM_EPS


def write_channel_ranges(network: Network, formats: Mapping[Layer, GFPQ], new_name: Callable[[str], str]) -> None:
    """Rewrite these convolutions of a finished network in place. No tensor changes its name or its values."""
    norms = {unit.layer: unit.norms for unit in Hardware(network).units}
    layers = []
    for layer in network.layers:
        layers.append(layer)
        if layer not in formats or ((gains := _gains(layer, formats[layer])) == 1).all():
            continue
        layer.blobs = [(blob * gains.reshape(-1, *[1] * (blob.dim() - 1))).float() for blob in layer.blobs]
        if norms[layer]:
            _divide_input(norms[layer][0], gains)
        else:
            zeros = torch.zeros_like(gains, dtype=torch.float32)
            parts = {
                "BatchNorm": ({"eps": NORM_EPS}, [zeros, zeros + 1 - NORM_EPS, zeros.new_ones(1)]),
                "Scale": ({}, [(1 / gains).float(), zeros]),
            }
            for kind, (params, blobs) in parts.items():
                name = new_name(f"{layer.name}_{'bn' if kind == 'BatchNorm' else 'scale'}")
                layers.append(Layer(kind, params, blobs, name, [*layer.tops], [*layer.tops], layer.lowered_from))
    network.layers = layers


def _gains(layer: Layer, fmt: GFPQ) -> Tensor:
    """Return each channel's factor, at least 1, as float64."""
    z = fmt.weight_qparams(layer.blobs[0], layer.groups).reshape(layer.groups, -1)
    return 2 ** ((z.amax(1, keepdim=True) - z).double().flatten() / GFPQ_SPECS[fmt.bits].steps)


def _divide_input(norm: Layer, gains: Tensor) -> None:
    """Make a BatchNorm give from `gains * x` what it gave from x."""
    mean, variance, count = norm.blobs
    eps = norm.params["eps"]
    norm.blobs = [(mean * gains).float(), ((variance.double() + eps) * gains**2 - eps).float(), count]
