"""The function mode. After each torch call it finds the new autograd nodes, and gives what they saved its form."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..graph.inputs import tensors_in
from ..saved_tensors import Saved, foreign_hooks
from ..torch_internals import never_compiled, next_node_number, node_number, saved_slots, traceable_in_mode, view_base
from .chains import Chains
from .chunking import chunked
from .codecs import MIN_CHAIN_BITS
from .context import AttentionCall, BlockState, SavedContext, active, saved_by
from .loss import cross_entropy
from .op_facts import ATTENTION_CALLS, Trait, has_trait, op_name
from .recording import (
    Call,
    callee_of,
    is_activation,
    overwritten_by,
    record,
    record_cast,
    record_inner,
    record_projection,
)
from .replay import Computed, Value, View
from .rules import FAMILIES, Rule, linear_input, without_node
from .values import is_kept

_CHAINED = Trait.POINTWISE | Trait.ROW_NORM | Trait.GATED_UNIT | Trait.COPIES | Trait.CASTS | Trait.DROPOUT
_REDUCING = Trait.STATISTIC | Trait.REDUCES
_OWN_RULE_FIRST = Trait.KINKED | Trait.ROW_NORM
# Through these a tensor can be written to without a change in its version.
_ESCAPES = {"data", "data_ptr", "numpy", "all_reduce", "broadcast"}
# Most calls are among these.
_SAVE_NOTHING = {"shape", "dtype", "device", "ndim", "requires_grad", "size", "dim", "numel", "stride"}
_SAVE_NOTHING |= {"view", "transpose", "permute", "unsqueeze", "expand", "split", "chunk"}
_LINEAR_INPUTS = {"linear": 0, "addmm": 1}  # their positions; the weight comes next
_BACKWARDS = {Tensor.backward, torch.autograd.backward, torch.autograd.grad}
_HAVE_SIDE_EFFECTS = ("SyncBatchNorm", "CrossEntropy", "CopySlices")  # so that they cannot run again, to be measured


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
        name, traits, _ = callee = callee_of(func)
        if name in _SAVE_NOTHING:
            return func(*args, **kwargs)
        if name in _ESCAPES and args and is_activation(args[0]):
            self.values.forget(args[0])
        elif func in _BACKWARDS:
            self.close()
        if not torch.is_grad_enabled():
            return func(*args, **kwargs)
        call = Call(func, callee, args, kwargs)
        if self.block.bits is None or not args or kwargs.get("out") is not None or not self._is_in_charge():
            return self._run(call)
        if traits & Trait.WEIGHTED:
            return self._run_layer(call)
        if traits & (_CHAINED | _REDUCING):
            return self._run_cheap(call)
        return self._run(call, cross_entropy(self.block, call) if name == "cross_entropy" else None)

    def close(self) -> None:
        """Decide on all that is still open."""
        self._apply_rules(self._contexts([], None, 0))
        self.block.resume(None)
        self.chains.end_all()
        self.values.clear()

    def _is_in_charge(self) -> bool:
        """A checkpoint's hooks, or an inner block's, take the saved tensors in its place."""
        blocks = active.blocks
        return bool(blocks) and blocks[-1] is self.block and foreign_hooks() is None

    def _start(self) -> int:
        """Return the number of a call's first node. Earlier ones matter only if unseen code has saved something."""
        first_own = next_node_number()
        if not self.pending:
            self.first_new = first_own
        return first_own

    def _run(self, call: Call, result: Any = None) -> Any:
        first_own = self._start()
        if result is None and self.chunk_bytes is not None and call.traits & Trait.WEIGHTED:
            result = chunked(call.function, call.args, call.kwargs, self.chunk_bytes)
        if result is None:
            result = call.function(*call.args, **call.kwargs)
        self._finish(call, result, first_own)
        return result

    def _finish(self, call: Call, result: Any, first_own: int, value: Value | None = None) -> None:
        if self.pending and (results := [result] if isinstance(result, Tensor) else tensors_in(result)):
            if self.block.bits is not None:
                record_inner(self.values, call, list(self.pending.values()))
            self._apply_rules(self._contexts(results, call, first_own), value)

    def _run_layer(self, call: Call) -> Any:
        self.chains.end_at(call)
        if (x := self._plain_linear_input(call)) is not None:
            result = self._run_linear(call, x)
        elif call.name in ATTENTION_CALLS:
            self.block.attention_call = AttentionCall.before(call.args, call.kwargs, call.name == ATTENTION_CALLS[0])
            try:
                return self._run(call)
            finally:
                self.block.attention_call = None
        else:
            result = self._run(call)
        if "loss" not in self.block.exact:
            record_projection(self.values, call, result)
        return result

    def _plain_linear_input(self, call: Call) -> Tensor | None:
        """Return the input if the call is a Linear with a parameter for its weight, and no rule needs its node."""
        position, allocator = _LINEAR_INPUTS.get(call.name), self.block.allocator
        if position is None or len(call.args) < position + 2 or self.pending or "matmul" in self.block.exact:
            return None
        if allocator is not None and (allocator.layers or allocator.measurement()):
            return None
        x, weight = call.args[position : position + 2]
        return x if type(weight) is nn.Parameter and type(x) is Tensor and x.is_contiguous() else None

    def _run_linear(self, call: Call, x: Tensor) -> Any:
        """Spare the most frequent layer the walk through its nodes, of which autocast and its views make seven."""
        first_own = self._start()
        result = call.function(*call.args, **call.kwargs)
        if len(self.pending) != 1:
            self._finish(call, result, first_own)
            return result
        ((saved, base),) = self.pending.items()
        self.pending.clear()
        if base.dtype != x.dtype and base.shape == x.shape:
            record_cast(self.values, x, base)
        ctx = SavedContext(None, {"input": saved}, [saved], self.block, "Mm" if len(call.tensors()) == 2 else "Addmm")
        self.block.resume(None)
        linear_input(ctx, "input", x.grad_fn)
        ctx.finish()
        return result

    def _run_cheap(self, call: Call) -> Any:
        x, in_place = call.args[0], call.in_place
        overwritten = overwritten_by(self.values, x) if in_place and is_activation(x) else None
        source, first_own = x.grad_fn if in_place else None, self._start()
        result = call.function(*call.args, **call.kwargs)
        if call.traits & _REDUCING:
            self._finish(call, result, first_own, self._reduced(call, x))
        elif (result is x and not in_place) or not is_activation(result) or not self._joins_chain(call, result):
            self._finish(call, result, first_own)
        elif not self.pending:
            record(self.values, call, result, overwritten, saves=False)
        else:
            overwritten = self._copy_of(call, overwritten, source) if in_place else None
            value = record(self.values, call, result, overwritten, saves=True)
            self._finish(call, result, first_own, value)
            if value is not None and len(value.inputs) > 1:
                self.values.record(result, value)  # again, now that its inputs may be needed anyway
            elif value is not None and call.traits & Trait.ROW_NORM:
                is_kept(value.inputs[0])  # so that the chain takes the norm's codes, and lets go of the floats
        return result

    def _reduced(self, call: Call, x: Any) -> Value | None:
        """Mark the input of a reduction, and return it if the reduction saves it."""
        if not (is_activation(x) and x.requires_grad):
            return None
        view = self.values.view(x) if call.traits & Trait.STATISTIC else self.values.computed(x)
        if view is None:
            return None
        view.value.is_reduced = True
        return view.value if call.traits & Trait.STATISTIC else None

    def _joins_chain(self, call: Call, result: Tensor) -> bool:
        """Rows' statistics do not. Nor does an activation at few bits, where its own rule takes no more memory."""
        return result.shape[-1] > 1 and not (call.traits & Trait.SMOOTH and (self.block.bits or 0) < MIN_CHAIN_BITS)

    def _copy_of(self, call: Call, overwritten: View | None, source: Any) -> View | None:
        """Return what an in-place call overwrote, as the copy that autograd made of it, if there is one."""
        x, storages = call.args[0], {each.untyped_storage() for each in call.tensors()}
        for each in self.pending.values():
            if each.shape == x.shape and each.dtype == x.dtype and each.untyped_storage() not in storages:
                if overwritten is None:
                    return self.values.view(each, source)
                self.values.record(each, Computed(each, None, (overwritten,)))
        return overwritten

    def _contexts(self, results: list[Tensor], call: Call | None, first_own: int) -> list[tuple[SavedContext, Any]]:
        """Return a context for each new node behind `results`, with that node, and one for the other pending tensors.

        Nodes numbered below `first_own` come from code that no function mode sees, and not from this call.
        """
        contexts, pending, name = [], set(self.pending), "" if call is None else call.name
        self.pending.clear()
        for number, node in _new_nodes(results, self.first_new):
            ctx = SavedContext(node, saved_by(node), pending, self.block, name if number >= first_own else "")
            if ctx.pending:
                contexts.append((ctx, node))
                pending.difference_update(ctx.saved.values())
        if call is not None and len(pending) == 1 and (found := _stand_in(call, results[0], *pending)) is not None:
            contexts.append((SavedContext(*found, pending, self.block, name), view_base(results[0]).grad_fn))
        elif pending:
            saved = {str(index): each for index, each in enumerate(pending)}
            contexts.append((SavedContext(None, saved, pending, self.block, name), None))
        self.first_new = next_node_number()
        return contexts

    def _apply_rules(self, contexts: list[tuple[SavedContext, Any]], value: Value | None = None) -> None:
        """`value` is the result of a call in a chain, whose nodes then wait for the chain's end."""
        block = self.block
        measurement = block.allocator and block.allocator.measurement()
        for ctx, node in contexts:
            kind = type(ctx.node).__name__
            rule, is_chained = self.rules.get(kind), value is not None and bool(ctx.call) and node is not None
            block.resume(ctx if rule else None)
            if measurement and (rule or is_chained) and op_name(node) not in _HAVE_SIDE_EFFECTS:
                measurement.watch(node)
            if block.bits is None:
                ctx.why = "bits=None keeps to what is lossless"
            elif rule is None and kind in FAMILIES:
                ctx.why = f'exact= names "{FAMILIES[kind]}"'
            waits = is_chained and not (has_trait(ctx.name, _OWN_RULE_FIRST) or has_trait(ctx.call, Trait.DROPOUT))
            if rule and not (waits and (block.bits or 0) >= MIN_CHAIN_BITS):
                rule(ctx)
            if waits and value is not None:
                self.chains.add(ctx, node, value, without_node(rule, ctx))
            else:
                ctx.finish()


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
    if not (call.traits & Trait.POINTWISE and call.in_place and is_plain and view_base(result) is not result):
        return None
    node = _node_of(call.function, call.args[1:], tuple(call.kwargs.items()))
    slots = list(saved_by(node))
    return (node, {slots[0]: saved}) if len(slots) == 1 else None


@lru_cache(maxsize=256)
def _node_of(function: Callable[..., Any], args: tuple[Any, ...], kwargs: tuple[tuple[str, Any], ...]) -> Any:
    with torch.autograd.graph.saved_tensors_hooks(Saved, Saved.restore):
        return function(torch.ones(1, device="cpu", requires_grad=True).clone(), *args, **dict(kwargs)).grad_fn
