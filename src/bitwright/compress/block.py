"""The state of one `with compress_activations()` block."""

import random
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.pointwise import can_fuse
from ..saved_tensors import Saved
from .allocation import Allocator
from .fusion import compute_fused
from .offload import Keep
from .replay import EXACT, Computed, Input, Value, View
from .smoothness import tolerates_noise
from .summary import ByteCounter
from .values import Values


class Pending(Saved):
    """A large saved tensor. Until a rule sees it, `base` is the tensor that it is a view of, with its history."""

    __slots__ = ("base",)
    base: Tensor


class AttentionCall(NamedTuple):
    """What a call of attention knows, and its autograd node does not."""

    random_state: Tensor | None  # of its GPU's generator, before the call
    mask: Tensor | None  # if it is boolean

    @staticmethod
    def before(args: tuple[Any, ...], kwargs: dict[str, Any], is_functional: bool) -> "AttentionCall":
        """`is_functional` tells `scaled_dot_product_attention` from `MultiheadAttention`, which joins two masks."""
        query = args[0] if args else kwargs["query"]
        mask = (args[3] if len(args) > 3 else kwargs.get("attn_mask")) if is_functional else None
        drops, state = not is_functional or (args[4] if len(args) > 4 else kwargs.get("dropout_p")), None
        if drops and query.is_cuda and not torch.cuda.is_current_stream_capturing():
            state = torch.cuda.default_generators[query.get_device()].get_state()
        return AttentionCall(state, mask if mask is not None and mask.dtype == torch.bool else None)


@dataclass(eq=False)
class BlockState:
    """The settings and state of one `with compress_activations()` block."""

    bits: float | None
    exact: Collection[str]
    allocator: Allocator | None
    keep: Keep
    offloads: bool
    seeds: random.Random
    encodes_segments: bool  # the inputs of checkpointed ones
    pending: list[weakref.ref[Pending]] = field(default_factory=list)
    counter: ByteCounter = field(default_factory=ByteCounter)
    values: Values = field(default_factory=Values)
    attention_call: AttentionCall | None = None  # while its rules run
    postponed: Callable[[Any], None] | None = None

    @property
    def caches(self) -> bool:
        """Whether backward may hold on to what it restored. A step that measures noise restores it several times."""
        return self.allocator is None or self.allocator.measurement() is None

    def take_pending(self) -> list[Pending]:
        found = [each for reference in self.pending if (each := reference()) is not None]
        self.pending.clear()
        for each in found:
            del each.base
        return found

    def is_free(self, value: Value) -> bool:
        """Return whether a value can be computed again from what is kept anyway."""
        if not all(map(Input.is_kept, value.inputs)) or (value.info.is_exact and isinstance(value, Computed)):
            return False
        return (
            tolerates_noise(value) or all(each.bits == EXACT for each in value.inputs)
        ) and value.are_constants_intact()

    def replay(self, op: str, saved: Saved, view: View, is_own_copy: bool = False) -> None:
        """Keep nothing of a tensor, and let backward compute it from its chain's inputs."""
        value, x = view.value, saved.tensor
        assert x is not None
        before = x.nbytes if is_own_copy or not value.info.is_counted else 0
        if isinstance(value, Input) and value.line is not None:  # the op that kept it saves this very tensor
            self.counter.add(*value.line, 0, before, 0)
            value.line = None
        else:
            self.counter.add(op, "computed again", 1, before, 0)
        value.info.is_counted = True
        value.readers += self.caches
        if isinstance(value, Computed) and can_fuse(x):
            value.fuse = compute_fused
        saved.replace(view, None)

    def resume(self, following: Any) -> None:
        """Make the postponed decision, if there is one. `following` is the next node's context, if it has a rule."""
        postponed, self.postponed = self.postponed, None
        if postponed is not None:
            postponed(following)


class _ActiveBlocks(threading.local):
    """The blocks that a thread is in, innermost last. Hooks and compiled graphs outlive a block, so they look here."""

    def __init__(self) -> None:
        self.blocks: list[BlockState] = []
        self._spare_seeds = random.Random(0)  # autograd's threads inherit the hooks, but no block

    def seeds(self) -> random.Random:
        return self.blocks[-1].seeds if self.blocks else self._spare_seeds


active = _ActiveBlocks()
