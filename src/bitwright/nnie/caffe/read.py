"""Reads a prototxt and a caffemodel, ours or anyone's."""

import math
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf import text_format
from google.protobuf.message import DecodeError
from torch import Tensor

from ...errors import ArgumentError
from ...files import MIB, read_bytes, read_text
from ..layers import TYPES, Layer, Network
from .schema import PARAMETERS, WINDOW, message

MOST_TEXT = 4 * MIB
MOST_WEIGHTS = 2048 * MIB  # protobuf's own limit
MOST_NESTING = 16

_TOKENS = re.compile(r"""#[^\n]*|"(?:[^"\\\n]|\\.)*"?|'(?:[^'\\\n]|\\.)*'?|[{}<>]""")


def read_prototxt(path: Path) -> Network:
    """The layers, without their blobs."""
    text = read_text(path, MOST_TEXT)
    depth = 0
    for token in _TOKENS.finditer(text):
        depth += (token[0] in "{<") - (token[0] in "}>")
        if depth > MOST_NESTING:
            raise ArgumentError(f"{path} nests more than {MOST_NESTING} levels deep. Check its braces.")
    try:
        net = text_format.Parse(text, message("Net"))
    except (text_format.ParseError, ValueError) as error:
        # Most often the unknown field belongs to an unknown layer, and that is the more useful thing to say.
        _check_types(path, _parse_loosely(text))
        raise ArgumentError(f"Cannot read {path}, line {str(error)[:200]} Correct or remove that field.") from error
    _check_types(path, net)
    network = Network(net.name, {}, [])
    dims = [net.input_dim[start : start + 4] for start in range(0, len(net.input_dim), 4)]
    _add_inputs(path, network, net.input, [shape.dim for shape in net.input_shape] or dims)
    for entry in net.layer:
        if entry.type == "Input":
            shapes = [shape.dim for shape in entry.input_param.shape]
            _add_inputs(path, network, entry.top, shapes * len(entry.top) if len(shapes) == 1 else shapes)
        elif not entry.type:
            raise ArgumentError(f"{path}: layer {entry.name!r} has no type. Give it one.")
        elif not entry.bottom or not entry.top:
            raise ArgumentError(f"{path}: layer {entry.name!r} lacks a bottom or a top. Give it both.")
        else:
            network.layers.append(_layer(entry))
    if not network.inputs or not network.layers:
        raise ArgumentError(f"{path} has no input or no layers. Give the deploy prototxt.")
    ((commonest, count),) = Counter(layer.name for layer in network.layers).most_common(1)
    if count > 1:
        raise ArgumentError(f"{path}: two layers are named {commonest!r}. The mapper needs unique names.")
    return network


def _parse_loosely(text: str) -> Any:
    net = message("Net")
    with suppress(text_format.ParseError, ValueError):
        text_format.Parse(text, net, allow_unknown_field=True)
    return net


def _check_types(path: Path, net: Any) -> None:
    if net.layers:
        raise ArgumentError(f"{path} has Caffe's old `layers`. Convert it with Caffe's upgrade_net_proto_text.")
    unknown = [entry for entry in net.layer if entry.type and entry.type not in {*TYPES, "Input", "DepthwiseConv"}]
    if unknown:
        listed = ", ".join(f"{entry.name} ({entry.type})" for entry in unknown[:10])
        raise ArgumentError(f"{path} has layers that cannot be simulated: {listed}. Cut the network before them.")


def _add_inputs(path: Path, network: Network, names: Any, shapes: list[Any]) -> None:
    if len(names) != len(shapes) or not all(2 <= len(shape) <= 4 and min(shape) > 0 for shape in shapes):
        raise ArgumentError(f"{path}: each input needs one shape, of 2 to 4 positive dimensions.")
    network.inputs.update({name: (1, *shape[1:]) for name, shape in zip(names, shapes, strict=True)})


