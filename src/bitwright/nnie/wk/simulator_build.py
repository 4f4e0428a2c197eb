"""Read a build for the vendor's simulator (`is_simulation 1`), whose records differ in size and layout by type."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from .contents import CompiledLayer, CompiledNetwork, CompiledWeights, type_name
from .fields import MAX_LAYERS, SIMULATOR_HEADER, Header, exponent_of, name_at, numbers, part, z_from_multiplier

_SEGMENT, _NODE = 32, 48  # bytes
_VECTOR = 4  # among the types of blob
_STORAGE = {0: 8, 1: 16, 2: None}


class _Layout(NamedTuple):
    """A record's size, and the offsets of its fields. None is not known."""

    size: int
    shape: int = 16
    id: int | None = None
    storage: int | None = None
    z: int | None = None
    input_z: tuple[int, ...] = ()


_CONVOLUTION, _POOLING = _Layout(128, 16, 112, 80, 54, (52,)), _Layout(96, 16, 80, 68, 42, (40,))
_LAYOUTS = {
    0: _CONVOLUTION,
    1: _CONVOLUTION,
    2: _POOLING,
    3: _POOLING,
    7: _Layout(80),
    16: _Layout(64, 4),
    18: _Layout(80, 4, 72, 48, 28),
    24: _Layout(64, 4),
    25: _Layout(80),
    27: _Layout(96, 28, 84, 64, 72, (68, 70)),
    31: _Layout(80, 4, 68, 48, 30),
    35: _Layout(48, 16, 44, 36, 30, (30,)),
    37: _Layout(80, 16, 68, 36, 64),
    44: _Layout(64, 4),
}


def read_simulator_build(data: bytes, header: Header) -> CompiledNetwork:
    if header.segments != 1:
        raise NotImplementedError(f"a simulator's build with {header.segments} segments")
    if header.length == SIMULATOR_HEADER:
        part(data, 0, numbers(data, 0x3C, "I")[0])  # the file's length
    counts, nodes = numbers(data, header.length + 1, "2B"), []
    for at in range(header.length + _SEGMENT, header.length + _SEGMENT + sum(counts) * _NODE, _NODE):
        height, width, channels, kind = numbers(data, at, "3IH")
        is_turned = kind == _VECTOR and height == width == 1
        nodes.append((name_at(data, at + 16), (1, 1, channels) if is_turned else (channels, height, width)))
    layers: list[CompiledLayer] = []
    at, weight_bytes = header.length + _SEGMENT + len(nodes) * _NODE, 0
    while at < header.base:
        (kind,) = numbers(data, at, "B")
        if kind not in _LAYOUTS:
            raise NotImplementedError(f"a simulator's build with a layer of type {kind}")
        record = part(data, at, _LAYOUTS[kind].size)
        layers.append(_layer(record, layers[-1] if layers else None))
        weight_bytes += numbers(record, 100, "I")[0] if _LAYOUTS[kind] is _CONVOLUTION else 0
        if len(layers) > MAX_LAYERS or weight_bytes > len(data):
            raise ValueError("it lists more layers or weights than it can hold")
        if _LAYOUTS[kind] is _CONVOLUTION:
            layers[-1] = replace(layers[-1], weights=_weights(data, header.base, record, layers[-1]))
        at += len(record)
    if not layers:
        raise ValueError("it lists no layers")
    if layers[0].type == "Preprocess":  # its record does not say how the image is stored, but its reader's does
        reader = next((each for each in layers[1:2] if each.weights is not None), None)
        if reader is not None and reader.weights is not None:
            layers[0] = replace(layers[0], bits=reader.weights.bits, z=reader.input_z[0])
    inputs, outputs = nodes[: counts[0]], nodes[counts[0] :]
    return CompiledNetwork("simulator", header.nnie, header.mapper, inputs, outputs, layers)


def _layer(record: bytes, before: CompiledLayer | None) -> CompiledLayer:
    layout = _LAYOUTS[record[0]]
    kernel, name = None, "Pooling" if layout is _POOLING else type_name(record[0])  # the oldest files call it 2
    if layout is _POOLING:  # which gives its channels once
        channels, width, height, *sides = numbers(record, 12, "3I2H")
        kernel = sides[1], sides[0]
    else:
        width, height, channels = numbers(record, layout.shape, "3I")
    number = (0 if before is None else before.id + 1) if layout.id is None else numbers(record, layout.id, "H")[0]
    bits = None if layout.storage is None else _STORAGE.get(record[layout.storage])
    z = None if bits is None or layout.z is None else numbers(record, layout.z, "h")[0]
    input_z = tuple(numbers(record, at, "h")[0] for at in layout.input_z)
    return CompiledLayer(number, name, (channels, height, width), bits, z, input_z, kernel=kernel)


def _weights(data: bytes, base: int, record: bytes, layer: CompiledLayer) -> CompiledWeights | None:
    """The codes are in the caffemodel's order, and the biases follow them. No 16-bit file or deconvolution is known."""
    multiplier, offset, size, bias_bytes = numbers(record, 84, "i4xI4x2I")
    count = layer.shape[0]
    if layer.type != "Convolution" or _STORAGE.get(record[68]) == 16 or not (count and size) or size % count:
        return None
    codes = torch.from_numpy(np.frombuffer(part(data, base + offset, size), np.uint8).reshape(count, -1).copy())
    stored = part(data, base + offset + size, 4 * count) if bias_bytes else bytes(4 * count)
    biases = torch.from_numpy(np.frombuffer(stored, "<i4").astype(np.int32))
    exponent = exponent_of(record[1])
    z = z_from_multiplier(multiplier, exponent, layer.input_z[0])
    return CompiledWeights(8, z, codes, biases, torch.full_like(biases, multiplier), exponent, torch.zeros_like(biases))
