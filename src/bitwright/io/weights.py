"""Find a model's weights among all that a checkpoint holds, and load them."""

import re
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ..console import remark
from ..errors import ArgumentError, BitwrightError, BitwrightWarning
from ..graph.converted import converted_as_in
from ..runtime.observers import OBSERVERS
from .checkpoints import Checkpoint, StandIn, read_checkpoint
from .kinds import Kind, expecting

_MAX_PREFIX = 8  # names before a model's own keys
_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_COUNTERS = {"num_batches_tracked", "n_averaged", "total_ops", "total_params"}  # no output depends on these
_USUAL_NAMES = {"state_dict", "model_state_dict", "model", "net", "network", "module", "weights"}
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|averaged?)(?![a-z_]*pool)(?![a-z])", re.IGNORECASE)
# What training keeps beside a model, and the model's output does not depend on.
_COMPANION = re.compile(
    r"loss|criteri|metric|teacher|accuracy|(class|pos)_weight|^(aux[12]|AuxLogits)$"
    r"|(?<![a-z])(ema|swa|acc|f1|auroc|m?iou|discriminator)(?![a-z])",
    re.IGNORECASE,
)
_OLD_DENSENET = re.compile(r"(denselayer\d+\.(?:norm|conv))\.(?=[12]\.)")  # as in torchvision's own files
_FIT = "Name the architecture that it was trained with, with --classes or as module:factory if need be."


@dataclass
class _Candidate:
    """The keys that share a prefix in one state_dict, and may be the model's."""

    place: str
    prefix: str
    state: dict[Any, Any]
    keys: dict[str, str]  # the file's, by the model's

    @property
    def name(self) -> str:
        return f"{self.place}/{self.prefix}".strip("/.")

    @property
    def owner(self) -> str:
        """The innermost name that is not a wrapper's."""
        return _bare(self.prefix.rstrip(".")).rpartition(".")[2] or self.place.rpartition("/")[2]


def load_weights(model: nn.Module, source: Path | Checkpoint) -> dict[str, Tensor]:
    """Load every tensor of a float model, or none. Return the observers' keys, if a prepared model wrote the file."""
    checkpoint = source if isinstance(source, Checkpoint) else read_checkpoint(source)
    path, wanted = checkpoint.path, model.state_dict(keep_vars=True)
    with expecting(path, Kind.WEIGHTS):
        chosen, fitting = _choose(checkpoint, wanted)
        entries, beside = _split(chosen, fitting, wanted)
        layers = {name for name, keys in beside.items() if not _COMPANION.search(name) and _has_layer(chosen, keys)}
        if layers and not (chosen.prefix and chosen.owner in {*_USUAL_NAMES, "student"}):
            raise ArgumentError(
                f"{path} has the model as {chosen.name!r}, and more layers beside it: {_listed(sorted(layers))}. {_FIT}"
            )
        with converted_as_in(model, entries):
            if faults := _load(model, model.state_dict(keep_vars=True), entries, _versions(chosen, wanted)):
                if not fitting:
                    checkpoint.refuse_whole_model()
                raise ArgumentError(f"{path} does not fit the model: {_listed(faults)}. {_FIT}")
    if len(fitting) > 1:
        remark(f"Using {chosen.name or 'the outermost'!r} of the {len(fitting)} models in {path}.")
    if beside:
        remark(f"Left out of {path}, as no part of the model: {_listed(sorted(beside))}.")
    if layers:
        message = f"{path} has layers beside the model: {_listed(sorted(layers))}. If its output passes through them, "
        warnings.warn(message + "name the whole as module:factory.", BitwrightWarning, stacklevel=1)
    return _observers(chosen)


