"""The Numba back end."""

from .affine import affine_into
from .epilogue import epilogue_into, gate_gradient, observe
from .gfpq import gfpq_decode_into, gfpq_encode_into, gfpq_round_into, lookup_into
from .packing import pack_into, unpack_into
from .pooling import max_pool_into, spread_gradient_into

__all__ = [
    "affine_into",
    "epilogue_into",
    "gate_gradient",
    "gfpq_decode_into",
    "gfpq_encode_into",
    "gfpq_round_into",
    "lookup_into",
    "max_pool_into",
    "observe",
    "pack_into",
    "spread_gradient_into",
    "unpack_into",
]