def _layer(entry: Any) -> Layer:
    kind = "Convolution" if entry.type == "DepthwiseConv" else entry.type
    layer = Layer(kind, name=entry.name, bottoms=list(entry.bottom), tops=list(entry.top), origin=entry.name)
    if kind not in PARAMETERS:
        return layer
    field, defaults = PARAMETERS[kind]
    params = getattr(entry, field)
    layer.params = dict(defaults)
    for described, value in params.ListFields():
        name = "axis" if described.name in ("concat_dim", "slice_dim") else described.name
        if described.enum_type is not None:
            value = described.enum_type.values_by_number[value].name
        if name in defaults:
            layer.params[name] = list(value) if isinstance(defaults[name], list) else value
    if field in ("convolution_param", "pooling_param"):
        for name, (both, default) in WINDOW.items():
            given = list(getattr(params, both)) or [default]
            sides = zip((f"{name}_h", f"{name}_w"), (given[0], given[-1]), strict=True)
            layer.params[name] = tuple(getattr(params, side) if params.HasField(side) else size for side, size in sides)
    if field == "convolution_param":
        dilation = list(params.dilation) or [1]
        layer.params["dilation"] = (dilation[0], dilation[-1])
    if entry.type == "DepthwiseConv":
        layer.params["group"] = params.num_output
    elif kind == "Reshape":
        layer.params["shape"] = list(params.shape.dim)
    elif kind == "Slice":
        layer.params["pieces"] = len(entry.top)
    return layer


def read_caffemodel(path: Path) -> dict[str, list[Tensor]]:
    """Blobs by layer name."""
    weights = _parse_binary(path, "Weights")
    entries = [entry for entry in (*weights.layer, *weights.layers) if entry.blobs]
    return {_name(entry.name): [_blob(path, blob) for blob in entry.blobs] for entry in entries}


def read_blob(path: Path) -> Tensor:
    """A .binaryproto file, such as a mean image."""
    return _blob(path, _parse_binary(path, "Blob"))


def _name(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("gb18030", errors="replace")


def _parse_binary(path: Path, kind: str) -> Any:
    try:
        return message(kind).FromString(read_bytes(path, MOST_WEIGHTS))
    except DecodeError as error:
        raise ArgumentError(f"{path} is not a binary Caffe file, or is cut short. Copy it again.") from error


def _blob(path: Path, blob: Any) -> Tensor:
    if blob.data:  # serializing packs the floats, however the file held them
        packed = message("PackedBlob").FromString(blob.SerializeToString()).data
        values = torch.from_numpy(np.frombuffer(packed, "<f4").astype(np.float32))
    else:
        values = torch.tensor(list(blob.double_data), dtype=torch.float32)
    if not values.isfinite().all():
        raise ArgumentError(f"{path} holds NaN or infinity. Save it from a checkpoint from before training diverged.")
    old_shape = [blob.num, blob.channels, blob.height, blob.width]
    shape = list(blob.shape.dim) if blob.HasField("shape") else old_shape if all(old_shape) else [len(values)]
    if min(shape, default=1) < 1 or math.prod(shape) != len(values):
        raise ArgumentError(f"{path} has a blob of shape {shape} with {len(values)} values. Save it again.")
    return values.reshape(shape)


def blobs_needed(layer: Layer) -> int:
    own = {"PReLU": 1, "Normalize": 1, "BatchNorm": 3}.get(layer.type, 0)
    if layer.type in ("Convolution", "Deconvolution", "InnerProduct", "Scale", "Bias"):
        own = len(layer.bottoms) == 1
    return own + bool(layer.params.get("bias_term"))


def attach_blobs(network: Network, blobs: Mapping[str, list[Tensor]]) -> list[str]:
    """Give each layer its blobs, and return the names of those that lack some."""
    missing = []
    for layer in network.layers:
        found = blobs.get(layer.name) or blobs.get(layer.name.removesuffix("_hp"), [])
        if len(found) < blobs_needed(layer):
            missing.append(layer.name)
        else:
            layer.blobs = found[: blobs_needed(layer)]
    return missing
