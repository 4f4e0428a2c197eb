"""Record the launches that some code makes, and make them again on other tensors without that code."""

import math
from collections.abc import Callable, Sequence

from torch import Tensor

from ...torch_internals import current_device, current_stream
from .launch import Heard, listener

Tensors = Sequence[Tensor | None]


class Recording:
    """Launches whose addresses all lie in a few dense tensors. A launch's first varying size must be a seed."""

    def __init__(self, launches: list[Heard], tensors: Tensors) -> None:
        spans = [range(0) if x is None else range(x.data_ptr(), x.data_ptr() + x.nbytes) for x in tensors]
        spans.append(range(1))  # for None

        def place(address: int) -> tuple[int, int]:
            return next((index, address - span.start) for index, span in enumerate(spans) if address in span)

        self._device = launches[0][0].device
        self._steps = [
            (launch.direct, launch.programs, list(map(place, addresses)), bool(varying), varying[1:] + launch.numbers)
            for launch, addresses, varying in launches
        ]

    def repeat(self, tensors: Tensors, seed: int) -> bool:
        """Launch on tensors of the recorded sizes and types. Return False, with nothing done, if they need Triton."""
        starts = [0 if x is None else x.data_ptr() for x in (*tensors, None)]
        if math.gcd(*starts) & 15 or self._device != current_device():
            return False
        stream = current_stream(self._device)
        for (run, handles), programs, places, is_seeded, numbers in self._steps:
            arguments = [starts[index] + offset for index, offset in places]
            if is_seeded:
                arguments.append(seed)
            run(programs, 1, 1, stream, *handles, *arguments, *numbers)
        return True


def record(work: Callable[[], None], tensors: Tensors) -> Recording | None:
    """Do the work, which must be launches alone. Return them, unless one cannot go straight to its kernel."""
    listener.launches = launches = list[Heard]()
    try:
        work()
    finally:
        listener.launches = None
    is_direct = launches and all(launch.direct is not None for launch, _, _ in launches)
    return Recording(launches, tensors) if is_direct else None
