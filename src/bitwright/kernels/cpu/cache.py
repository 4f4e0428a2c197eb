"""The disk cache of the Numba kernels. Whatever is wrong with it costs a compilation, and nothing else."""

import hashlib
import os
import pickle
import zlib
from contextlib import suppress
from functools import cache
from importlib.resources import files
from typing import Any

from numba.core import caching, serialize


def cached(kernel: Any) -> Any:
    """Act as `cache=True`, but leave the kernel uncached if no folder can be written."""
    with suppress(RuntimeError, OSError, ValueError):
        kernel._cache = _Cache(kernel.py_func)
    return kernel


@cache
def _source_digest() -> str:
    """Numba checks only the file that defines a kernel, though helpers and constants of others are compiled in."""
    digest = hashlib.sha256()
    for folder in (kernels := files("bitwright.kernels"), kernels / "cpu"):
        for file in sorted(folder.iterdir(), key=lambda each: each.name):
            if file.name.endswith((".py", ".pyc")) and file.is_file():
                digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


class _Entries(caching.CompileResultCacheImpl):  # type: ignore[misc]
    if os.path.expanduser("~") == "~" and "XDG_CACHE_HOME" not in os.environ:  # noqa: PTH111
        # With no home, the others would make a folder called "~" in the working one.
        _locator_classes = caching.CacheImpl._locator_classes[:2]

    def get_filename_base(self, fullname: str, abiflags: str) -> str:
        return super().get_filename_base(f"{fullname}-{_source_digest()}", abiflags)

    def reduce(self, compiled: Any) -> bytes:
        return zlib.compress(serialize.dumps(super().reduce(compiled)), 1)  # for the checksum: this is machine code

    def rebuild(self, context: Any, data: bytes) -> Any:
        return super().rebuild(context, pickle.loads(zlib.decompress(data)))


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    _impl_class = _Entries

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # a damaged pickle can raise anything
            with suppress(OSError):
                self.flush()  # so that a sound entry can be saved
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(signature, compiled)
