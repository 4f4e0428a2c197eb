"""The function mode, which sees each torch call and gives what it saved its form.

A step is often limited by the host. So the most frequent calls, a Linear and a chain's ops, go without `nodes`' walk.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..graph.inputs import tensors_in
from ..saved_tensors import Saved, foreign_hooks
from ..torch_internals import never_compiled, next_node_number, traceable_in_mode, view_base
from .calls import Call, callee_of, is_activation, is_large
from .chains import Chains
from .chunking import chunked
from .codecs import MIN_CHAIN_BITS, CastAgain
from .context import AttentionCall, BlockState, Pending, SavedContext, active
from .loss import cross_entropy
from .nodes import NodeRules
from .op_facts import ATTENTION_CALLS, Trait, op_name
from .recording import cast_of, overwritten_by, record_inner, record_projection, share_casts, value_of
from .replay import Computed, Input, Value, View
from .rules import Rule, linear_input

_CHAINED = Trait.POINTWISE | Trait.ROW_NORM | Trait.GATED_UNIT | Trait.COPIES | Trait.CASTS | Trait.DROPOUT
_REDUCING = Trait.STATISTIC | Trait.REDUCES
_HAS_OWN_RULE = Trait.KINKED | Trait.ROW_NORM | Trait.DROPOUT
_SAVE_NOTHING = {"shape", "dtype", "device", "ndim", "requires_grad", "size", "dim", "numel", "stride"}
_SAVE_NOTHING |= {"view", "transpose", "permute", "unsqueeze", "expand", "split", "chunk"}
# Through these a tensor can be written to without a change in its version.
_ESCAPES = {"data", "data_ptr", "numpy", "all_reduce", "broadcast"}
_BACKWARDS = {"backward", "grad"}
_LINEAR_INPUTS = {"linear": 0, "addmm": 1}  # their positions; the weight comes next


class CompressionMode(TorchFunctionMode):
    def __init__(self, block: BlockState, rules: Mapping[str, Rule], chunk_bytes: int | None) -> None:
        super().__init__()
        self.block, self.values, self.pending, self.chunk_bytes = block, block.values, block.pending, chunk_bytes
        self.nodes, self.chains = NodeRules(block, rules), Chains(block)

    @never_compiled
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return traceable_in_mode(func)(*args, **kwargs)
        name, traits, _ = callee = callee_of(func)
        if name in _SAVE_NOTHING:
            return func(*args, **kwargs)
        if name in _ESCAPES and args and is_large(args[0]):
            self.values.forget(args[0])
        elif name in _BACKWARDS and func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            self.close()
        # A checkpoint's hooks, or an inner block's, take the saved tensors in this block's place.
        if not torch.is_grad_enabled() or foreign_hooks() is not None or self.block not in active.blocks[-1:]:
            return func(*args, **kwargs)
        call = Call(func, callee, args, kwargs)
        if self.pending:  # code that no function mode sees has saved them, such as a custom autograd function
            self.nodes.apply(self.block.take_pending(), tensors_in((args, kwargs)), None)
        self.nodes.first_new = next_node_number()
        if self.block.bits is None or not args or kwargs.get("out") is not None:
            return self._run(call)
        if traits & Trait.WEIGHTED:
            return self._run_layer(call)
        if traits & (_CHAINED | _REDUCING):
            return self._run_cheap(call)
        return self._run(call, cross_entropy(self.block, call) if name == "cross_entropy" else None)

    def close(self) -> None:
        """Decide on all that is still open."""
        self.nodes.apply(self.block.take_pending(), [], None)
        self.block.resume(None)
        self.chains.end_all()
        self.values.clear()

    def _run(self, call: Call, result: Any = None) -> Any:
        if result is None:
            result = call.function(*call.args, **call.kwargs)
        if not self.pending:
            return result
        if call.traits & Trait.DROPOUT and type(result.grad_fn).__name__ == "NativeDropoutBackward0":  # only a mask
            SavedContext.without_node(self.block, "NativeDropout", self.block.take_pending()).finish()
        else:
            self.nodes.apply(self._saved_by(call), [result] if isinstance(result, Tensor) else tensors_in(result), call)
        return result

    def _saved_by(self, call: Call) -> list[Pending]:
        if self.block.bits is not None:
            record_inner(self.values, call, self.pending)
        return self.block.take_pending()

    def _run_layer(self, call: Call) -> Any:
        name = call.name
        self.chains.end_at(tensors_in(call.args) if name == "einsum" else (*call.args, *call.kwargs.values()))
        if (x := self._plain_linear_input(call)) is not None:
            result = self._run_linear(call, x)
        elif name in ATTENTION_CALLS:
            self.block.attention_call = AttentionCall.before(call.args, call.kwargs, name == ATTENTION_CALLS[0])
            try:
                return self._run(call)
            finally:
                self.block.attention_call = None
        else:
            result = self._run(
                call, self.chunk_bytes and chunked(call.function, call.args, call.kwargs, self.chunk_bytes)
            )
        if name in ("linear", "matmul") and "loss" not in self.block.exact:
            record_projection(self.values, call, result)
        return result

    def _plain_linear_input(self, call: Call) -> Tensor | None:
        """Return the input if the call is a Linear with a parameter for its weight, and no rule needs its node."""
        position, allocator = _LINEAR_INPUTS.get(call.name), self.block.allocator
        if position is None or len(call.args) < position + 2 or "matmul" in self.block.exact:
            return None
        x, weight = call.args[position : position + 2]
        if allocator is not None and weight.requires_grad and (allocator.layers or allocator.measurement()):
            return None
        is_plain = type(weight) is nn.Parameter and type(x) is Tensor and weight.ndim == 2
        return x if is_plain and x.is_contiguous() and weight.is_contiguous() else None

    def _run_linear(self, call: Call, x: Tensor) -> Any:
        result = call.function(*call.args, **call.kwargs)
        weight = call.args[_LINEAR_INPUTS[call.name] + 1]
        if len(self.pending) != 1 or (saved := self.pending[0]()) is None:
            return self._run(call, result)
        held, base, block = saved.restore(), saved.base, self.block
        is_cast = held.dtype != x.dtype
        block.take_pending()
        block.resume(None)
        if not weight.requires_grad:  # then all that is saved is autocast's copy of it, which is as good as a weight
            saved.replace(CastAgain(Saved(weight)), held.stride())
            return result
        op = "Mm" if call.name == "linear" and len(call.tensors()) == 2 else "Addmm"
        if (view := self.values.known(x)) is not None and block.is_free(view.value):
            value = cast_of(view, base) if is_cast else view.value
            block.replay(op, saved, View(value, held.shape, held.stride(), 0 if is_cast else view.offset), is_cast)
            return result
        if is_cast:
            share_casts(self.values, x, base)
        linear_input(SavedContext.without_node(block, op, [saved]), x.grad_fn)
        return result

    def _run_cheap(self, call: Call) -> Any:
        if call.name == "layer_norm" and is_activation(call.args[0]):
            call.args = (call.args[0].contiguous(), *call.args[1:])  # as its kernels would, in both directions
        x, in_place, traits = call.args[0], call.in_place, call.traits
        overwritten = overwritten_by(self.values, x) if in_place and is_activation(x) else None
        source = x.grad_fn if in_place else None
        result = call.function(*call.args, **call.kwargs)
        if traits & _REDUCING:
            value = self._reduced(call, x)
            return self._run(call, result) if value is None else self._link(call, result, value)
        # With few bits, an activation's own rule takes no more memory than a chain's input.
        if not is_large(result) or (traits & Trait.SMOOTH and (self.block.bits or 0) < MIN_CHAIN_BITS):
            return self._run(call, result)
        if in_place and self.pending:
            overwritten = self._copy_of(call, overwritten, source)
        computed = value_of(self.values, call, result, overwritten, bool(self.pending))
        if computed is None:
            return self._run(call, result)
        self.values.record(result, computed)
        if self.pending:
            first = (
                [each for found in self.pending if (each := found()) and each.base is view_base(x)]
                if traits & Trait.ROW_NORM
                else []
            )
            self._link(call, result, computed)
            if len(computed.inputs) > 1:
                self.values.record(result, computed)  # again, now that its inputs may be needed anyway
            elif traits & Trait.ROW_NORM and computed.inputs[0].is_kept():  # which takes the norm's codes
                self._restore_once(first, computed.args[0])
        return result

    def _restore_once(self, saved: list[Pending], view: View) -> None:
        """Let a norm's backward have the input that the next layer's has just restored."""
        for each in saved:
            if (
                isinstance(view.value, Input)
                and each.form is view.value.saved.form is not None
                and each.shape == view.shape
            ):
                each.form, each.strides = view, None
                view.value.readers += self.block.caches

    def _link(self, call: Call, result: Any, value: Value) -> Any:
        """Let what a call saved wait for its chain's end, apart from what a rule of its own takes first."""
        block, last = self.block, result if isinstance(result, Tensor) else result[0]
        saved: list[Any] = self._saved_by(call)
        if call.traits & _HAS_OWN_RULE or (block.bits or 0) < MIN_CHAIN_BITS or not block.caches:
            saved = self.nodes.apply(saved, [last], call, is_chained=True)
        else:
            block.resume(None)
        if saved:
            node = view_base(last).grad_fn if call.in_place else last.grad_fn
            if others := self.chains.add(call, node, saved, value):
                SavedContext.without_node(block, op_name(node), others).finish("it is a small operand of a chain")
        return result

    def _reduced(self, call: Call, x: Any) -> Value | None:
        """Mark the input of a reduction, and return it if the reduction has saved it."""
        if not (is_large(x) and x.requires_grad):
            return None
        saves = call.traits & Trait.STATISTIC and self.pending and is_activation(x)
        value = self.values.view(x).value if saves else self.values.of(x).computed
        if value is not None:
            value.is_reduced = True
        return value if saves else None

    def _copy_of(self, call: Call, overwritten: View | None, source: Any) -> View | None:
        """Return what an in-place call overwrote, as the copy that autograd made of it, if there is one."""
        x, storages = call.args[0], {each.untyped_storage() for each in call.tensors()}
        for copy in [each.base for found in self.pending if (each := found()) is not None]:
            if copy.shape == x.shape and copy.dtype == x.dtype and copy.untyped_storage() not in storages:
                if overwritten is None:
                    return self.values.view(copy, source)
                self.values.record(copy, Computed(copy, None, (overwritten,)))
        return overwritten
