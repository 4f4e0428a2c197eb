"""Find a network's layers in its compiled file, which has no names, and read the ranges that the mapper picked."""

import math
import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from ...errors import ArgumentError, BitwrightWarning
from ...formats import GFPQ
from ...kernels.gfpq import GFPQ_SPECS
from ..hardware import Buffer, Hardware, Unit
from ..layers import WEIGHTED
from ..parameters import weight_z
from .contents import LAYER_TYPES, Z_STEPS, CompiledLayer, CompiledNetwork

CONVOLUTIONS = WEIGHTED - {"InnerProduct"}
_SPELLINGS = {"Flatten": "Reshape"}


class Matching:
    """The hardware layers of each unit. A unit that has none is left out, as most Concats and Slices are."""

    def __init__(self, hardware: Hardware, compiled: CompiledNetwork) -> None:
        self.hardware, self.layers, self.shapes = hardware, compiled.layers, hardware.shapes()
        self.places: dict[Unit, range] = {}
        self.writers: dict[Buffer, CompiledLayer] = {}
        self.free = [True] * len(self.layers)
        self.by_size: dict[int, list[int]] = defaultdict(list)
        for place, layer in enumerate(self.layers):
            self.by_size[math.prod(layer.shape)].append(place)
        starts = (layer for layer in self.layers if layer.type == "Preprocess")
        self.writers.update(zip(hardware.inputs.values(), starts, strict=False))
        self._match_by_codes()
        self.with_equal_codes = len(self.places)
        for unit in hardware.units:
            if unit not in self.places and unit.layer.type not in ("Concat", "Slice"):
                self._match_in_order(unit)

    def of(self, unit: Unit) -> list[CompiledLayer]:
        return [self.layers[place] for place in self.places.get(unit, ())]

    def earliest(self, unit: Unit) -> int:
        """Return the first place at which the unit's inputs are ready."""
        writers = [each.writer for each in unit.inputs if each.writer is not None]
        return max(
            (self.places[each].stop if each in self.places else self._after_join(each) for each in writers), default=0
        )

    def _after_join(self, unit: Unit) -> int:
        writers = (each.writer for each in unit.inputs)
        return max((self.places[each].stop for each in writers if each in self.places), default=0)

    def _match_by_codes(self) -> None:
        """Match the convolutions whose weights are as expected, in whatever order the mapper runs them."""
        known: dict[Hashable, list[int]] = defaultdict(list)
        for place, layer in enumerate(self.layers):
            if layer.weights is not None:
                known[layer.shape, _histogram(layer.weights.codes, layer.weights.bits)].append(place)
        for unit in self.hardware.units:
            if unit.layer.type in CONVOLUTIONS and unit.layer.blobs:
                fmt, shape = GFPQ(unit.bits), self._shape(unit)
                groups = fmt.encode(unit.layer.blobs[0], weight_z(unit.layer, fmt)).reshape(unit.layer.groups, -1)
                hits = (known.get((shape, _histogram(codes, unit.bits)), ()) for codes in groups)
                self._take(unit, (place - group for group, places in enumerate(hits) for place in places))

    def _match_in_order(self, unit: Unit) -> None:
        places, earliest = self.by_size[math.prod(self._shape(unit))], self.earliest(unit)
        self._take(
            unit,
            sorted(places, key=lambda place: place < earliest)
            if unit.layer.type in WEIGHTED
            else (place for place in places if place >= earliest),
        )

    def _shape(self, unit: Unit) -> tuple[int, ...]:
        _, channels, *sides = self.shapes[unit.outputs[0]]
        return channels // unit.layer.groups, *sides

    def _take(self, unit: Unit, starts: Iterable[int]) -> None:
        for start in starts:
            places = range(start, start + unit.layer.groups)
            if start >= 0 and places.stop <= len(self.layers) and all(self._fits(unit, place) for place in places):
                self.places[unit], last = places, places[-1]
                if unit.activation is not None and not self.layers[last].activation:  # it may have stayed a layer
                    wanted = unit.activation.type, self.layers[last].shape
                    last += any((each.type, each.shape) == wanted for each in self.layers[last + 1 : last + 2])
                self.free[start : last + 1] = [False] * (last + 1 - start)
                self.writers[unit.outputs[0]] = self.layers[last]
                return

    def _fits(self, unit: Unit, place: int) -> bool:
        ours, theirs, shape = unit.layer, self.layers[place], self._shape(unit)
        if not self.free[place] or math.prod(theirs.shape) != math.prod(shape):
            return False
        if theirs.type not in LAYER_TYPES.values():
            return is_unseen(unit)
        if ours.type == theirs.type == "Pooling":  # a max pooling, and not a copy that the mapper added
            return not is_unseen(unit) and (theirs.kernel != (1, 1) or ours.params.get("kernel") == (1, 1))
        return theirs.type == _SPELLINGS.get(ours.type, ours.type) and (
            ours.type not in CONVOLUTIONS or theirs.shape == shape
        )

    def z_of(self, buffer: Buffer) -> int | None:
        """Return the z with which a tensor is rounded, whether by its writer or as it is read."""
        if (written := self.writers.get(buffer)) is not None and written.z is not None:
            return written.z
        if buffer.writer is not None and buffer.writer.layer.type == "Slice":
            return self.z_of(buffer.writer.inputs[0])
        if buffer.writer is not None and buffer.writer.layer.type == "Concat" and buffer.bits is not None:
            written_in_place = (
                each for index, each in enumerate(buffer.writer.inputs) if not buffer.writer.is_copied(index)
            )
            if found := [
                layer.z for each in written_in_place if (layer := self.writers.get(each)) and layer.z is not None
            ]:
                return max(found)
        for reader in buffer.readers:
            for layer in self.of(reader)[:1]:
                if len(layer.input_z) == len(reader.inputs):
                    return layer.input_z[reader.inputs.index(buffer)]
        return None

    def ranges(self, path: Path) -> dict[str, Tensor]:
        """Return what `Chip.z` holds: by layer, a z for each input, in its own format's steps."""
        found = {}
        for unit in self.hardware.units:
            if any(unit.rounds):
                each = [
                    self.z_of(buffer) if rounds else 0 for buffer, rounds in zip(unit.inputs, unit.rounds, strict=True)
                ]
                if unit.layer.type == "Concat":  # the copies that it needs are not matched
                    each = [self.z_of(unit.outputs[0]) if z is None else z for z in each]
                if None in each or (unit.layer.type in WEIGHTED and unit not in self.places):
                    raise ArgumentError(
                        f"{path} shows no range for the layer {unit.layer.name!r}. Check with `bitwright compare` that "
                        "it was compiled from this cfg, or leave it out."
                    )
                spec = GFPQ_SPECS[unit.bits]
                z = torch.tensor(each, dtype=torch.int64) * spec.steps // Z_STEPS
                found[unit.layer.name] = z.clamp(-spec.limit, spec.limit).int()
        readable = sum(all(layer.weights is not None for layer in self.of(unit)) for unit in self.places)
        if self.with_equal_codes < readable / 2:
            message = f"{path} has other weights than the caffemodel, so its ranges may not suit. Run the mapper again."
            warnings.warn(message, BitwrightWarning, stacklevel=3)
        return found


def is_unseen(unit: Unit) -> bool:
    """Return whether no known file has such a layer, so that its number in a file is not known either."""
    kind = unit.layer.type
    return _SPELLINGS.get(kind, kind) not in LAYER_TYPES.values() or unit.layer.params.get("pool") == "AVE"


def _histogram(codes: Tensor, bits: int) -> bytes:
    """Return what stays of a layer's codes in any order and with any padding."""
    sign = GFPQ_SPECS[bits].sign
    counts = torch.bincount(codes.flatten().int(), minlength=2 * sign)
    counts[sign] = 0
    return torch.stack([counts.nonzero()[:, 0], counts[counts > 0]]).numpy().tobytes()
