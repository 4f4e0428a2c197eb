"""Writes a network as a prototxt and a caffemodel."""

from typing import Any

from google.protobuf import text_format
from torch import Tensor

from ..layers import WEIGHTED, Layer, Network
from .schema import PARAMETERS, WINDOW, message


def prototxt(network: Network, stock: bool = False) -> str:
    """`stock` writes NNIE's DepthwiseConv as the grouped Convolution that other runtimes know."""
    net = message("Net")
    net.name = network.name
    for name, shape in network.inputs.items():
        net.input.append(name)
        net.input_shape.add(dim=shape)
    for layer in network.layers:
        _fill(net.layer.add(name=layer.name, type=layer.type, bottom=layer.bottoms, top=layer.tops), layer, stock)
    return text_format.MessageToString(net)


def _fill(entry: Any, layer: Layer, stock: bool) -> None:
    if layer.type not in PARAMETERS:
        return
    field, defaults = PARAMETERS[layer.type]
    params, values = getattr(entry, field), dict(layer.params)
    if layer.type in WEIGHTED or layer.type == "Scale":
        values["bias_term"] = len(layer.blobs) > 1
    if (
        not stock
        and layer.type == "Convolution"
        and values["group"] == values["num_output"] > layer.blobs[0].shape[1] == 1
    ):
        entry.type, values["group"] = "DepthwiseConv", 1
    for name, value in values.items():
        if name in WINDOW:
            _fill_sides(params, name, *value)
        elif name == "dilation":
            params.dilation.extend([] if value == (1, 1) else value[: len(set(value))])
        elif name == "shape":
            params.shape.dim.extend(value)
        elif isinstance(value, list):
            getattr(params, name).extend(value)
        elif value != defaults[name] or name in ("pool", "operation", "axis"):
            setattr(params, name, value)


def _fill_sides(params: Any, name: str, height: int, width: int) -> None:
    both, default = WINDOW[name]
    if height != width:
        setattr(params, f"{name}_h", height)
        setattr(params, f"{name}_w", width)
    elif height != default:
        getattr(params, both).append(height)


def caffemodel(network: Network) -> bytes:
    """Only names, types and blobs. Runtimes match blobs by name, so both prototxts share the file."""
    weights = message("Weights")
    weights.name = network.name.encode()
    for layer in network.layers:
        if layer.blobs:
            entry = weights.layer.add(name=layer.name.encode(), type=layer.type.encode())
            for blob in layer.blobs:
                _fill_blob(entry.blobs.add(), blob)
    return weights.SerializeToString()


def _fill_blob(entry: Any, blob: Tensor) -> None:
    entry.shape.dim.extend(blob.shape)
    packed = message("PackedBlob")
    packed.data = blob.numpy().astype("<f4").tobytes()
    entry.MergeFromString(packed.SerializeToString())
