"""A model's input, from what its source says and the flags that overrule that."""

import re

from ..errors import ArgumentError
from ..images import Framing
from ..nnie import Preprocess
from .source import Source


def framing_of(source: Source, size: tuple[int, int] | None, grey: bool) -> Framing:
    sides = size or source.size
    if sides is None:
        raise ArgumentError("The model does not state its input size. Give it with --size.")
    return Framing(1 if grey else source.channels, *sides, crop=source.crop)


def preprocess_of(source: Source, mean: str | None, std: str | None, scale: float, bgr: bool) -> Preprocess:
    return Preprocess(
        source.preprocess.mean if mean is None else _numbers("--mean", mean),
        source.preprocess.std if std is None else _numbers("--std", std),
        scale=scale,
        order="BGR" if bgr else "RGB",
    )


def size_of(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})(?:\s*[xX,]\s*(\d{1,4}))?", text.strip())
    if not match or not all(int(side) for side in match.groups(match[1])):
        raise ArgumentError(f"--size is {text!r}. Give one number, or height and width as 360x640.")
    return int(match[1]), int(match[2] or match[1])


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(each) for each in text.strip("()[] ").replace(",", " ").split()]
    except ValueError as error:
        raise ArgumentError(f"{flag} is {text!r}. Give one number, or three with commas between.") from error
