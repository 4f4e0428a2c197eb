"""The function mode, which sees each torch call and gives what it saved its form.

A step is often limited by the host. So the most frequent calls, a Linear and a chain's ops, go without `nodes`' walk.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..graph.inputs import tensors_in
from ..saved_tensors import foreign_hooks
from ..torch_internals import in_function_transform, never_compiled, next_node_number, shows_hooks, traceable_in_mode
from .block import AttentionCall, BlockState, active
from .calls import Call, callee_of
from .chains import Chains
from .chunking import chunked
from .context import SavedContext
from .linking import CHEAP, Linker
from .loss import cross_entropy
from .nodes import NodeRules
from .op_facts import ATTENTION_CALLS, Trait
from .recording import cast_of, record_projection, share_casts
from .replay import CastAgain, Constant, View
from .rules import Rule, linear_input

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
        self.linker = Linker(block, self.nodes, self.chains)

    @never_compiled
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return traceable_in_mode(func)(*args, **kwargs)
        name, traits, _ = callee = callee_of(func)
        if name in _SAVE_NOTHING:
            return func(*args, **kwargs)
        if name in _ESCAPES and args and isinstance(args[0], Tensor):
            self.values.forget(args[0])
        elif name in _BACKWARDS and func in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
            self.close()
        # A checkpoint's hooks, or an inner block's, take the saved tensors in this block's place.
        if not torch.is_grad_enabled() or (shows_hooks and foreign_hooks()) or self.block not in active.blocks[-1:]:
            return func(*args, **kwargs)
        if in_function_transform():  # whose tensors have no memory of their own
            return func(*args, **kwargs)
        call = Call(func, callee, args, kwargs)
        if self.pending:  # code that no function mode sees has saved them, such as a custom autograd function
            self.nodes.apply(self.block.take_pending(), tensors_in((args, kwargs)), None)
        self.nodes.first_new = next_node_number()
        if self.block.bits is None or not args or kwargs.get("out") is not None:
            return self.nodes.run(call)
        if traits & Trait.WEIGHTED:
            return self._run_layer(call)
        if traits & CHEAP:
            return self.linker.run(call)
        # A checkpoint would run torch's own loss in backward, so ours needs to know that none is open.
        return self.nodes.run(
            call, cross_entropy(self.block, call) if name == "cross_entropy" and shows_hooks else None
        )

    def close(self) -> None:
        """Decide on all that is still open."""
        self.nodes.apply(self.block.take_pending(), [], None)
        self.block.resume(None)
        self.chains.end_all()
        self.values.clear()

    def _run_layer(self, call: Call) -> Any:
        name = call.name
        self.chains.end_at(tensors_in(call.args) if name == "einsum" else (*call.args, *call.kwargs.values()))
        if (x := self._plain_linear_input(call)) is not None:
            result = self._run_linear(call, x)
        elif name in ATTENTION_CALLS:
            self.block.attention_call = AttentionCall.before(call.args, call.kwargs, name == ATTENTION_CALLS[0])
            try:
                return self.nodes.run(call)
            finally:
                self.block.attention_call = None
        else:
            result = self.nodes.run(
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
            return self.nodes.run(call, result)
        held, base, block = saved.restore(), saved.base, self.block
        is_cast = held.dtype != x.dtype
        if weight.requires_grad and (base.requires_grad, held.numel()) != (x.requires_grad, x.numel()):
            return self.nodes.run(call, result)  # it is a copy of the weight, which autocast cached under `no_grad`
        block.take_pending()
        block.resume(None)
        if not weight.requires_grad:  # then all that is saved is autocast's copy of it, which is as good as a weight
            saved.replace(CastAgain(Constant(weight)), held.stride())
            return result
        op = "Mm" if call.name == "linear" and (*call.args, call.kwargs.get("bias"))[2] is None else "Addmm"
        if (view := self.values.for_layer(x)) is not None and block.is_free(view.value):
            value = cast_of(view, base) if is_cast else view.value
            block.replay(op, saved, View(value, held.shape, held.stride(), 0 if is_cast else view.offset), is_cast)
            return result
        if is_cast:
            share_casts(self.values, x, base)
        linear_input(SavedContext.without_node(block, op, [saved]), x.grad_fn)
        return result
