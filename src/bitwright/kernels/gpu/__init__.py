"""The Triton back end. With `TRITON_INTERPRET=1` it also runs CPU tensors, slowly."""

from .affine import affine_into, grid_into
from .epilogue import epilogue_into, lookup_into
from .gradients import gate_gradient, partial_sums
from .packing import pack_into, unpack_into
from .pooling import max_pool_into, spread_gradient_into
from .rounding import decode_into, encode_into, observe, round_into, window
from .scales import scales_into
from .weights import round_on_grids_into, round_weights_into, unfold_into

__all__ = [
    "affine_into",
    "decode_into",
    "encode_into",
    "epilogue_into",
    "gate_gradient",
    "grid_into",
    "lookup_into",
    "max_pool_into",
    "observe",
    "pack_into",
    "partial_sums",
    "round_into",
    "round_on_grids_into",
    "round_weights_into",
    "scales_into",
    "spread_gradient_into",
    "unfold_into",
    "unpack_into",
    "window",
]
