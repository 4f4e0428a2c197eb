"""The Triton back end. With `TRITON_INTERPRET=1` it also runs CPU tensors, slowly."""

from .affine import affine_into, affine_qparams_into
from .epilogue import gate_gradient, lookup_into, observe, partial_sums
from .gfpq import gfpq_decode_into, gfpq_encode_into, gfpq_round_into, gfpq_z
from .packing import pack_into, unpack_into
from .paired_epilogue import epilogue_into, paired_epilogue_into
from .pointwise import fused_into
from .pooling import max_pool_into, spread_gradient_into
from .probing import probe
from .products import gated_input_gradient, weight_gradient
from .scales import channel_scales_into, row_scales_into
from .softmax import logsumexp_into, softmax_gradient_into
from .stem import stem, stem_gradient
from .sums import sum_parts
from .tape import record
from .weights import round_weights_into, unfold_into

__all__ = [
    "affine_into",
    "affine_qparams_into",
    "channel_scales_into",
    "epilogue_into",
    "fused_into",
    "gate_gradient",
    "gated_input_gradient",
    "gfpq_decode_into",
    "gfpq_encode_into",
    "gfpq_round_into",
    "gfpq_z",
    "logsumexp_into",
    "lookup_into",
    "max_pool_into",
    "observe",
    "pack_into",
    "paired_epilogue_into",
    "partial_sums",
    "probe",
    "record",
    "round_weights_into",
    "row_scales_into",
    "softmax_gradient_into",
    "spread_gradient_into",
    "stem",
    "stem_gradient",
    "sum_parts",
    "unfold_into",
    "unpack_into",
    "weight_gradient",
]
