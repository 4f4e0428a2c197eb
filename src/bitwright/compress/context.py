"""The saved-tensor context, through which a rule compresses one autograd node's tensors, and the state behind it.

A slot is the name under which a node saves a tensor: "input" for its `_saved_input`.
"""

import math
import random
import threading
import weakref
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels.packing import MAX_PERIOD, Scheme
from ..kernels.strides import dense, is_dense
from ..saved_tensors import Packed, Saved
from ..torch_internals import packed_in, saved_slots, version
from .allocation import Allocator, Layer, NoiseStats
from .codecs import (
    FLOATS,
    MIN_DERIVATIVE_BITS,
    Codes,
    Exact,
    PoolIndices,
    PoolWindow,
    ShapeOnly,
    derivative_scheme,
    encode_flat,
    mask_scheme,
)
from .offload import Fetch, Keep
from .summary import ByteCounter

# Returns the `centres`, `factors` and `inner` of a dense tensor's `Scheme`, or None to leave it unscaled.
Standardizer = Callable[[Tensor], tuple[Tensor, Tensor, int] | None]


class TensorInfo:
    """What a forward has done with one tensor, so that its readers share one form and it is counted once."""

    __slots__ = ("_forms", "is_counted", "is_exact")

    def __init__(self) -> None:
        self.is_counted = self.is_exact = False
        self._forms: dict[str, weakref.ref[Any]] = {}  # held weakly, so that autograd decides when they are freed

    def form(self, role: str) -> Any:
        found = self._forms.get(role)
        return None if found is None else found()

    def keep(self, role: str, form: Any) -> Any:
        self._forms[role] = weakref.ref(form)
        return form


class TensorInfos:
    """Looks up a `TensorInfo` by storage."""

    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, dict[Hashable, TensorInfo]] = weakref.WeakKeyDictionary()

    def of(self, x: Tensor) -> TensorInfo:
        """Return x's info. Dense tensors with the same values in the same memory share one, whatever their shapes."""
        infos = self._by_storage.setdefault(x.untyped_storage(), {})
        key = (version(x), x.storage_offset(), x.numel(), x.dtype)
        return infos.get(key) or infos.setdefault(key, TensorInfo())


@dataclass(eq=False)
class BlockState:
    """The settings and state of one `with compress_activations()` block."""

    bits: float | None
    exact: Collection[str]
    allocator: Allocator | None
    keep: Keep
    offloads: bool
    seeds: random.Random
    # Tensors that the pack hook has wrapped, and that no rule has seen yet.
    pending: "weakref.WeakKeyDictionary[Saved, None]" = field(default_factory=weakref.WeakKeyDictionary)
    counter: ByteCounter = field(default_factory=ByteCounter)
    infos: TensorInfos = field(default_factory=TensorInfos)
    noise_stats: "weakref.WeakKeyDictionary[Codes, NoiseStats]" = field(default_factory=weakref.WeakKeyDictionary)
    postponed: Callable[["SavedContext | None"], None] | None = None

    def resume(self, following: "SavedContext | None") -> None:
        """Make the postponed decision, if there is one, now that the following node is known."""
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


