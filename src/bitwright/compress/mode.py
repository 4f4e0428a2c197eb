"""The function mode. After each torch call it finds the new autograd nodes, and gives what they saved its form."""

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..graph.inputs import tensors_in
from ..saved_tensors import Saved, foreign_hooks
from ..torch_internals import never_compiled, next_node_number, node_number, saved_slots, traceable_in_mode, view_base
from .chains import Chains
from .chunking import chunked
from .codecs import MIN_CHAIN_BITS
from .context import AttentionCall, BlockState, SavedContext, active, saved_by
from .loss import cross_entropy
from .op_facts import ATTENTION_CALLS, Trait, has_trait
from .recording import Call, is_activation, overwritten_by, record, record_inner, record_projection
from .replay import Computed, Value
from .rules import FAMILIES, Rule, without_node
from .values import is_kept

_CHAINED = Trait.POINTWISE | Trait.ROW_NORM | Trait.GATED_UNIT | Trait.COPIES | Trait.CASTS | Trait.DROPOUT
_OWN_RULE_FIRST = Trait.KINKED | Trait.ROW_NORM
# Through these a tensor can be written to without a change in its version.
_ESCAPES = {"data", "data_ptr", "numpy", "all_reduce", "broadcast"}
_QUERIES = {"shape", "dtype", "device", "ndim", "requires_grad", "size", "dim", "numel", "stride"}  # most calls
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_HAS_SIDE_EFFECTS = ("SyncBatchNorm", "CrossEntropy", "CopySlices")  # so that they cannot run again, to be measured


@lru_cache(maxsize=4096)
def _name_of(function: Callable[..., Any]) -> str:
    """Return a function's name. One that is not torch's own gets a name that no table holds."""
    name, module = getattr(function, "__name__", ""), getattr(function, "__module__", None) or "torch"
    if name == "__get__":  # an attribute
        return getattr(getattr(function, "__self__", None), "__name__", name)
    return name if module.partition(".")[0] == "torch" and not module.startswith("torch._ops") else f"{module}.{name}"


