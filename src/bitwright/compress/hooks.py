"""The pack hook. It is not told which node saves a tensor, so it only wraps it, and `mode` applies the node's rule."""

import weakref
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import PlanError
from ..saved_tensors import Packer, Saved
from ..torch_internals import never_compiled, saver, unintercepted, view_base
from ..torch_internals.aot import Partition, RewritingHook
from .block import BlockState, Pending, active
from .calls import is_large
from .codecs import SEGMENT_BITS
from .compiled import PassOptions, rewrite
from .context import SavedContext
from .scaling import by_token


@never_compiled
def _wrap(x: Tensor) -> Saved:
    """Wrap a saved tensor, and mark it as pending if it is a large activation."""
    if not is_large(x) or type(base := view_base(x)) is not Tensor or not active.blocks or _is_cast_parameter(base):
        return Saved(x)
    saved, block, who = Pending(x), active.blocks[-1], saver()
    if who == "compiled graph":
        raise PlanError(
            "compress_activations cannot see into this compiled graph, and would only raise its memory. "
            "Compile it with torch.compile and without compiled autograd, or run it outside the `with` block."
        )
    if who == "checkpoint":
        _keep_segment_input(block, saved, x.requires_grad)
    elif x.requires_grad or not block.values.is_exact(x):  # a position table is saved again by each layer
        saved.base = base
        block.pending.append(weakref.ref(saved))
    return saved


def _is_cast_parameter(x: Tensor) -> bool:
    node: Any = x.grad_fn
    is_cast = type(node).__name__ == "ToCopyBackward0"
    return is_cast and isinstance(getattr(node.next_functions[0][0], "variable", None), nn.Parameter)


def _keep_segment_input(block: BlockState, saved: Saved, is_activation: bool) -> None:
    """Decide at once, since the calls in a segment may apply no rule. Masks and position tables stay exact."""
    with unintercepted():
        ctx = SavedContext.without_node(block, "checkpoint", [saved])
        if block.encodes_segments and is_activation:
            ctx.encode("0", by_token, min_bits=SEGMENT_BITS, floor=None, role="segment")
        wanted = "its segment would then run again from a noisy input. Pass checkpoint_inputs=True to allow that"
        ctx.finish(wanted if is_activation else "a mask or table is among its segment's inputs")


class PackHook(RewritingHook, Packer):
    """The pack hook, which also rewrites compiled graphs. Saved tensors keep it alive, so it holds only settings."""

    def __init__(self, settings: PassOptions) -> None:
        super().__init__(_wrap)
        self.settings, self.unpack = settings, RewritingHook(never_compiled(Saved.restore))

    def rewrite(self, partition: Partition) -> None:
        rewrite(self.settings, partition)

    def installed(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self, self.unpack)


@cache
def pack_hook_for(settings: PassOptions) -> PackHook:
    """Return the one hook for these settings, since a compiled graph is reused only under the same hook objects."""
    return PackHook(settings)
