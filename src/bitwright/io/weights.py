"""Load weights as people save them, without running pickled code."""

import argparse
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from ..console import remark
from ..errors import ArgumentError
from ..runtime.observers import OBSERVERS

MAX_BYTES = 16 << 30
MAX_NESTING = 4
_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net", "module", "weights")


def load_weights(model: nn.Module, path: Path) -> dict[str, Tensor]:
    """Load every tensor of a float model from the file. Return the observers' keys, if a prepared model wrote it."""
    wanted = model.state_dict()
    needed = [key for key in wanted if not key.endswith("num_batches_tracked")]
    candidates = {place: _without_prefix(found, needed) for place, found in _state_dicts(_read(path), "", 0)}
    if not candidates:
        raise ArgumentError(f"{path} holds no state_dict. Save one with torch.save(model.state_dict(), path).")
    fitting = [place for place, found in candidates.items() if all(key in found for key in needed)]
    usual = [place for place in fitting if place.rpartition("/")[2] in _USUAL_KEYS]
    if len(fitting) > 1 and len(usual) != 1:
        raise ArgumentError(f"{path} holds several models: {', '.join(fitting)}. Save the one to convert by itself.")
    closest = max(candidates, key=lambda place: sum(key in candidates[place] for key in needed))
    place = (usual or fitting or [closest])[0]
    found = {key: x for key, x in candidates[place].items() if key in wanted or OBSERVERS not in key.split(".")}
    faults = [f"{key} is missing" for key in needed if key not in found]
    faults += [f"{key} is not in the model" for key in found if key not in wanted]
    faults += [
        f"{key} is {list(x.shape)}, not {list(wanted[key].shape)}"
        for key, x in found.items()
        if key in wanted and x.shape != wanted[key].shape
    ]
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise ArgumentError(
            f"{path} does not fit the model: {'; '.join(faults[:5])}{more}. "
            "Name the architecture that it was trained with, with --classes or as module:factory if need be."
        )
    if len(fitting) > 1:
        remark(f"Using {place!r} of the {len(fitting)} models in {path}.")
    model.load_state_dict({**wanted, **found})
    return observer_state({key: x for key, x in candidates[place].items() if key not in found})


def observer_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the observers' entries of a state_dict, without their prefix."""
    return {key.rpartition(".")[2]: x for key, x in state.items() if key.split(".")[-2:-1] == [OBSERVERS]}


def _read(path: Path) -> Any:
    if not path.is_file():
        raise ArgumentError(f"The weights file {path} is missing. Check the path.")
    if path.stat().st_size > MAX_BYTES:
        raise ArgumentError(f"{path} is larger than {MAX_BYTES >> 30} GiB. Save the model's state_dict by itself.")
    try:
        with path.open("rb") as file:
            if file.read(9)[8:] == b"{":  # a length, then JSON
                return load_file(path)
            file.seek(0)
            with torch.serialization.safe_globals([argparse.Namespace]):  # training scripts save their arguments
                return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ArgumentError(
            f"{path} is not plain weights, and loading it could run code. If you trust it, load it yourself and save "
            "model.state_dict()."
        ) from error
    except (SafetensorError, OSError, RuntimeError, EOFError, LookupError, ValueError) as error:
        raise ArgumentError(f"Cannot read {path} as safetensors or as a torch checkpoint. Copy it again.") from error


def _state_dicts(content: Any, place: str, depth: int) -> list[tuple[str, dict[str, Tensor]]]:
    if not isinstance(content, Mapping) or depth > MAX_NESTING:
        return []
    tensors = {key: x for key, x in content.items() if isinstance(key, str) and isinstance(x, Tensor)}
    inner = [each for key, x in content.items() for each in _state_dicts(x, f"{place}/{key}".lstrip("/"), depth + 1)]
    return [(place, tensors), *inner] if tensors else inner


def _without_prefix(found: dict[str, Tensor], needed: list[str]) -> dict[str, Tensor]:
    """Strip the name that a wrapper puts before every key, such as `module.`."""
    found = {key: x for key, x in found.items() if key != "n_averaged"}  # which AveragedModel keeps beside its model
    for _ in range(MAX_NESTING):
        heads = {key.partition(".")[0] for key in found}
        if len(heads) != 1 or any(key in found for key in needed):
            break
        found = {key.partition(".")[2]: x for key, x in found.items()}
    return found
