"""Inflate the chunks in which a build for the chip keeps its weights.

A chunk is a mode byte, its inflated size, the data, and two bytes that may be a checksum. The data is a prefix code
over a table of the 37 commonest bytes.
"""

import struct
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HAS_TABLE, _SPARSE = 0x10, 0x40  # bits of the mode; 0 is a chunk that is stored as it is
_TABLE_SIZE = 37
_LONGEST = 12  # bits in a code
_END, _LITERAL = -1, 64  # among the symbols, which are otherwise places in the table

# Each row is a prefix, how many bits follow it, the first symbol that those count from, and how often it repeats.
# A later row takes codes away from an earlier one.
_ENDS = [("1111", 8, _LITERAL, 1), ("111011111", 0, _END, 0), ("000", 0, 0, 1), ("001", 0, 0, 2)]
_NORMAL_CODE = [
    *(("01", 1, 1, 1), ("100", 0, 3, 1), ("101", 3, 4, 1), ("110", 3, 12, 1), ("11100", 1, 20, 1), ("11101", 4, 22, 1)),
    *_ENDS,
]
_SPARSE_CODE = [
    *(("100", 0, 1, 1), ("101", 3, 1, 1), ("110", 3, 9, 1), ("11100", 1, 17, 1), ("11101", 4, 19, 1)),
    *(("010", 0, 0, 3), ("011", 0, 0, 4), ("101000", 0, 0, 9)),
    *_ENDS,
]


class Inflater:
    """Inflates a file's chunks in order, since a chunk may use the table of an earlier one."""

    def __init__(self) -> None:
        self.table: bytes | None = None

    def __call__(self, chunk: bytes) -> bytes:
        """Raise ValueError if the chunk is damaged."""
        mode, size = struct.unpack_from("<BH", chunk)
        data = chunk[3:]
        if mode & _HAS_TABLE:
            self.table, data = data[:_TABLE_SIZE], data[_TABLE_SIZE:]
        if not mode and len(data) >= size:
            return data[:size]
        if mode and self.table is not None and len(self.table) == _TABLE_SIZE:
            out = np.empty(size, np.uint8)
            arrays = np.frombuffer(data, np.uint8), np.frombuffer(self.table, np.uint8)
            if _compiled()(out, *arrays, _lookup(bool(mode & _SPARSE))) == size:
                return out.tobytes()
        raise ValueError("a chunk of its weights does not inflate to the size that it states")


@cache
def _lookup(sparse: bool) -> NDArray[np.int16]:
    """Return (bits, symbol, repeats) for each value of the next 12 bits, of which the first is the lowest."""
    entries = np.zeros((1 << _LONGEST, 3), np.int16)
    for prefix, extra, first, repeats in _SPARSE_CODE if sparse else _NORMAL_CODE:
        for number in range(1 << extra):
            code = prefix + format(number, f"0{extra}b")[:extra]
            entries[int(code[::-1], 2) :: 1 << len(code)] = len(code), first + number, repeats
    return entries


@cache
def _compiled() -> Any:
    import numba

    return numba.njit(_decode, boundscheck=True)


def _decode(out: Any, data: Any, table: Any, lookup: Any) -> int:
    """Fill `out`, and return how many bytes the data holds, or -1 if it has no end."""
    position, code_bits, next_gap, count = 1, 0, 33, 0  # one bit is skipped at the start, and after every 42
    while position < 8 * len(data):
        window = 0
        for index in range(position >> 3, min((position >> 3) + 3, len(data))):
            window |= int(data[index]) << 8 * (index - (position >> 3))
        entry = lookup[(window >> (position & 7)) & ((1 << _LONGEST) - 1)]
        length, symbol, repeats = entry[0], entry[1], entry[2]
        if symbol == _END or count + repeats > len(out):
            return int(count + repeats)
        for _ in range(repeats):
            out[count] = symbol - _LITERAL if symbol >= _LITERAL else table[symbol]
            count += 1
        position, code_bits = position + length, code_bits + length
        if code_bits >= next_gap:
            position, next_gap = position + 1, next_gap + 42
    return -1
