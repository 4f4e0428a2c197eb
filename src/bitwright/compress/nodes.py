"""Find the autograd nodes that saved the pending tensors, and apply each node's rule."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..graph.inputs import tensors_in
from ..saved_tensors import Saved, saved_by
from ..torch_internals import next_node_number, node_number, saved_slots, view_base
from .block import BlockState, Pending
from .calls import Call
from .codecs import MIN_CHAIN_BITS
from .context import SavedContext
from .encoding import keep_dropout_mask
from .op_facts import Trait, node_traits, op_name
from .recording import record_inner
from .rules import FAMILIES, Rule

_HAVE_SIDE_EFFECTS = ("SyncBatchNorm", "CrossEntropy", "CopySlices")  # so they cannot run again, to be measured


class NodeRules:
    def __init__(self, block: BlockState, rules: Mapping[str, Rule]) -> None:
        self.block, self.rules = block, rules
        self.first_new = next_node_number()  # no earlier node has saved a pending tensor

    def run(self, call: Call, result: Any = None) -> Any:
        """Run a call, unless its result is given, and apply the rules to what it saved."""
        if result is None:
            result = call.function(*call.args, **call.kwargs)
        if not self.block.pending:
            return result
        if call.traits & Trait.DROPOUT and op_name(result.grad_fn) == "NativeDropout":  # which saves only a mask
            for saved in self.block.take_pending():
                keep_dropout_mask(self.block, saved)
        else:
            self.apply(self.take_saved(call), [result] if isinstance(result, Tensor) else tensors_in(result), call)
        return result

    def take_saved(self, call: Call) -> list[Pending]:
        if self.block.bits is not None:
            record_inner(self.block.values, call, self.block.pending)
        return self.block.take_pending()

    def apply(
        self, pending: Sequence[Saved], tensors: list[Tensor], call: Call | None, is_chained: bool = False
    ) -> list[Saved]:
        """Apply the rules of the new nodes behind these tensors, and keep the other pending tensors exact.

        For a call that `is_chained`, return what its chain is to hold.
        """
        block, waiting = self.block, list[Saved]()
        measurement = block.allocator and block.allocator.measurement()
        for ctx, node in self._contexts(set(pending), tensors, call):
            kind = type(ctx.node).__name__
            rule = self.rules.get(kind)
            block.resume(ctx if rule else None)
            if measurement and node is not None and (rule or is_chained) and op_name(node) not in _HAVE_SIDE_EFFECTS:
                measurement.watch(node)
            if block.bits is None:
                ctx.why = "bits=None keeps to what is lossless"
            elif rule is None and kind in FAMILIES:
                ctx.why = f'exact= names "{FAMILIES[kind]}"'
            elif rule is None and call is not None and not is_chained and node_traits(node) & Trait.POINTWISE:
                ctx.why = f"{call.name} runs it where no chain can follow"
            waits = is_chained and not (
                node_traits(ctx.node) & (Trait.KINKED | Trait.ROW_NORM | Trait.BATCH_NORM) or ctx.call == "dropout"
            )
            if rule and not (waits and (block.bits or 0) >= MIN_CHAIN_BITS):
                rule(ctx)
            if waits:
                waiting += [ctx.saved[slot] for slot in sorted(ctx.pending)]
            else:
                ctx.finish()
        return waiting

    def _contexts(
        self, pending: set[Saved], tensors: list[Tensor], call: Call | None
    ) -> list[tuple[SavedContext, Any]]:
        """Return a context for each node, with that node, and one for the tensors whose node is not found."""
        contexts, name = [], "" if call is None else call.name
        for node in _new_nodes(tensors, self.first_new) if pending else ():
            ctx = SavedContext(node, saved_by(node), pending, self.block, name)
            if ctx.pending:
                contexts.append((ctx, node))
                pending.difference_update(ctx.saved.values())
        if call is not None and len(pending) == 1 and (found := _stand_in(call, *pending)) is not None:
            contexts.append((SavedContext(*found, pending, self.block, name), view_base(call.args[0]).grad_fn))
        elif pending:
            contexts.append((SavedContext.without_node(self.block, name or "other", list(pending)), None))
        return contexts


def _new_nodes(tensors: list[Tensor], first: int) -> list[Any]:
    """Return the nodes from number `first` on that save tensors.

    The oldest come first, so that a ReLU's mask exists before the next layer's input is encoded.
    """
    numbers, stack = {}, [x.grad_fn for x in tensors]
    while stack:
        node: Any = stack.pop()
        if node is not None and node not in numbers and (number := node_number(node)) >= first:
            numbers[node] = number
            if number > first:  # or what it reads is older
                stack += [each for each, _ in node.next_functions]
    return [node for node in sorted(numbers, key=numbers.__getitem__) if saved_slots(node.__class__)]


def _stand_in(call: Call, saved: Saved) -> tuple[Any, dict[str, Saved]] | None:
    """Return a node like the one that an in-place op on a view made, and its slot. Autograd hides the real one."""
    if not (
        call.traits & Trait.POINTWISE and call.in_place and call.args and view_base(call.args[0]) is not call.args[0]
    ):
        return None
    if not all(isinstance(each, int | float | str | None) for each in (*call.args[1:], *call.kwargs.values())):
        return None
    node = _node_of(call.function, call.args[1:], tuple(call.kwargs.items()))
    slots = list(saved_by(node))
    return (node, {slots[0]: saved}) if len(slots) == 1 else None


@lru_cache(maxsize=256)
def _node_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(Saved, Saved.restore):
        return function(torch.ones(1, device="cpu", requires_grad=True).clone(), *args, **dict(kwargs)).grad_fn
