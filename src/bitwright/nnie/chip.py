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
from .layers import TRANSPARENT, WEIGHTED, Layer, Network, blob_shapes, chip_blobs, run_layer, touches_batch

MAX_ELEMENTS = 1 << 30  # in one tensor, for one image
_FIXED_ONE = 4096


def to_fixed_point(x: Tensor) -> Tensor:
    """Return the chip's output words: signed 20.12, truncated toward zero."""
    return (x.double() * _FIXED_ONE).trunc().clamp(-(2**31), 2**31 - 1).to(torch.int32)


def from_fixed_point(words: object) -> Tensor:
    """Return the values of NNIE's 20.12 output words, as float32. Words may be read as signed or as unsigned.

    >>> from_fixed_point([0x1000, 0xFFFFF800, -1])
    tensor([ 1.0000e+00, -5.0000e-01, -2.4414e-04])
    """
    integers = torch.as_tensor(words)
    if integers.is_floating_point():
        raise ArgumentError(f"20.12 words are integers, not {integers.dtype}. Read the buffer as int32.")
    return integers.long().to(torch.int32).float() / _FIXED_ONE


class Chip:
    """A network with the z of each layer's inputs, run a layer at a time."""

    def __init__(self, network: Network, compile_mode: int = 0, check: bool = False) -> None:
        """With `check`, a broken or huge network is refused before any work. It must then have all its blobs."""
        self.network, self.takes_batches = network, True
        if check:
            self._check()
        layers = [step for layer in _with_norms_folded(network.layers) for step in _in_pairs(layer)]
        self.network = replace(network, layers=layers)
        self.outputs = network.outputs()
        self.formats = {  # of the inputs of each layer that rounds them
            layer.name: GFPQ(16 if compile_mode == 1 or (compile_mode == 2 and layer.name.endswith("_hp")) else 8)
            for layer in _rounding_layers(self.network.layers)
        }
        self.z: dict[str, Tensor] = {}  # by layer, a z for each input

    def _check(self) -> None:
        """Run on shapes alone, and before folding changes the blobs."""
        shapes = [torch.empty(shape, device="meta") for shape in self.network.inputs.values()]
        for layer, inputs, outputs in self.trace(shapes):
            for blob, wanted in zip(layer.blobs, blob_shapes(layer, inputs), strict=False):
                if _significant(blob.shape) != _significant(wanted):
                    raise ArgumentError(
                        f"Layer {layer.name!r} needs a blob of shape {list(wanted)}, and has {list(blob.shape)}. "
                        "Check its parameters, and that the caffemodel belongs to this prototxt."
                    )
            self.takes_batches &= not touches_batch(layer, inputs[0].dim())
            if max(y.numel() for y in outputs) > MAX_ELEMENTS or not all(y.numel() for y in outputs):
                raise ArgumentError(
                    f"Layer {layer.name!r} makes an empty tensor, or one of over {MAX_ELEMENTS:,} values."
                )

    def calibrate(self, batches: Iterable[Sequence[Tensor]]) -> None:
        """Take each z from the largest magnitude that the float network gives."""
        observed: dict[str, Tensor] = {}
        for batch in batches:
            for layer, inputs, _ in self.trace(batch):
                if layer.name in self.formats:
                    amax = observed.setdefault(layer.name, torch.zeros(len(inputs), 2, device=inputs[0].device))
                    for row, x in enumerate(inputs):
                        observe(amax, row, x)
        self.z = {name: self.formats[name].qparams(*amax.unbind(1)) for name, amax in observed.items()}

    def run(self, inputs: Sequence[Tensor], quantized: bool) -> dict[str, Tensor]:
        if not self.takes_batches and len(inputs[0]) > 1:  # the chip runs each image by itself
            each = [self.run([x[None] for x in sample], quantized) for sample in zip(*inputs, strict=True)]
            return {name: torch.cat([outputs[name] for outputs in each]) for name in self.outputs}
        made, wanted = {}, set(self.outputs)
        for layer, _, outputs in self.trace(inputs, quantized):
            made.update({top: y for top, y in zip(layer.tops, outputs, strict=True) if top in wanted})
        return {
            name: from_fixed_point(to_fixed_point(made[name])) if quantized else made[name] for name in self.outputs
        }

    def trace(
        self, inputs: Sequence[Tensor], quantized: bool = False
    ) -> Iterator[tuple[Layer, list[Tensor], list[Tensor]]]:
        """Yield each layer with its inputs, before rounding, and its outputs."""
        tensors = dict(zip(self.network.inputs, inputs, strict=True))
        readers = Counter(bottom for layer in self.network.layers for bottom in layer.bottoms)
        for layer in self.network.layers:
            if missing := [bottom for bottom in layer.bottoms if bottom not in tensors]:
                raise ArgumentError(f"Layer {layer.name!r} reads {missing[0]!r}, which no earlier layer makes.")
            operands = [tensors[bottom] for bottom in layer.bottoms]
            outputs = self.step(layer, operands, quantized)
            readers.subtract(layer.bottoms)
            tensors.update(zip(layer.tops, outputs, strict=True))
            for name in {*layer.bottoms, *layer.tops}:
                if not readers[name]:
                    del tensors[name]
            yield layer, operands, outputs

    def step(self, layer: Layer, inputs: Sequence[Tensor], quantized: bool) -> list[Tensor]:
        blobs = None
        if quantized and layer.name in self.formats:
            fmt, exponents = self.formats[layer.name], self.z[layer.name].to(inputs[0].device)
            inputs = [fmt.round(x, z) for x, z in zip(inputs, exponents, strict=True)]
            blobs = chip_blobs(layer, fmt.scale(exponents[0])) if layer.type in WEIGHTED else None
        try:
            outputs = run_layer(layer, inputs, blobs)
            if len(outputs) != len(layer.tops):
                raise ValueError(f"it makes {len(outputs)} tensors for {len(layer.tops)} tops")
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError, TypeError, KeyError, ArithmeticError) as error:
            shapes = ", ".join(str(list(x.shape[1:])) for x in inputs)
            raise ArgumentError(
                f"Layer {layer.name!r} ({layer.type}) cannot run on {shapes}: {str(error).splitlines()[0]}. "
                "Check its parameters, and that the caffemodel belongs to this prototxt."
            ) from error
        return outputs


