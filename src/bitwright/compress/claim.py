"""What a rule can do with the tensors that one autograd node saved."""

import math
import random
import weakref
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..kernels.layout import dense, is_dense
from ..kernels.packing import MOST_PERIOD, Scheme
from ..store import Packed, Saved
from ..torch_internals import packed_in, saved_slots
from .allocation import Account, Allocator
from .codecs import Codes, Keep, Positions, Unread, Whole, Window, coded, mask_scheme
from .derivatives import LEAST_BITS, derivative_scheme
from .lineage import op_name
from .offload import Fetch
from .policy import FLOATS
from .records import Record, Records
from .summary import Ledger

# For a dense tensor: the `centres`, `factors` and `inner` of its scheme.
Standard = Callable[[Tensor], tuple[Tensor, Tensor, int] | None]


@dataclass(eq=False)
class Shared:
    """What the claims of one forward share."""

    bits: float | None
    exact: Collection[str]
    allocator: Allocator | None
    keep: Keep
    offloads: bool
    seeds: random.Random
    ledger: Ledger = field(default_factory=Ledger)
    records: Records = field(default_factory=Records)
    accounts: "weakref.WeakKeyDictionary[Codes, Account]" = field(default_factory=weakref.WeakKeyDictionary)
    postponed: Callable[["Claim | None"], None] | None = None

    def resume(self, following: "Claim | None") -> None:
        waiting, self.postponed = self.postponed, None
        if waiting is not None:
            waiting(following)


