"""The private APIs that show what autograd is doing, and what its nodes have saved."""

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, TypeVar

import torch

from .lookup import needed, unsupported

T = TypeVar("T")

COMPRESSION = "compress_activations"
_AOT_AUTOGRAD = "torch._functorch._aot_autograd"

_FUNCTION_GLOBALS = vars(torch.autograd.function)

_top_hooks = needed(
    "torch._C:_autograd._top_saved_tensors_default_hooks", "A prepared model under checkpointing or saved-tensor hooks"
)
_graph_task = needed("torch._C:_current_graph_task_id", "A prepared model")
# In one of a node's hooks: that node. A hook that held its node would never be freed.
running_node = needed("torch._C:_current_autograd_node", "Adaptive bits")


def _no_hooks() -> Any:
    """The public API tells whether there are hooks, but not whose."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return None
    except RuntimeError:
        pass
    return _top_hooks()


# The innermost saved-tensor hooks, or None.
saved_tensor_hooks: Callable[[], Any] = partial(_top_hooks, False) if _top_hooks else _no_hooks
shows_hooks = bool(_top_hooks)  # whether that can tell whose they are
# The number that autograd will give this thread's next node.
next_node_number: Callable[[], int] = needed("torch._C:_autograd._get_sequence_nr", COMPRESSION)


def in_backward() -> bool:
    return _graph_task() != -1 if _graph_task or not running_node else running_node() is not None


def backward_number() -> int | None:
    """Return a number that tells the running backward from others, or None if this torch has none."""
    return _graph_task() if _graph_task else None


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without the Python that serves `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def node_number(node: Any) -> int:
    try:
        return node._sequence_nr()
    except AttributeError as error:
        raise unsupported(COMPRESSION, error) from error


@cache
def saved_slots(node_type: type) -> list[str]:
    """Return the names under which this kind of autograd node saves tensors."""
    slots = [name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_")]
    if not slots and not _shows_slots():
        raise unsupported(COMPRESSION, "autograd's nodes have no _raw_saved_ attributes")
    return slots


def _shows_slots() -> bool:
    """A custom function's node always has one. If that is not found, no node's are, and nothing would be compressed."""
    return hasattr(torch.autograd.function.BackwardCFunction, "_raw_saved_tensors")


def require_slots(node: Any, *slots: str) -> None:
    """Refuse a node that has other slots than a rule knows, where the rule would take them for empty."""
    if absent := [slot for slot in slots if slot not in saved_slots(node.__class__)]:
        raise unsupported(f"{COMPRESSION}, unless exact= names this op,", f"{type(node).__name__} has no {absent[0]}")


def packed_in(node: Any, slot: str) -> list[Any]:
    """Return what the pack hook returned for the tensors in a slot."""
    try:
        found = getattr(node, f"_raw_saved_{slot}")
        return [None if each is None else each.data for each in (found if isinstance(found, tuple) else [found])]
    except RuntimeError:  # a backward has freed them
        return []
    except AttributeError as error:
        raise unsupported(COMPRESSION, error) from error


def packed_by(node: Any, kind: type[T]) -> dict[str, T]:
    """Return all of this kind that the pack hook returned for a node, by slot. Several in one slot are numbered."""
    found = {}
    try:
        for slot in saved_slots(node.__class__):
            held = getattr(node, "_raw_saved_" + slot)
            if type(held) is not tuple:
                if held is not None and isinstance(packed := held.data, kind):
                    found[slot] = packed
                continue
            for index, each in enumerate(held):
                if each is not None and isinstance(packed := each.data, kind):
                    found[f"{slot}{index}" if len(held) > 1 else slot] = packed
    except RuntimeError:  # a backward has freed them
        return {}
    except AttributeError as error:
        raise unsupported(COMPRESSION, error) from error
    return found


def saved_value(node: Any, name: str) -> Any:
    """Return a number or tensor that the node saved."""
    try:
        return getattr(node, f"_saved_{name}")
    except AttributeError as error:
        raise unsupported(COMPRESSION, error) from error


def fused_attention(variant: str) -> Callable[..., tuple[Any, ...]]:
    """Return one of the kernels behind `scaled_dot_product_attention`. It returns the output, then the log-sum-exp."""
    return needed(f"torch:ops.aten._scaled_dot_product_{variant}", f'{COMPRESSION} without exact=["attention"]')


def saver() -> Literal["compiled graph", "checkpoint", "op"]:
    """Return what saves the tensor in the running pack hook. A checkpoint saves its segment's inputs."""
    frame = sys._getframe(1).f_back
    if frame is not None and frame.f_globals is _FUNCTION_GLOBALS:  # `Function.apply`, so ask who called that
        frame = frame.f_back
    module = "" if frame is None else frame.f_globals.get("__name__", "")  # autograd's own threads have no caller
    if module.startswith(_AOT_AUTOGRAD):
        return "compiled graph"
    return "checkpoint" if module == "torch.utils.checkpoint" else "op"
