"""Count the bytes that autograd saves, before and after compression."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from ..console import for_stdout, table


class Line(NamedTuple):
    """The tensors that one op keeps in one way."""

    op: str
    kept_as: str
    tensors: int
    before: int  # bytes; a tensor that several ops save counts for the first one
    after: int


@dataclass(frozen=True)
class Summary:
    """Saved bytes by op; `print` it for a table. It counts offloaded bytes, but not weights or small tensors."""

    lines: list[Line]
    reasons: dict[str, str] = field(default_factory=dict)  # why an op's tensors stay exact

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
        title = f"Saved for backward: {self.before / max(self.after, 1):.1f} times less"
        text = for_stdout(table(title, header, rows, header[2:]))
        return "\n".join([text, *(f"{op} stays exact: {why}." for op, why in self.reasons.items())])


class ByteCounter:
    """Sums tensors and bytes by op and by how they are kept, for one block."""

    def __init__(self) -> None:
        self.sums: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0])
        self.reasons: dict[str, dict[str, None]] = {}

    def explain(self, op: str, why: str) -> None:
        self.reasons.setdefault(op, {})[why] = None

    def add(self, op: str, kind: str, tensors: int, before: int, after: int) -> None:
        sums = self.sums[op, kind]
        sums[0] += tensors
        sums[1] += before
        sums[2] += after

    def summary(self) -> Summary:
        lines = [Line(*key, *sums) for key, sums in self.sums.items() if sums[0]]
        lines.sort(key=lambda line: -line.after)
        exact = [line.op for line in lines if line.kept_as == "exact" and line.after and line.op in self.reasons]
        return Summary(lines, {op: "; ".join(self.reasons[op]) for op in exact})
