"""Read a build for the chip (`is_simulation 0`): its layer table, instructions, layer settings and weights."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..fixed_point import ONE
from .compression import Inflater
from .contents import LAYER_TYPES, CompiledLayer, CompiledNetwork, CompiledWeights, type_name
from .fields import MAX_LAYERS, Header, exponent_of, name_at, numbers, part, z_from_multiplier

_SETTINGS, _CHUNKS, _CHUNK_INDEX, _LAYERS = 0x40, 0x50, 0x60, 0xB0  # where the header points to each section
_RECORD, _NODE = 48, 64  # bytes
_STORAGE = {1: 8, 2: 16, 4: None}
_LOAD, _STORE, _MULTIPLY = 4, 5, 80
_TO_CODES, _FROM_CODES = (0, 2), (1, 3)  # what a load does on the way, at 8 and 16 bits
_ACTIVATIONS = {4: "Sigmoid", 5: "leaky ReLU", 6: "ReLU"}
_WITH_SETTINGS = ("Convolution", "Deconvolution", "Pooling", "DepthwiseConv")
_WITH_WEIGHTS = ("Convolution", "Deconvolution", "DepthwiseConv", "InnerProduct")
_SETTINGS_MARKS = (b"\0\xf0\xff\xff\0\x10", b"\0\0\0\0\0\x10")
_MAX_UNKNOWN_TYPES = 8
_CHUNK_HEAD = 64  # bytes: a bias, multiplier, shift and slope for each of four channels
_DEPTHWISE_BLOCK = 64  # channels


class _Settings(NamedTuple):
    multiplier: int
    exponent: int
    kernel: tuple[int, int]
    stride: tuple[int, int]


def read_chip_build(data: bytes, header: Header) -> CompiledNetwork:
    def section(pointer: int) -> bytes:
        offset, size = numbers(data, pointer, "2I")
        return part(data, header.base + offset, size)

    inputs, outputs, programs, at = [], [], [], header.length
    for _ in range(header.segments):
        counts = numbers(data, at + 1, "2B")
        programs.append(np.frombuffer(section(at + 8), "<u8"))
        for index in range(sum(counts)):
            height, width, channels, is_map = numbers(data, node := at + 16 + index * _NODE, "3IB")
            if index < counts[0]:
                inputs.append((name_at(data, node + 16), (channels, height, width)))
            else:
                shape = (channels, height, width) if is_map else (height, width, channels)
                outputs.append((name_at(data, node + 16), shape))
        at += 16 + sum(counts) * _NODE
    layers = list(_layers(section(_LAYERS), programs))
    settings = _by_layer(layers, list(_settings(section(_SETTINGS))))
    for index, each in settings.items():
        layers[index] = replace(layers[index], kernel=each.kernel, stride=each.stride)
    chunks = _inflated(section(_CHUNK_INDEX), section(_CHUNKS))
    found = _weights(layers, settings, chunks, False) or _weights(layers, settings, chunks, True)
    for index, weights in found.items():
        layers[index] = replace(layers[index], weights=weights)
    return CompiledNetwork("chip", header.nnie, header.mapper, inputs, outputs, layers)


def _layers(records: bytes, programs: list[NDArray[np.uint64]]) -> Iterator[CompiledLayer]:
    if not 0 < len(records) <= MAX_LAYERS * _RECORD or len(records) % _RECORD:
        raise ValueError("its layer table has no whole number of layers")
    rows = [numbers(records, at, "2BH2xHI4xB9xHIi") for at in range(0, len(records), _RECORD)]
    segment, passed_on, last_z = 0, False, 0
    for (kind, storage, width, height, channels, flags, number, first, z), following in zip(
        rows, [*rows[1:], None], strict=True
    ):
        if storage not in _STORAGE or segment >= len(programs) or not channels:
            raise ValueError(f"the record of layer {number} makes no sense")
        ends_segment = following is None or following[7] < first
        words = programs[segment][first : None if following is None or ends_segment else following[7]]
        name, bits = type_name(kind), _STORAGE[storage]
        input_z = _input_z(name, words[words & 127 == _LOAD], last_z if passed_on else None, last_z)
        stores = words[words & 127 == _STORE]
        activation = _ACTIVATIONS.get(int(stores[0]) >> 34 & 7, "") if len(stores) else ""
        if name == "InnerProduct" and activation == "leaky ReLU":  # LeNet's plain one has that code too
            activation = "ReLU or leaky ReLU"
        scales = words[words & 127 == _MULTIPLY] if name == "Preprocess" else words[:0]
        scale = (int(scales[0]) >> 22 & 0xFFFFFFFF) / ONE if len(scales) else None
        fields = number, name, (channels, height, width), bits, bits and z, input_z, activation
        yield CompiledLayer(*fields, segment=segment, data_scale=scale)
        segment, passed_on, last_z = segment + ends_segment, bool(flags & 1), z


def _input_z(name: str, loads: NDArray[np.uint64], passed_z: int | None, last_z: int) -> tuple[int, ...]:
    """A layer whose input stays on the chip has no load of its own for it."""
    z = (loads << np.uint64(1)).view(np.int64) >> 51
    conversions = loads >> np.uint64(47) & np.uint64(7)
    if name in _WITH_SETTINGS:
        return (passed_z if passed_z is not None else int(z[0]) if len(z) else last_z,)
    if name == "InnerProduct":
        return tuple(z[np.isin(conversions, _TO_CODES)][:1].tolist())
    if name != "Eltwise":
        return ()
    distinct = list(dict.fromkeys(z[np.isin(conversions, _TO_CODES + _FROM_CODES)].tolist()))
    return tuple((distinct * 2)[:2])


def _settings(section: bytes) -> Iterator[_Settings]:
    """Nothing points to a layer's settings, so they are found by the bytes that all have."""
    for at in range(0, len(section) - 47, 16):
        if section[at + 18 : at + 24] in _SETTINGS_MARKS and section[at + 16 : at + 18] in (b"\0\x22", b"\0\x23"):
            multiplier, flags, *sizes = numbers(section, at + 4, "i9xB22x8B")
            stride = max(sizes[5], sizes[7]), max(sizes[4], sizes[6])  # a deconvolution's has a field of its own
            yield _Settings(multiplier, exponent_of(flags), (sizes[1], sizes[0]), stride)


