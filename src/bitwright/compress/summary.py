"""Counts the bytes that autograd would keep, and those that it does."""

import weakref
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..tables import table
from ..torch_internals import version


class Line(NamedTuple):
    op: str
    kept_as: str
    tensors: int
    before: int  # bytes; a tensor that several ops save counts for the first
    after: int


@dataclass(frozen=True)
class Summary:
    """`print` it for a table. Weights and small tensors are left out, and offloaded bytes are not."""

    lines: list[Line]

    @property
    def before(self) -> int:
        return sum(line.before for line in self.lines)

    @property
    def after(self) -> int:
        return sum(line.after for line in self.lines)

    def __str__(self) -> str:
        lines = [*self.lines, Line("All", "", sum(line.tensors for line in self.lines), self.before, self.after)]
        rows = [[op, kind, str(count), *(f"{each / 2**20:.2f}" for each in sizes)] for op, kind, count, *sizes in lines]
        header = ["Op", "Kept as", "Tensors", "MiB before", "MiB after"]
        return table(f"Saved for backward: {self.before / max(self.after, 1):.1f} times less", header, rows, header[2:])


def stretch(x: Tensor) -> tuple[Hashable, ...]:
    """With its storage, this tells which values a dense tensor has, in whatever shape."""
    return version(x), x.storage_offset(), x.numel(), x.dtype


class Ledger:
    def __init__(self) -> None:
        self.sums: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
        self.counted: weakref.WeakKeyDictionary[Any, set[Hashable]] = weakref.WeakKeyDictionary()

    def enter(self, op: str, kind: str, x: Tensor, after: int | None) -> None:
        """`after` is None for a tensor that stays as it is."""
        counted, place = self.counted.setdefault(x.untyped_storage(), set()), stretch(x)
        size, sums = min(x.nbytes, x.untyped_storage().nbytes()), self.sums[op, kind]
        sums[0] += 1
        sums[1] += size * (place not in counted)
        sums[2] += size * (("exact", place) not in counted) if after is None else after
        counted.update([place] if after is not None else [place, ("exact", place)])

    def add(self, op: str, kind: str, tensors: int, before: int, after: int) -> None:
        """For a compiled graph, which does its own counting."""
        self.sums[op, kind] = [a + b for a, b in zip(self.sums[op, kind], (tensors, before, after), strict=True)]

    def is_kept_exact(self, x: Tensor) -> bool:
        """If so, codes for it would only add to the memory."""
        return ("exact", stretch(x)) in self.counted.get(x.untyped_storage(), ())

    def withdraw(self, op: str, x: Tensor) -> bool:
        """Take back an op's entry for an exact tensor, if there is one."""
        if not self.is_kept_exact(x) or (op, "exact") not in self.sums:
            return False
        self.counted[x.untyped_storage()] -= {stretch(x), ("exact", stretch(x))}
        self.sums[op, "exact"] = [a - b for a, b in zip(self.sums[op, "exact"], (1, x.nbytes, x.nbytes), strict=True)]
        return True

    def summary(self) -> Summary:
        lines = [Line(*key, *sums) for key, sums in self.sums.items() if sums[0]]
        return Summary(sorted(lines, key=lambda line: -line.after))