def _significant(shape: Sequence[int]) -> list[int]:
    """Older files store every blob with four axes."""
    return list(dropwhile(lambda size: size == 1, shape))


def _rounding_layers(layers: list[Layer]) -> list[Layer]:
    """Return the layers that round their inputs. A Concat does only if such a layer reads its result."""
    found: list[Layer] = []
    rounded: set[str] = set()
    for layer in reversed(layers):
        read = not rounded.isdisjoint(layer.tops)
        rounds = layer.rounds and (layer.type != "Concat" or read)
        if rounds:
            found.append(layer)
        if rounds or (read and layer.type in TRANSPARENT):
            rounded.update(layer.bottoms)
        elif layer.tops == layer.bottoms:  # later layers read its result, and not its input
            rounded.difference_update(layer.tops)
    return found


def _in_pairs(layer: Layer) -> list[Layer]:
    """Split an Eltwise into pairs, as the mapper does. They are <name>_0 and so on, and the last has the name."""
    coeff = layer.params.get("coeff") or [1.0] * len(layer.bottoms)
    if layer.type != "Eltwise" or len(layer.bottoms) <= 2 or len(coeff) != len(layer.bottoms):
        return [layer]
    pairs, so_far = [], layer.bottoms[0]
    for step, bottom in enumerate(layer.bottoms[1:]):
        name, params = f"{layer.name}_{step}", {**layer.params, "coeff": [1.0 if step else coeff[0], coeff[step + 1]]}
        pairs.append(replace(layer, name=name, params=params, bottoms=[so_far, bottom], tops=[name]))
        so_far = name
    return [*pairs[:-1], replace(pairs[-1], name=layer.name, tops=layer.tops)]


def _with_norms_folded(layers: list[Layer]) -> list[Layer]:
    """Fold BatchNorm and Scale that are written in place after a convolution, as the mapper is assumed to."""
    folded: list[Layer] = []
    for layer in layers:
        last = folded[-1] if folded else layer
        follows = last.type == "Convolution" and last.blobs and layer.bottoms == layer.tops == last.tops
        if not (follows and layer.type in ("BatchNorm", "Scale") and layer.blobs and layer.params.get("axis", 1) == 1):
            folded.append(layer)
            continue
        count = last.params["num_output"]
        vectors = [*layer.blobs[:2], *last.blobs[1:]]
        if any(each.numel() != count for each in vectors) or last.blobs[0].numel() % count:
            folded.append(layer)  # it will be reported when it runs
            continue
        shift, one = run_layer(layer, [torch.arange(2.0).double().reshape(2, 1, 1, 1).expand(2, count, 1, 1)])[
            0
        ].flatten(1)
        weight, bias = last.blobs[0].reshape(count, -1), last.blobs[1].flatten() if len(last.blobs) > 1 else 0.0
        folded[-1] = replace(
            last, blobs=[(weight * (one - shift)[:, None]).float(), (bias * (one - shift) + shift).float()]
        )
    return folded