def _by_layer(layers: list[CompiledLayer], settings: list[_Settings]) -> dict[int, _Settings]:
    """Types that no known file has may come with settings too. The count must show which, or none is used."""
    counts = Counter(layer.type for layer in layers)
    spare = len(settings) - sum(counts[name] for name in _WITH_SETTINGS)
    unknown = [name for name in counts if name not in LAYER_TYPES.values()][:_MAX_UNKNOWN_TYPES]
    subsets = (each for size in range(len(unknown) + 1) for each in combinations(unknown, size))
    if len(fitting := [each for each in subsets if sum(counts[name] for name in each) == spare]) != 1:
        return {}
    places = [index for index, layer in enumerate(layers) if layer.type in (*_WITH_SETTINGS, *fitting[0])]
    return {index: each for index, each in zip(places, settings, strict=True) if layers[index].type in _WITH_SETTINGS}


def _inflated(index: bytes, chunks: bytes) -> list[bytes]:
    entries = np.frombuffer(index, "<u4").reshape(-1, 2)
    entries = entries[entries[:, 1] > 0].astype(np.int64)
    if entries[:, 1].sum() > len(chunks) or (entries.sum(1) > len(chunks)).any():
        raise ValueError("the index of its weights points outside them")
    inflate = Inflater()
    return [inflate(chunks[offset : offset + size]) for offset, size in entries.tolist()]


