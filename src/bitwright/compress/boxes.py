"""The pack hook. It only boxes a tensor, since it is not told who saves it."""

import weakref

import torch
from torch import Tensor, nn

from ..errors import PlanError
from ..store import Packer, Saved
from ..torch_internals import saver_is_compiled, view_base

LEAST_ELEMENTS = 4096  # statistics, losses and the like stay as they are


class Boxes(Packer):
    """A saved tensor keeps its pack hook alive, so this holds nothing else."""

    def __init__(self) -> None:
        self.unclaimed: weakref.WeakKeyDictionary[Saved, None] = weakref.WeakKeyDictionary()

    def __call__(self, x: Tensor) -> Saved:
        saved = Saved(x)
        if saver_is_compiled():
            raise PlanError(
                "compress_activations cannot see into a graph of torch.compile's, and would only raise its memory. "
                "Run the compiled part outside the `with` block, or do not compile it."
            )
        plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested and not x.is_meta
        if plain and x.numel() >= LEAST_ELEMENTS and not isinstance(view_base(x), nn.Parameter):
            self.unclaimed[saved] = None
        return saved
