"""Catch reads of tensors that folding or fusion has left without their usual values.

The plan comes from an eval forward. A tensor that had one reader there can have a second one in training, and a
view that nothing wrote into there can be written into.
"""

import gc
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..errors import PlanError
from ..graph.inputs import tensors_in
from ..plan.plan import Site
from ..torch_internals import version


class Guard:
    """The tensors of one forward that nothing unplanned may read."""

    def __init__(self, compiling: bool) -> None:
        # Eager tensors are held weakly, by id. Traced ones have no memory to free, and are their own keys.
        self.compiling = compiling
        self.entries: dict[Any, tuple[Any, Site]] = {}
        # By id: the tensor, the version counter of what should be its memory, that count, and the site between them.
        self.copies: dict[int, tuple[Any, Tensor, int, Site]] = {}

    def link(self, x: Tensor, views: list[Tensor], site: Site) -> None:
        """Note that these should be views of x, and are views of a rounded copy, so that neither sees a write."""
        if self.compiling or x.is_inference() or views[0].is_inference():
            return
        for other, readers in ((views[0], [x]), (x, views)):
            counter = other.detach()
            counter.data = counter.new_empty(0)  # it keeps the count, and not the memory
            self.copies.update({id(each): (weakref.ref(each), counter, version(counter), site) for each in readers})

    def forbid(self, x: Tensor, producer: Site) -> None:
        if self.compiling:
            self.entries[x] = (None, producer)
        else:
            self.entries[id(x)] = (weakref.ref(x), producer)

    def allow(self, x: Tensor) -> None:
        self.entries.pop(x if self.compiling else id(x), None)

    def check(self, arguments: Iterable[Any], takes_view: bool = False) -> None:
        for each in arguments:
            if self.copies and not takes_view and id(each) in self.copies:
                reference, counter, count, site = self.copies[id(each)]
                if reference() is each and version(counter) != count:
                    raise _lost_write(site)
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
            return
        if self.copies:
            self.check([x for x in tensors_in(result) if id(x) not in self.entries])
        if any(reference() is not None for reference, _ in self.entries.values()):
            gc.collect()
            self.check([reference() for reference, _ in self.entries.values()])


def _lost_write(site: Site) -> PlanError:
    return PlanError(
        f"This forward writes through the view that {site.label} makes, which the eval forward on the example did "
        "not, so the write would be lost. Write out of place, or keep the module in float with "
        f"overrides={{{site.module!r}: None}}."
    )


def _error(site: Site) -> PlanError:
    return PlanError(
        f"The result of {site.label} had one reader on the example inputs in eval mode, so it was merged into the next "
        "op. This forward uses it elsewhere too. Make the eval forward use or return it as well, or keep the module in "
        f"float with overrides={{{site.module!r}: None}}."
    )
