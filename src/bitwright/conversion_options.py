"""Settle `convert`'s target and input from three places: its options, a prepared checkpoint, and the model's source."""

import glob
import re
import warnings
from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from numbers import Real
from typing import Any

from .errors import ArgumentError, BitwrightWarning
from .importers.modules import ImportedModel
from .int8.target import Int8
from .io.images import LETTERBOX, Framing
from .io.sources import Source
from .nnie.target import NNIE
from .plan.settings import SavedSettings, Settings, same_steps
from .plan.target import TARGETS, Target
from .preprocess import IMAGE_CHANNELS, Preprocess

Size = int | Sequence[int] | str
Numbers = float | Sequence[float] | str
MAX_PIXELS = 1 << 25  # a little over 8K
_BUILT_IN = (NNIE, Int8)  # importing them registers them; the first is the default


def parse_size(size: Size) -> tuple[int, int]:
    """Return height and width."""
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size).strip()
    match = re.fullmatch(r"(\d{1,20})(?:\s*[xX,]\s*(\d{1,20}))?", text)
    if not match or not all(int(side) for side in match.groups(match[1])):
        raise ArgumentError(f"--size is {size!r}. Give one number, or height and width as 360x640.")
    height, width = int(match[1]), int(match[2] or match[1])
    if height * width > MAX_PIXELS:
        raise ArgumentError(
            f"--size is {height} x {width}, and the limit is {MAX_PIXELS:,} pixels. Give a smaller one."
        )
    return height, width


def chosen_framing(
    source: Source, saved: SavedSettings | None, size: tuple[int, int] | None, grey: bool, letterbox: bool | None
) -> Framing:
    """Return the input's shape. The checkpoint's is the last choice, as a model may be prepared at any size."""
    shape = saved.input_shape if saved is not None else []
    channels, *sides = shape if len(shape) == 3 and shape[0] in IMAGE_CHANNELS else [3]
    if not (found := size or source.size or sides):
        raise ArgumentError("The model does not state its input size. Give it with --size.")
    crop = LETTERBOX if letterbox else None if letterbox is not None and source.crop == LETTERBOX else source.crop
    return Framing(1 if grey else source.channels or channels, found[0], found[1], crop)


def chosen_settings(
    source: Source,
    saved: SavedSettings | None,
    target: Target | str | None,
    target_options: dict[str, Any],
    input_options: dict[str, Any],
    outputs: tuple[str, ...],
    high_precision: int,
    is_trained: bool,
) -> Settings:
    """Return the settings to prepare with. An option of None was not given."""
    trained, overrides = (None, {}) if saved is None else saved.targets()
    chosen = _target(target, {key: each for key, each in target_options.items() if each is not None}, trained)
    if isinstance(chosen, NNIE) and not (is_trained or target_options["per"] or isinstance(target, Target)):
        chosen = replace(chosen, per="channel")
    if (
        trained is None
        and isinstance(chosen, NNIE)
        and target_options["bits"] is None
        and not isinstance(target, Target)
    ):
        chosen = replace(chosen, bits=source.bits or chosen.bits)
        overrides = {glob.escape(path): NNIE(16, chosen.per) for path in source.wide}
    if high_precision and chosen.high_precision() is None and not chosen.widens_to_float:
        raise ArgumentError(f"--high-precision needs wider activations, which {chosen!r} lacks. Leave it out.")
    if high_precision and chosen.high_precision() == chosen:
        raise ArgumentError("With 16 bits for all, every layer has high precision. Leave out --high-precision.")
    outputs = outputs or tuple(saved.outputs if saved else ())
    if outputs and not (chosen.cuts_network or isinstance(source.model, ImportedModel)):
        raise ArgumentError(f"For {chosen!r}, --output cuts only ONNX and Caffe models. Leave it out.")
    given = {key: each for key, each in input_options.items() if each is not None}
    return Settings(chosen, overrides, _preprocess(source, saved, given), outputs)


def _target(target: Target | str | None, options: dict[str, Any], trained: Target | None) -> Target:
    if target is None:
        base = trained or (Int8() if "engine" in options else _BUILT_IN[0]())
    elif isinstance(target, Target):
        base = target
    elif isinstance(target, str) and (kind := TARGETS.get(target) or TARGETS.get(target.lower())):
        base = trained if isinstance(trained, kind) else kind()
    else:
        raise ArgumentError(f"--target is {target!r}. Give {' or '.join(sorted(TARGETS, reverse=True))}.")
    for key in options.keys() - _field_names(type(base)):
        if (key, options.pop(key)) != ("bits", 8):  # which every target has
            owners = " or ".join(name for name, each in TARGETS.items() if key in _field_names(each))
            raise ArgumentError(f"--{key.replace('_', '-')} is only for --target {owners}. Give that, or leave it out.")
    chosen = replace(base, **options) if options and is_dataclass(base) else base
    if trained is not None and not chosen.rounds_as(trained):
        raise ArgumentError(
            f"The weights were trained for {trained!r}, and the options ask for {chosen!r}. Leave the target's options "
            "out; or to change the target, give a checkpoint without its `bitwright.` keys."
        )
    return chosen


def _field_names(kind: type) -> set[str]:
    return {each.name for each in fields(kind)} if is_dataclass(kind) else set()


def _preprocess(source: Source, saved: SavedSettings | None, options: dict[str, Any]) -> Preprocess:
    trained = next(iter(saved.steps()), None) if saved is not None else None
    numbers: dict[str, Any] = {key: numbers_in(key, each) for key, each in options.items() if key in ("mean", "std")}
    if "scale" in options:
        numbers["scale"] = _scale(options["scale"])
    chosen = replace(trained or source.preprocess or Preprocess(), **options | numbers)
    if trained is not None and not same_steps([chosen], [trained]):
        raise ArgumentError(
            f"The weights were trained with {trained}, and the options ask for {chosen}. Leave out --mean, --std, "
            "--scale and --bgr."
        )
    if source.observers and trained is None and (saved is None or not options):
        unknown = "its target or preprocessing" if saved is None else "its preprocessing"
        message = (
            f"The model was prepared, but did not record {unknown}. Check that --mean, --std, --scale and --bgr"
            f"{', and the target,' * (saved is None)} are those of its training. Only --steps 0 keeps its weights as "
            "they are."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=4)
    return trained or chosen


def numbers_in(name: str, value: Numbers) -> list[float]:
    parts: Any = value
    if isinstance(value, str):
        parts = re.sub(r"\s*/\s*", "/", value.strip("()[] ")).replace(",", " ").split()
    try:
        return [_number(each) for each in ([parts] if isinstance(parts, Real) else parts)]
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ArgumentError(f"--{name} is {value!r}. Give one number, or three with commas between.") from error


def _scale(value: Any) -> float:
    try:
        return _number(value)
    except (TypeError, ValueError, ArithmeticError) as error:
        raise ArgumentError(f"--scale is {value!r:.60}. Give a number, or a fraction such as 1/255.") from error


def _number(value: Any) -> float:
    """Return a number, which text may give as a fraction. `Fraction` would refuse 1/127.5."""
    if isinstance(value, str) and "/" in value:
        above, below = value.split("/")
        return float(above) / float(below)
    return float(value)
