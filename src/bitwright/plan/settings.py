"""The arguments of `prepare`, and the record of them that a checkpoint carries."""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, Field, asdict, dataclass, field, fields, is_dataclass
from fnmatch import fnmatchcase
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import Tensor

from ..errors import ArgumentError
from ..preprocess import Preprocess, PreprocessArgument, as_steps
from .target import TARGETS, Target

T = TypeVar("T")
Overrides = Mapping[str, Target | None]
RangeRule = Literal["minmax", "average", "learned"]


@dataclass(frozen=True)
class Settings:
    """All that decides a plan, beside the model itself."""

    target: Target
    overrides: Overrides = field(default_factory=dict)
    preprocess: PreprocessArgument = None  # as the caller gave it
    outputs: tuple[str, ...] = ()  # modules at which the network ends, if not where the model does
    batchnorm: Literal["frozen", "live"] = "frozen"
    ranges: RangeRule = "minmax"
    fuse: bool = True
    cuda_graphs: bool = False
    folds_constants: bool = True  # false for what version 0.1 stored, which folded BatchNorm alone
    knows_transformers: bool = True  # false likewise: it rounded those as it did a CNN

    @property
    def takes_transformers(self) -> bool:
        return self.knows_transformers and self.target.runs_transformers

    def __post_init__(self) -> None:
        if self.batchnorm not in ("frozen", "live"):
            raise ArgumentError(f'batchnorm must be "frozen" or "live", not {self.batchnorm!r}.')
        if self.ranges not in get_args(RangeRule):
            raise ArgumentError(f'ranges must be "minmax", "average" or "learned", not {self.ranges!r}.')
        for each in (self.target, *(value for value in self.overrides.values() if value is not None)):
            if not isinstance(each, Target):
                raise ArgumentError(
                    f"{each!r} is not a target. Pass one as an object, with parentheses after its class, or None in "
                    "overrides for float."
                )
            if type(each) is not type(self.target):
                raise ArgumentError(
                    f"A model runs on one chip, so {each!r} cannot override {self.target!r}. Use one kind of target."
                )
        if self.ranges == "learned" and not self.target.exports_ranges:
            raise ArgumentError(
                f"The tools for {self.target!r} measure the ranges themselves, so they cannot be learned."
            )


def override_for(paths: Iterable[str], overrides: Mapping[str, T], default: T) -> T:
    """Return the value of the first glob that matches a module, under any of its paths, or a module around it."""
    names = {path.rsplit(".", cut)[0] for path in paths for cut in range(path.count(".") + 1)}
    matches = (value for glob, value in overrides.items() if any(fnmatchcase(name, str(glob)) for name in names))
    return next(matches, default)


