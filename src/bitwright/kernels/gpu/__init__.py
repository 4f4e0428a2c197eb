"""The Triton back end. With `TRITON_INTERPRET=1` it also runs CPU tensors, slowly."""

from .rounding import decode_into, encode_into, observe, round_into

__all__ = ["decode_into", "encode_into", "observe", "round_into"]
