"""What the mapper makes of a Caffe network: which layers merge, and which tensors it stores as codes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..errors import ArgumentError
from .layers import ACTIVATIONS, WEIGHTED, Layer, Network, Shape, blob_shapes, checked_run

_ALIASES = ("Dropout", "Split")  # the mapper drops them
# Compiled files show activations inside all of these but Eltwise.
_TAKE_ACTIVATIONS = WEIGHTED | {"Pooling", "Eltwise"}


@dataclass(eq=False)
class Buffer:
    """A tensor between two units."""

    name: str
    writer: "Unit | None"  # None for an input
    readers: "list[Unit]" = field(default_factory=list, repr=False)
    is_output: bool = False
    bits: int | None = None  # of its codes; None if it holds linear values


@dataclass(eq=False)
class Unit:
    """A layer with those that merge into it. It is one hardware layer, or one for each group."""

    layer: Layer
    bits: int  # of its weights, and of the inputs that it rounds
    inputs: list[Buffer] = field(repr=False)
    outputs: list[Buffer] = field(default_factory=list, repr=False)
    merged: list[Layer] = field(default_factory=list)
    rounds: list[bool] = field(default_factory=list)  # for each input

    @property
    def norms(self) -> list[Layer]:
        """The merged BatchNorm and Scale."""
        return [each for each in self.merged if each.type not in ACTIVATIONS]

    @property
    def activation(self) -> Layer | None:
        return next((each for each in self.merged if each.type in ACTIVATIONS), None)

    def is_copied(self, index: int) -> bool:
        """Return whether a Concat's input has to be copied, because others read it too."""
        buffer = self.inputs[index]
        return buffer.writer is None or buffer.is_output or len(buffer.readers) > 1


class Hardware:
    """A network's units in the order that they run, and the buffers of its inputs and outputs."""

    def __init__(self, network: Network, compile_mode: int = 0) -> None:
        """`network` has the layers with each Eltwise in pairs, as the mapper splits them."""
        self.network = replace(network, layers=[step for layer in network.layers for step in _in_pairs(layer)])
        self.inputs = {name: Buffer(name, None) for name in network.inputs}
        buffers, units = dict(self.inputs), []
        for layer in self.network.layers:
            if missing := [bottom for bottom in layer.bottoms if bottom not in buffers]:
                raise ArgumentError(f"Layer {layer.name!r} reads {missing[0]!r}, which no earlier layer makes.")
            read = [buffers[bottom] for bottom in layer.bottoms]
            if layer.type in _ALIASES:
                buffers.update(dict.fromkeys(layer.tops, read[0]))
                continue
            is_wide = compile_mode == 1 or (compile_mode == 2 and layer.name.endswith("_hp"))
            units.append(unit := Unit(layer, 16 if is_wide else 8, read))
            unit.outputs = [Buffer(top, unit) for top in layer.tops]
            buffers.update(zip(layer.tops, unit.outputs, strict=True))
            for buffer in read:
                buffer.readers.append(unit)
        self.outputs = {name: buffers[name] for name in network.outputs()}
        for buffer in self.outputs.values():
            buffer.is_output = True
        self.units = [unit for unit in units if not _merge(unit)]
        for unit in reversed(self.units):
            for buffer in unit.outputs:
                _choose_storage(buffer)
            unit.rounds = [_rounds(unit, index) for index in range(len(unit.inputs))]
        for buffer in self.inputs.values():
            _choose_storage(buffer)

    def shapes(self) -> Mapping[Buffer, Shape]:
        """Return the shape of each buffer, for one image. The layers need not have their blobs."""
        tensors = {self.inputs[name]: torch.empty(shape, device="meta") for name, shape in self.network.inputs.items()}
        for unit in self.units:
            operands = [tensors[each] for each in unit.inputs]
            blobs = _fitting_blobs(unit.layer, operands)
            tensors.update(zip(unit.outputs, checked_run(unit.layer, operands, blobs), strict=True))
            for norm in unit.norms:
                _fitting_blobs(norm, [tensors[unit.outputs[0]]])
        return {buffer: tuple(x.shape) for buffer, x in tensors.items()}


def _fitting_blobs(layer: Layer, inputs: list[Tensor]) -> list[Tensor]:
    """Return stand-ins for the layer's blobs. Any that it has must be of their size."""
    try:
        wanted = [torch.empty(shape, device="meta") for shape in blob_shapes(layer, inputs)]
    except (RuntimeError, ArithmeticError, IndexError) as error:
        raise ArgumentError(f"Layer {layer.name!r} does not fit its input. Check its parameters.") from error
    for blob, each in zip(layer.blobs, wanted, strict=False):
        if blob.numel() != each.numel():
            raise ArgumentError(
                f"Layer {layer.name!r} needs a blob of shape {list(each.shape)}, and has {list(blob.shape)}. "
                "Check its parameters, and that the weights belong to this prototxt."
            )
    return [blob.to("meta") for blob in layer.blobs] or wanted


def _merge(unit: Unit) -> bool:
    """Make the unit a part of the one before it, if the mapper does."""
    layer, source = unit.layer, unit.inputs[0]
    if (host := source.writer) is None or source.is_output or source.readers != [unit] or host.activation is not None:
        return False
    before = [each.type for each in host.merged]
    if layer.type in ACTIVATIONS:
        merges = layer.in_place and host.layer.type in _TAKE_ACTIVATIONS
    elif layer.type == "Scale":
        axes = layer.params.get("axis", 1), layer.params.get("num_axes", 1)
        is_by_channel = len(unit.inputs) == 1 and axes == (1, 1)
        merges = host.layer.type == "Convolution" and is_by_channel and "Scale" not in before
    else:
        merges = host.layer.type == "Convolution" and layer.type == "BatchNorm" and not before
    if merges:
        host.merged.append(layer)
        host.outputs = unit.outputs
        unit.outputs[0].writer = host
    return merges


def _rounds(unit: Unit, index: int) -> bool:
    if unit.layer.type == "Concat":
        return unit.is_copied(index) or unit.outputs[0].bits is not None
    return unit.layer.reads_codes


def _choose_storage(buffer: Buffer) -> None:
    """A tensor is stored as codes if all its readers want the same. Otherwise each that wants codes makes its own.

    For training, `plan/annotation.py` has the same rule for a Concat's result.
    """

    def wanted(reader: Unit) -> int | None:
        if reader.layer.type == "Permute":
            return reader.outputs[0].bits
        return reader.bits if reader.rounds[reader.inputs.index(buffer)] else None

    widths = set(map(wanted, buffer.readers))
    buffer.bits = widths.pop() if len(widths) == 1 and not buffer.is_output else None


def _in_pairs(layer: Layer) -> list[Layer]:
    """Split an Eltwise into pairs. They are <name>_0 and so on, and the last has the name."""
    coeff = layer.params.get("coeff") or [1.0] * len(layer.bottoms)
    if layer.type != "Eltwise" or len(layer.bottoms) <= 2 or len(coeff) != len(layer.bottoms):
        return [layer]
    pairs, so_far = [], layer.bottoms[0]
    for step, bottom in enumerate(layer.bottoms[1:]):
        name, params = f"{layer.name}_{step}", {**layer.params, "coeff": [1.0 if step else coeff[0], coeff[step + 1]]}
        pairs.append(replace(layer, name=name, params=params, bottoms=[so_far, bottom], tops=[name]))
        so_far = name
    return [*pairs[:-1], replace(pairs[-1], name=layer.name, tops=layer.tops)]
