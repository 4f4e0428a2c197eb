"""Reading text as people save it, and writing files so that a failure leaves nothing behind."""

import codecs
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .errors import ArgumentError

PathLike = str | os.PathLike[str]
MIB = 1 << 20


def read_bytes(path: Path, most: int) -> bytes:
    try:
        if not path.is_file():
            raise ArgumentError(f"{path} is {'not a file' if path.exists() else 'missing'}. Check the path.")
        if (size := path.stat().st_size) > most:
            raise ArgumentError(f"{path} has {size / MIB:.0f} MiB, and the limit is {most // MIB} MiB. Check the path.")
        return path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path, most: int) -> str:
    """UTF-8, UTF-16 with a byte order mark, or GBK, which the vendor's Windows tools write. Lines end in \\n."""
    data = read_bytes(path, most)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "gb18030"]:
        with suppress(UnicodeDecodeError):
            text = data.decode(encoding)
            if "\0" not in text:
                return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    raise ArgumentError(f"{path} is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8.")


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives an empty folder to write in. On success its entries replace those in `folder`: all of them, or none."""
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
    """Raises what `staged` would, and leaves nothing behind."""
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
