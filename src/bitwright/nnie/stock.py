"""The same network in layers that other Caffe runtimes know. It takes the same caffemodel."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .layers import STOCK_TYPES, Layer, Network, Shape


def stock_network(network: Network, shapes: Mapping[str, Shape]) -> Network:
    layers = []
    for layer in network.layers:
        if layer.type == "Upsample":
            layers += _upsample(layer, shapes[layer.bottoms[0]])
        else:
            layers.append(replace(layer, type=STOCK_TYPES.get(layer.type, layer.type)))
    return replace(network, layers=layers)


def _upsample(layer: Layer, shape: Shape) -> list[Layer]:
    """Repeat each pixel and then each row by Concat, which needs no weights. No exported name has a dot."""
    (_, channels, height, width), scale = shape, layer.params["scale"]
    steps: list[tuple[str, dict[str, Any]]] = [
        ("Reshape", {"shape": [0, channels * height, width, 1]}),
        ("Concat", {"axis": 3}),
        ("Reshape", {"shape": [0, channels * height, 1, width * scale]}),
        ("Concat", {"axis": 2}),
        ("Reshape", {"shape": [0, channels, height * scale, width * scale]}),
    ]
    layers, bottoms = [], layer.bottoms
    for number, (kind, params) in enumerate(steps, 1):
        name = f"{layer.name}.{number}"
        layers.append(Layer(kind, params, [], name, bottoms * (scale if kind == "Concat" else 1), [name]))
        bottoms = [name]
    return [*layers[:-1], replace(layers[-1], name=layer.name, tops=layer.tops)]
