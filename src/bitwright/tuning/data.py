"""The user's data: a part that is held out, and an endless shuffled stream of the rest, in bounded memory."""

import random
import time
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..graph.inputs import CallForm, Inputs, tensors_in
from ..runtime.batches import (
    Batches,
    batched,
    byte_count,
    example_count,
    model_inputs,
    moved,
    owned,
    split_batch,
)
from ..torch_internals import tree_map_only
from .teacher import raw_bytes

# What is kept in memory. More than this is read again on each pass.
MAX_EXAMPLES = 1024
MAX_BYTES = 1 << 30
_MAX_READING_SECONDS = 30.0
_MIN_EXAMPLES = 64  # are read however long that takes
_HELD_OUT_SHARE = 8  # one in so many
_MAX_SHIFT = 1 / 7  # of an image's side


class TuningData:
    """The examples, split by content into `held_out` and `pool`."""

    def __init__(self, batches: Batches, form: CallForm, seed: int, boundary: int = 0) -> None:
        """`boundary` is that of an earlier run, whose training examples must not be held out now."""
        self.batches, self.form, self.random = batches, form, random.Random(seed)
        self.largest_batch = 1  # no batch is made larger than the user's, which the model is known to take
        self.rest: Iterator[Inputs] | None = self._read()
        first = self._fill()
        keys = [_key(each) for each in first]
        distinct = sorted(set(keys))
        if not distinct:
            raise ArgumentError("The batches are empty. Give a few hundred real inputs.")
        # An example's content decides its side, so that neither shuffling nor a duplicate can leak it into training.
        own = [*distinct, distinct[-1] + 1][max(len(distinct) // _HELD_OUT_SHARE, 1)]
        self.boundary = boundary if distinct[0] < boundary <= distinct[-1] else own
        by_key = sorted(zip(keys, first, strict=True), key=lambda pair: pair[0])
        self.held_out = [each for key, each in by_key if key < self.boundary]
        self.pool = [each for key, each in by_key if key >= self.boundary]

    def training_batches(self, size: int, device: torch.device, augment: bool) -> Iterator[Inputs]:
        # Joining a batch on the host, and copying it, would take longer than the step.
        free = torch.cuda.mem_get_info(device)[0] if torch.device(device).type == "cuda" else 0
        has_room = free > 8 * sum(map(byte_count, self.pool))
        examples = self._endless(partial(moved, device=device) if has_room else lambda example: example)
        batches = (moved(batch, device) for batch in batched(examples, size))
        return map(self._augmented, batches) if augment else batches

    def _augmented(self, batch: Inputs) -> Inputs:
        """Mirror and shift images, so that a few of them are not learned by heart."""
        mirrored, shares = self.random.random() < 0.5, [self.random.uniform(-_MAX_SHIFT, _MAX_SHIFT) for _ in "hw"]

        def augment(x: Tensor) -> Tensor:
            if x.dim() != 4 or not x.is_floating_point():
                return x
            shifts = [round(share * side) for share, side in zip(shares, x.shape[2:], strict=True)]
            return (x.flip(3) if mirrored else x).roll(shifts, (2, 3))

        return tree_map_only(Tensor, augment, batch)

    def _endless(self, placed: Callable[[Inputs], Inputs]) -> Iterator[Inputs]:
        ready = list(map(placed, self.pool))
        while True:
            for place in self.random.sample(range(len(ready)), len(ready)):
                yield ready[place]
                if (fresh := self._next_unread()) is not None:
                    self.pool[place], ready[place] = fresh, placed(fresh)

    def _next_unread(self) -> Inputs | None:
        if self.rest is None:
            return None
        for _ in range(2):
            for example in self.rest:
                if _key(example) >= self.boundary:
                    return owned(example)
            self.rest = self._read()
        self.rest = None  # an iterator that cannot start again
        return None

    def _fill(self) -> list[Inputs]:
        assert self.rest is not None
        found: list[Inputs] = []
        size, deadline = 0, time.monotonic() + _MAX_READING_SECONDS
        for example in islice(self.rest, MAX_EXAMPLES):
            found.append(owned(example))
            size += byte_count(example)
            if (size > MAX_BYTES and len(found) > 1) or (len(found) >= _MIN_EXAMPLES and time.monotonic() > deadline):
                return found
        if len(found) < MAX_EXAMPLES:
            self.rest = None
        return found

    def _read(self) -> Iterator[Inputs]:
        examples = (each for batch in model_inputs(self.batches, self.form) for each in self._split(batch))
        if not isinstance(self.batches, Tensor | list | tuple):
            return examples
        views = list(examples)  # data in memory is often sorted by class
        return iter(self.random.sample(views, len(views)))

    def _split(self, batch: Inputs) -> list[Inputs]:
        self.largest_batch = max(self.largest_batch, example_count(batch))
        return split_batch(batch, 1)


def _key(example: Inputs) -> int:
    key = 0
    for x in tensors_in(example):
        values = x.detach().flatten()
        key = zlib.crc32(raw_bytes(values[:: len(values) // 8192 | 1]), key)
    return key
