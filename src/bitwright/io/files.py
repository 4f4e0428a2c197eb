"""Read input files up to a size limit, and write files so that a failure leaves nothing behind."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import charset_normalizer

from ..errors import ArgumentError

PathLike = str | os.PathLike[str]
MIB = 1 << 20


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Read a file. One that is too large is refused unread."""
    try:
        if not path.is_file():
            raise ArgumentError(f"{path} is {'not a file' if path.exists() else 'missing'}. Check the path.")
        if (size := path.stat().st_size) > max_bytes:
            raise ArgumentError(
                f"{path} has {size / MIB:.0f} MiB, and the limit is {max_bytes // MIB} MiB. Check the path."
            )
        return path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path, max_bytes: int) -> str:
    """Read a text file in any encoding that `decode` takes. Lines end in \\n."""
    text = decode(read_bytes(path, max_bytes))
    if text is None or "\0" in text:
        raise ArgumentError(f"{path} is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def decode(data: bytes) -> str | None:
    """Decode UTF-8, UTF-16 with a byte order mark, or GBK, which the vendor's Windows tools write.

    Valid UTF-8 is always taken as UTF-8. Return None if no encoding fits.
    """
    # With an empty sample only validity counts. Scoring a sample as prose takes some short UTF-8 for GBK.
    match = charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=["utf_8", "utf_16", "gb18030"], preemptive_behaviour=False
    ).best()
    return None if match is None else str(match)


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
