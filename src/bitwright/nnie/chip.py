"""Run a Caffe network in float, or under the mapper's arithmetic."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import dropwhile

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..formats import GFPQ
from ..kernels.epilogue import observe
from .fixed_point import truncated
from .hardware import Hardware
from .layers import WEIGHTED, Layer, Network, blob_shapes, checked_run, touches_batch
from .parameters import merged_norm, rounded_weights, standalone_norm

MAX_ELEMENTS = 1 << 30  # in one tensor, for one image


class Chip:
    """A network with the z of each layer's inputs, run a layer at a time."""

    def __init__(self, network: Network, compile_mode: int = 0, check: bool = False) -> None:
        """With `check`, a broken or huge network is refused before any work. It must then have all its blobs."""
        self.hardware = Hardware(network, compile_mode)
        self.network, self.outputs, self.takes_batches = self.hardware.network, network.outputs(), True
        self.units = {layer.name: unit for unit in self.hardware.units for layer in (unit.layer, *unit.merged)}
        # Of each layer that rounds an input.
        self.formats = {unit.layer.name: GFPQ(unit.bits) for unit in self.hardware.units if any(unit.rounds)}
        self.z: dict[str, Tensor] = {}  # by layer, a z for each input
        if check:
            self._check()

    def _check(self) -> None:
        """Run on shapes alone."""
        shapes = [torch.empty(shape, device="meta") for shape in self.network.inputs.values()]
        for layer, inputs, outputs in self.trace(shapes):
            for blob, wanted in zip(layer.blobs, blob_shapes(layer, inputs), strict=False):
                if _significant(blob.shape) != _significant(wanted):
                    raise ArgumentError(
                        f"Layer {layer.name!r} needs a blob of shape {list(wanted)}, and has {list(blob.shape)}. "
                        "Check its parameters, the input's size, and that the caffemodel belongs to this prototxt."
                    )
            self.takes_batches &= not touches_batch(layer, inputs[0].dim())
            if max(y.numel() for y in outputs) > MAX_ELEMENTS or not all(y.numel() for y in outputs):
                raise ArgumentError(
                    f"Layer {layer.name!r} makes an empty tensor, or one of over {MAX_ELEMENTS:,} values."
                )

    def move_weights(self, device: torch.device) -> None:
        """Keep the weights where the inputs will be, so that no run has to copy them."""
        for layer in self.network.layers:
            if layer.type in WEIGHTED:
                layer.blobs = [blob.to(device) for blob in layer.blobs]

    def calibrate(self, batches: Iterable[Sequence[Tensor]]) -> dict[str, float]:
        """Take each z from the largest magnitude that the float network gives. Return that of each output."""
        observed: dict[str, Tensor] = {}
        peaks = dict.fromkeys(self.outputs, 0.0)
        for batch in batches:
            made = {}  # a layer may work in place, so the last result of each name counts
            for layer, inputs, outputs in self.trace(batch):
                made.update({top: y for top, y in zip(layer.tops, outputs, strict=True) if top in peaks})
                if layer.name in self.formats:
                    amax = observed.setdefault(layer.name, torch.zeros(len(inputs), 2, device=inputs[0].device))
                    for row, x in enumerate(inputs):
                        observe(amax, row, x.float())
            peaks |= {name: max(float(y.abs().max()), peaks[name]) for name, y in made.items()}
        self.z = {name: self.formats[name].qparams(*amax.unbind(1)) for name, amax in observed.items()}
        for name, z in self.z.items():
            if (unit := self.units[name]).layer.type == "Concat":  # what is written in place has the result's z
                z[[index for index in range(len(z)) if not unit.is_copied(index)]] = z.max()
        return peaks

    def run(self, inputs: Sequence[Tensor], quantized: bool) -> dict[str, Tensor]:
        if not self.takes_batches and len(inputs[0]) > 1:  # the chip runs each image by itself
            each = [self.run([x[None] for x in sample], quantized) for sample in zip(*inputs, strict=True)]
            return {name: torch.cat([outputs[name] for outputs in each]) for name in self.outputs}
        made, wanted = {}, set(self.outputs)
        for layer, _, outputs in self.trace(inputs, quantized):
            made.update({top: y for top, y in zip(layer.tops, outputs, strict=True) if top in wanted})
        return {name: truncated(made[name]) if quantized else made[name].float() for name in self.outputs}

    def trace(
        self, inputs: Sequence[Tensor], quantized: bool = False
    ) -> Iterator[tuple[Layer, list[Tensor], list[Tensor]]]:
        """Yield each layer with its inputs, before rounding, and its outputs."""
        tensors = dict(zip(self.network.inputs, inputs, strict=True))
        readers = Counter(bottom for layer in self.network.layers for bottom in layer.bottoms)
        for layer in self.network.layers:
            operands = [tensors[bottom] for bottom in layer.bottoms]
            outputs = self.step(layer, operands, quantized)
            readers.subtract(layer.bottoms)
            tensors.update(zip(layer.tops, outputs, strict=True))
            for name in {*layer.bottoms, *layer.tops}:
                if not readers[name]:
                    del tensors[name]
            yield layer, operands, outputs

    def step(self, layer: Layer, inputs: Sequence[Tensor], quantized: bool) -> list[Tensor]:
        # In float32, 6 - (6 - x) would lose a small x, which would be no fault of the files.
        if layer.type in ("BatchNorm", "Scale"):
            inputs = [x.double() for x in inputs]
        elif layer.type != "ReLU":
            inputs = [x.float() for x in inputs]
        if not quantized or (unit := self.units.get(layer.name)) is None:
            return checked_run(layer, inputs)
        if layer in unit.norms:  # the chip applies them as one, after it has summed
            if layer is not unit.norms[-1]:
                return list(inputs)
            return checked_run(replace(layer, type="Scale"), inputs, merged_norm(unit.norms))
        if layer.type in ("BatchNorm", "Scale", "Bias"):
            as_scale = replace(layer, type="Scale") if layer.type == "BatchNorm" else layer
            return checked_run(as_scale, inputs, standalone_norm(layer))
        if layer.name not in self.formats:
            return checked_run(layer, inputs)
        fmt, exponents = self.formats[layer.name], self.z[layer.name].to(inputs[0].device)
        inputs = [fmt.round(x, z) if rounds else x for x, z, rounds in zip(inputs, exponents, unit.rounds, strict=True)]
        return checked_run(layer, inputs, rounded_weights(layer, fmt, exponents[0]) if layer.type in WEIGHTED else None)


def _significant(shape: Sequence[int]) -> list[int]:
    """Older files store every blob with four axes."""
    return list(dropwhile(lambda size: size == 1, shape))
