"""What compression knows about each op. Eager and compiled code both read this table.

An op has three names: a function's, ATen's and an autograd node's. They differ in case, underscores and a suffix.
"""

from functools import cache
from typing import Any

from ..graph.ops import ATEN_COPIES


class Trait:
    """Bits of a plain number, since an enum's operators are too slow for each torch call."""

    MOVES = 1 << 0  # only moves or casts values
    WEIGHTED = 1 << 1  # a convolution, a matrix product or attention, where a chain ends
    POINTWISE = 1 << 2
    LINEAR = 1 << 3  # pointwise, and linear in each operand
    DIVIDES = 1 << 4  # pointwise, and linear in the first operand alone
    SMOOTH = 1 << 5  # an activation whose derivative has codes of its own
    KINKED = 1 << 6  # an activation whose derivative is a mask
    ROW_NORM = 1 << 7
    BATCH_NORM = 1 << 8
    STATISTIC = 1 << 9  # reduces a row, and has a backward that is linear in the row
    REDUCES = 1 << 10  # a sum or a mean
    GATED_UNIT = 1 << 11  # one half of a row gates the other
    COPIES = 1 << 12  # may lay its input out anew, or repeat it
    CASTS = 1 << 13
    DROPOUT = 1 << 14
    SOFTMAX = 1 << 15
    UNBOUNDED = 1 << 16  # may give values such as -inf, which would set the step for a whole group of codes
    MULTIPLIES = 1 << 17
    PERIODIC = 1 << 18  # its derivative changes as fast far from 0, where an input's codes are coarse
    ON_WEIGHTS = 1 << 19  # parametrizations compute weights with it

    LAYER = WEIGHTED | SMOOTH | KINKED | ROW_NORM | BATCH_NORM


def _in_all_ranks(*names: str) -> str:
    return " ".join(f"{name}{axes}d" for name in names for axes in (1, 2, 3))


MIN_WIDENING = 2  # outputs for each input, for a Linear to count as a projection to classes
# The operands' positions in each matrix product.
PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}
ATTENTION_CALLS = ("scaled_dot_product_attention", "multi_head_attention_forward")
SHAPE_ONLY_OPS = (
    *(f"{kind}_pool{axes}d" for kind in ("avg", "adaptive_avg", "adaptive_max") for axes in (2, 3)),
    *_in_all_ranks("reflection_pad", "replication_pad").split(),
    *("gather", "nll_loss", "nll_loss2d"),
)

_NAMES = {
    Trait.MOVES: " ".join([*ATEN_COPIES, "getitem"]),
    Trait.WEIGHTED: " ".join(
        [
            *PRODUCTS,
            *ATTENTION_CALLS,
            _in_all_ranks("conv", "conv_transpose"),
            "convolution chunked_convolution linear matmul rmatmul einsum",
        ]
    ),
    Trait.POINTWISE: (
        "tanh sigmoid expit erf erfc ndtr exp exp2 expm1 pow rpow square sqrt rsqrt reciprocal rdiv rtruediv abs sign "
        "softplus softsign logsigmoid elu selu celu atan asinh sinh cosh clamp clip clamp_min clamp_max "
        "maximum minimum gt ge lt le prelu"
    ),
    Trait.POINTWISE | Trait.UNBOUNDED: "log log1p log2 log10 where masked_fill",
    Trait.POINTWISE | Trait.LINEAR: "add radd sub rsub subtract mul rmul multiply neg negative addcmul lerp fma",
    Trait.POINTWISE | Trait.DIVIDES: "div divide true_divide truediv",
    Trait.POINTWISE | Trait.SMOOTH: "gelu silu mish hardswish",
    Trait.POINTWISE | Trait.KINKED: "relu relu6 leaky_relu hardtanh hardsigmoid threshold",
    Trait.ROW_NORM: (
        "layer_norm native_layer_norm group_norm native_group_norm rms_norm fused_rms_norm normalize instance_norm"
    ),
    Trait.BATCH_NORM: (
        "batch_norm native_batch_norm cudnn_batch_norm miopen_batch_norm native_batch_norm_legit_functional"
    ),
    Trait.STATISTIC: "var std var_mean std_mean norm vector_norm linalg_vector_norm linalg_norm",
    Trait.POINTWISE | Trait.PERIODIC: "sin cos",
    Trait.MULTIPLIES: "mul rmul multiply",
    Trait.ON_WEIGHTS: "cat mv dot vdot sqrt rsqrt weight_norm_interface straight_through",
    Trait.REDUCES: "sum mean",
    Trait.GATED_UNIT: "glu",
    Trait.COPIES: "reshape flatten contiguous clone repeat repeat_interleave",
    Trait.CASTS: "to type type_as float half bfloat16",
    Trait.DROPOUT: "dropout native_dropout",
    Trait.SOFTMAX: "softmax safe_softmax",
    Trait.UNBOUNDED: "log_softmax index_put copy_slices fill",
}


def _key(name: str) -> str:
    return name.replace("_", "").lower().removeprefix("special")


def _table() -> dict[str, int]:
    table: dict[str, int] = {}
    for traits, names in _NAMES.items():
        for key in map(_key, names.split()):
            table[key] = table.get(key, 0) | traits
    return table


_TRAITS = _table()


@cache
def traits_of(name: str) -> int:
    """Return the traits of the op with this name, in any of its spellings. An unknown op has none."""
    return _TRAITS.get(_key(name), 0)


@cache
def has_trait(name: str, traits: int) -> bool:
    """Return whether the op has any of these traits."""
    return bool(traits_of(name) & traits)


class _ByNodeType(dict[type, tuple[str, int]]):
    def __missing__(self, node_type: type) -> tuple[str, int]:
        name = node_type.__name__.partition("Backward")[0]
        return self.setdefault(node_type, (name, traits_of(name)))


_NODES = _ByNodeType()


def node_traits(node: Any) -> int:
    return _NODES[type(node)][1]


def op_name(node: Any) -> str:
    """Return an autograd node's op: "Addmm" for an AddmmBackward0."""
    return _NODES[type(node)][0]


def variant_name(name: str, approximate: str | None) -> str:
    """Return an activation's name in the tables of formulas, where GELU's two forms differ."""
    return "gelu_tanh" if approximate == "tanh" else name


def node_name(op: str) -> str:
    """Return the name of an ATen op's autograd node: "AvgPool2DBackward0" for avg_pool2d."""
    return op.title().replace("_", "") + "Backward0"
