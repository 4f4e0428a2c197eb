"""Write files so that a failure leaves nothing behind."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import ArgumentError


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder to write in. On success its entries replace those in `folder`: all of them, or none."""
    created = [each for each in (folder, *folder.parents) if not each.exists()]
    scratch = None
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".bitwright-", dir=folder))
        (scratch / "new").mkdir()
        yield scratch / "new"
        _swap_in(scratch / "new", folder, scratch / "old")
        created = []
    except OSError as error:
        raise ArgumentError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    finally:
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)
        for each in created:
            with suppress(OSError):
                each.rmdir()


def check_writable(folder: Path) -> None:
    """Raise what `staged` would, and leave nothing behind."""
    with suppress(_Undo), staged(folder):
        raise _Undo


class _Undo(Exception):
    pass


def _swap_in(new: Path, folder: Path, old: Path) -> None:
    old.mkdir()
    moves: list[tuple[Path, Path]] = []
    try:
        for entry in sorted(new.iterdir()):
            place = folder / entry.name
            for source, destination in [(place, old / entry.name), (entry, place)][not os.path.lexists(place) :]:
                source.rename(destination)
                moves.append((source, destination))
    except BaseException:
        for source, destination in reversed(moves):
            destination.rename(source)
        raise
