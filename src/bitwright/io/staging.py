"""Write files so that neither a failure nor a kill leaves a mix of old and new ones.

They are written in `new`, inside a locked scratch folder. Then all the old files move to `old`, `new` becomes `ready`,
and its files move into place. So after a kill, the scratch folder shows whether to undo the swap or to complete it.
"""

import errno
import os
import re
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock
from safetensors import SafetensorError

from ..errors import ArgumentError
from .ownership import Claim, files_in
from .signals import stops_held

_PREFIX = ".bitwright-"
_ENTRY_POINTS = (".prototxt", ".onnx", ".cfg")  # go first and come last, so that a torn export cannot be opened
current_claim = ContextVar[Claim | None]("current_claim", default=None)


@contextmanager
def claimed(claim: Claim) -> Iterator[None]:
    """Tidy up after killed runs, refuse if a user's file is in the way, and hold `staged` to the claim in the block."""
    with _explaining(claim.folder):
        for scratch in claim.folder.glob(f"{_PREFIX}*"):
            _tidy(scratch)
        claim.replaced(claim.names)
    token = current_claim.set(claim)
    try:
        yield
    finally:
        current_claim.reset(token)


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to write in. On success its files replace those in `folder`: all of them, or none.

    Whoever takes `folder` from a user calls this inside `claimed`, which says what may be replaced.
    """
    with _scratch_in(folder) as scratch:
        yield scratch / "new"
        if (claim := _claim_on(folder)) is not None:
            claim.seal(scratch / "new")
        names = files_in(scratch / "new")
        old = claim.replaced(names) if claim else {name for name in names if (folder / name).is_file()}
        with stops_held():
            _swap(scratch, names, old)
            _settle(scratch)
        _remove_released_leftovers(folder, names)


@contextmanager
def rehearsed(folder: Path) -> Iterator[Path]:
    """Do as `staged`, and raise what it would, but leave nothing behind."""
    with _scratch_in(folder) as scratch:
        yield scratch / "new"
        if (claim := _claim_on(folder)) is not None:
            claim.replaced(files_in(scratch / "new"))


def check_writable(folder: Path) -> None:
    with rehearsed(folder):
        pass


def _claim_on(folder: Path) -> Claim | None:
    claim = current_claim.get()
    return claim if claim is not None and claim.folder == folder else None


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        # safetensors has the system's error only as text.
        found = re.search(r"os error (\d+)", str(error))
        code = int(found[1]) if found else getattr(error, "errno", None)
        cure = "Free some space, or choose" if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Choose"
        shown = next((each.parent for each in reversed(folder.parents) if _is_scratch(each)), folder)
        cause = os.strerror(code) if code else error
        raise ArgumentError(f"Cannot write to {shown}: {cause}. {cure} another folder.") from error


def _scratch_name(token: str) -> str:
    """The name ends in its own checksum, which tells it from a user's folder even while it is empty."""
    return f"{_PREFIX}{token}{zlib.crc32(os.fsencode(_PREFIX + token)):08x}"


def _is_scratch(path: Path) -> bool:
    return path.name == _scratch_name(path.name[len(_PREFIX) : -8])


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    scratch = folder / _scratch_name(secrets.token_hex(4))
    with _explaining(folder), ExitStack() as cleanup:
        for each in (*reversed(folder.parents), folder):
            if not each.exists():
                cleanup.callback(_remove_if_empty, each)
        cleanup.callback(_remove_lock, scratch)
        scratch.mkdir(parents=True)
        _lock(scratch, cleanup, seconds=1)  # where that cannot be done, no other run can take the folder either
        cleanup.callback(_settle, scratch)
        (scratch / "new").mkdir(parents=True)
        yield scratch


def _lock(scratch: Path, held: ExitStack, seconds: float) -> bool:
    """Lock the folder until `held` closes or the process dies. Some network file systems have no locks."""
    with suppress(OSError, NotImplementedError):  # a timeout is an OSError
        held.enter_context(FileLock(scratch / "lock", timeout=seconds))
        return True
    return False


def _swap(scratch: Path, names: list[str], old: set[str]) -> None:
    folder, new, ready = scratch.parent, scratch / "new", scratch / "ready"
    if len(names) == 1 and old <= set(names) and "/" not in names[0]:
        (new / names[0]).replace(folder / names[0])  # one file need never be missing
        return
    moves = [(folder / name, scratch / "old" / name) for name in reversed(_in_order(old))]
    moves += [(new, ready), *((ready / name, folder / name) for name in _in_order(names))]
    for count, (source, destination) in enumerate(moves):
        try:
            _move(source, destination)
        except OSError:
            for source, destination in reversed(moves[:count]):
                _move(destination, source)
            raise


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: ([name.endswith(each) for each in reversed(_ENTRY_POINTS)], name))


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)
    _remove_if_empty(source.parent)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@stops_held()
def _settle(scratch: Path) -> None:
    """Undo or complete a swap that was cut short, and remove the scratch folder."""
    folder, source = scratch.parent, scratch / ("old" if (scratch / "new").exists() else "ready")
    names = _in_order(files_in(source))
    for name in names:
        if os.path.lexists(folder / name):
            raise ArgumentError(
                f"A run was killed while it replaced the files in {folder}, and {name} has been put there since. "
                f"Move that away, or delete {scratch}, which holds the rest."
            )
    for name in names:
        _move(source / name, folder / name)
    shutil.rmtree(scratch, ignore_errors=True)


def _tidy(scratch: Path) -> None:
    if _is_scratch(scratch) and not scratch.is_symlink():
        with ExitStack() as held:
            if not _lock(scratch, held, seconds=0):  # its run is alive, or is another user's
                return
            _settle(scratch)
        _remove_lock(scratch)


def _remove_lock(scratch: Path) -> None:
    """Finish what `_settle` began: Windows and NFS keep a file while it is open."""
    with suppress(OSError):
        (scratch / "lock").unlink(missing_ok=True)
        scratch.rmdir()


def _remove_released_leftovers(folder: Path, names: list[str]) -> None:
    """Remove the first release's scratch folders, which have no lock, if they hold only copies of these files."""
    for scratch in folder.glob(_PREFIX + "[a-z0-9_]" * 8):
        copies = {re.sub(r"^new/(\.bitwright-\w{8}/new/)?", "/", name) for name in files_in(scratch)}
        if os.path.isdir(scratch / "new") and copies <= {f"/{name}" for name in names}:  # noqa: PTH112 (never raises)
            shutil.rmtree(scratch, ignore_errors=True)
