"""Build and launch Triton kernels.

The launcher runs little Python, since a training step is often limited by the host and not by the GPU.
"""

import inspect
import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from tempfile import TemporaryDirectory
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...torch_internals import current_device, current_stream, triton_launcher
from ..choice import BuildError

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# For functions that turn shapes and types into a Launch. Bounded, since image sizes may never stop changing.
launch_cache = lru_cache(maxsize=4096)
Options = dict[str, Any]
_moving_cache = threading.Lock()


class Kernel:
    """A Triton kernel whose parameters are pointers, then `tl.int64` sizes and floats, then `tl.constexpr` options."""

    def __init__(self, source: Callable[..., None]) -> None:
        self.source = source
        self.functions = [self._jit()]  # the last is in use. The others are kept, or Triton would unload their code

    def launch(self, device: int, programs: int, arguments: tuple[Any, ...], options: Options) -> Any:
        """Launch it Triton's way, and return the compiled variant."""
        try:
            return self.functions[-1][(programs,)](*arguments, **options)
        except Exception:
            if INTERPRETED:
                raise
        self.build(device, arguments, options)
        return self.functions[-1][(programs,)](*arguments, **options)  # an error now is the launch's own

    def build(self, device: int, arguments: tuple[Any, ...], options: Options) -> None:
        """Compile and load a variant, or raise a `BuildError`.

        Further tries do without Triton's cache folder, which may be read-only, full or damaged.
        """
        if _loads(self.functions[-1], arguments, options):
            return
        try:
            with _moving_cache, triton.knobs.cache.scope():
                triton.knobs.cache.dir = _spare_cache().name
                if not _loads(self.functions[-1], arguments, options):
                    _load(fresh := self._jit(), arguments, options)  # the present one may hold a damaged binary
                    self.functions.append(fresh)
        except Exception as error:
            raise BuildError(device) from error

    def _jit(self) -> Any:
        parameters = inspect.signature(self.source).parameters.values()
        sizes = [each.name for each in parameters if each.annotation is tl.int64]
        return triton.jit(self.source, do_not_specialize=sizes)  # so that a new size compiles nothing


def _load(function: Any, arguments: tuple[Any, ...], options: Options) -> None:
    function.warmup(*arguments, grid=(1,), **options)[1, 1, 1]  # a grid makes Triton load it, but not run it


def _loads(function: Any, arguments: tuple[Any, ...], options: Options) -> bool:
    with suppress(Exception):
        _load(function, arguments, options)
        return True
    return False


@cache
def _spare_cache() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="bitwright-triton-", ignore_cleanup_errors=True)


Heard = tuple["Launch", list[int], tuple[int, ...]]  # a launch, its addresses and its varying sizes


class _Listener(threading.local):
    launches: list[Heard] | None = None  # while this thread's are recorded


listener = _Listener()


class Launch:
    """A kernel with everything fixed but its tensors' addresses. Their device and types must not change either.

    Triton works out on every call which compiled variant the arguments need. This does so once.
    """

    def __init__(self, kernel: Kernel, programs: int, *numbers: Any, warps: int = 4, stages: int = 3) -> None:
        self.kernel, self.programs, self.numbers = kernel, programs, numbers
        # Without fusion, products round as they do in torch.
        self.options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": False}
        self.device = -1
        self.direct: Any = None

    def __call__(self, first: Tensor, *rest: Tensor | None, varying: tuple[int, ...] = ()) -> None:
        """Launch the kernel. `varying` holds its first sizes, if those change from call to call."""
        pointers = [first.data_ptr(), *[0 if x is None else x.data_ptr() for x in rest]]
        if listener.launches is not None:
            listener.launches.append((self, pointers, varying))
        aligned = not math.gcd(*pointers) & 15
        if aligned and self.direct is not None and self.device == current_device():
            run, handles = self.direct
            run(self.programs, 1, 1, current_stream(self.device), *handles, *pointers, *varying, *self.numbers)
            return
        self.device = first.get_device()
        with torch.cuda.device(self.device):
            compiled = self.kernel.launch(
                self.device, self.programs, (first, *rest, *varying, *self.numbers), self.options
            )
            if aligned and self.direct is None and not INTERPRETED:
                self.direct = triton_launcher(compiled, (*pointers, *varying, *self.numbers))
