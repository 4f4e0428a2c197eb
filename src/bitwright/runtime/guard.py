"""Catch reads of tensors that folding or fusion has left without their usual values.

The plan comes from an eval forward. A tensor that had one reader there can have a second one in training.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..errors import PlanError
from ..graph.trace import tensors_in
from ..plan.plan import Site


class Guard:
    """The tensors of one forward that nothing unplanned may read."""

    def __init__(self, compiling: bool) -> None:
        # Eager tensors are held weakly, by id. Traced ones have no memory to free, and are their own keys.
        self.compiling = compiling
        self.entries: dict[Any, tuple[Any, Site]] = {}

    def forbid(self, x: Tensor, producer: Site) -> None:
        if self.compiling:
            self.entries[x] = (None, producer)
        else:
            self.entries[id(x)] = (weakref.ref(x), producer)

    def allow(self, x: Tensor) -> None:
        self.entries.pop(x if self.compiling else id(x), None)

    def check(self, arguments: Iterable[Any]) -> None:
        for each in arguments:
            if type(each) in (list, tuple):
                self.check(each)
            elif self.compiling:
                if isinstance(each, Tensor) and each in self.entries:
                    raise _error(self.entries[each][1])
            elif id(each) in self.entries and self.entries[id(each)][0]() is each:
                raise _error(self.entries[id(each)][1])

    def check_survivors(self, result: Any) -> None:
        """Raise if a forbidden tensor outlives the forward: the model has returned or stored it."""
        if self.compiling:
            self.check(tensors_in(result))
        elif any(reference() is not None for reference, _ in self.entries.values()):
            gc.collect()
            self.check([reference() for reference, _ in self.entries.values()])


def _error(site: Site) -> PlanError:
    return PlanError(
        f"The result of {site.label} had one reader on the example inputs in eval mode, so it was merged into the next "
        "op. This forward uses it elsewhere too. Make the eval forward use or return it as well, or keep the module in "
        f"float with overrides={{{site.module!r}: None}}."
    )
