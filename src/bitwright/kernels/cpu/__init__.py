"""The Numba back end."""

from .rounding import decode_into, encode_into, observe, round_into

__all__ = ["decode_into", "encode_into", "observe", "round_into"]
