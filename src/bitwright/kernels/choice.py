"""Choose each device's back end. One that cannot work gives way to plain torch, with one warning that says why."""

import importlib
import os
import sysconfig
import textwrap
import threading
import warnings
from pathlib import Path
from shutil import which

import torch
from torch.torch_version import TorchVersion

from ..errors import BitwrightError, BitwrightWarning
from ..torch_internals import breaks_graph

PACKAGES = {"numba": f"{__package__}.cpu", "triton": f"{__package__}.gpu"}
_OLDEST_TRITON = "3.6"
_OLDEST_GPU = (7, 0)  # for relaxed atomics. Triton is not tried on an older one, where LLVM may end the process
_GET_TRITON = "Install the Triton that came with this torch"

_chosen: dict[torch.device, str] = {}
_warned: set[str] = set()
_lock = threading.RLock()


class BuildError(BitwrightError, RuntimeError):
    """Triton could not compile or load a kernel, for the reason in `__cause__`. Nothing was launched."""

    def __init__(self, index: int) -> None:
        super().__init__(f"Triton cannot build a kernel for GPU {index}.")
        self.device = torch.device("cuda", index)


@breaks_graph
def choose(device: torch.device) -> str:
    """Return "reference", "numba" or "triton". The first call for a device tries its back end."""
    with _lock:
        if device not in _chosen:
            name = {"cpu": "numba", "cuda": "triton"}.get(device.type)
            fault = name and (_numba_fault() if name == "numba" else _triton_fault(device.index))
            _chosen[device] = name if name and not fault else "reference"
            if fault:
                _warn(device, fault)
        return _chosen[device]


def give_up(error: BuildError) -> None:
    """Leave Triton on a device where it failed after all. Its cache can hide a missing compiler from the probe."""
    with _lock:
        if _chosen.get(error.device) != "reference":
            _chosen[error.device] = "reference"
            _warn(error.device, _explained(error.__cause__))


def _warn(device: torch.device, fault: str) -> None:
    where = "CPU" if device.type == "cpu" else "GPU"
    message = f"The {where} kernels run in plain torch, with the same values but many times more slowly. {fault}"
    if message not in _warned:  # GPUs usually fail alike
        _warned.add(message)
        warnings.warn(message, BitwrightWarning, stacklevel=1)


def _numba_fault() -> str | None:
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            return "NUMBA_DISABLE_JIT switches Numba off. Unset it."
        importlib.import_module(PACKAGES["numba"])
    except Exception as error:  # a broken install raises more than ImportError
        return f"Numba cannot be loaded ({_last_line(error)}). Run: pip install --upgrade numba"
    return None


def _triton_fault(index: int) -> str | None:
    try:
        version = importlib.import_module("triton").__version__
        if TorchVersion(version) < _OLDEST_TRITON:
            return f"Triton {version} is older than {_OLDEST_TRITON}. {_GET_TRITON}."
        kernels = importlib.import_module(PACKAGES["triton"])
    except Exception as error:
        return f"Triton cannot be loaded ({_last_line(error)}). {_GET_TRITON}."
    try:
        if torch.version.hip is None and (found := torch.cuda.get_device_capability(index)) < _OLDEST_GPU:
            return f"A GPU has compute capability {found[0]}.{found[1]}, and Triton needs 7.0. Use a Volta or newer."
        kernels.probe(index)
    except Exception as error:
        return _explained(error.__cause__ if isinstance(error, BuildError) else error)
    return None


def _explained(error: BaseException | None) -> str:
    """Name the likely cause of a failed build. A compiler's failure tells only its exit status."""
    if isinstance(error, AssertionError) and "libcuda" in str(error):
        return "Triton cannot find libcuda.so.1. Run ldconfig, or set TRITON_LIBCUDA_PATH to its folder."
    if not any(map(which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler, and there is none. Install gcc, or set CC to a compiler's path."
    if not Path(sysconfig.get_config_var("INCLUDEPY") or "", "Python.h").exists():
        return "Triton needs Python.h, which is missing. Install Python's headers, such as the package python3-dev."
    if isinstance(error, OSError):
        return f"Triton cannot use its files ({_last_line(error)}). Point TRITON_CACHE_DIR at a folder with room."
    return f"Triton cannot build a kernel ({_last_line(error)}). {_GET_TRITON}, and check gcc and the driver."


def _last_line(error: BaseException | None) -> str:
    line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {textwrap.shorten(line, 200)}"