@dataclass(frozen=True)
class SavedSettings:
    """What a `state_dict` records of the settings, as plain data. A target is its name and its non-default fields."""

    target: dict[str, Any]
    overrides: dict[str, dict[str, Any] | None]
    preprocess: list[dict[str, Any] | None]  # by input; empty if none was given
    outputs: list[str]
    input_shape: list[int]  # of the example's first tensor, without the batch; empty if unknown
    knows_transformers: bool = True  # as in `Settings`. No range shows that an embedding was float

    @staticmethod
    def of(settings: Settings, input_shape: Iterable[int]) -> "SavedSettings":
        saved = {
            "target": _target_record(settings.target),
            "overrides": {str(glob): each and _target_record(each) for glob, each in settings.overrides.items()},
            "preprocess": [step and asdict(step) for step in as_steps(settings.preprocess)],
            "outputs": settings.outputs,
            "input_shape": list(input_shape),
        }
        return SavedSettings(**json.loads(json.dumps(saved, default=repr)))

    def to_tensor(self) -> Tensor:
        """Return UTF-8 JSON, as one float32 a byte: that survives safetensors, `.half()` and weight averaging.

        It is padded so that its shape seldom depends on the settings, for loaders that copy into a template.
        """
        text = json.dumps(asdict(self), separators=(",", ":")).encode()
        return torch.tensor(list(text.ljust(-(-len(text) // 512) * 512)), dtype=torch.float32, device="cpu")

    @staticmethod
    def from_tensor(x: Tensor) -> "SavedSettings | None":
        """Return None if the tensor is damaged."""
        try:
            data = json.loads(bytes(x.detach().float().round().int().tolist()))
            saved = SavedSettings(**{each.name: data[each.name] for each in fields(SavedSettings) if each.name in data})
            saved.steps(), _shown(saved.target), _shown_overrides(saved.overrides)
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return None
        return saved

    def steps(self) -> list[Preprocess | None]:
        return [None if each is None else Preprocess(**each) for each in self.preprocess]

    def targets(self) -> tuple[Target, dict[str, Target | None]]:
        """Return the target and the overrides as objects."""
        overrides = {glob: None if each is None else _target(each) for glob, each in self.overrides.items()}
        return _target(self.target), overrides

    def differences(self, model: "SavedSettings", paths: Iterable[str]) -> list[str]:
        """Describe how a checkpoint with these settings differs from a model with quantizers in these modules."""
        found = []
        if self.target != model.target:
            found.append(f"its target is {_shown(self.target)}, and the model's is {_shown(model.target)}")
        elif any(self._target_at(path) != model._target_at(path) for path in paths):
            theirs, ours = _shown_overrides(self.overrides), _shown_overrides(model.overrides)
            found.append(f"its overrides are {theirs}, and the model's are {ours}")
        # Where the chip does not preprocess, it changes no rounding, so either side may leave it unsaid.
        is_needed = getattr(TARGETS.get(model.target["name"]), "preprocesses", False)
        if (is_needed or (self.preprocess and model.preprocess)) and not same_steps(self.steps(), model.steps()):
            theirs, ours = (", ".join(map(str, each.steps())) or "None" for each in (self, model))
            found.append(f"its preprocess is {theirs}, and the model's is {ours}")
        return found

    def _target_at(self, path: str) -> dict[str, Any] | None:
        return override_for([path], self.overrides, self.target)


def same_steps(a: list[Preprocess | None], b: list[Preprocess | None]) -> bool:
    """Compare to six digits, and take one number for all channels as equal to three of it."""

    def numbers(step: Preprocess) -> list[float]:
        return [*(step.mean * 3)[:3], *(step.std * 3)[:3], step.scale, step.order == "RGB"]

    def same(one: Preprocess | None, other: Preprocess | None) -> bool:
        if one is None or other is None:
            return one is other
        return all(math.isclose(x, y, rel_tol=1e-5) for x, y in zip(numbers(one), numbers(other), strict=True))

    return len(a) == len(b) and all(map(same, a, b))


def _target_record(target: Target) -> dict[str, Any]:
    """Leave defaults out, so that a field which is added later does not set old checkpoints apart."""
    own: tuple[Field[Any], ...] = fields(target) if is_dataclass(target) else ()
    changed = [each.name for each in own if each.default is MISSING or getattr(target, each.name) != each.default]
    return {"name": target.name, **{name: getattr(target, name) for name in changed}}


def _target(record: dict[str, Any]) -> Target:
    options = dict(record)
    if (kind := TARGETS.get(name := options.pop("name"))) is None:
        raise ArgumentError(f"The checkpoint is for the target {name!r}. Import the module that defines it first.")
    try:
        return kind(**options)
    except TypeError as error:
        raise ArgumentError(f"The checkpoint is for {_shown(record)}, which is unknown. Upgrade bitwright.") from error


def _shown(record: dict[str, Any] | None) -> str:
    """Return the target as a user would write it."""
    if record is None:
        return "None"
    kind = TARGETS.get(record["name"])
    options = ", ".join(f"{key}={value!r}" for key, value in record.items() if key != "name")
    return f"{record['name'] if kind is None else kind.__name__}({options})"


def _shown_overrides(overrides: dict[str, dict[str, Any] | None]) -> str:
    return "{" + ", ".join(f"{glob!r}: {_shown(each)}" for glob, each in overrides.items()) + "}"
