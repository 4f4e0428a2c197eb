"""Counts the bytes that autograd would keep, and those that it does."""

from dataclasses import dataclass
from typing import NamedTuple

from ..tables import table


class Line(NamedTuple):
    op: str
    kept_as: str
    tensors: int
    before: int  # bytes; a tensor that several ops save counts for the first
    after: int


@dataclass(frozen=True)
class Summary:
    """`print` it for a table. Weights and small tensors are left out. Offloaded bytes are counted."""

    lines: list[Line]

    @property
    def before(self) -> int:
        return sum(line.before for line in self.lines)

    @property
    def after(self) -> int:
        return sum(line.after for line in self.lines)

    def __str__(self) -> str:
        if not self.lines:
            return "Nothing was saved for backward in the last block."
        lines = [*self.lines, Line("All", "", sum(line.tensors for line in self.lines), self.before, self.after)]
        rows = [[op, kind, str(count), *(f"{each / 2**20:.2f}" for each in sizes)] for op, kind, count, *sizes in lines]
        header = ["Op", "Kept as", "Tensors", "MiB before", "MiB after"]
        return table(f"Saved for backward: {self.before / max(self.after, 1):.1f} times less", header, rows, header[2:])


class Ledger:
    def __init__(self) -> None:
        self.sums: dict[tuple[str, str], tuple[int, int, int]] = {}

    def add(self, op: str, kind: str, tensors: int, before: int, after: int) -> None:
        sums = self.sums.get((op, kind), (0, 0, 0))
        self.sums[op, kind] = sums[0] + tensors, sums[1] + before, sums[2] + after

    def summary(self) -> Summary:
        lines = [Line(*key, *sums) for key, sums in self.sums.items() if sums[0]]
        return Summary(sorted(lines, key=lambda line: -line.after))
