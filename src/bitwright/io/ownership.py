"""The rule for writing: replace only what bitwright wrote, and nothing that the call was given to read.

The proof is in the files themselves, so it moves with a folder that is copied.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from google.protobuf.message import DecodeError
from safetensors import SafetensorError, safe_open

from ..errors import ArgumentError
from .files import MIB, PathLike, read_bytes

RECORD_VERSION = 1
_RECORD = b"# Written by bitwright: "
_MAX_RECORD = 64 * MIB
_MAX_LISTED = 8


def typed_path(path: PathLike) -> Path:
    """Return a path with its `~` expanded, which no shell does in `--out=~/x`, in quotes or in Python."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for a name such as ~old)


@dataclass
class Claim:
    """What one call writes in a folder. Names lead from the folder, with slashes.

    Args:
        names: The files that it expects to write, for a refusal before the long work.
        find_ours: Returns the files of the earlier output. They all go, whether or not they are written again.
        other: What the user can choose instead, as in "another --out".
        kind: What the files are, for the message.
        seal: Gets the folder of finished files, before they move.
    """

    folder: Path
    names: Sequence[str]
    find_ours: Callable[[], Collection[str]]
    other: str
    kind: str = "a file"
    seal: Callable[[Path], None] = lambda scratch: None

    def replaced(self, names: Iterable[str]) -> set[str]:
        """Return the files that must give way to these. Refuse if one is the user's."""
        ours, places = set(self.find_ours()), dict.fromkeys(_obstacle(self.folder, name) or name for name in names)
        taken = [name for name in places if name not in ours and os.path.lexists(self.folder / name)]
        empty = {name for name in taken if is_ours(self.folder, name, lambda path: not path.stat().st_size)}
        if foreign := [name for name in taken if name not in empty]:
            first, more = self.folder / foreign[0], foreign[1:]
            kind = "a folder" if first.is_dir() else f"not {self.kind} as bitwright wrote it"
            listed = ", ".join(more[:_MAX_LISTED]) + ", ..." * (len(more) > _MAX_LISTED)
            raise ArgumentError(
                f"{first} is in the way. It is {'a link' if first.is_symlink() else kind}, so it is not replaced"
                + (f"; nor is {listed}. Move them" if more else ". Move it")
                + f" away, or choose {self.other}."
            )
        return ours | empty

    def protect(self, paths: Iterable[Path]) -> None:
        """Refuse if a file that the call reads is one that it replaces, under any name."""
        for path in paths if self._ours else ():
            if (name := self._ours.get(_identity(path))) is not None:
                alias = "" if self.folder / name == path else f" It is also {self.folder / name}."
                raise ArgumentError(
                    f"{path} is an input, and the result would replace it.{alias} Copy it elsewhere and give the "
                    f"copy, or choose {self.other}."
                )

    def inputs_among(self, root: Path, found: list[Path]) -> list[Path]:
        """Return the files that were found under `root`, without the earlier output, which may lie there too."""
        real, home = root.resolve(), self.folder.resolve()
        written = {home / name for name in self._ours.values()}
        paths = [path for path in found if real / path.relative_to(root) not in written]
        subfolders = {(home / name).parent for name in self.names} - {home}
        if not paths or any(real.is_relative_to(each) for each in subfolders):
            raise ArgumentError(
                f"The images in {root} lie where the result goes. Copy them elsewhere, or choose {self.other}."
            )
        self.protect(paths)
        return paths

    @cached_property
    def _ours(self) -> dict[object, str]:
        return {_identity(self.folder / name): name for name in self.find_ours()}


def file_claim(path: Path, test: Callable[[Path], object], kind: str, other: str) -> Claim:
    """Return the claim of a call that writes one file. `test` tells an earlier one of its kind."""
    folder, name = path.parent, path.name
    return Claim(folder, [name], lambda: [name] if is_ours(folder, name, test) else [], other, kind)


def is_ours(folder: Path, name: str, test: Callable[[Path], object]) -> bool:
    """Return whether this is a plain file that passes `test`. bitwright makes no links."""
    path = folder / name
    try:
        return path.is_file() and not path.is_symlink() and not _obstacle(folder, name) and bool(test(path))
    except (OSError, ValueError, LookupError, TypeError, RecursionError, DecodeError, SafetensorError):
        return False


def tensor_notes(path: Path) -> dict[str, str]:
    """Return the metadata of a safetensors file."""
    with safe_open(path, "np") as file:
        return file.metadata() or {}


def files_in(folder: Path) -> list[str]:
    return sorted(
        each.relative_to(folder).as_posix() for each in folder.rglob("*") if each.is_symlink() or not each.is_dir()
    )


def append_record(folder: Path, carrier: str, names: Iterable[str]) -> None:
    """End the file `carrier` with a comment that has the digests of these files, and of its own text before that."""
    with (folder / carrier).open("ab") as file:
        digests = {name: _digest(folder / name) for name in sorted({carrier, *names})}
        file.write(_RECORD + json.dumps({"version": RECORD_VERSION, "files": digests}).encode() + b"\n")


def recorded_files(folder: Path, carrier: str) -> set[str]:
    """Return the files that are still as the record in `carrier` has them. Without a valid record there are none."""
    digests: dict[str, str] = {}

    def read(path: Path) -> bool:
        text, _, line = read_bytes(path, _MAX_RECORD).rpartition(_RECORD)
        record = json.loads(line)
        digests.update(record["files"])
        # A copy under another name must not speak for the first export's files.
        return record["version"] == RECORD_VERSION and digests.pop(carrier) == hashlib.sha256(text).hexdigest()

    if not is_ours(folder, carrier, read):
        return set()
    inside = {folder / name: name for name in digests if not Path(name).anchor and ".." not in Path(name).parts}

    def is_unchanged(path: Path) -> bool:
        return _digest(path) == digests[inside[path]]

    return {carrier, *(name for name in inside.values() if is_ours(folder, name, is_unchanged))}


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _obstacle(folder: Path, name: str) -> str | None:
    """Return a link or a file that stands where `name` needs a subfolder."""
    for parent in Path(name).parents[:-1]:
        if (folder / parent).is_symlink() or (folder / parent).is_file():
            return parent.as_posix()
    return None


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except (OSError, ValueError):  # whoever reads it will say so
        return path
    return status.st_dev, status.st_ino