class CompressionMode(TorchFunctionMode):
    def __init__(self, block: BlockState, rules: Mapping[str, Rule], chunk_bytes: int | None) -> None:
        super().__init__()
        self.pending, self.block, self.values, self.chunk_bytes = block.pending, block, block.values, chunk_bytes
        self.rules, self.chains, self.first_new = rules, Chains(block), next_node_number()

    @never_compiled
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return traceable_in_mode(func)(*args, **kwargs)
        name = _name_of(func)
        if name in _ESCAPES and args and is_activation(args[0]):
            self.values.forget(args[0])
        elif func in _BACKWARDS:
            self.close()
        if name in _QUERIES or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        call = Call(func, name, args, kwargs)
        if self.block.bits is None or not args or not self._is_in_charge() or kwargs.get("out") is not None:
            return self._run(call)
        if call.is_a(Trait.WEIGHTED):
            return self._run_layer(call)
        if call.is_a(_CHAINED | Trait.STATISTIC | Trait.REDUCES):
            return self._run_cheap(call)
        return self._run(call, cross_entropy(self.block, call) if call.name == "cross_entropy" else None)

    def close(self) -> None:
        """Decide on all that is still open."""
        self._apply_rules(self._contexts([], "", 0))
        with torch.no_grad():
            self.block.resume(None)
            self.chains.end_all()
        self.values.clear()

    def _is_in_charge(self) -> bool:
        """A checkpoint's hooks, or an inner block's, take the saved tensors in its place."""
        return bool(active.blocks) and active.blocks[-1] is self.block and foreign_hooks() is None

    def _run(self, call: Call, result: Any = None) -> Any:
        first_own = next_node_number()
        if result is None and self.chunk_bytes is not None:
            result = chunked(call.function, call.args, call.kwargs, self.chunk_bytes)
        if result is None:
            result = call.function(*call.args, **call.kwargs)
        if self.pending and (results := [result] if isinstance(result, Tensor) else tensors_in(result)):
            if self.block.bits is not None:
                record_inner(self.values, call, list(self.pending.values()))
            self._apply_rules(self._contexts(results, call.name, first_own, call))
        return result

    def _run_layer(self, call: Call) -> Any:
        with torch.no_grad():
            self.chains.end_at(tensors_in(call.args) if call.name == "einsum" else call.tensors())
        if call.name in ATTENTION_CALLS:
            self.block.attention_call = AttentionCall.before(call.args, call.kwargs, call.name == ATTENTION_CALLS[0])
        try:
            result = self._run(call)
        finally:
            self.block.attention_call = None
        if "loss" not in self.block.exact and is_activation(result) and result.requires_grad:
            record_projection(self.values, call, result)
        return result

    def _run_cheap(self, call: Call) -> Any:
        x, in_place = call.args[0], call.is_in_place()
        overwritten = overwritten_by(self.values, x) if in_place and is_activation(x) else None
        source, first_own = x.grad_fn if in_place else None, next_node_number()
        result = call.function(*call.args, **call.kwargs)
        value: Value | None = None
        if call.is_a(Trait.STATISTIC | Trait.REDUCES):
            if is_activation(x) and x.requires_grad:
                view = self.values.view(x) if call.is_a(Trait.STATISTIC) else self.values.computed(x)
                if view is not None:
                    view.value.is_reduced = True
                    value = view.value if call.is_a(Trait.STATISTIC) else None
        elif is_activation(result) and result.shape[-1] > 1 and not self._keeps_own_rule(call):
            if in_place and self.pending:
                overwritten = self._copy_of(call, overwritten, source)
            value = record(self.values, call, result, overwritten)
        if self.pending and (results := [result] if isinstance(result, Tensor) else tensors_in(result)):
            record_inner(self.values, call, list(self.pending.values()))
            self._apply_rules(self._contexts(results, call.name, first_own, call), value)
            if isinstance(value, Computed) and value.operands and not call.is_a(Trait.STATISTIC):
                self.values.record(result, value)  # again, now that its inputs may be needed anyway
        return result

    def _keeps_own_rule(self, call: Call) -> bool:
        """With few bits, an activation's derivative and the next layer's input take no more than a chain's input."""
        return (self.block.bits or 0) < MIN_CHAIN_BITS and call.is_a(Trait.SMOOTH)

    def _copy_of(self, call: Call, overwritten: Any, source: Any) -> Any:
        """Return what an in-place call overwrote, as the copy that autograd made of it, if there is one."""
        x, storages = call.args[0], {each.untyped_storage() for each in call.tensors()}
        for each in self.pending.values():
            if each.shape == x.shape and each.dtype == x.dtype and each.untyped_storage() not in storages:
                if overwritten is None:
                    return self.values.view(each, source)
                self.values.record(each, Computed(each, None, (overwritten,)))
        return overwritten

    def _contexts(
        self, results: list[Tensor], name: str, first_own: int, call: Call | None = None
    ) -> list[tuple[SavedContext, Any]]:
        """Return a context for each new node behind `results`, with that node, and one for the other pending tensors.

        Nodes numbered below `first_own` come from code that no function mode sees, and not from this call.
        """
        contexts, pending = [], dict.fromkeys(self.pending)
        self.pending.clear()
        for number, node in _new_nodes(results, self.first_new):
            ctx = SavedContext(node, saved_by(node), pending, self.block, name if number >= first_own else "")
            if ctx.pending:
                contexts.append((ctx, node))
                for each in ctx.saved.values():
                    pending.pop(each, None)
        if call is not None and len(pending) == 1 and (found := _stand_in(call, results[0], *pending)) is not None:
            contexts.append(
                (SavedContext(found[0], found[1], pending, self.block, name), view_base(results[0]).grad_fn)
            )
        elif pending:
            saved = {str(index): each for index, each in enumerate(pending)}
            contexts.append((SavedContext(None, saved, pending, self.block, name), None))
        self.first_new = next_node_number()
        return contexts

    def _apply_rules(self, contexts: list[tuple[SavedContext, Any]], value: Value | None = None) -> None:
        """`value` is the result of a call in a chain, whose nodes then wait for the chain's end."""
        block = self.block
        measurement = block.allocator and block.allocator.measurement()
        with torch.no_grad():
            for ctx, node in contexts:
                kind = type(ctx.node).__name__
                rule, is_chained = self.rules.get(kind), value is not None and bool(ctx.call) and node is not None
                block.resume(ctx if rule else None)
                if (
                    measurement
                    and (rule or is_chained)
                    and type(node).__name__.partition("Backward")[0] not in _HAS_SIDE_EFFECTS
                ):
                    measurement.watch(node)
                if block.bits is None:
                    ctx.why = "bits=None keeps to what is lossless"
                elif rule is None and kind in FAMILIES:
                    ctx.why = f'exact= names "{FAMILIES[kind]}"'
                goes_first = (
                    not is_chained or has_trait(ctx.name, _OWN_RULE_FIRST) or has_trait(ctx.call, Trait.DROPOUT)
                )
                if rule and (goes_first or (block.bits or math.inf) < MIN_CHAIN_BITS):
                    rule(ctx)
                if goes_first or value is None:
                    ctx.finish()
                else:
                    self.chains.add(ctx, node, value, without_node(rule, ctx))
            if isinstance(value, Computed) and has_trait(contexts[-1][0].name if contexts else "", Trait.ROW_NORM):
                is_kept(value.inputs[0])  # so that the chain takes the norm's codes, and lets go of the floats


def _new_nodes(results: list[Tensor], first: int) -> list[tuple[int, Any]]:
    """Return the nodes from number `first` on that save tensors, with their numbers.

    The oldest come first, so that a ReLU's mask exists before the next layer's input is encoded.
    """
    numbers, stack = {}, [x.grad_fn for x in results]
    while stack:
        node: Any = stack.pop()
        if node is not None and node not in numbers and (number := node_number(node)) >= first:
            numbers[node] = number
            stack += [each for each, _ in node.next_functions]
    saving = [(number, node) for node, number in numbers.items() if saved_slots(node.__class__)]
    return sorted(saving, key=itemgetter(0))


def _stand_in(call: Call, result: Tensor, saved: Saved) -> tuple[Any, dict[str, Saved]] | None:
    """Return a node like the one that an in-place op on a view made, and its slot. Autograd hides the real one."""
    is_plain = all(isinstance(each, int | float | str | None) for each in (*call.args[1:], *call.kwargs.values()))
    if not (call.is_a(Trait.POINTWISE) and call.is_in_place() and is_plain and view_base(result) is not result):
        return None
    node = _node_of(call.function, call.args[1:], tuple(call.kwargs.items()))
    slots = list(saved_by(node))
    return (node, {slots[0]: saved}) if len(slots) == 1 else None


@lru_cache(maxsize=256)
def _node_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(Saved, Saved.restore):
        return function(torch.ones(1, device="cpu", requires_grad=True).clone(), *args, **dict(kwargs)).grad_fn
