"""The file from which an interrupted fine-tuning goes on."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from ..errors import ArgumentError
from ..io.files import staged
from .teacher import State

VERSION = 1


@dataclass
class Progress:
    """Its fields are those of the file."""

    identity: str  # of the float weights and the plan
    boundary: int = 0  # between the held-out examples and the rest
    rounded: bool = False  # whether GPTQ is over
    steps: int = 0
    done: float = 0.0  # the share of the schedule


def save_resume_file(path: Path, progress: Progress, groups: dict[str, State]) -> None:
    tensors = {f"{group}/{name}": x.cpu().contiguous() for group, state in groups.items() for name, x in state.items()}
    with staged(path.parent) as stage:
        save_file(tensors, stage / path.name, {"bitwright": json.dumps({"version": VERSION, **asdict(progress)})})


def load_resume_file(path: Path, identity: str) -> tuple[Progress, dict[str, State]]:
    groups: dict[str, State] = {}
    try:
        with safe_open(path, "pt") as file:
            notes = json.loads(file.metadata()["bitwright"])
            if (version := notes.pop("version")) > VERSION:
                raise ArgumentError(f"{path} is a checkpoint of version {version}. Upgrade bitwright, or delete it.")
            progress = Progress(**notes)
            if progress.identity != identity:
                raise ArgumentError(f"{path} is the checkpoint of other weights or settings. Delete it to start anew.")
            for key in file.keys():  # noqa: SIM118 (it is no dict)
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key)
    except ArgumentError:
        raise
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise ArgumentError(
            f"{path} is not a checkpoint of finetune(). Name a file that does not exist yet."
        ) from error
    return progress, groups