class SavedContext:
    """The tensors that one autograd node saved, and the ways in which a rule can compress them.

    Only the `pending` tensors may be replaced. `call` names the torch function that made the node, or is empty.
    """

    def __init__(
        self, node: Any, saved: dict[str, Saved], pending: Collection[Saved], block: BlockState, call: str
    ) -> None:
        self.node, self.saved, self.block, self.call = node, saved, block, call
        self.name = "other" if node is None else op_name(node)
        self.pending = {slot for slot, each in saved.items() if each in pending and each.is_intact()}
        self.is_lossy = block.bits is not None
        self.added = 0  # bytes kept since the last `_count`
        self._infos: dict[str, TensorInfo] = {}

    def can_encode(self, slot: str) -> bool:
        """Return whether the slot is pending and has a float dtype that the kernels take."""
        return slot in self.pending and self._held(slot).dtype in FLOATS

    def tensor(self, slot: str) -> Tensor | None:
        return self.saved[slot].tensor if slot in self.saved else None

    def input_node(self, position: int) -> Any:
        """Return the `grad_fn` of an input, or None if that input needs no gradient."""
        return self.node.next_functions[position][0]

    def layer(self) -> Layer | None:
        return None if self.block.allocator is None else self.block.allocator.layer_of(self.node)

    def has_fixed_bits(self) -> bool:
        return (layer := self.layer()) is not None and layer.fixed_bits is not None

    def reopen(self, node: Any) -> "SavedContext":
        """Return a context in which the large tensors that an earlier node kept exact are pending again."""
        saved = saved_by(node)
        large = []
        for each in saved.values():
            if (x := each.tensor) is not None and (info := self.block.infos.of(x)).is_exact:
                info.is_counted = info.is_exact = False
                self.block.counter.add(op_name(node), "exact", -1, -x.nbytes, -x.nbytes)
                large.append(each)
        return SavedContext(node, saved, large, self.block, self.call)

    def postpone(self, slot: str, decide: Callable[["SavedContext", "SavedContext | None"], None]) -> None:
        """Decide on a slot when the next node saves a tensor.

        `decide` gets a context for the slot, and that node's context, or None if it has no rule.
        """

        def resume(following: SavedContext | None) -> None:
            ctx = SavedContext(self.node, saved_by(self.node), [self.saved[slot]], self.block, self.call)
            if ctx.pending:
                decide(ctx, following)
                ctx.finish()

        self.pending.discard(slot)
        self.block.postponed = resume

    def drop(self, slot: str) -> None:
        """Keep only the tensor's shape."""
        if slot in self.pending:
            x = self._held(slot)
            strides = torch.empty_like(x, device="meta").stride()
            self._replace(slot, ShapeOnly(x.numel(), x.device), "shape only", strides)

    def mask(self, slot: str, low: float, high: float, on: float, off: float, marks_zeros: bool = False) -> None:
        """Keep one bit per element, as in `mask_scheme`. With `marks_zeros`, later codes keep these zeros exact."""
        if self.can_encode(slot):
            scheme = mask_scheme(low, high, on, off, self._held(slot).device)
            self._encode_with(slot, scheme, "mask", "zeros" if marks_zeros else None)

    def mask_of_two_values(self, slot: str, other: Tensor) -> None:
        """Keep one bit per element of a tensor that holds only 0 and the positive `other`."""
        if self.can_encode(slot):
            levels = torch.stack([torch.zeros_like(other), other]).float()
            self._encode_with(slot, Scheme(1, levels=levels, passes=(0.0, math.nan)), "mask")

    def derivative(self, slot: str, function: str) -> None:
        """Keep codes for the derivative of a smooth activation at this input."""
        if self.block.bits is not None and self.can_encode(slot):
            x, bits = self._held(slot), max(math.ceil(self.block.bits), MIN_DERIVATIVE_BITS)
            scheme = derivative_scheme(function, bits, x.dtype, x.device)._replace(seed=self._seed())
            self._encode_with(slot, scheme, f"derivative, {bits} bits")

    def positions(self, slot: str, window: PoolWindow) -> None:
        """Keep a max pool's indices as offsets inside their windows."""
        if slot in self.pending:
            self._replace(slot, PoolIndices.of(self._held(slot), window, self._keep), "positions", None)

    def recompute(self, slot: str, form: Packed) -> None:
        """Keep nothing, and let `form` compute the tensor again in backward."""
        self._replace(slot, form, "computed again", None)

    def encode(
        self,
        slot: str,
        fan: float = 0,
        standardize: Standardizer | None = None,
        min_bits: int = 0,
        is_norm: bool = False,
        role: str = "values",
    ) -> None:
        """Keep lossy codes. Ops that read the tensor in the same `role` share them.

        `fan` is as for `Allocator.track`. A tensor with `min_bits` takes no part in adaptive allocation.
        """
        block = self.block
        if block.bits is None or not self.can_encode(slot) or self._info(slot).is_exact:
            return  # if another op keeps the tensor exact, codes would only add memory
        (x, info), bits = self._dense(slot), max(math.ceil(block.bits), min_bits)
        allocator = None if min_bits else block.allocator
        form, layer = info.form(role), self.layer()
        if form is None or (min_bits and (form.scheme.widths is not None or form.scheme.bits < bits)):
            flat, scheme, planes, stats = _flat(x), Scheme(bits, self._seed()), None, None
            if standardize is not None and (found := standardize(x)) and found[0].numel() * found[2] < MAX_PERIOD:
                scheme = Scheme(
                    bits, scheme.seed, centres=_float_vector(found[0]), factors=_float_vector(found[1]), inner=found[2]
                )
            if allocator is not None:
                scheme, planes, stats = allocator.plan((self.name, x.shape[1:2]), flat, len(x), scheme, is_norm, layer)
            form = info.keep(role, encode_flat(flat, scheme, self._keep, planes))
            form.zeros = info.form("zeros")
            if stats is not None:
                block.noise_stats[form] = stats
        if block.allocator is not None and (fan or is_norm):
            block.allocator.track(
                self.node, block.noise_stats.get(form), _flat(x), form.scheme, None if is_norm else fan, layer
            )
        kind = "adaptive" if form.scheme.widths is not None else f"{form.scheme.bits} bits"
        self._replace(slot, form, kind, x.stride())

    def finish(self) -> None:
        """Keep exact whatever is still pending. Booleans take one bit each."""
        for slot in list(self.pending):
            x, info = self._held(slot), self._info(slot)
            if x.dtype == torch.bool and is_dense(x):
                self._encode_with(slot, mask_scheme(0.0, math.nan, 1.0, 0.0, x.device), "mask", "bits")
            elif self.block.offloads and x.is_cuda and is_dense(x):
                form = info.form("exact") or info.keep("exact", Exact(self._keep(_flat(x))))
                self._replace(slot, form, "exact", x.stride())
            else:
                self._count(slot, "exact", 0 if info.is_exact else _nbytes(x))
                info.is_exact = True

    def _encode_with(self, slot: str, scheme: Scheme, kind: str, role: str | None = None) -> None:
        x, info = self._dense(slot)
        form = (role and info.form(role)) or encode_flat(_flat(x), scheme, self._keep)
        self._replace(slot, info.keep(role, form) if role else form, kind, x.stride())

    def _count(self, slot: str, kind: str, after: int) -> None:
        info = self._info(slot)
        self.block.counter.add(self.name, kind, 1, 0 if info.is_counted else _nbytes(self._held(slot)), after)
        info.is_counted = True

    def _replace(self, slot: str, form: Packed, kind: str, strides: tuple[int, ...] | None) -> None:
        self._count(slot, kind, self.added)
        self.saved[slot].replace(form, strides)
        self.pending.discard(slot)
        self.added = 0

    def _keep(self, data: Tensor) -> Fetch:
        self.added += data.nbytes
        return self.block.keep(data)

    def _info(self, slot: str) -> TensorInfo:
        return self._infos.get(slot) or self._infos.setdefault(slot, self.block.infos.of(self._held(slot)))

    def _dense(self, slot: str) -> tuple[Tensor, TensorInfo]:
        """Return the slot's tensor and its info. A tensor with gaps is copied, and then shares no codes."""
        x = self._held(slot)
        return (x, self._info(slot)) if is_dense(x) else (dense(x), TensorInfo())

    def _held(self, slot: str) -> Tensor:
        x = self.saved[slot].tensor
        assert x is not None
        return x

    def _seed(self) -> int:
        return self.block.seeds.getrandbits(31)


def _flat(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,))


def _float_vector(x: Tensor) -> Tensor:
    return x if x.dim() == 1 and x.dtype == torch.float32 else x.float().reshape(-1)


def _nbytes(x: Tensor) -> int:
    return min(x.nbytes, x.untyped_storage().nbytes())


def op_name(node: Any) -> str:
    """Return a node's op: "Addmm" for an AddmmBackward0."""
    return type(node).__name__.partition("Backward")[0]


def saved_by(node: Any) -> dict[str, Saved]:
    """Return the tensors that a node saved through our pack hook, by slot."""
    found = {}
    for slot in saved_slots(node.__class__):
        packed = packed_in(node, slot)
        for index, each in enumerate(packed):
            if isinstance(each, Saved):
                found[f"{slot}{index}" if len(packed) > 1 else slot] = each
    return found
