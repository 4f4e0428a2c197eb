"""The file's inputs and outputs: their names, which of their axes are free, and other sizes to try those at."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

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
        tokens = list(dict.fromkeys(x.shape for x in tensors if x.dim() == 2 and not x.is_floating_point()))
        if not (tokens and has_tokens and frees_batch and self.dynamic_axes is None):
            return [axes]
        lengths = dict(zip(tokens, numbered(_LENGTH, len(tokens)), strict=True))
        with_lengths = (
            own | {1: lengths[x.shape]} if x.shape in lengths else own for x, own in zip(tensors, axes, strict=True)
        )
        return [list(with_lengths), axes]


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


def with_batch(tensors: list[Tensor], axes: FreeAxes, count: int) -> list[Tensor]:
    pairs = zip(tensors, axes, strict=True)
    return [torch.cat([x[:1]] * count) if 0 in own and _is_batched(x, tensors) else x.clone() for x, own in pairs]


def other_sizes(tensors: list[Tensor], axes: FreeAxes, bounds: list[int]) -> Iterator[list[Tensor]]:
    """Yield the inputs with their free axes, other than the batch, halved, doubled and of each of these sizes."""
    others = [
        [axis for axis in own if axis or not _is_batched(x, tensors)] for x, own in zip(tensors, axes, strict=True)
    ]
    for factor, bound in [(0.5, 0), (2, 0), *((0, each) for each in bounds)] if any(others) else ():
        resized = with_batch(tensors, axes, 1)
        for place, own in enumerate(others):
            for axis in own:
                x = resized[place]
                size = bound or max(int(factor * x.shape[axis]), 1)
                resized[place] = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
        if sum(x.numel() for x in resized) <= max(_MAX_TRIED, 4 * sum(x.numel() for x in tensors)):
            yield resized
