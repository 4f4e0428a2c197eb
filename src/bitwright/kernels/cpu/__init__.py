"""The Numba back end."""

from .affine import affine_into
from .epilogue import epilogue_into
from .gradients import gate_gradient
from .packing import pack_into, unpack_into
from .rounding import decode_into, encode_into, lookup_into, observe, round_into

__all__ = [
    "affine_into",
    "decode_into",
    "encode_into",
    "epilogue_into",
    "gate_gradient",
    "lookup_into",
    "observe",
    "pack_into",
    "round_into",
    "unpack_into",
]
