"""Read input files up to a size limit."""

import os
from pathlib import Path

import charset_normalizer

from ..errors import ArgumentError

PathLike = str | os.PathLike[str]
MIB = 1 << 20
_GBK = "gb18030"  # the codec that includes it


class TooLargeError(ArgumentError):
    """A file is past its limit."""


def check_name(name: PathLike) -> None:
    """Refuse a name that the locale cannot spell, since its file would only seem to be missing."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError as error:
        raise ArgumentError(f"This locale has no way to name the file {name}. Set PYTHONUTF8=1.") from error


def check_file(path: Path, max_bytes: int) -> None:
    """Refuse what is missing, cannot be opened, or is too large."""
    check_name(path)
    try:
        if not path.is_file():
            fault = "not a file" if path.exists() else "a link to a missing file" if path.is_symlink() else "missing"
            raise ArgumentError(f"{path} is {fault}. Check the path.")
        if (size := path.stat().st_size) > max_bytes:
            raise TooLargeError(
                f"{path} has {size / MIB:.0f} MiB, and the limit is {max_bytes // MIB} MiB. Check the path."
            )
        path.open("rb").close()
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from error


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """Read a file. One that is too large is refused unread."""
    check_file(path, max_bytes)
    try:
        return path.read_bytes()
    except OSError as error:
        raise ArgumentError(f"Cannot read {path}: {error.strerror}.") from error


def read_text(path: Path, max_bytes: int) -> str:
    """Read a text file in any encoding that `decode` takes. Lines end in \\n."""
    return read_text_and_encoding(path, max_bytes)[0]


def read_text_and_encoding(path: Path, max_bytes: int, chinese: str = _GBK) -> tuple[str, str]:
    match = _decoded(read_bytes(path, max_bytes), chinese)
    if match is None or "\0" in (text := str(match)):
        raise ArgumentError(f"{path} is not text in UTF-8, UTF-16 or {chinese.upper()}. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a"), match.encoding


def decode(data: bytes) -> str | None:
    """Decode UTF-8, UTF-16 with a byte order mark, or GBK, which the vendor's Windows tools write.

    Valid UTF-8 is always taken as UTF-8. Return None if no encoding fits.
    """
    return None if (match := _decoded(data, _GBK)) is None else str(match)


def _decoded(data: bytes, chinese: str) -> charset_normalizer.CharsetMatch | None:
    # With an empty sample only validity counts. Scoring a sample as prose takes some short UTF-8 for GBK.
    return charset_normalizer.from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=["utf_8", "utf_16", chinese], preemptive_behaviour=False
    ).best()
