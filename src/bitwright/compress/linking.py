"""Run a cheap call, and link it into its chain."""

import math
from typing import Any

from torch import Tensor

from ..torch_internals import view_base
from .block import BlockState
from .calls import Call, callee_of, is_activation, is_large
from .chains import Chains
from .codecs import MIN_CHAIN_BITS
from .context import SavedContext
from .nodes import NodeRules
from .op_facts import Trait, op_name
from .recording import overwritten_by, value_of
from .replay import Computed, Input, Value, View

_REDUCING = Trait.STATISTIC | Trait.REDUCES
_HAS_OWN_RULE = Trait.KINKED | Trait.ROW_NORM | Trait.DROPOUT
_MAY_DO_NOTHING = Trait.COPIES | Trait.CASTS  # but return their input, or a view of it
CHEAP = Trait.POINTWISE | Trait.GATED_UNIT | Trait.COPIES | Trait.CASTS | _HAS_OWN_RULE | _REDUCING


class Linker:
    def __init__(self, block: BlockState, nodes: NodeRules, chains: Chains) -> None:
        self.block, self.values, self.pending = block, block.values, block.pending
        self.nodes, self.chains = nodes, chains

    def run(self, call: Call) -> Any:
        x, in_place, traits = call.args[0], call.in_place, call.traits
        if call.name == "layer_norm" and type(x) is Tensor and not x.is_contiguous() and is_activation(x):
            call.args = (x := x.contiguous(), *call.args[1:])  # as its kernels would, in both directions
        overwritten = overwritten_by(self.values, x) if in_place and is_activation(x) else None
        source = x.grad_fn if in_place else None
        result = call.function(*call.args, **call.kwargs)
        if traits & _MAY_DO_NOTHING and (result is x or (type(result) is Tensor and view_base(result) is not result)):
            return result
        if traits & _REDUCING:
            return self._reduce(call, x, result)
        # With few bits, an activation's own rule takes no more memory than a chain's input.
        if not is_large(result) or (traits & Trait.SMOOTH and (self.block.bits or 0) < MIN_CHAIN_BITS):
            return self.nodes.run(call, result)
        if in_place and self.pending:
            overwritten = self._copy_of(call, overwritten, source)
        value = value_of(self.values, call, result, overwritten, bool(self.pending))
        if value is None:
            return self.nodes.run(call, result)
        self.values.record(result, value)
        if self.pending and traits & Trait.ROW_NORM:
            self._link_norm(call, result, value)
        elif self.pending:
            self._link(call, result, value)
            if len(value.inputs) > 1:
                self.values.record(result, value)  # again, now that its inputs may be needed anyway
        return result

    def _link(self, call: Call, result: Tensor, value: Value) -> None:
        """Let what a call saved wait for its chain's end, apart from what a rule of its own takes first."""
        block = self.block
        saved: list[Any] = self.nodes.take_saved(call)
        if call.traits & _HAS_OWN_RULE or (block.bits or 0) < MIN_CHAIN_BITS or not block.caches:
            saved = self.nodes.apply(saved, [result], call, is_chained=True)
        else:
            block.resume(None)
        if saved:
            node = view_base(result).grad_fn if call.in_place else result.grad_fn
            if others := self.chains.add(call, node, saved, value):
                SavedContext.without_node(block, op_name(node), others).finish("it is a small operand of a chain")

    def _link_norm(self, call: Call, result: Tensor, value: Computed) -> None:
        """Let the chain take the norm's own codes, if it has any, and restore them once for both."""
        x, view = call.args[0], value.args[0]
        saved = [each for found in self.pending if (each := found()) and each.base is view_base(x)]
        self._link(call, result, value)
        root = view.value
        if isinstance(root, Input) and root.is_kept() and root.saved.form is not None:
            for each in saved:
                if each.form is root.saved.form and each.shape == view.shape:
                    each.form, each.strides = view, None
                    root.readers += self.block.caches
        elif call.name == "normalize":
            axis = call.kwargs["dim"]
            _mark_rows(root, x, x.size(-1) if axis in (-1, x.ndim - 1) else 0)
        elif call.name == "rms_norm":
            _mark_rows(root, x, math.prod(call.args[1]))

    def _reduce(self, call: Call, x: Any, result: Any) -> Any:
        if not (is_large(x) and x.requires_grad):
            return self.nodes.run(call, result)
        saves = call.traits & Trait.STATISTIC and self.pending and is_activation(x)
        value = self.values.view(x).value if saves else self.values.of(x).computed
        reduced = result if isinstance(result, Tensor) else result[0]
        if value is not None:
            value.is_reduced = True
            if reduced.numel() > 1 and (saves or _is_magnitude(value)):
                _mark_rows(value, x, _row_length(x, reduced))
        if value is None or not saves:
            return self.nodes.run(call, result)
        self._link(call, reduced, value)
        return result

    def _copy_of(self, call: Call, overwritten: View | None, source: Any) -> View | None:
        """Return what an in-place call overwrote, as the copy that autograd made of it, if there is one."""
        x, storages = call.args[0], {each.untyped_storage() for each in call.tensors()}
        for copy in [each.base for found in self.pending if (each := found()) is not None]:
            if copy.shape == x.shape and copy.dtype == x.dtype and copy.untyped_storage() not in storages:
                if overwritten is None:
                    return self.values.view(copy, source)
                self.values.record(copy, Computed(copy, None, (overwritten,)))
        return overwritten


def _is_magnitude(value: Value) -> bool:
    """Return whether it is a power or a square, whose mean is a norm's statistic and no pooling."""
    if not isinstance(value, Computed) or value.function is None:
        return False
    name = callee_of(value.function).name
    return name in ("pow", "square", "abs") or (name == "mul" and value.args[:1] == value.args[1:])


def _row_length(x: Tensor, reduced: Tensor) -> int:
    """Return how many elements went into each of the reduced ones, if those were x's last axes; or else 0."""
    kept = list(reduced.shape)
    while kept and kept[-1] == 1:
        kept.pop()
    return x.numel() // reduced.numel() if kept == list(x.shape[: len(kept)]) else 0


def _mark_rows(value: Value, x: Tensor, length: int) -> None:
    """Note that a norm will magnify the noise of quiet rows of this length, so that each needs a scale of its own."""
    are_runs = x.is_contiguous() or (length == x.size(-1) and x.stride(-1) == 1)
    for root in value.inputs:
        root.row_length = length if are_runs else 0
