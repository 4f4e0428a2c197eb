"""Catches reads of tensors that folding or fusion has left without their usual values.

The plan comes from an eval forward. A tensor that had one reader there can have a second one in training.
"""

import gc
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from ..capture.record import tensors_in
from ..errors import PlanError
from .notes import Notes
from .plan import Site


class Guard(Notes[Site]):
    """Holds, for each such tensor, the site that made it."""

    def check(self, arguments: Iterable[Any]) -> None:
        for each in arguments:
            if isinstance(each, Tensor):
                if (site := self.get(each)) is not None:
                    raise _error(site)
            elif isinstance(each, list | tuple):
                self.check(each)

    def check_survivors(self, result: Any) -> None:
        """After the forward, one that is still alive was returned or stored."""
        if self.traced:
            self.check(tensors_in(result))
        elif self.entries:
            gc.collect()
            for _, site in list(self.entries.values()):
                raise _error(site)


def _error(site: Site) -> PlanError:
    return PlanError(
        f"The result of {site.label} had one reader on the example inputs in eval mode, so it was merged into the next "
        "op. This forward uses it elsewhere too. Make the eval forward use or return it as well, or keep the module in "
        f"float with overrides={{{site.module!r}: None}}."
    )
