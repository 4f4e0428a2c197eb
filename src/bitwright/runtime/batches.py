"""Turn users' batches into a model's arguments, split those into examples, and batch examples again."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor

from ..errors import ArgumentError, BitwrightError
from ..graph.inputs import CallForm, Inputs, keywords_of, tensors_in
from ..graph.trace import MODEL_ERRORS
from ..torch_internals import tree_flatten, tree_map, tree_map_only

Batches = Iterable[Any] | Tensor


@contextmanager
def explaining_bad_batches() -> Iterator[None]:
    try:
        yield
    except (BitwrightError, torch.OutOfMemoryError):
        raise
    except MODEL_ERRORS as error:
        cause = str(error).partition("\n")[0].removesuffix(", but expected one of:")
        raise ArgumentError(
            f"The model failed on a batch: {cause}\n"
            "Each batch must be like the example inputs, with a batch axis, or be a pair of that and its labels, or a "
            "dict of the model's keyword arguments. Unpack other kinds in the DataLoader's collate_fn."
        ) from error


def labelled_inputs(batches: Batches, form: CallForm) -> Iterator[tuple[Inputs, Any]]:
    """Yield each batch as the model's arguments, and its labels or None."""
    if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
        raise ArgumentError(f"The batches must be tensors, in a list or a DataLoader. Got {batches!r}.")
    listed = batches if isinstance(batches, tuple | list) else ()
    if len({batch.dim() for batch in listed if isinstance(batch, Tensor)}) > 1:
        raise ArgumentError("The batches differ in rank. If they are one input and its labels, pass [(input, labels)].")
    for batch in [batches] if isinstance(batches, Tensor | Mapping) else batches:
        inputs, labels = form.split(batch)
        if not tensors_in(inputs):
            first = next(iter(keywords_of(inputs).values()), inputs[0])
            raise ArgumentError(
                f"A batch holds {type(first).__name__} and no tensor. Convert it with torch.as_tensor()."
            )
        yield inputs, labels


def model_inputs(batches: Batches, form: CallForm) -> Iterator[Inputs]:
    return (inputs for inputs, _ in labelled_inputs(batches, form))


def first_batches(batches: Batches, form: CallForm, count: int, max_size: int) -> list[Inputs]:
    """Return the first `count` examples, in batches of at most `max_size`."""
    found: list[Inputs] = []
    for part in (part for batch in model_inputs(batches, form) for part in split_batch(batch, max_size)):
        found += split_batch(part, count)[:1]
        if (count := count - example_count(part)) <= 0:
            break
    return found


def moved(inputs: Inputs, device: torch.device | str) -> Inputs:
    return tree_map_only(Tensor, lambda x: x.to(device), inputs)


def varied(x: Tensor) -> Tensor:
    """Return an image that is like x, with other values everywhere. Other inputs may be settings, and stay."""
    if x.dim() != 4 or not x.is_floating_point():
        return x
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
    return x.flip(2) * 0.9 + noise * (0.1 * x.abs().max() + 0.01)


def batch_size(inputs: Inputs) -> int | None:
    """Return None if there is no common batch axis, as in a list of (C, H, W) images. That counts as one example."""
    arguments = keywords_of(inputs).values() or inputs
    if any(isinstance(each, list | tuple) and any(x.dim() == 3 for x in tensors_in(each)) for each in arguments):
        return None
    sizes = {len(x) for x in tensors_in(inputs) if x.dim()}
    return sizes.pop() if len(sizes) == 1 else None


def example_count(inputs: Inputs) -> int:
    size = batch_size(inputs)
    return 1 if size is None else size


def split_batch(inputs: Inputs, max_size: int) -> list[Inputs]:
    """Return views of at most `max_size` examples each."""
    size = batch_size(inputs)
    if size is None:
        return [inputs]
    return [tree_map_only(Tensor, partial(_rows, start, max_size), inputs) for start in range(0, size, max_size)]


def _rows(start: int, count: int, x: Tensor) -> Tensor:
    return x[start : start + count] if x.dim() else x


def owned(inputs: Inputs) -> Inputs:
    """Return a copy that keeps no larger batch alive, and that outlasts a loader which reuses its buffers."""
    return tree_map_only(Tensor, lambda x: x.detach().clone(), inputs)


def byte_count(inputs: Inputs) -> int:
    return sum(x.nbytes for x in tensors_in(inputs))


def batched(examples: Iterable[Inputs], max_size: int) -> Iterator[Inputs]:
    """Join neighbours of the same shape into batches of at most `max_size`."""
    for _, alike in groupby(examples, _likeness):
        while group := list(islice(alike, max_size)):
            yield tree_map(_join, *group)


def _likeness(inputs: Inputs) -> object:
    leaves, structure = tree_flatten(inputs)
    if batch_size(inputs) is None or not all(isinstance(x, Tensor | int | float | str | None) for x in leaves):
        return object()
    return structure, [x if not isinstance(x, Tensor) else (x.shape, x.dtype) if x.dim() else x.item() for x in leaves]


def _join(*parts: Any) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) and parts[0].dim() else parts[0]
