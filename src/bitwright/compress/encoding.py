"""Give a tensor codes or a place on the host, once for all its readers.

A form is returned with the bytes that it added, which are 0 if an earlier reader's serves.
"""

import math

from torch import Tensor

from ..kernels.bundles import UNSCALED
from ..kernels.packing import Scheme
from ..kernels.strides import dense, flattened
from ..saved_tensors import Saved
from .allocation import Layer
from .block import BlockState
from .codecs import Codes, Exact, boolean_scheme
from .scaling import Standardizer
from .sharing import TensorInfo


def shared_codes(
    block: BlockState,
    op: str,
    x: Tensor,
    info: TensorInfo,
    standardize: Standardizer | None,
    min_bits: int,
    floor: int | None,
    role: str,
    layer: Layer | None = None,
) -> tuple[Codes, int]:
    """Return x's codes for this `role`. The other arguments are those of `SavedContext.encode`."""
    bits, form = max(block.bits or 0, min_bits), info.form(role)
    if form is not None and form.bits >= bits:
        return form, 0
    x, scheme = x if info.is_dense else dense(x), Scheme(math.ceil(bits), block.seeds.getrandbits(31))
    scales = UNSCALED if standardize is None else standardize(x)
    if block.allocator is None or floor is None:
        form = Codes(x, scheme, block.keep, scales)
    else:
        form = block.allocator.encode(op, x, scheme, scales, block.keep, bits, floor, layer)
    form.zeros, form.bits = info.form("zeros"), bits
    return info.keep(role, form), form.layout.nbytes


def keep_dropout_mask(block: BlockState, saved: Saved) -> None:
    """Keep one bit for each element of a GPU's dropout mask, which is dense and has no other reader."""
    x = saved.restore()
    saved.replace(form := Codes(x, boolean_scheme(x.device), block.keep), x.stride())
    block.counter.add("NativeDropout", "mask", 1, x.nbytes, form.layout.nbytes)


def kind_of(codes: Codes) -> str:
    """Return what the summary calls these codes."""
    return f"{codes.scheme.bits} bits" if codes.coded is None else "adaptive"


def can_offload(block: BlockState, x: Tensor, info: TensorInfo) -> bool:
    return block.offloads and x.is_cuda and info.is_dense


def offloaded(block: BlockState, x: Tensor, info: TensorInfo) -> tuple[Exact, int]:
    if (form := info.form("exact")) is not None:
        return form, 0
    return info.keep("exact", Exact(block.keep(flattened(x)))), x.nbytes


def held_bytes(x: Tensor) -> int:
    """Return the memory that x takes. It may be expanded."""
    return min(x.nbytes, x.untyped_storage().nbytes())
