"""The public context manager, `compress_activations`."""

import copy
import gc
import itertools
import random
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Self

import torch

from .. import distributed
from ..errors import ArgumentError, BitwrightError
from ..torch_internals import breaks_graph, cause_in_compiler, is_exporting, never_compiled, use_expandable_segments
from .allocation import MAX_BITS, Allocator
from .block import BlockState, active
from .checking import Check, compare
from .compiled import PassOptions
from .hooks import pack_hook_for
from .mode import CompressionMode
from .offload import Offloader, on_device
from .rules import LOSSY, rules_without
from .summary import ByteCounter, Summary


class _Exits(threading.local):
    def __init__(self) -> None:
        self.open: list[ExitStack] = []


_YOUNG_OBJECTS = 50_000
_exits = _Exits()
_process_block_count = itertools.count()  # so that a compressor which is built for each step gets new noise


class compress_activations:
    """Compress the tensors that autograd saves in a `with` block. The results stay; the gradients get noise.

    Make one and use it for every step, since it keeps what it learns. Backward may run outside the block.

    Args:
        bits: Bits per value, from 1 to 8. With None, only masks and pool indices are packed, which loses nothing.
        adaptive: Whether `bits` is an average, with more for the tensors and samples that matter. By default it is
            if `bits` is a fraction.
        exact: Which ops to leave alone, of "convolution", "matmul", "multiply", "batch_norm", "layer_norm",
            "activation", "attention" and "loss".
        checkpoint_inputs: Whether to compress the inputs of checkpointed segments too, which then run again inexactly.
        offload: Whether to keep a GPU's saved data in pinned host memory.
        chunk_bytes: A convolution's backward restores an input of more bytes than this in parts. None turns that off.
        defragment: Whether to switch CUDA's allocator to expandable segments, for the whole process.
        seed: Seeds the rounding noise. By default it follows torch's seed and the process's count of blocks so far.
    """

    def __init__(
        self,
        bits: float | None = 4,
        *,
        adaptive: bool | None = None,
        exact: Collection[str] = (),
        checkpoint_inputs: bool = False,
        offload: bool = False,
        chunk_bytes: int | None = 1 << 30,
        defragment: bool = False,
        seed: int | None = None,
    ) -> None:
        if isinstance(bits, torch.nn.Module):
            raise ArgumentError("This takes no model. Run the forward inside `with compress_activations(bits=4):`.")
        if adaptive not in (None, True, False) or not isinstance(seed, int | None) or not isinstance(exact, Collection):
            raise ArgumentError(
                "adaptive must be True, False or None, seed a whole number or None, and exact a list of names. "
                f"Got {adaptive!r}, {seed!r} and {exact!r}."
            )
        if bits is not None and (type(bits) not in (int, float) or not 1 <= bits <= MAX_BITS):
            raise ArgumentError(f"bits must be a number from 1 to 8, or None. Got {bits!r}.")
        is_fraction = bits is not None and bits % 1 != 0
        if (adaptive is False and is_fraction) or (adaptive and bits is None):
            raise ArgumentError(f"bits={bits} does not go with adaptive={adaptive}. Leave adaptive out.")
        if chunk_bytes is not None and not (isinstance(chunk_bytes, int) and chunk_bytes > 0):
            raise ArgumentError(f"chunk_bytes must be a whole number above 0, or None. Got {chunk_bytes!r}.")
        self._exact = (exact,) if isinstance(exact, str) else tuple(exact)
        if unknown := [each for each in self._exact if each not in LOSSY]:
            raise ArgumentError(f"exact cannot hold {unknown[0]!r}. Choose from {', '.join(LOSSY)}.")
        self._rules, self._seed, self._block_count = rules_without(self._exact), seed, itertools.count()
        self._bits, self._offload, self._chunk_bytes = bits, offload, None if bits is None else chunk_bytes
        self._allocator = Allocator(bits, _is_alive(self)) if bits is not None and (adaptive or is_fraction) else None
        self._counter, is_adaptive = ByteCounter(), self._allocator is not None
        self._settings = PassOptions(None if bits is None else int(bits), frozenset(self._exact), is_adaptive, offload)
        self._defragment, self._checkpoint_inputs = defragment, checkpoint_inputs
        if defragment and torch.cuda.is_available():
            use_expandable_segments()

    @never_compiled
    def __enter__(self) -> Self:
        if is_exporting():  # the graph must be the plain model's
            _exits.open.append(ExitStack())
        else:
            self._open()
        return self

    @breaks_graph
    def _open(self) -> None:
        offloader = Offloader()
        block = BlockState(
            self._bits,
            self._exact,
            self._allocator,
            offloader.keep if self._offload else on_device,
            self._offload,
            self._seeds(),
            self._checkpoint_inputs,
        )
        if torch.is_grad_enabled():
            self._counter = block.counter
        mode = CompressionMode(block, self._rules, self._chunk_bytes)
        with ExitStack() as stack:
            stack.enter_context(_fewer_collections())
            active.blocks.append(block)
            stack.callback(active.blocks.pop)
            stack.callback(offloader.release)
            stack.callback(mode.close)
            stack.enter_context(pack_hook_for(self._settings).installed())
            stack.enter_context(mode)
            _exits.open.append(stack.pop_all())

    @never_compiled
    def __exit__(self, *error: Any) -> None:
        _exits.open.pop().close()
        if isinstance(refusal := cause_in_compiler(error[1]), BitwrightError):
            raise refusal from None

    def summary(self) -> Summary:
        """Return the last block's saved bytes, before and after, by op. Uncompressed tensors are listed as "exact"."""
        return self._counter.summary()

    def check(self, model: torch.nn.Module, loss: Callable[[], torch.Tensor]) -> Check:
        """Compare the gradients with and without compression on one batch, and return their cosine and the saving.

        `loss` runs the model and returns a scalar. The model, its gradients and the random state are left as they were.
        """
        twin = copy.copy(self)  # so that this one's summary and measurements are left too
        return compare(model, loss, twin, twin.summary, twin._allocator)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the settings. A copy learns its adaptive bits again."""
        settings: dict[str, Any] = {
            "adaptive": self._allocator is not None,
            "exact": self._exact,
            "checkpoint_inputs": self._checkpoint_inputs,
            "seed": self._seed,
            "offload": self._offload,
            "chunk_bytes": self._chunk_bytes,
            "defragment": self._defragment,
        }
        return partial(compress_activations, self._bits, **settings), ()

    def _seeds(self) -> random.Random:
        """Return a block's seeds. Torch's generator is not advanced, so dropout and checkpoint replay are unchanged."""
        start = (
            (torch.initial_seed(), next(_process_block_count))
            if self._seed is None
            else (self._seed, next(self._block_count))
        )
        return random.Random(f"{start} {distributed.rank()}")


@contextmanager
def _fewer_collections() -> Iterator[None]:
    """Let Python collect garbage less often during a forward.

    Its thousands of small objects live until backward. They would age, and every few steps set off a collection of the
    whole process, which takes longer than a step.
    """
    before = gc.get_threshold()
    if not 0 < before[0] < _YOUNG_OBJECTS:
        yield
        return
    gc.set_threshold(_YOUNG_OBJECTS, *before[1:])
    try:
        yield
    finally:
        if gc.get_threshold()[0] == _YOUNG_OBJECTS:
            gc.set_threshold(*before)


def _is_alive(compressor: compress_activations) -> Callable[[], bool]:
    """A compressor that is made for one step is gone by its backward, and has no use for a measurement."""
    found = weakref.ref(compressor)
    return lambda: found() is not None


def allocator_of(compressor: compress_activations) -> Allocator | None:
    """Return what picks an adaptive compressor's bits."""
    return compressor._allocator