class Claim:
    def __init__(
        self, node: Any, saved: dict[str, Saved], open_: Collection[Saved], shared: Shared, within: str
    ) -> None:
        """Only the `open_` tensors may be changed. `within` names the torch function that made the node."""
        self.node, self.saved, self.shared, self.within = node, saved, shared, within
        self.name = "other" if node is None else op_name(node)
        self.open = {slot for slot, each in saved.items() if each in open_ and each.is_intact()}
        self.is_lossy = shared.bits is not None
        self.added = 0  # bytes, since the last entry in the ledger
        self._records: dict[str, Record] = {}

    def is_open(self, slot: str) -> bool:
        return slot in self.open and self._open_tensor(slot).dtype in FLOATS

    def tensor(self, slot: str) -> Tensor | None:
        return self.saved[slot].tensor if slot in self.saved else None

    def source(self, position: int) -> Any:
        """The node that made an input, if that needs a gradient."""
        return self.node.next_functions[position][0]

    def reopened(self, node: Any) -> "Claim":
        """A claim on the large tensors that an earlier node has kept exact."""
        saved = saved_by(node)
        large = []
        for each in saved.values():
            if (x := each.tensor) is not None and (record := self.shared.records.of(x)).is_exact:
                record.is_counted = record.is_exact = False
                self.shared.ledger.add(op_name(node), "exact", -1, -x.nbytes, -x.nbytes)
                large.append(each)
        return Claim(node, saved, large, self.shared, self.within)

    def postpone(self, slot: str, decide: Callable[["Claim", "Claim | None"], None]) -> None:
        """`decide` gets a claim on the slot, and that of the next node to save anything, if that node has a rule."""

        def resume(following: Claim | None) -> None:
            claim = Claim(self.node, saved_by(self.node), [self.saved[slot]], self.shared, self.within)
            if claim.open:
                decide(claim, following)
                claim.finish()

        self.open.discard(slot)
        self.shared.postponed = resume

    def drop(self, slot: str) -> None:
        if slot in self.open:
            x = self._open_tensor(slot)
            self._give(slot, Unread(x.numel(), x.device), "shape only", torch.empty_like(x, device="meta").stride())

    def mask(self, slot: str, low: float, high: float, on: float, off: float, marks_zeros: bool = False) -> None:
        if self.is_open(slot):
            self._code_as(
                slot,
                mask_scheme(low, high, on, off, self._open_tensor(slot).device),
                "mask",
                "zeros" if marks_zeros else None,
            )

    def mask_of_two_values(self, slot: str, other: Tensor) -> None:
        """For a tensor that holds only 0 and the positive `other`."""
        if self.is_open(slot):
            levels = torch.stack([torch.zeros_like(other), other]).float()
            self._code_as(slot, Scheme(1, levels=levels, passes=(0.0, math.nan)), "mask")

    def derivative(self, slot: str, function: str) -> None:
        if self.shared.bits is not None and self.is_open(slot):
            x, bits = self._open_tensor(slot), max(math.ceil(self.shared.bits), LEAST_BITS)
            scheme = derivative_scheme(function, bits, x.dtype, x.device)._replace(seed=self._seed())
            self._code_as(slot, scheme, f"derivative, {bits} bits")

    def positions(self, slot: str, window: Window) -> None:
        if slot in self.open:
            self._give(slot, Positions.of(self._open_tensor(slot), window, self._keep), "positions", None)

    def recompute(self, slot: str, form: Packed) -> None:
        self._give(slot, form, "computed again", None)

    def code(
        self,
        slot: str,
        fan: float = 0,
        standard: Standard | None = None,
        least_bits: int = 0,
        is_norm: bool = False,
        role: str = "values",
    ) -> None:
        """`fan` is as for `Allocator.watch`. A tensor with `least_bits` takes no part in the allocation.

        Readers in one `role` share the codes.
        """
        shared = self.shared
        if shared.bits is None or not self.is_open(slot) or self._record(slot).is_exact:
            return  # beside an exact tensor, codes would only add to the memory
        (x, record), bits = self._dense(slot), max(math.ceil(shared.bits), least_bits)
        allocator = None if least_bits else shared.allocator
        form = record.form(role)
        if form is None or (least_bits and (form.scheme.widths is not None or form.scheme.bits < bits)):
            flat, scheme, planes, account = _flat(x), Scheme(bits, self._seed()), None, None
            if standard is not None and (found := standard(x)) and found[0].numel() * found[2] < MOST_PERIOD:
                scheme = Scheme(bits, scheme.seed, centres=_row(found[0]), factors=_row(found[1]), inner=found[2])
            if allocator is not None:
                scheme, planes, account = allocator.plan((self.name, x.shape[1:2]), flat, len(x), scheme, is_norm)
            form = record.keep(role, coded(flat, scheme, self._keep, planes))
            form.zeros = record.form("zeros")
            if account is not None:
                shared.accounts[form] = account
        if shared.allocator is not None and (fan or is_norm):
            shared.allocator.watch(
                self.node, shared.accounts.get(form), _flat(x), form.scheme, None if is_norm else fan
            )
        self._give(slot, form, "adaptive" if form.scheme.widths is not None else f"{form.scheme.bits} bits", x.stride())

    def finish(self) -> None:
        """What no rule has taken stays exact. Booleans need only a bit for that."""
        for slot in list(self.open):
            x, record = self._open_tensor(slot), self._record(slot)
            if x.dtype == torch.bool and is_dense(x):
                self._code_as(slot, mask_scheme(0.0, math.nan, 1.0, 0.0, x.device), "mask", "bits")
            elif self.shared.offloads and x.is_cuda and is_dense(x):
                form = record.form("whole") or record.keep("whole", Whole(self._keep(_flat(x))))
                self._give(slot, form, "exact", x.stride())
            else:
                self._count(slot, "exact", 0 if record.is_exact else _size(x))
                record.is_exact = True

    def _code_as(self, slot: str, scheme: Scheme, kind: str, role: str | None = None) -> None:
        x, record = self._dense(slot)
        form = (role and record.form(role)) or coded(_flat(x), scheme, self._keep)
        self._give(slot, record.keep(role, form) if role else form, kind, x.stride())

    def _count(self, slot: str, kind: str, after: int) -> None:
        record = self._record(slot)
        self.shared.ledger.add(self.name, kind, 1, 0 if record.is_counted else _size(self._open_tensor(slot)), after)
        record.is_counted = True

    def _give(self, slot: str, form: Packed, kind: str, strides: tuple[int, ...] | None) -> None:
        self._count(slot, kind, self.added)
        self.saved[slot].replace(form, strides)
        self.open.discard(slot)
        self.added = 0

    def _keep(self, data: Tensor) -> Fetch:
        self.added += data.nbytes
        return self.shared.keep(data)

    def _record(self, slot: str) -> Record:
        return self._records.get(slot) or self._records.setdefault(
            slot, self.shared.records.of(self._open_tensor(slot))
        )

    def _dense(self, slot: str) -> tuple[Tensor, Record]:
        """A tensor with gaps is copied, and shares nothing."""
        x = self._open_tensor(slot)
        return (x, self._record(slot)) if is_dense(x) else (dense(x), Record())

    def _open_tensor(self, slot: str) -> Tensor:
        x = self.saved[slot].tensor
        assert x is not None
        return x

    def _seed(self) -> int:
        return self.shared.seeds.getrandbits(31)


def _flat(x: Tensor) -> Tensor:
    return x.as_strided((x.numel(),), (1,))


def _row(x: Tensor) -> Tensor:
    return x if x.dim() == 1 and x.dtype == torch.float32 else x.float().reshape(-1)


def _size(x: Tensor) -> int:
    return min(x.nbytes, x.untyped_storage().nbytes())


def saved_by(node: Any) -> dict[str, Saved]:
    found = {}
    for slot in saved_slots(node.__class__):
        packed = packed_in(node, slot)
        for index, each in enumerate(packed):
            if isinstance(each, Saved):
                found[f"{slot}{index}" if len(packed) > 1 else slot] = each
    return found
