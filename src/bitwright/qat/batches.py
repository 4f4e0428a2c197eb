"""Turns what users call batches into a model's arguments, and cuts those into single examples and joins them again."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from ..capture.record import tensors_in
from ..errors import ArgumentError
from ..torch_internals import tree_flatten, tree_map, tree_map_only

Batches = Iterable[Any] | Tensor
Inputs = tuple[Any, ...]  # the arguments of one call


def labelled_inputs(batches: Batches, arity: int) -> Iterator[tuple[Inputs, Any]]:
    """Each batch as the model's arguments, and what follows those, or None."""
    if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
        raise ArgumentError(f"The batches must be tensors, in a list or a DataLoader. Got {batches!r}.")
    listed = batches if isinstance(batches, tuple | list) else ()
    if len({batch.dim() for batch in listed if isinstance(batch, Tensor)}) > 1:
        raise ArgumentError("The batches differ in rank. If they are one input and its labels, pass [(input, labels)].")
    for batch in [batches] if isinstance(batches, Tensor) else batches:
        if not isinstance(batch, tuple | list) or not batch:
            inputs, rest = (batch,), ()
        elif arity > 1 and isinstance(batch[0], tuple | list) and len(batch[0]) == arity:
            inputs, rest = tuple(batch[0]), tuple(batch[1:])
        else:
            inputs, rest = tuple(batch[:arity]), tuple(batch[arity:])
        if not tensors_in(inputs):
            raise ArgumentError(
                f"A batch holds {type(inputs[0]).__name__} and no tensor. Convert it with torch.as_tensor()."
            )
        yield inputs, rest[0] if rest else None


def model_inputs(batches: Batches, arity: int) -> Iterator[Inputs]:
    return (inputs for inputs, _ in labelled_inputs(batches, arity))


def moved(inputs: Inputs, device: torch.device | str) -> Inputs:
    return tree_map_only(Tensor, lambda x: x.to(device), inputs)


def batch_size(inputs: Inputs) -> int | None:
    """None if there is no common batch axis, as in a list of (C, H, W) images. Such a call counts as one example."""
    if any(isinstance(each, list | tuple) and any(x.dim() == 3 for x in tensors_in(each)) for each in inputs):
        return None
    sizes = {len(x) for x in tensors_in(inputs) if x.dim()}
    return sizes.pop() if len(sizes) == 1 else None


def example_count(inputs: Inputs) -> int:
    size = batch_size(inputs)
    return 1 if size is None else size


def cut(inputs: Inputs, most: int) -> list[Inputs]:
    """Views of at most `most` examples each."""
    size = batch_size(inputs)
    if size is None:
        return [inputs]
    return [tree_map_only(Tensor, partial(_rows, start, most), inputs) for start in range(0, size, most)]


def _rows(start: int, count: int, x: Tensor) -> Tensor:
    return x[start : start + count] if x.dim() else x


def owned(inputs: Inputs) -> Inputs:
    """A copy that keeps no larger batch alive, and that outlasts a loader which reuses its buffers."""
    return tree_map_only(Tensor, lambda x: x.detach().clone(), inputs)


def byte_count(inputs: Inputs) -> int:
    return sum(x.nbytes for x in tensors_in(inputs))


def joined(examples: Iterable[Inputs], most: int) -> Iterator[Inputs]:
    """Neighbours of the same shape become batches of at most `most`."""
    for _, alike in groupby(examples, _likeness):
        while group := list(islice(alike, most)):
            yield tree_map(_join, *group)


def _likeness(inputs: Inputs) -> object:
    leaves, structure = tree_flatten(inputs)
    if batch_size(inputs) is None or not all(isinstance(x, Tensor | int | float | str | None) for x in leaves):
        return object()
    return structure, [x if not isinstance(x, Tensor) else (x.shape, x.dtype) if x.dim() else x.item() for x in leaves]


def _join(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[0].dim() else parts[0]
