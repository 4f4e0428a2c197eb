"""When a file cannot be read, tell what it is instead."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from pathlib import Path

from ..errors import ArgumentError
from .files import PathLike, TooLargeError

_AGAIN = "Download or copy it again."
_SAVE = "Name the model as module:factory, and give --weights a file from torch.save(model.state_dict(), path)."
_TO_ONNX = "Convert it to ONNX, and give that as the model."
_MERGE = "Load the model with its own library, and save it whole with torch.save(model.state_dict(), path)."


class Kind(Enum):
    """What a file is, and what to do if another kind was wanted."""

    WEIGHTS = "weights for PyTorch", "It belongs in --weights."
    ONNX = "an ONNX model", "Name it FILE.onnx, and give it to convert as the model."
    CAFFEMODEL = "a caffemodel", "It belongs in --weights after its prototxt, or in a cfg's [caffemodel_file]."
    PROTOTXT = "a prototxt", "Name it FILE.prototxt and give it to convert, or to a cfg's [prototxt_file]."
    CFG = "a mapper's cfg", "Name it FILE.cfg. It is what convert, simulate and compare take."
    WK = "a compiled .wk file", "It is what inspect reads, and goes after the cfg in compare."
    IMAGE = "an image", "Check the path."
    FOLDER = "a folder", "Give the file in it."
    EMPTY = "empty", _AGAIN
    ZEROS = "filled with zeros, as by a download that was stopped", _AGAIN
    CUT_ZIP = "a zip archive or a torch checkpoint that is cut short", _AGAIN
    LFS = "a Git LFS pointer, which only stands for the file", "Run `git lfs pull` in its repository."
    HTML = "a web page", "Download the raw file, and not the page about it."
    XML = "XML, as a server's error message is", "Check the path, or download it again."
    TORCHSCRIPT = "a TorchScript program", _SAVE
    EXPORTED = "a program from torch.export", _SAVE
    SHARD_INDEX = "the index of a sharded checkpoint", _MERGE
    SHARD = "one piece of a sharded checkpoint", _MERGE
    PICKLE = "a pickle that torch.save did not write", _SAVE
    KERAS = "a Keras or HDF5 file", _TO_ONNX
    TFLITE = "a TensorFlow Lite model", _TO_ONNX
    DARKNET = "a Darknet cfg", _TO_ONNX
    NUMPY = "a NumPy file", "Load it with numpy.load, and save it in the form that is wanted here."
    SPREADSHEET = "a spreadsheet or another office file", "Save a table as CSV in UTF-8."
    ARCHIVE = "an archive", "Unpack it, and give the file in it."
    JSON = "JSON", "Check the path."
    HEIF = "a HEIC or AVIF picture, or a video", "Convert it to JPEG or PNG."
    PDF = "a PDF document", "Check the path."


_TEXT = rb"(\xef\xbb\xbf)?\s*"
_HEADS = {  # how each kind starts; the first match wins
    Kind.EMPTY: _TEXT + rb"\Z",
    Kind.ZEROS: rb"\0+\Z",
    Kind.LFS: _TEXT + rb"version \S*git-lfs",
    Kind.HTML: _TEXT + rb"(?i:(<[?!][^>]*>\s*)*<(!doctype html|html|head|body)\b)",
    Kind.XML: _TEXT + rb"<\?xml",
    Kind.WK: rb".{8}([\xc0\x40]\0{3}.{4}\x01\x01|\x30\0{3}.{4}\d{10})",
    Kind.WEIGHTS: rb".{4}\0{4}\{|.{,16}\x8a\nl\xfc\x9cF|.*\0storages\0",  # safetensors; torch before zip; before that
    Kind.PICKLE: rb"\x80[\x02-\x05]",
    Kind.KERAS: rb"\x89HDF",
    Kind.TFLITE: rb".{4}TFL3",
    Kind.NUMPY: rb"\x93NUMPY",
    Kind.SPREADSHEET: rb"\xd0\xcf\x11\xe0",
    Kind.ARCHIVE: rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\x28\xb5\x2f\xfd|.{257}ustar",
    Kind.IMAGE: rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF.{4}WEBP|II\*\0|MM\0\*|BM.{4}\0{4}",
    Kind.HEIF: rb"\0.{3}ftyp",
    Kind.PDF: rb"%PDF-",
    Kind.ONNX: rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]",
    Kind.CAFFEMODEL: rb"(\n[^\n]{1,130})?\xa2\x06",
    Kind.SHARD_INDEX: _TEXT + rb'\{.*"weight_map"',
    Kind.JSON: _TEXT + rb'(\[\s*)?\{\s*"',
    Kind.CFG: rb"(.*\n)?\[prototxt_file\]",
    Kind.DARKNET: rb"(.*\n)?\[net\]",
    Kind.PROTOTXT: rb"(.*\n)?layers?\s*\{",
}
_MEMBERS = {  # a name in each kind of zip file
    Kind.EXPORTED: r"(^|/)(archive_format|serialized_exported_program\.json)$",
    Kind.TORCHSCRIPT: r"/constants\.pkl$",
    Kind.WEIGHTS: r"/data\.pkl$",
    Kind.KERAS: r"^model\.weights\.h5$",
    Kind.SPREADSHEET: r"^(\[Content_Types\]\.xml|content\.xml|Index/Document\.iwa)$",
    Kind.NUMPY: r"^[^/]*\.npy$",
}


@contextmanager
def expecting(path: Path, wanted: Kind | str) -> Iterator[None]:
    """If the block raises an ArgumentError, and the file is of another kind, raise one that says so."""
    try:
        yield
    except ArgumentError as error:
        if (kind := _kind(path)) is None or kind is wanted:
            raise
        name = wanted if isinstance(wanted, str) else wanted.value[0]
        message = f"Cannot read {path} as {name}: it is {kind.value[0]}. {kind.value[1]}"
        raise ArgumentError(f"{error}\n{message}" if isinstance(error, TooLargeError) else message) from error


def holds_weights(path: PathLike) -> bool:
    """Return whether a file is a torch checkpoint or safetensors."""
    return _kind(Path(path)) is Kind.WEIGHTS


def _kind(path: Path) -> Kind | None:
    with suppress(OSError, ValueError):
        if path.is_dir():
            return Kind.FOLDER
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(4096)
            kinds = (kind for kind, start in _HEADS.items() if re.match(start, head, re.DOTALL))
            kind = _zip_kind(path) if head.startswith((b"PK\3\4", b"PK\5\6")) else next(kinds, None)
            return Kind.SHARD if kind is Kind.WEIGHTS and re.search(r"-\d{5}-of-(?!00001)\d{5}", path.name) else kind
    return None


def _zip_kind(path: Path) -> Kind:
    try:
        with zipfile.ZipFile(path) as archive:
            names = "\n".join(archive.namelist())
    except (zipfile.BadZipFile, NotImplementedError):
        return Kind.CUT_ZIP
    return next((kind for kind, name in _MEMBERS.items() if re.search(name, names, re.MULTILINE)), Kind.ARCHIVE)
