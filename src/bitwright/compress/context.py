"""The saved-tensor context, through which a rule compresses one autograd node's tensors.

A slot is the name under which a node saves a tensor: "input" for its `_saved_input`.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from ..kernels.packing import Scheme
from ..kernels.strides import dense
from ..saved_tensors import Packed, Saved, saved_by
from .allocation import Layer, follow
from .block import BlockState
from .codecs import (
    FLOATS,
    MIN_DERIVATIVE_BITS,
    Codes,
    PoolIndices,
    PoolWindow,
    ShapeOnly,
    boolean_scheme,
    derivative_scheme,
    mask_scheme,
)
from .encoding import can_offload, held_bytes, kind_of, offloaded, shared_codes
from .op_facts import op_name
from .replay import View
from .scaling import Standardizer
from .sharing import TensorInfo


class SavedContext:
    """The tensors that one autograd node saved, and the ways in which a rule can compress them.

    Only the `pending` tensors may be replaced. `call` names the torch function that made the node, or is empty.
    """

    why = "no rule covers this op"  # for what stays exact

    def __init__(
        self, node: Any, saved: dict[str, Saved], pending: Collection[Saved], block: BlockState, call: str
    ) -> None:
        self.node, self.saved, self.block, self.call = node, saved, block, call
        self.name, self.is_lossy = call if node is None else op_name(node), block.bits is not None
        self.pending: dict[str, tuple[Tensor, TensorInfo]] = {}
        for slot, each in saved.items():
            if each in pending and (x := each.tensor) is not None and each.is_intact():
                self.pending[slot] = x, block.values.of(x).info(x)

    @staticmethod
    def without_node(block: BlockState, op: str, saved: Sequence[Saved]) -> "SavedContext":
        """Return a context whose slots are "0", "1" and so on."""
        return SavedContext(None, {str(index): each for index, each in enumerate(saved)}, saved, block, op)

    def can_encode(self, slot: str) -> bool:
        """Return whether the slot is pending and has a float dtype that the kernels take."""
        return slot in self.pending and self.pending[slot][0].dtype in FLOATS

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

        del self.pending[slot]
        self.block.postponed = resume

    def drop(self, slot: str) -> None:
        """Keep only the tensor's shape."""
        if slot in self.pending:
            x = self.pending[slot][0]
            strides = torch.empty_like(x, device="meta").stride()
            self._replace(slot, ShapeOnly(x.numel(), x.device), strides, "shape only", 0)

    def mask(self, slot: str, low: float, high: float, on: float, off: float, marks_zeros: bool = False) -> None:
        """Keep one bit per element, as in `mask_scheme`. With `marks_zeros`, later codes keep these zeros exact."""
        if self.can_encode(slot):
            scheme = mask_scheme(low, high, on, off, self.pending[slot][0].device)
            self._encode_with(slot, scheme, "mask", "zeros" if marks_zeros else None)

    def additive_mask(self, slot: str, source: Tensor) -> None:
        """Keep one bit per element of the tensor that attention made of a boolean mask, once for all its layers."""
        if self.can_encode(slot):
            x, info, added = self.pending[slot][0], self.block.values.info(source), 0
            count = x.untyped_storage().nbytes() // x.element_size()  # it may be padded, and is often expanded
            if (form := info.form(role := f"additive {x.dtype} {count}")) is None:
                flat = x.as_strided((count,), (1,), 0)
                levels = torch.stack([flat.amin(), flat.new_zeros(())]).float()
                form = info.keep(role, Codes(flat, Scheme(1, levels=levels, passes=(-1.0, math.nan)), self.block.keep))
                added = form.layout.nbytes
            self._replace(slot, form, x.stride(), "mask", added)

    def mask_of_two_values(self, slot: str, other: Tensor) -> None:
        """Keep one bit per element of a tensor that holds only 0 and the positive `other`."""
        if self.can_encode(slot):
            levels = torch.stack([torch.zeros_like(other), other]).float()
            self._encode_with(slot, Scheme(1, levels=levels, passes=(0.0, math.nan)), "mask")

    def derivative(self, slot: str, function: str) -> None:
        """Keep codes for the derivative of a smooth activation at this input."""
        if self.block.bits is not None and self.can_encode(slot):
            x, bits = self.pending[slot][0], max(math.ceil(self.block.bits), MIN_DERIVATIVE_BITS)
            scheme = derivative_scheme(function, bits, x.dtype, x.device)
            self._encode_with(slot, scheme._replace(seed=self.block.seeds.getrandbits(31)), f"derivative, {bits} bits")

    def positions(self, slot: str, window: PoolWindow) -> None:
        """Keep a max pool's indices as offsets inside their windows."""
        if slot in self.pending:
            offsets = window.offsets(self.pending[slot][0])
            self._replace(slot, PoolIndices(self.block.keep(offsets), window), None, "positions", offsets.nbytes)

    def recompute(self, slot: str, form: Packed) -> None:
        """Keep nothing, and let `form` compute the tensor again in backward."""
        if slot in self.pending:
            self._replace(slot, form, None, "computed again", 0)
        else:  # a small one, which is not counted
            self.saved[slot].replace(form, None)

    def encode(
        self,
        slot: str,
        standardize: Standardizer | None = None,
        min_bits: int = 0,
        floor: int | None = 1,
        role: str = "values",
    ) -> Codes | None:
        """Keep lossy codes, and return them. Ops that read the tensor in the same `role` share them.

        Adaptive bits may go under `min_bits`, down to `floor`. With None for that, the width is fixed.
        """
        if not self.is_lossy or slot not in self.pending:
            return None
        (x, info), layer = self.pending[slot], self.layer()
        if x.dtype not in FLOATS or info.is_exact:  # codes beside an exact copy would only add memory
            return None
        form, added = shared_codes(self.block, self.name, x, info, standardize, min_bits, floor, role, layer)
        if layer is not None:
            follow(self.node, layer, form.coded, form.scheme.bits)
        self._replace(slot, form, info.strides_of_codes(x), kind_of(form), added)
        return form

    def encode_factor(self, slot: str) -> None:
        """In h * layer(h), noise shared by both ops would be squared in the layer's gradient, and bias it."""
        self.encode(slot, role="factor")

    def replay(self, slot: str, view: View) -> None:
        self.block.replay(self.name, self.saved[slot], view)
        self.pending.pop(slot, None)

    def replay_if_free(self, slot: str) -> bool:
        """Compute a layer's input again, if a chain has kept all that this takes. Return whether it has."""
        view = self.block.values.for_layer(self.pending[slot][0]) if self.can_encode(slot) else None
        if view is None or not self.block.is_free(view.value):
            return False
        self.replay(slot, view)
        return True

    def finish(self, why: str | None = None) -> None:
        """Keep exact whatever is still pending, for this reason. Booleans take one bit each."""
        for slot in sorted(self.pending):
            x, info = self.pending[slot]
            if x.dtype is torch.bool and info.is_dense:
                self._encode_with(slot, boolean_scheme(x.device), "mask", "bits")
                continue
            if not info.is_exact:
                self.block.counter.explain(
                    self.name, f"it is {x.dtype}" if x.dtype == torch.float64 else why or self.why
                )
            if can_offload(self.block, x, info):
                form, added = offloaded(self.block, x, info)
                self._replace(slot, form, x.stride(), "exact", added)
            else:
                self._count(slot, "exact", 0 if info.is_exact else held_bytes(x))
                info.is_exact = True

    def _encode_with(self, slot: str, scheme: Scheme, kind: str, role: str | None = None) -> None:
        x, info = self.pending[slot]
        form, added = role and info.form(role), 0
        if not form:
            form = Codes(x if info.is_dense else dense(x), scheme, self.block.keep)
            added = form.layout.nbytes
            if role:
                info.keep(role, form)
        self._replace(slot, form, info.strides_of_codes(x), kind, added)

    def _replace(self, slot: str, form: Packed, strides: tuple[int, ...] | None, kind: str, added: int) -> None:
        self._count(slot, kind, added)
        self.saved[slot].replace(form, strides)

    def _count(self, slot: str, kind: str, added: int) -> None:
        """Enter the slot in the summary. It is then no longer pending."""
        x, info = self.pending.pop(slot)
        before = 0 if info.is_counted else x.nbytes if info.is_dense else held_bytes(x)
        self.block.counter.add(self.name, kind, 1, before, added)
        info.is_counted = True
