"""The pack hook. It only boxes a tensor, since it is not told who saves it."""

from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..errors import PlanError
from ..store import Packer, Saved
from ..torch_internals import never_compiled, saver_is_compiled, view_base
from ..torch_internals.aot import Partition, RewritingHook
from .compiled import Settings, rewrite
from .lineage import is_parameter
from .policy import LEAST_ELEMENTS
from .running import running


@never_compiled
def _box(x: Tensor) -> Saved:
    saved = Saved(x)
    plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested and not x.is_meta
    if not plain or x.numel() < LEAST_ELEMENTS or not running.blocks or is_parameter(view_base(x)):
        return saved
    if saver_is_compiled():
        raise PlanError(
            "compress_activations cannot see into this compiled graph, and would only raise its memory. "
            "Compile it with torch.compile and without compiled autograd, or run it outside the `with` block."
        )
    running.blocks[-1].unclaimed[saved] = None
    return saved


class Boxes(RewritingHook, Packer):
    """A saved tensor keeps its pack hook alive, so this holds only settings."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(_box)
        self.settings, self.unpack = settings, RewritingHook(never_compiled(Saved.restore))

    def rewrite(self, partition: Partition) -> None:
        rewrite(self.settings, partition)

    def installed(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self, self.unpack)


@cache
def boxes_for(settings: Settings) -> Boxes:
    """A compiled graph is only used again under the very same hooks."""
    return Boxes(settings)
