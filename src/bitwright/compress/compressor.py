"""`compress_activations`."""

import itertools
import os
import random
import threading
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch

from ..errors import ArgumentError
from ..torch_internals import use_expandable_segments
from .allocation import MOST_BITS, Allocator
from .claim import Means
from .offload import Offloader, on_device
from .rules import RULES
from .summary import Ledger, Summary
from .watch import Boxes, Watch


class _Blocks(threading.local):
    def __init__(self) -> None:
        self.open: list[ExitStack] = []


_blocks = _Blocks()


class compress_activations:
    """In a `with` block, autograd saves compressed tensors. The forward is exact, and the gradients are noisy.

    Make one and use it for every step, since it keeps what it learns. Backward may run outside the block.

    Args:
        bits: For each value, from 1 to 8. None keeps to what is exact: masks and positions.
        adaptive: Whether `bits` is an average, with more for the tensors and samples that matter. By default it is
            if `bits` is a fraction.
        exact: Ops to leave alone, by any part of their names in `summary`, such as "BatchNorm".
        offload: Whether to keep a GPU's saved data in pinned host memory.
        chunk_bytes: A convolution restores a larger input than this in parts. None never does.
        defragment: Whether to switch CUDA's allocator to expandable segments, for the whole process.
    """

    def __init__(
        self,
        bits: float | None = 4,
        *,
        adaptive: bool | None = None,
        exact: Collection[str] = (),
        offload: bool = False,
        chunk_bytes: int | None = 1 << 30,
        defragment: bool = False,
    ) -> None:
        if bits is not None and (type(bits) not in (int, float) or not 1 <= bits <= MOST_BITS):
            raise ArgumentError(f"bits must be a number from 1 to 8, or None. Got {bits!r}.")
        is_fraction = bits is not None and bits % 1 != 0
        if (adaptive is False and is_fraction) or (adaptive and bits is None):
            raise ArgumentError(f"bits={bits} does not go with adaptive={adaptive}. Leave adaptive out.")
        if chunk_bytes is not None and not (isinstance(chunk_bytes, int) and chunk_bytes > 0):
            raise ArgumentError(f"chunk_bytes must be a whole number above 0, or None. Got {chunk_bytes!r}.")
        self._exact = (exact,) if isinstance(exact, str) else tuple(exact)
        if unknown := [part for part in self._exact if not any(str(part) in name for name in RULES)]:
            raise ArgumentError(
                f"exact has {unknown[0]!r}, which is no op that gets compressed. See summary() for those."
            )
        self._rules = {name: rule for name, rule in RULES.items() if not any(part in name for part in self._exact)}
        self._bits, self._offload, self._chunk_bytes = bits, offload, None if bits is None else chunk_bytes
        self._allocator = Allocator(bits) if bits is not None and (adaptive or is_fraction) else None
        self._ledger = Ledger()
        if defragment and torch.cuda.is_available():
            use_expandable_segments()

    def __enter__(self) -> Self:
        offloader, boxes = Offloader(), Boxes()
        means = Means(
            self._bits, self._allocator, offloader.keep if self._offload else on_device, self._offload, _seeds()
        )
        if torch.is_grad_enabled():
            self._ledger = means.ledger
            if self._allocator is not None:
                self._allocator.begin_step()
        watch = Watch(boxes, means, self._rules, self._chunk_bytes)
        with ExitStack() as block:
            block.callback(offloader.release)
            block.callback(watch.settle, [], "")
            block.enter_context(boxes.installed())
            block.enter_context(watch)
            _blocks.open.append(block.pop_all())
        return self

    def __exit__(self, *error: Any) -> None:
        _blocks.open.pop().close()

    def summary(self) -> Summary:
        """Bytes before and after, by op, in the last block. What was left alone is there as "exact"."""
        return self._ledger.summary()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has the settings, and learns anew."""
        settings: dict[str, Any] = {
            "adaptive": self._allocator is not None,
            "exact": self._exact,
            "offload": self._offload,
            "chunk_bytes": self._chunk_bytes,
        }
        return partial(compress_activations, self._bits, **settings), ()


_counter = itertools.count()


def _seeds() -> random.Random:
    """A stream that draws nothing from torch's, so dropout and checkpoint replay are as without compression."""
    return random.Random(f"{torch.initial_seed()} {os.environ.get('RANK')} {next(_counter)}")
