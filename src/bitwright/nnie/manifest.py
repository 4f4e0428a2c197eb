"""What the board's program must know of an export, as a JSON manifest and as a C header."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from ..preprocess import Preprocess
from .blobs import ALIGNMENT, WORD, blob_sides, row_stride
from .fixed_point import ONE
from .layers import Network, Shape

FORMAT, VERSION = "bitwright nnie manifest", 1
JSON_START = rf'\{{\n  "format": "{FORMAT}",\n'
HEADER_START = r"/\* The inputs and outputs of \w+ on NNIE\. Written by bitwright,"
_WORDS = f"int32 over {ONE}"


def manifest(
    network: Network,
    shapes: Mapping[str, Shape],
    meanings: Mapping[str, str],
    steps: Mapping[str, Preprocess | None],
    yuv_inputs: list[str],
) -> dict[str, Any]:
    """Return the manifest. Inputs and outputs are in the board's order, and `meanings` and `steps` by name."""
    inputs = [_image(shape, steps[name], name in yuv_inputs) or _words(shape) for name, shape in network.inputs.items()]
    outputs = [_words(shapes[name]) for name in network.outputs()]

    def entries(names: Any, blobs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        unused = "a piece that the model does not use"
        return [
            {"index": index, "name": name, "meaning": meanings.get(name, unused), "shape": list(shapes[name]), **blob}
            for index, (name, blob) in enumerate(zip(names, blobs, strict=True))
        ]

    return {
        "format": FORMAT,
        "version": VERSION,
        "name": network.name,
        "alignment": ALIGNMENT,
        "inputs": entries(network.inputs, inputs),
        "outputs": entries(network.outputs(), outputs),
    }


def add_source_names(content: dict[str, Any], names: Mapping[str, str | None]) -> None:
    """Say what the model's file calls each input and output, if it was read from one."""
    for entry in (*content["inputs"], *content["outputs"]):
        if (name := names.get(entry["name"])) is not None:
            entry["source_name"] = name


def _blob(kind: str, order: str, values: str, sides: Shape, element: int, rows: int) -> dict[str, Any]:
    stride = row_stride(sides[2], element)
    found = {"type": kind, "order": order, "values": values} | dict(
        zip(("channels", "height", "width"), sides, strict=True)
    )
    return found | {"stride": stride, "bytes": rows * stride}


def _words(shape: Shape) -> dict[str, Any]:
    sides = blob_sides(shape)
    kind, order = ("VEC_S32", "one row") if len(shape) == 2 else ("S32", "channel, row, column")
    return _blob(kind, order, _WORDS, sides, WORD, sides[0] * sides[1])


def _image(shape: Shape, step: Preprocess | None, yuv: bool) -> dict[str, Any] | None:
    if step is None:
        return None
    channels, height, _ = sides = blob_sides(shape)
    if yuv:
        blob = _blob("YVU420SP", "rows of Y, then rows of V, U pairs", "bytes", sides, 1, height * 3 // 2)
    else:
        order = "planes of B, G, R" if channels == 3 else "one grey plane"
        blob = _blob("U8", order, "pixels from 0 to 255", sides, 1, channels * height)
    return blob | {"applied_on_chip": asdict(step)}


def as_json(content: Mapping[str, Any]) -> str:
    return json.dumps(content, indent=2) + "\n"


def as_header(content: Mapping[str, Any]) -> str:
    import jinja2

    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    environment.filters["c_string"] = _c_string
    prefix = re.sub(r"^(?=[\d_])", "net_", re.sub(r"\W", "_", content["name"]))
    template = files(__package__).joinpath("header.h.jinja").read_text("utf-8")
    return environment.from_string(template).render(prefix=prefix.lower(), one=ONE, **content)


def _c_string(text: str) -> str:
    """Meanings hold the user's module names. A question mark could begin a trigraph."""
    plain = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
        for byte in text.encode("utf-8", "replace")
    )
    return f'"{"".join(plain)}"'