def _weights(
    layers: list[CompiledLayer], settings: dict[int, _Settings], chunks: list[bytes], unknown_take_some: bool
) -> dict[int, CompiledWeights]:
    """Give the chunks to the layers, in order.

    How many an InnerProduct takes is not known, nor whether an unknown type takes any. So they are dealt from the front
    up to the first such layer, and from the back up to the last.
    """
    found: dict[int, CompiledWeights] = {}
    waiting = [
        index
        for index, layer in enumerate(layers)
        if layer.type in _WITH_WEIGHTS or (unknown_take_some and layer.type not in LAYER_TYPES.values())
    ]
    for direction in (1, -1):
        left, start = chunks[::direction], 0
        for index in waiting[::direction]:
            if index in found or index not in settings or start >= len(left):
                break
            layer, bits = layers[index], _bits_of(left[start])
            count = 1 if layer.type == "DepthwiseConv" else layer.shape[0] if bits == 16 else -(-layer.shape[0] // 4)
            own = left[start : start + count][::direction]
            if len(own) < count or len(set(map(len, own))) > 1:
                break
            read = _depthwise if layer.type == "DepthwiseConv" else _convolution
            if (weights := read(layer, settings[index], own)) is None:
                break
            found[index], start = weights, start + count
        chunks = left[start:][::direction]
    return {} if chunks and len(found) == len(waiting) else found  # with chunks left over, some layer took too few


def _bits_of(chunk: bytes) -> int:
    """A 16-bit chunk has one channel, and two spare bits in each code. One channel at 8 bits is mostly padding."""
    words = np.frombuffer(chunk[_CHUNK_HEAD : len(chunk) // 2 * 2], "<u2")
    is_wide = not any(chunk[16:_CHUNK_HEAD]) and not (words & 3).any() and 2 * (words == 0x8080).sum() < len(words)
    return 16 if is_wide else 8


def _codes(data: NDArray[np.uint8], bits: int) -> torch.Tensor:
    if bits == 8:
        return torch.from_numpy(data.copy())
    words = np.ascontiguousarray(data).view("<u2")
    return torch.from_numpy(((words & 0x7FFF) >> 2 | words >> 15 << 11).astype(np.int16))


def _convolution(layer: CompiledLayer, settings: _Settings, chunks: list[bytes]) -> CompiledWeights | None:
    if len(chunks[0]) <= _CHUNK_HEAD or len(chunks[0]) % 64:
        return None
    bits, count = _bits_of(chunks[0]), layer.shape[0]
    data = np.frombuffer(b"".join(chunks), np.uint8).reshape(len(chunks), -1)
    heads, body = data[:, :_CHUNK_HEAD].copy().view("<i4").reshape(-1, 4, 4), data[:, _CHUNK_HEAD:]
    if bits == 8:  # four channels take turns, 16 codes at a time
        body = body.reshape(len(chunks), -1, 4, 16).swapaxes(1, 2).reshape(4 * len(chunks), -1)
    biases, multipliers, shifts, _ = torch.from_numpy((heads.reshape(-1, 4) if bits == 8 else heads[:, 0])[:count]).T
    z = z_from_multiplier(settings.multiplier, settings.exponent, layer.input_z[0])
    return CompiledWeights(bits, z, _codes(body[:count], bits), biases, multipliers, settings.exponent, shifts)


def _depthwise(layer: CompiledLayer, settings: _Settings, chunks: list[bytes]) -> CompiledWeights | None:
    """Each block of channels has its biases, and then its codes, in an order that is not known."""
    count, size = layer.shape[0], len(chunks[0])
    blocks, taps = -(-count // _DEPTHWISE_BLOCK), settings.kernel[0] * settings.kernel[1]
    if (bits := {blocks * _DEPTHWISE_BLOCK * (4 + taps * each // 8): each for each in (8, 16)}.get(size)) is None:
        return None
    data = np.frombuffer(chunks[0], np.uint8).reshape(blocks, -1)
    biases = torch.from_numpy(data[:, : 4 * _DEPTHWISE_BLOCK].copy().view("<i4")).flatten()[:count]
    codes = _codes(data[:, 4 * _DEPTHWISE_BLOCK :], bits).reshape(1, -1)
    z = z_from_multiplier(settings.multiplier, settings.exponent, layer.input_z[0])
    multipliers = torch.full_like(biases, settings.multiplier)
    return CompiledWeights(bits, z, codes, biases, multipliers, settings.exponent, torch.zeros_like(biases))
