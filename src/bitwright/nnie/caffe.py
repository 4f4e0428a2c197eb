"""Read and write the two files of a Caffe model: the prototxt and the caffemodel."""

import math
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError
from torch import Tensor

from ..errors import ArgumentError
from ..io.files import MIB, decode, read_bytes, read_text
from ..io.kinds import Kind, expecting
from .caffe_fields import OTHER_NAMES, PARAMETERS, SIDED, is_included, to_layer
from .layers import STOCK_TYPES, TYPES, WEIGHTED, Layer, Network
from .rare_layers import FOREIGN

MAX_TEXT = 4 * MIB
MAX_WEIGHTS = 2048 * MIB  # protobuf's own limit
KNOWN_TYPES = {*TYPES, *OTHER_NAMES, "Input", ""}


def message(name: str) -> Any:
    """Return a new, empty message of a type in caffe.proto."""
    return _message_classes()[f"caffe.{name}"]()


@cache
def _message_classes() -> Mapping[str, Any]:
    """Load the compiled caffe.proto into a pool of its own, where it cannot clash with an installed Caffe's."""
    schema = descriptor_pb2.FileDescriptorSet.FromString(files(__package__).joinpath("caffe.binpb").read_bytes())
    return message_factory.GetMessages(schema.file, descriptor_pool.DescriptorPool())


def read_prototxt(path: Path) -> Network:
    """Read a network's inputs and layers, without their blobs. The schema is not recursive, which limits nesting."""
    with expecting(path, Kind.PROTOTXT):
        network = to_network(path, read_text(path, MAX_TEXT))
    if foreign := [f"{each.name} ({each.type})" for each in network.layers if each.type in FOREIGN]:
        raise ArgumentError(
            f"{path} has layers that cannot be simulated: {', '.join(foreign[:10])}. Cut the network before them, or "
            "give it to convert, which writes other layers for them."
        )
    return network


def to_network(path: Path, text: str) -> Network:
    try:
        net = text_format.Parse(text, message("Net"))
    except (text_format.ParseError, ValueError) as error:
        # Most often the unknown field belongs to an unknown layer, and that is the more useful thing to say.
        _check_types(path, parse_known_fields(text))
        raise ArgumentError(
            f"Cannot read {path}, line {str(error)[:200]} Correct or remove that field, or check the braces before it."
        ) from error
    _check_types(path, net)
    network = Network(net.name, {}, [])
    dims = [net.input_dim[start : start + 4] for start in range(0, len(net.input_dim), 4)]
    _add_inputs(path, network, net.input, [shape.dim for shape in net.input_shape] + dims)
    for entry in net.layer:
        if entry.include and entry.exclude:
            raise ArgumentError(f"{path}: layer {entry.name!r} has both include and exclude rules. Keep one kind.")
        if not is_included(entry, net.state):
            continue
        if entry.type == "Input":
            shapes = [shape.dim for shape in entry.input_param.shape]
            _add_inputs(path, network, entry.top, shapes * len(entry.top) if len(shapes) == 1 else shapes)
        elif not entry.type:
            raise ArgumentError(f"{path}: layer {entry.name!r} has no type. Give it one.")
        elif not entry.bottom or not entry.top:
            raise ArgumentError(f"{path}: layer {entry.name!r} lacks a bottom or a top. Give it both.")
        else:
            try:
                network.layers.append(to_layer(entry))
            except ValueError as error:
                raise ArgumentError(f"{path}: layer {entry.name!r} {error}.") from error
    if not network.inputs or not network.layers:
        raise ArgumentError(f"{path} has no input or no layers. Give the deploy prototxt.")
    _check_names(path, network)
    return network


def parse_known_fields(text: str) -> Any:
    """Parse up to the first syntax error, and skip unknown fields."""
    net = message("Net")
    with suppress(text_format.ParseError, ValueError, RecursionError):  # protobuf counts no levels in what it skips
        text_format.Parse(text, net, allow_unknown_field=True)
    return net


def _check_types(path: Path, net: Any) -> None:
    if net.layers:
        raise ArgumentError(
            f"{path} has Caffe's old `layers`. Give it to convert, or to Caffe's upgrade_net_proto_text."
        )
    unknown = [entry for entry in net.layer if entry.type not in KNOWN_TYPES and is_included(entry, net.state)]
    if unknown:
        listed = ", ".join(f"{entry.name} ({entry.type})" for entry in unknown[:10])
        raise ArgumentError(f"{path} has layers that cannot be simulated: {listed}. Cut the network before them.")


def _add_inputs(path: Path, network: Network, names: Any, shapes: list[Any]) -> None:
    if len(names) != len(shapes) or not all(2 <= len(shape) <= 4 and min(shape) > 0 for shape in shapes):
        raise ArgumentError(f"{path}: each input needs one shape, of 2 to 4 positive dimensions.")
    network.inputs.update({name: (1, *shape[1:]) for name, shape in zip(names, shapes, strict=True)})


def _check_names(path: Path, network: Network) -> None:
    ((commonest, count),) = Counter(layer.name for layer in network.layers).most_common(1)
    if count > 1:
        raise ArgumentError(f"{path}: two layers are named {commonest!r}. The mapper needs unique names.")
    made = Counter([*network.inputs, *(top for each in network.layers for top in each.tops if top not in each.bottoms)])
    ((commonest, count),) = made.most_common(1)
    if count > 1:
        raise ArgumentError(f"{path}: two layers make {commonest!r}. Give each top its own name, or write it in place.")