def observer_state(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the observers' entries of a state_dict, without their prefix."""
    return {key.rpartition(".")[2]: x for key, x in state.items() if key.split(".")[-2:-1] == [OBSERVERS]}


def _bare(key: str) -> str:
    """Drop the names that wrappers add, at any depth."""
    return ".".join(part for part in _OLD_DENSENET.sub(r"\1", key).split(".") if part not in _WRAPPERS)


def _is_counter(key: str) -> bool:
    return key.rpartition(".")[2] in _COUNTERS


def _has_shape(x: Any) -> bool:
    return isinstance(x, Tensor) and not is_lazy(x)


def _tie(x: Any) -> object:
    """Return what tied weights have in common. safetensors keeps only one of them."""
    return (x.data_ptr(), x.shape, x.stride()) if _has_shape(x) and x.data_ptr() else id(x)


def _listed(items: list[str]) -> str:
    return "; ".join(items[:5]) + (f"; and {len(items) - 5} more" if len(items) > 5 else "")


def _candidates(checkpoint: Checkpoint, wanted: Mapping[str, Any]) -> Iterable[_Candidate]:
    by_bare_key = {_bare(key): key for key in wanted}
    for place, state in checkpoint.state_dicts.items():
        found: dict[str, dict[str, str]] = defaultdict(dict, {"": {}})
        for key in (key for key in state if isinstance(key, str)):
            parts = key.split(".", _MAX_PREFIX)
            for rest in (".".join(parts[start:]) for start in range(len(parts))):
                if rest in wanted:
                    found[key.removesuffix(rest)][rest] = key
                elif (own := by_bare_key.get(_bare(rest))) is not None:
                    found[key.removesuffix(rest)].setdefault(own, key)
        # With and without a wrapper's name, a prefix finds the same keys. The longer one is the model's.
        longest = {frozenset(found[prefix].values()): prefix for prefix in sorted(found, key=len)}
        yield from (_Candidate(place, prefix, state, found[prefix]) for prefix in longest.values())


def _choose(checkpoint: Checkpoint, wanted: Mapping[str, Any]) -> tuple[_Candidate, list[_Candidate]]:
    """Return the model's candidate, or else the closest, and all that have each of its tensors."""
    ties = {key: _tie(x) for key, x in wanted.items() if not _is_counter(key)}
    needed = len(set(ties.values()))

    def matches(each: _Candidate) -> int:
        return len({ties[own] for own in each.keys if own in ties})

    candidates = list(_candidates(checkpoint, wanted))
    most = max(map(matches, candidates))
    best = closest = [each for each in candidates if matches(each) == most]
    preferences: list[Callable[[_Candidate], object]] = [
        lambda each: not _COMPANION.search(each.prefix),
        lambda each: not _AVERAGE.search(each.name),
        lambda each: not any(_misfit(wanted[own], each.state[key]) for own, key in each.keys.items()),
        lambda each: each.owner in _USUAL_NAMES,
    ]
    for prefers in preferences:
        best = list(filter(prefers, best)) or best
    if most < needed:
        return best[0], []
    if len(best) > 1:
        names = _listed([each.name for each in best])
        raise ArgumentError(f"{checkpoint.path} holds several models: {names}. Save the one to convert by itself.")
    return best[0], closest


def _equal(x: Any, y: Any) -> bool:
    return x is y or (isinstance(x, Tensor) and isinstance(y, Tensor) and torch.equal(x, y))


def _split(
    chosen: _Candidate, fitting: list[_Candidate], wanted: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return the entries that the model must take, and by name the keys of the parts that lie beside it."""
    entries = {own: chosen.state[key] for own, key in chosen.keys.items()}
    taken = {key for each in (chosen, *fitting) if each.state is chosen.state for key in each.keys.values()}
    own_parts, enclosing = {_bare(key).partition(".")[0] for key in wanted}, chosen.prefix.split(".")
    beside: dict[str, list[str]] = defaultdict(list)
    for key, x in chosen.state.items():
        if key in taken or not isinstance(key, str) or not isinstance(x, Tensor):
            continue
        if _is_counter(key) or OBSERVERS in key.split("."):
            continue
        rest = key.removeprefix(chosen.prefix)
        if not key.startswith(chosen.prefix):
            parts = (part for part, outer in zip(key.split("."), enclosing, strict=False) if part != outer)
            beside[next(parts, key)].append(key)
        elif (part := _bare(rest).partition(".")[0]) not in own_parts and _COMPANION.search(part):
            beside[part].append(key)
        else:
            entries[rest if _bare(rest) in entries else _bare(rest)] = x
    return entries, beside


def _has_layer(chosen: _Candidate, keys: list[str]) -> bool:
    """Tell layers from a loss's class weights and a metric's counts."""
    return any(
        key.endswith((".bias", ".running_mean")) or (key.endswith("weight") and chosen.state[key].dim() > 1)
        for key in keys
    )


def _observers(chosen: _Candidate) -> dict[str, Tensor]:
    """Return those in the model, or else those of a module around it."""
    own = set(chosen.keys.values())
    tensors = {key: x for key, x in chosen.state.items() if isinstance(key, str) and isinstance(x, Tensor)}
    inside = {key: x for key, x in tensors.items() if key.startswith(chosen.prefix) and key not in own}
    around = {key: x for key, x in tensors.items() if chosen.prefix.startswith(key.partition(f"{OBSERVERS}.")[0])}
    return observer_state(inside) or observer_state({key: x for key, x in around.items() if key not in own})


def _versions(chosen: _Candidate, wanted: Mapping[str, Any]) -> dict[str, Any]:
    """Return each module's version, by which it reads older keys. Where the file has none, it is the present one."""
    saved = getattr(chosen.state, "_metadata", None)
    items = saved.items() if isinstance(saved, dict) else ()
    inside = {
        _bare(f"{name}.".removeprefix(chosen.prefix).rstrip(".")): {"version": each["version"]}
        for name, each in items
        if f"{name}.".startswith(chosen.prefix) and isinstance(each, dict) and isinstance(each.get("version"), int)
    }
    return {name: inside.get(_bare(name), each) for name, each in getattr(wanted, "_metadata", {}).items()}


def _misfit(own: Any, x: Any) -> str | None:
    if origin := _stand_in(x, 8):
        return f"is a pickled {origin}, and not a plain tensor"
    if isinstance(own, Tensor) and not isinstance(x, Tensor):
        return f"is a {type(x).__name__}, and not a tensor"
    if _has_shape(own) and x.shape != own.shape and (own.dim(), x.shape) != (0, (1,)):  # old scalars have one axis
        return f"is {list(x.shape)}, not {list(own.shape)}"
    return None


def _stand_in(x: Any, depth: int) -> str | None:
    """Look through a module's extra state for an object that was not unpickled."""
    if isinstance(x, StandIn) or (isinstance(x, type) and issubclass(x, StandIn)):
        return x.origin
    inner = [*x, *x.values()] if isinstance(x, dict) else x if isinstance(x, list | tuple) else ()
    return next(filter(None, (_stand_in(each, depth - 1) if depth else "deep structure" for each in inner)), None)


def _load(model: nn.Module, wanted: Mapping[str, Any], entries: dict[str, Any], versions: dict[str, Any]) -> list[str]:
    """Load the entries, and return what is wrong. If anything is, the model stays as it was."""
    misfits = {key: fault for key, x in entries.items() if key in wanted and (fault := _misfit(wanted[key], x))}
    faults = [f"{key} {fault}" for key, fault in misfits.items()]
    first: dict[object, str] = {}
    for key in (key for key, x in wanted.items() if key in entries and isinstance(x, Tensor)):
        if not _equal(entries[key], entries[other := first.setdefault(_tie(wanted[key]), key)]):
            faults.append(f"{key} differs from {other}, to which the model ties it")
    state: Any = OrderedDict((key, x) for key, x in entries.items() if key not in misfits)
    state._metadata = versions
    before = [(x, x.detach().clone()) for x in wanted.values() if _has_shape(x)]
    try:
        # Modules rename the keys of their older versions here, so only this can tell which are missing.
        missing, surplus = model.load_state_dict(state, strict=False)
        given = {key for key, x in wanted.items() if _tie(x) in first or _is_counter(key)} | misfits.keys()
        faults = [f"{key} is missing" for key in missing if key not in given] + faults
        faults += [f"{key} is not in the model" for key in surplus]
    except (RuntimeError, ValueError, LookupError, TypeError) as error:
        if isinstance(error, BitwrightError):
            raise
        faults.append(" ".join(str(error).split())[:300])
    if faults:
        with torch.no_grad():
            for x, old in before:
                x.copy_(old)
    return faults
