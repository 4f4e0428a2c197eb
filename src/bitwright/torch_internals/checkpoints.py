"""Find the running `torch.utils.checkpoint` calls. PyTorch has no hook that tells of them, so this reads the stack."""

import sys
from collections.abc import Callable
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

import torch.utils.checkpoint
from torch.autograd.function import FunctionCtx

from .lookup import unsupported


class Checkpoint(NamedTuple):
    """A running `torch.utils.checkpoint` call. In backward it calls the attribute `recompute` of `owner`."""

    owner: Any
    recompute: str

    def wrap_recompute(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        setattr(self.owner, self.recompute, wrap(getattr(self.owner, self.recompute)))


def enclosing_checkpoints() -> list[Checkpoint]:
    """Return the checkpoint calls on this thread's stack, innermost first."""
    found, calls, own_globals = [], 0, vars(torch.utils.checkpoint)
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is own_globals:
            calls += frame.f_code.co_name == "checkpoint"
            if (checkpoint := _held_by(frame)) is not None:
                found.append(checkpoint)
        frame = frame.f_back
    if len(found) < calls:
        raise unsupported("Checkpointing a prepared model", "the function that it runs again cannot be found")
    return found


def _held_by(frame: FrameType) -> Checkpoint | None:
    """Locals are told by their types, which outlast their names."""
    for local in frame.f_locals.values():
        if isinstance(local, GeneratorType):
            for each in local.gi_frame.f_locals.values() if local.gi_frame else ():
                if type(each).__module__ == frame.f_globals["__name__"] and hasattr(each, "recompute_fn"):
                    return Checkpoint(each, "recompute_fn")
        elif frame.f_code.co_name == "forward" and isinstance(local, FunctionCtx) and hasattr(local, "run_function"):
            return Checkpoint(local, "run_function")
    return None
