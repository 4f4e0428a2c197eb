"""The file's inputs and outputs: their names, which of their axes are free, and other sizes to try those at."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ..errors import ArgumentError, ExportError
from ..graph.inputs import Inputs, keywords_of, tensors_in
from ..graph.signature import keeps_names, signature_of
from ..io.onnx_export import numbered
from .engines import Engine

DynamicAxes = Mapping[str, Mapping[int, str] | Sequence[int]]
FreeAxes = list[dict[int, str]]  # for each input, the names of its free axes
_BATCH, _LENGTH = "batch", "length"
_MAX_TRIED = 1 << 22  # values in the inputs


class ShapeError(ExportError):
    """A failure that fixed shapes may cure. Wrong outputs on the example are not one."""


@dataclass(frozen=True)
class Ports:
    """The arguments of `export_onnx` that say this."""

    engine: Engine
    dynamic_batch: bool
    dynamic_axes: DynamicAxes | None
    input_names: Sequence[str] | None
    output_names: Sequence[str] | None
    keep_names: bool

    def __post_init__(self) -> None:
        if not isinstance(self.dynamic_axes, Mapping | None):
            raise ArgumentError('dynamic_axes must map names of inputs to axes, as in {"input": [2, 3]}.')
        if self.engine.fixed_shapes and self.dynamic_axes:
            raise ArgumentError(f"{self.engine.title} needs fixed shapes. Leave out dynamic_axes.")

    def names(self, model: nn.Module, arguments: Inputs, output_count: int) -> tuple[list[str], list[str]]:
        keywords = keywords_of(arguments)
        inputs = [each for name, given in keywords.items() for each in numbered(name, len(tensors_in(given)))]
        inputs, outputs = inputs or numbered("input", len(tensors_in(arguments))), numbered("output", output_count)
        if keeps_names(model, self.keep_names) and (signature := signature_of(model)) is not None:
            inputs, outputs = list(keywords) or [port.name for port in signature.inputs], list(signature.outputs)
        inputs, outputs = _chosen("input", self.input_names, inputs), _chosen("output", self.output_names, outputs)
        if (self.input_names or self.output_names) and len({*inputs, *outputs}) < len(inputs + outputs):
            raise ArgumentError(f"The inputs {inputs} and the outputs {outputs} share a name. Give each its own.")
        return inputs, outputs

    def choices(self, tensors: list[Tensor], names: tuple[list[str], list[str]], has_tokens: bool) -> list[FreeAxes]:
        """Return the free axes to try in turn. A length that nobody asked to be free need not be."""
        frees_batch = self.dynamic_batch and not self.engine.fixed_shapes
        axes = [{0: _BATCH} if frees_batch and _is_batched(x, tensors) else {} for x in tensors]
        for name, given in (self.dynamic_axes or {}).items():
            if name in names[0]:
                place = names[0].index(name)
                axes[place] = axes[place] | _named_axes(name, given, tensors[place])
            elif name not in names[1]:  # an output's axes follow from the inputs'
                raise ArgumentError(f"dynamic_axes names {name!r}. Give one of the inputs: {', '.join(names[0])}.")
        tokens = {x.shape for x in tensors if x.dim() == 2 and not x.is_floating_point()}
        if not (tokens and has_tokens and frees_batch and self.dynamic_axes is None):
            return [axes]
        # Lengths may be equal by chance. The exporter gives one name to those that the model ties.
        lengths = [{1: f"{_LENGTH}{place or ''}"} if x.shape in tokens else {} for place, x in enumerate(tensors)]
        return [[own | length for own, length in zip(axes, lengths, strict=True)], axes]


def _chosen(side: str, given: Sequence[str] | None, own: list[str]) -> list[str]:
    names = own if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, Sequence) or len(names) != len(own) or not all(isinstance(x, str) and x for x in names):
        raise ArgumentError(f"{side}_names is {given!r:.80}. Give a name in the place of each of {own}.")
    return list(names)


def _named_axes(name: str, given: Mapping[int, str] | Sequence[int], x: Tensor) -> dict[int, str]:
    fits = isinstance(given, Mapping | list | tuple)
    if not fits or not all(type(axis) is int and -x.dim() <= axis < x.dim() for axis in given):
        raise ArgumentError(
            f"dynamic_axes has {given!r:.60} for {name!r}. Give a list of axes from 0 to {x.dim() - 1}."
        )
    named = given if isinstance(given, Mapping) else {axis: f"{name}_{axis % x.dim()}" for axis in given}
    return {axis % x.dim(): str(each) for axis, each in named.items()}


def _is_batched(x: Tensor, tensors: list[Tensor]) -> bool:
    """Return whether x has the batch axis: the first input's first, and that of every other that is as long."""
    return x.dim() > 0 and x.shape[:1] == tensors[0].shape[:1]


def _batch_axes(tensors: list[Tensor], axes: FreeAxes) -> list[set[int]]:
    """Return those that go with the first input's first axis, by their length or their name."""
    return [
        {
            axis
            for axis, name in own.items()
            if 0 in axes[0] and (name == axes[0][0] or (not axis and _is_batched(x, tensors)))
        }
        for x, own in zip(tensors, axes, strict=True)
    ]


def _resized(tensors: list[Tensor], axes: FreeAxes, batch: int, length: Callable[[int], int]) -> list[Tensor]:
    """Cut or repeat each free axis. `length` gives the new size of any but the batch."""
    found = []
    for x, own, batched in zip(tensors, axes, _batch_axes(tensors, axes), strict=True):
        for axis in own:
            size = batch if axis in batched else length(x.shape[axis])
            x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
        found.append(x.clone())
    return found


def with_batch(tensors: list[Tensor], axes: FreeAxes, count: int) -> list[Tensor]:
    """The other free axes are made at least 2 long, since a tracer takes a length of 1 for fixed."""
    return _resized(tensors, axes, count, lambda size: max(size, 2))


def other_sizes(tensors: list[Tensor], axes: FreeAxes, bounds: list[int]) -> Iterator[list[Tensor]]:
    """Yield the inputs with their free axes, other than the batch, halved, doubled and of each of these sizes."""
    if all(own.keys() <= batched for own, batched in zip(axes, _batch_axes(tensors, axes), strict=True)):
        return
    lengths: list[Callable[[int], int]] = [lambda size: max(size // 2, 1), lambda size: 2 * size]
    for length in lengths + [partial(_constant, each) for each in bounds]:
        resized = _resized(tensors, axes, 1, length)
        if sum(x.numel() for x in resized) <= max(_MAX_TRIED, 4 * sum(x.numel() for x in tensors)):
            yield resized


def _constant(size: int, _: int) -> int:
    return size
