"""The saved-tensor context, through which a rule compresses one autograd node's tensors.

A slot is the name under which a node saves a tensor: "input" for its `_saved_input`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.packing import Scheme
from ..kernels.strides import dense, dense_strides, is_dense
from ..saved_tensors import Packed, Saved
from ..torch_internals import packed_in, saved_slots
from .allocation import Layer, follow
from .block import BlockState
from .codecs import (
    FLOATS,
    MIN_CHAIN_BITS,
    MIN_DERIVATIVE_BITS,
    Codes,
    Exact,
    PoolIndices,
    PoolWindow,
    ShapeOnly,
    derivative_scheme,
    encode_flat,
    flattened,
    mask_scheme,
)
from .offload import Fetch
from .op_facts import op_name
from .replay import EXACT, INPUT_ROLE, Input, View
from .scaling import Standardizer
from .sharing import TensorInfo


class SavedContext:
    """The tensors that one autograd node saved, and the ways in which a rule can compress them.

    Only the `pending` tensors may be replaced. `call` names the torch function that made the node, or is empty.
    """

    def __init__(
        self, node: Any, saved: dict[str, Saved], pending: Collection[Saved], block: BlockState, call: str
    ) -> None:
        self.node, self.saved, self.block, self.call = node, saved, block, call
        self.name = call if node is None else op_name(node)
        self.why = "no rule covers this op"  # for what stays exact
        self.pending = {slot for slot, each in saved.items() if each in pending and each.is_intact()}
        self.is_lossy = block.bits is not None
        self.added = 0  # bytes kept since the last `_count`
        self._infos: dict[str, TensorInfo] = {}

    @staticmethod
    def without_node(block: BlockState, op: str, saved: Sequence[Saved]) -> "SavedContext":
        """Return a context whose slots are "0", "1" and so on."""
        return SavedContext(None, {str(index): each for index, each in enumerate(saved)}, saved, block, op)

    @staticmethod
    def of_input(block: BlockState, op: str) -> "SavedContext":
        """Return a context without slots, for a chain's input."""
        return SavedContext(None, {}, (), block, op)

    def can_encode(self, slot: str) -> bool:
        """Return whether the slot is pending and has a float dtype that the kernels take."""
        return slot in self.pending and self._held(slot).dtype in FLOATS

    def is_exact(self, slot: str) -> bool:
        """Return whether another op keeps the slot's tensor as it is."""
        return self._info(slot).is_exact

    def tensor(self, slot: str) -> Tensor | None:
        return self.saved[slot].tensor if slot in self.saved else None

    def input_node(self, position: int) -> Any:
        """Return the `grad_fn` of an input, or None if that input needs no gradient."""
        return self.node.next_functions[position][0]

    def layer(self) -> Layer | None:
        allocator = self.block.allocator
        return None if allocator is None or self.node is None else allocator.layer_of(self.node)

    def has_fixed_bits(self) -> bool:
        return (layer := self.layer()) is not None and layer.fixed_bits is not None

    def reopen(self, node: Any) -> "SavedContext":
        """Return a context in which the large tensors that an earlier node kept exact are pending again."""
        saved = saved_by(node)
        large = []
        for each in saved.values():
            if (x := each.tensor) is not None and (info := self.block.values.info(x)).is_exact:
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

    def additive_mask(self, slot: str, source: Tensor) -> None:
        """Keep one bit per element of the tensor that attention made of a boolean mask, once for all its layers."""
        if self.can_encode(slot):
            x, info = self._held(slot), self.block.values.info(source)
            count = x.untyped_storage().nbytes() // x.element_size()  # it may be padded, and is often expanded
            if (form := info.form(role := f"additive {x.dtype} {count}")) is None:
                flat = x.as_strided((count,), (1,), 0)
                levels = torch.stack([flat.amin(), flat.new_zeros(())]).float()
                form = info.keep(role, encode_flat(flat, Scheme(1, levels=levels, passes=(-1.0, math.nan)), self._keep))
            self._replace(slot, form, "mask", x.stride())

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
        standardize: Standardizer | None = None,
        min_bits: int = 0,
        floor: int | None = 1,
        role: str = "values",
    ) -> None:
        """Keep lossy codes. Ops that read the tensor in the same `role` share them.

        Adaptive bits may go under `min_bits`, down to `floor`. With None for that, the width is fixed.
        """
        if self.is_lossy and self.can_encode(slot) and not self.is_exact(slot):  # or codes would only add memory
            x = self._held(slot)
            form = self._codes(x, self._info(slot), standardize, min_bits, floor, role)
            self._replace(slot, form, self._kind(form), dense_strides(x))

    def encode_for_norm(self, slot: str, standardize: Standardizer | None, starts_chain: bool) -> None:
        """Encode a norm's input. Noise in norms compounds from layer to layer, so adaptive bits never lower theirs."""
        x = self.tensor(slot)
        self.encode(slot, standardize, floor=math.ceil(self.block.bits or 0))
        form = None if x is None else self.saved[slot].form
        if x is not None and starts_chain and isinstance(form, Codes) and form.bits >= MIN_CHAIN_BITS:
            self._info(slot).keep(INPUT_ROLE, form)
            cast = self.block.values.of(x).computed  # if autocast made it, the chain starts from the norm's argument
            if cast is not None and cast.is_cast_of_all() and cast.numel == x.numel():
                cast.operands[0].info.keep(INPUT_ROLE, form)

    def encode_factor(self, slot: str) -> None:
        """In h * layer(h), noise shared by both ops would be squared in the layer's gradient, and bias it."""
        self.encode(slot, role="factor")

    def encode_input(
        self, root: Input, standardize: Standardizer | None, min_bits: int, role: str = INPUT_ROLE
    ) -> None:
        """Keep codes of a chain's input."""
        x = root.saved.restore()
        form = self._codes(x, root.info, standardize, min_bits, MIN_CHAIN_BITS, role)
        root.keep(form.bits, form, dense_strides(x))
        self._count_input(root, self._kind(form))

    def keep_input_exact(self, root: Input, why: str, is_saved: bool) -> None:
        """Unless autograd saved it too, the caller may write to it, so it is copied."""
        if not is_saved:
            root.saved, root.info = Saved(root.saved.restore().clone()), TensorInfo()
        x = root.saved.restore()
        if self.block.offloads and x.is_cuda and is_dense(x):
            root.keep(EXACT, self._offloaded(x, root.info), x.stride())
        else:
            self.added, root.info.is_exact = self.added + _nbytes(x), True
            root.keep(EXACT)
        self.block.counter.explain(self.name, why)
        self._count_input(root, "exact")

    def keep_projected(self, root: Input) -> bool:
        """Let a wide Linear's exact input stand for its result. Return whether the root is now kept without loss."""
        if root.is_kept():
            return root.bits == EXACT
        linear, x = root.projection, root.saved.tensor
        if (
            linear is None
            or x is None
            or x.dtype != linear.dtype
            or not root.saved.is_intact()
            or not linear.has_constants()
        ):
            return False
        root.keep(EXACT, View(linear, x.shape, x.stride(), x.storage_offset()))
        if not linear.is_counted:
            self.added, linear.is_counted = self.added + linear.copy_operands().nbytes, True
            self._count_input(root, "the Linear's input")
        return True

    def replay(self, slot: str, view: View) -> None:
        self.block.replay(self.name, self.saved[slot], view)
        self.pending.discard(slot)

    def replay_if_free(self, slot: str) -> bool:
        """Compute a layer's input again, if a chain has kept all that this takes. Return whether it has."""
        view = self.block.values.known(self._held(slot)) if self.can_encode(slot) else None
        if view is None or not self.block.is_free(view.value):
            return False
        self.replay(slot, view)
        return True

    def finish(self, why: str | None = None) -> None:
        """Keep exact whatever is still pending, for this reason."""
        self.why = why or self.why
        for slot in sorted(self.pending):
            self.keep_exact(slot)

    def keep_exact(self, slot: str) -> None:
        """Keep the tensor without loss. Booleans take one bit each."""
        x, info = self._held(slot), self._info(slot)
        if x.dtype is torch.bool and is_dense(x):
            self._encode_with(slot, mask_scheme(0.0, math.nan, 1.0, 0.0, x.device), "mask", "bits")
            return
        if not info.is_exact:
            self.block.counter.explain(self.name, f"it is {x.dtype}" if x.dtype == torch.float64 else self.why)
        if self.block.offloads and x.is_cuda and is_dense(x):
            self._replace(slot, self._offloaded(x, info), "exact", x.stride())
        else:
            self._count(slot, "exact", 0 if info.is_exact else _nbytes(x))
            self.pending.discard(slot)
            info.is_exact = True

    def _offloaded(self, x: Tensor, info: TensorInfo) -> Exact:
        return info.form("exact") or info.keep("exact", Exact(self._keep(flattened(x))))

    def _codes(
        self, x: Tensor, info: TensorInfo, standardize: Standardizer | None, min_bits: int, floor: int | None, role: str
    ) -> Codes:
        block, allocator, layer = self.block, self.block.allocator, self.layer()
        bits, form = max(block.bits or 0, min_bits), info.form(role)
        if form is None or form.bits < bits:
            x, scheme = dense(x), Scheme(math.ceil(bits), self._seed())
            if standardize is not None:
                scheme = standardize(x, scheme)
            if allocator is None or floor is None:
                form = encode_flat(flattened(x), scheme, self._keep)
            else:
                form, coded = allocator.encode(self.name, x, scheme, self._keep, bits, floor, layer)
                block.adaptive_codes[form] = coded
            self.added += _scale_bytes(scheme)
            form.zeros, form.bits = info.form("zeros"), bits
            info.keep(role, form)
        if layer is not None:
            follow(self.node, layer, block.adaptive_codes.get(form), form.scheme.bits)
        return form

    def _kind(self, form: Codes) -> str:
        return "adaptive" if form in self.block.adaptive_codes else f"{form.scheme.bits} bits"

    def _encode_with(self, slot: str, scheme: Scheme, kind: str, role: str | None = None) -> None:
        x, info = self._held(slot), self._info(slot)
        form = (role and info.form(role)) or encode_flat(flattened(dense(x)), scheme, self._keep)
        self._replace(slot, info.keep(role, form) if role else form, kind, dense_strides(x))

    def _count(self, slot: str, kind: str, after: int) -> None:
        info = self._info(slot)
        self.block.counter.add(self.name, kind, 1, 0 if info.is_counted else _nbytes(self._held(slot)), after)
        info.is_counted = True

    def _count_input(self, root: Input, kind: str) -> None:
        root.line = self.name, kind
        self.block.counter.add(self.name, kind, 1, 0, self.added)
        self.added = 0

    def _replace(self, slot: str, form: Packed, kind: str, strides: tuple[int, ...] | None) -> None:
        self._count(slot, kind, self.added)
        self.saved[slot].replace(form, strides)
        self.pending.discard(slot)
        self.added = 0

    def _keep(self, data: Tensor) -> Fetch:
        self.added += data.nbytes
        return self.block.keep(data)

    def _info(self, slot: str) -> TensorInfo:
        return self._infos.get(slot) or self._infos.setdefault(slot, self.block.values.info(self._held(slot)))

    def _held(self, slot: str) -> Tensor:
        x = self.saved[slot].tensor
        assert x is not None
        return x

    def _seed(self) -> int:
        return self.block.seeds.getrandbits(31)


def _scale_bytes(scheme: Scheme) -> int:
    """Return the size of the scales, unless they are a norm's own statistics alone."""
    scales = (scheme.centres, scheme.factors, scheme.row_centres, scheme.row_factors) if scheme.inner == 1 else ()
    return sum(each.nbytes for each in scales if each is not None)


def _nbytes(x: Tensor) -> int:
    return min(x.nbytes, x.untyped_storage().nbytes())


def saved_by(node: Any) -> dict[str, Saved]:
    """Return the tensors that a node saved through our pack hook, by slot."""
    found = {}
    for slot in saved_slots(node.__class__):
        packed = packed_in(node, slot)
        for index, each in enumerate(packed):
            if isinstance(each, Saved):
                found[f"{slot}{index}" if len(packed) > 1 else slot] = each
    return found