def read_caffemodel(path: Path) -> dict[str, list[Tensor]]:
    """Read the blobs, by layer name. A name that is not text matches no layer of a prototxt, and is left out."""
    weights = _parse_binary(path, "Weights")
    entries = [(decode(entry.name), entry.blobs) for entry in (*weights.layer, *weights.layers) if entry.blobs]
    return {name: [_to_tensor(path, blob) for blob in blobs] for name, blobs in entries if name is not None}


def read_blob(path: Path) -> Tensor:
    """Read a .binaryproto file, such as a mean image."""
    with expecting(path, "a .binaryproto"):
        return _to_tensor(path, _parse_binary(path, "Blob"))


def _parse_binary(path: Path, kind: str) -> Any:
    try:
        return message(kind).FromString(read_bytes(path, MAX_WEIGHTS))
    except DecodeError as error:
        raise ArgumentError(f"{path} is not a binary Caffe file, or is cut short. Copy it again.") from error


def _to_tensor(path: Path, blob: Any) -> Tensor:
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
    """Return how many blobs the caffemodel must hold for a layer."""
    own = {"PReLU": 1, "Normalize": 1, "BatchNorm": 3}.get(layer.type, 0)
    if layer.type in (*WEIGHTED, "Scale", "Bias"):
        own = len(layer.bottoms) == 1
    return own + bool(layer.params.get("bias_term"))


def attach_blobs(network: Network, blobs: Mapping[str, list[Tensor]]) -> list[str]:
    """Give each layer its blobs, and return the names of those that lack some."""
    stored = {layer: layer.name if layer.name in blobs else layer.name.removesuffix("_hp") for layer in network.layers}
    keys: dict[Layer, list[object]] = {}
    for layer in network.layers:
        names = dict(enumerate(layer.params.get("shared_as", ())))  # layers share the blobs that they name alike
        keys[layer] = [names.get(index) or (layer, index) for index in range(blobs_needed(layer))]
    values: dict[object, Tensor] = {}
    order = {name: index for index, name in enumerate(blobs)}
    for layer in sorted(network.layers, key=lambda layer: order.get(stored[layer], 0)):  # in Caffe the last one wins
        found = blobs.get(stored[layer], []) if keys[layer] else blobs.get(layer.name, [])
        if len(found) > len(keys[layer]):
            raise ArgumentError(
                f"Layer {layer.name!r} takes {len(keys[layer])} blobs, and the weights have {len(found)} for it. "
                "Check its bias_term, and that the caffemodel belongs to this prototxt."
            )
        values.update(zip(keys[layer], found, strict=False))
    for layer, own in keys.items():
        layer.blobs = [values[key] for key in own] if all(key in values for key in own) else []
    return [layer.name for layer, own in keys.items() if own and not layer.blobs]


def load_caffemodel(network: Network, path: Path) -> None:
    """Give every layer its blobs."""
    with expecting(path, Kind.CAFFEMODEL):
        if missing := attach_blobs(network, read_caffemodel(path)):
            raise ArgumentError(f"{path} has no weights for {', '.join(missing[:10])}. It must match the prototxt.")


def prototxt(network: Network) -> str:
    net = message("Net")
    net.name = network.name
    for name, shape in network.inputs.items():
        net.input.append(name)
        net.input_shape.add(dim=shape)
    for layer in network.layers:
        entry = net.layer.add(name=layer.name, type=layer.type, bottom=layer.bottoms, top=layer.tops)
        _fill_layer(entry, layer)
    return text_format.MessageToString(net)


def _fill_layer(entry: Any, layer: Layer) -> None:
    if layer.type not in PARAMETERS:
        return
    field, defaults = PARAMETERS[layer.type]
    params, values = getattr(entry, field), dict(layer.params)
    if layer.type in WEIGHTED or layer.type == "Scale":
        values["bias_term"] = len(layer.blobs) > 1
    if layer.type == "DepthwiseConv":
        values["group"] = 1
    for name, value in values.items():
        if name in SIDED:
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
    both, default = SIDED[name]
    if height != width:
        setattr(params, f"{name}_h", height)
        setattr(params, f"{name}_w", width)
    elif height != default:
        getattr(params, both).append(height)


def caffemodel(network: Network) -> bytes:
    """Return the caffemodel: names, types and blobs. Runtimes match blobs by name, so it serves both prototxts."""
    weights = message("Weights")
    weights.name = network.name.encode()
    for layer in network.layers:
        if layer.blobs:
            entry = weights.layer.add(name=layer.name.encode(), type=STOCK_TYPES.get(layer.type, layer.type).encode())
            for blob in layer.blobs:
                _fill_blob(entry.blobs.add(), blob)
    return weights.SerializeToString()


def _fill_blob(entry: Any, blob: Tensor) -> None:
    entry.shape.dim.extend(blob.shape)
    packed = message("PackedBlob")
    packed.data = blob.numpy().astype("<f4").tobytes()
    entry.MergeFromString(packed.SerializeToString())
