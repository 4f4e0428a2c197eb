"""The cache of the Numba kernels: where it cannot be kept or read, and after an upgrade."""

import errno
import importlib
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numba
import pytest
from numba.core.caching import FunctionCache, IndexDataCacheFile

import bitwright
from bitwright.kernels.cpu import cache
from bitwright.kernels.cpu.common import serial

PACKAGE = Path(bitwright.__file__).parent
KERNEL = "def kernel(x):\n    return x + STEP\n"


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Compiles one kernel as each new process would. Its constant comes from outside its file."""
    (file := tmp_path / "kernel_file.py").write_text(KERNEL)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")

    def compile_with(step):
        names = {"__name__": __name__ if __name__ in sys.modules else "builtins", "STEP": step}
        exec(compile(KERNEL, file, "exec"), names)
        kernel = serial(names["kernel"])
        assert kernel(1) == 1 + step
        return "loaded" if kernel.stats.cache_hits else "compiled"

    return compile_with


@pytest.mark.parametrize("changed", ["cpu/common.py", "cpu/gfpq.py", "gfpq.py", "packing.py"])
def test_a_change_to_any_helper_or_constant_gives_a_new_cache(changed, compiled, tmp_path, monkeypatch):
    copy = shutil.copytree(PACKAGE / "kernels", tmp_path / "kernels", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(cache, "files", lambda package: copy)
    monkeypatch.setattr(cache, "_source_digest", cache._source_digest.__wrapped__)
    assert [compiled(1), compiled(1)] == ["compiled", "loaded"]
    file, before = copy / changed, (copy / changed).stat()
    file.write_bytes(file.read_bytes().replace(b"1", b"2", 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert compiled(2) == "compiled"


def flipped(data):
    return data[: len(data) // 2] + bytes(8) + data[len(data) // 2 + 8 :]


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [("nbi", lambda data: b""), ("nbi", lambda data: data[:-20]), ("nbc", lambda data: data[:99]), ("nbc", flipped)],
    ids=["empty index", "cut index", "cut code", "changed code"],
)
def test_a_damaged_cache_file_is_replaced(suffix, damage, compiled, tmp_path):
    compiled(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [compiled(1), compiled(1)] == ["compiled", "loaded"]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_a_cache_folder_that_takes_no_file_leaves_kernels_uncached(code, compiled, monkeypatch):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", refuse)
    assert [compiled(1), compiled(1)] == ["compiled", "compiled"]


def test_with_no_writable_folder_kernels_run_uncached(compiled, tmp_path, monkeypatch):
    (tmp_path / "__pycache__").touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path / "__pycache__"))
    assert [compiled(1), compiled(1)] == ["compiled", "compiled"]


def test_the_users_own_kernels_keep_numbas_cache():
    importlib.import_module("bitwright.kernels.cpu")
    own = numba.njit(cache=True)(flipped)._cache
    assert (type(own), cache._source_digest() in own._impl.filename_base) == (FunctionCache, False)


HOMELESS = """
import pwd, warnings
def unknown(uid): raise KeyError(uid)
pwd.getpwuid = unknown
import torch, bitwright as bw
from bitwright.kernels.backends import backend_name
from bitwright.kernels.cpu.common import zeroed_words
warnings.simplefilter("error", bw.BitwrightWarning)
print(".zip" in bw.__file__, backend_name("cpu"), zeroed_words(2))
"""


def test_an_install_in_a_zip_with_no_home_works_and_writes_nothing(tmp_path):
    with zipfile.ZipFile(archive := tmp_path / "library.zip", "w") as file:
        for source in PACKAGE.rglob("*.py"):
            file.write(source, source.relative_to(PACKAGE.parent))
    absent = ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")
    environment = {name: each for name, each in os.environ.items() if name not in absent} | {"PYTHONPATH": str(archive)}
    done = subprocess.run(
        [sys.executable, "-c", HOMELESS], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.stdout, list(tmp_path.iterdir())) == ("True numba [0 0]\n", [archive]), done.stderr
