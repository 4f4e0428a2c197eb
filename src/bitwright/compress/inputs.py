"""The ways to keep a chain's input. `op` names it in the summary."""

from ..saved_tensors import Saved
from .block import BlockState
from .codecs import MIN_CHAIN_BITS
from .encoding import can_offload, held_bytes, kind_of, offloaded, shared_codes
from .replay import EXACT, INPUT_ROLE, Input, View
from .scaling import Standardizer
from .sharing import TensorInfo


def keep_coded(
    block: BlockState, op: str, root: Input, standardize: Standardizer | None, min_bits: int, role: str = INPUT_ROLE
) -> None:
    x = root.saved.restore()
    form, added = shared_codes(block, op, x, root.info, standardize, min_bits, MIN_CHAIN_BITS, role)
    root.keep(form.bits, form, root.info.strides_of_codes(x))
    _count(block, root, op, kind_of(form), added)


def keep_exact(block: BlockState, op: str, root: Input, why: str, is_saved: bool) -> None:
    """Unless autograd saved it too, the caller may write to it, so it is copied."""
    if not is_saved:
        root.saved, root.info = Saved(root.saved.restore().clone()), TensorInfo()
    x = root.saved.restore()
    if can_offload(block, x, root.info):
        form, added = offloaded(block, x, root.info)
        root.keep(EXACT, form, x.stride())
    else:
        added, root.info.is_exact = held_bytes(x), True
        root.keep(EXACT)
    block.counter.explain(op, why)
    _count(block, root, op, "exact", added)


def keep_projected(block: BlockState, op: str, root: Input) -> bool:
    """Let a wide Linear's exact input stand for its result. Return whether the root is now kept without loss."""
    if root.is_kept():
        return root.bits == EXACT
    linear, x = root.projection, root.saved.tensor
    if linear is None or x is None or x.dtype != linear.dtype:
        return False
    if not root.saved.is_intact() or not linear.are_constants_intact():
        return False
    root.keep(EXACT, View(linear, x.shape, x.stride(), x.storage_offset()))
    if not linear.is_counted:
        linear.is_counted = True
        _count(block, root, op, "the Linear's input", linear.copy_operands().nbytes)
    return True


def _count(block: BlockState, root: Input, op: str, kind: str, added: int) -> None:
    root.line = op, kind
    block.counter.add(op, kind, 1, 0, added)
