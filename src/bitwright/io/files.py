"""Read input files up to a size limit."""

import os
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
