"""Record the launches that some code makes, and make them again on other tensors without that code."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ...torch_internals import current_device, current_stream
from .launch import Heard, listener

Tensors = Sequence[Tensor | None]
_STREAM, _SEED = -2, -1  # among the sources of a launch's arguments, after the tensors' addresses


class Tape:
    """Launches whose addresses all lie in a few dense, separate tensors. A launch's first varying size is a seed."""

    def __init__(self, launches: list[Heard], tensors: Tensors) -> None:
        spans = [range(0) if x is None else range(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]
        self._device = launches[0][0].device
        # For each launch: its arguments, and for each that changes its position, its source and an offset.
        self._steps: list[tuple[Callable[..., None], list[Any], list[tuple[int, int, int]]]] = []
        for launch, addresses, varying in launches:
            run, handles = launch.direct
            arguments, changes = [launch.programs, 1, 1, None, *handles], [(3, _STREAM, 0)]
            for position, address in enumerate(addresses, len(arguments)):
                if address:
                    source = next(index for index, span in enumerate(spans) if address in span)
                    changes.append((position, source, address - spans[source].start))
            arguments += addresses
            if varying:
                changes.append((len(arguments), _SEED, 0))
            self._steps.append((run, [*arguments, *varying, *launch.numbers], changes))

    def repeat(self, tensors: Tensors, seed: int) -> bool:
        """Launch on tensors of the recorded sizes and types. Return False, with nothing done, if they need Triton."""
        sources = [0 if x is None else x.data_ptr() for x in tensors]
        if math.gcd(*sources) & 15 or self._device != current_device():
            return False
        sources += current_stream(self._device), seed
        for run, recorded, changes in self._steps:
            arguments = recorded.copy()
            for position, source, offset in changes:
                arguments[position] = sources[source] + offset
            run(*arguments)
        return True


def record(work: Callable[[], None], tensors: Tensors) -> Tape | None:
    """Do the work, which must be launches alone. Return them, unless one cannot go straight to its kernel."""
    listener.launches = launches = list[Heard]()
    try:
        work()
    finally:
        listener.launches = None
    is_direct = launches and all(launch.direct is not None for launch, _, _ in launches)
    return Tape(launches, tensors) if is_direct else None
