"""Read a prototxt to convert. It may have what the mapper would refuse: old syntax, other layers, post-processing."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from ..errors import BitwrightWarning
from ..io.files import read_text
from ..io.kinds import Kind, expecting
from ..nnie.caffe import KNOWN_TYPES, MAX_TEXT, parse_known_fields, to_network
from ..nnie.caffe_fields import OTHER_NAMES, is_included
from ..nnie.layers import WEIGHTED, Network

_COMMENT_OR_STRING = r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_OLD_SYNTAX = r"\b(?:(layers)\b|type\s*:\s*([A-Z_]+)\b|(blobs_lr|weight_decay)\s*:\s*[\d.eE+-]+)"


def read_prototxt(path: Path) -> Network:
    with expecting(path, Kind.PROTOTXT):
        return to_network(path, _without_post_processing(path, _upgraded(read_text(path, MAX_TEXT))))


def _upgraded(text: str) -> str:
    """Respell Caffe's old `layers`, whose types are enums such as INNER_PRODUCT. Their learning rates are dropped."""
    types = {each.upper(): each for each in KNOWN_TYPES}

    def respelled(token: re.Match[str]) -> str:
        block, kind, rate = token.groups()
        if kind:
            return f'type: "{types.get(kind.replace("_", ""), kind)}"'
        return "layer" if block else "" if rate else token[0]

    return re.sub(f"{_COMMENT_OR_STRING}|{_OLD_SYNTAX}", respelled, text) if parse_known_fields(text).layers else text


def _without_post_processing(path: Path, text: str) -> str:
    """Blank out the layers of unknown types, such as DetectionOutput, and all after them, unless one has weights."""
    net, lost, dropped = parse_known_fields(text), set[str](), {}
    for index, entry in enumerate(net.layer):
        if is_included(entry, net.state) and (entry.type not in KNOWN_TYPES or not lost.isdisjoint(entry.bottom)):
            lost.update(entry.top)
            dropped[index] = entry
    spans = list(_layer_spans(text))
    has_weights = any(each.type in (*WEIGHTED, *OTHER_NAMES) for each in dropped.values())
    if not dropped or has_weights or len(spans) != len(net.layer):
        return text
    for start, end in (spans[index] for index in reversed(dropped)):
        text = text[:start] + "\n" * text.count("\n", start, end) + text[end:]
    kinds = ", ".join(dict.fromkeys(each.type for each in dropped.values() if each.type not in KNOWN_TYPES))
    message = (
        f"The model ends before the layers of {path} that are of the type {kinds}. Your program must compute those."
    )
    warnings.warn(message, BitwrightWarning, stacklevel=1)
    return text


def _layer_spans(text: str) -> Iterator[tuple[int, int]]:
    depth, start = 0, None
    for token in re.finditer(_COMMENT_OR_STRING + r"|\blayer\b|[{}]", text):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        if not depth and token[0] == "layer":
            start = token.start()
        elif not depth and token[0] == "}" and start is not None:
            yield start, token.end()
            start = None
