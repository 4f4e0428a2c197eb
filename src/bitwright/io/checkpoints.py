"""Read the tensors of a checkpoint. Nothing that a pickle names is imported or called."""

import pickle
import tarfile
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from ..errors import ArgumentError, BitwrightError
from ..torch_internals.unpickling import load_with, tensor_part
from .files import check_file
from .kinds import Kind, expecting

MAX_BYTES = 16 << 30
MAX_NESTING = 4
_CURE = "torch.save(model.state_dict(), path)"


class StandIn(dict[Any, Any]):
    """Takes the place of any class, function or object in a pickle. It keeps items and attributes, and does nothing."""

    origin = "object"
    __hash__ = object.__hash__  # type: ignore[assignment]  # an enum's member may be a key

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def __call__(self, *arguments: Any) -> "StandIn":
        return self

    def __setstate__(self, state: Any) -> None:
        for part in state if isinstance(state, tuple) else [state]:  # with __slots__, there are two parts
            if isinstance(part, dict):
                self.update(part)

    def append(self, item: Any) -> None:
        pass

    extend = add = append


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return tensor_part(module, name) or type("StandIn", (StandIn,), {"origin": f"{module}.{name}"[:100]})


@dataclass
class Checkpoint:
    """What a file holds, by the keys that lead to it, as in `run/net`."""

    path: Path
    state_dicts: dict[str, dict[Any, Any]] = field(default_factory=dict)  # every dict with a tensor in it
    modules: dict[str, StandIn] = field(default_factory=dict)

    def shape(self, ending: str) -> tuple[int, ...] | None:
        """Return the shape of a tensor whose key ends so."""
        items = (item for state in self.state_dicts.values() for item in state.items())
        return next((tuple(x.shape) for key, x in items if isinstance(x, Tensor) and f".{key}".endswith(ending)), None)

    def refuse_whole_model(self) -> None:
        for module in self.modules.values():
            kind = "a TorchScript program" if module.origin.startswith("__torch__") else "a whole pickled model"
            raise ArgumentError(
                f"{self.path} holds {kind}, {module.origin}, and loading that could run code. If you trust it, load it "
                f"yourself, and save its weights with {_CURE}."
            )


def read_checkpoint(path: Path) -> Checkpoint:
    """Read safetensors, or any format of `torch.save`."""
    with expecting(path, Kind.WEIGHTS):
        check_file(path, MAX_BYTES)
        content, checkpoint = _read(path), Checkpoint(path)
        _collect(checkpoint, content)
        if not checkpoint.state_dicts:
            checkpoint.refuse_whole_model()
            other = f", but a call of {content.origin}, which could run code" if isinstance(content, StandIn) else ""
            raise ArgumentError(f"{path} holds no state_dict of tensors{other}. Save one with {_CURE}.")
    return checkpoint


def _read(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            if file.read(9)[4:] == b"\0\0\0\0{":  # a length, then JSON
                return load_file(path)
            file.seek(0)
            _refuse_links(path)
            return load_with(file, _Unpickler)
    except BitwrightError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        raise ArgumentError(
            f"Cannot read {path} as safetensors or as a torch checkpoint: {cause}. If it is one, it is cut short or "
            "damaged. Copy it again."
        ) from error


def _refuse_links(path: Path) -> None:
    """The oldest format is a tar file, which torch unpacks unchecked."""
    with suppress(tarfile.TarError), tarfile.open(path, "r:") as tar:
        if not all(member.isfile() for member in tar):
            raise ArgumentError(f"{path} holds more than plain files, so it is no checkpoint. Save one with {_CURE}.")


def _collect(checkpoint: Checkpoint, content: Any) -> None:
    """Search a level at a time, and each container once, however often the pickle refers to it."""
    level, seen = [("", content)], set()
    for _ in range(MAX_NESTING + 1):
        below: list[tuple[str, Any]] = []
        for place, each in level:
            if not isinstance(each, dict | list | tuple) or id(each) in seen:
                continue
            seen.add(id(each))
            if isinstance(each, StandIn) and ("_modules" in each or each.origin.startswith("__torch__")):
                checkpoint.modules[place] = each
                continue
            items = list(dict.items(each) if isinstance(each, dict) else enumerate(each))
            if isinstance(each, dict) and any(isinstance(key, str) and isinstance(x, Tensor) for key, x in items):
                checkpoint.state_dicts[place] = each
            below += [(f"{place}/{key}".lstrip("/"), x) for key, x in items if isinstance(key, str | int)]
        level = below
