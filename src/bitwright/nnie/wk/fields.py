"""What both kinds of build share: bounded reading, the header, and the multiplier."""

import math
import struct
from typing import Any, NamedTuple

from .contents import Z_STEPS

CHIP_HEADER, SIMULATOR_HEADER, OLD_HEADER = 192, 64, 48  # the last is of simulator builds from before June 2018
MAX_LAYERS = 1 << 16  # an id has 16 bits
_MIN_MULTIPLIER = 512  # under this, its own rounding is a large part of a step of z


class CutShortError(ValueError):
    """The file ends before something that it points to."""


class Header(NamedTuple):
    length: int
    nnie: str
    mapper: str
    segments: int
    base: int  # most offsets count from here


def part(data: bytes, start: int, size: int) -> bytes:
    if start + size > len(data):
        raise CutShortError
    return data[start : start + size]


def numbers(data: bytes, offset: int, layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", part(data, offset, struct.calcsize(f"<{layout}")))


def name_at(data: bytes, offset: int) -> str:
    return part(data, offset, 32).partition(b"\0")[0].decode("ascii", "backslashreplace")


def read_header(data: bytes) -> Header | None:
    """Return None for a file of another kind."""
    length = int.from_bytes(data[8:12], "little")
    if length == OLD_HEADER and data[0x10:0x1A].isdigit():
        segments, base = numbers(data, 0x21, "B2xI")
        return Header(length, "unknown", "unknown", segments, base)
    if length not in (CHIP_HEADER, SIMULATOR_HEADER) or data[0x10:0x12] != b"\1\1":
        return None
    major, minor, *mapper, build, segments, base = numbers(data, 0x12, "2B4x5B20xB2xI")
    return Header(length, f"{major}.{minor}", f"{'.'.join(map(str, mapper))}_B{build:03}", segments, base)


def exponent_of(flags: int) -> int:
    """Return the power of two that a layer's multipliers are scaled by."""
    return 42 if flags & 1 else 31


def z_from_multiplier(multiplier: int, exponent: int, input_z: int) -> int | None:
    """The file keeps only the product of the weights' and the input's smallest levels."""
    return round(Z_STEPS * (math.log2(multiplier) - exponent)) - input_z if multiplier >= _MIN_MULTIPLIER else None
