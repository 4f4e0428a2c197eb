"""The resume file: how far a fine-tuning has got, its tensors, and what `convert` changed before it."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..errors import ArgumentError
from ..io.ownership import Claim, file_claim, tensor_notes
from ..io.staging import claimed, staged
from .teacher import State

VERSION = 3  # 2 has no recipe. 1 is as 2, but a model from an ONNX file has other modules
RESCALING = "rescaling"  # the group of tensors that belongs to the recipe


@dataclass
class Recipe:
    """What `convert` chose by measuring. A resumed run may get other images, and must start from the same model."""

    options: dict[str, Any]  # those that the rest depends on
    stand_ins: list[str] = field(default_factory=list)
    wide: list[str] = field(default_factory=list)
    rescaling: State = field(default_factory=dict)

    def notes(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != RESCALING}


@dataclass
class Progress:
    """How far a fine-tuning has got, as the resume file stores it."""

    identity: str  # of the float weights and the plan
    boundary: int = 0  # between the held-out examples and the rest
    rounded: bool = False  # whether GPTQ is over
    steps: int = 0
    done: float = 0.0  # the share of the schedule
    version: int = VERSION
    recipe: dict[str, Any] | None = None


def resume_claim(path: Path, other: str = "another checkpoint=") -> Claim:
    return file_claim(
        path, lambda each: "identity" in json.loads(tensor_notes(each)["bitwright"]), "a checkpoint", other
    )


def save_resume_file(path: Path, progress: Progress, groups: dict[str, State]) -> None:
    tensors = {f"{group}/{name}": x.cpu().contiguous() for group, state in groups.items() for name, x in state.items()}
    with claimed(resume_claim(path)), staged(path.parent) as scratch:
        save_file(tensors, scratch / path.name, {"bitwright": json.dumps(asdict(progress) | {"version": VERSION})})


def load_resume_file(path: Path, only: str | None = None) -> tuple[Progress, dict[str, State]]:
    """Return the progress and the tensors by group: all of those, or `only` one."""
    groups: dict[str, State] = {}
    try:
        with safe_open(path, "pt") as file:
            notes = json.loads(file.metadata()["bitwright"])
            if (version := notes["version"]) > VERSION:
                raise ArgumentError(f"{path} is a resume file of version {version}. Upgrade bitwright, or delete it.")
            progress = Progress(**notes)
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                group, _, name = key.partition("/")
                if only in (None, group):
                    groups.setdefault(group, {})[name] = file.get_tensor(key)
    except ArgumentError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise ArgumentError(
            f"{path} is not a resume file of finetune(). Name a file that does not exist yet."
        ) from error
    return progress, groups


def saved_recipe(path: Path) -> Recipe | None:
    """Return None if the file is from a version that chose nothing, or from `finetune` itself."""
    progress, groups = load_resume_file(path, RESCALING)
    return Recipe(**progress.recipe, rescaling=groups.get(RESCALING, {})) if progress.recipe else None
