"""Write down how the results of cheap calls were computed, and the tensors that such calls made inside."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels.strides import is_dense
from ..saved_tensors import saved_by
from ..torch_internals import saved_value, version, view_base
from .block import Pending
from .calls import Call, is_activation, is_large
from .codecs import FLOATS
from .op_facts import MIN_WIDENING, Trait, node_traits, op_name
from .replay import Computed, Constant, Input, Projection, View, drop
from .values import Values, fills_storage

_SAFE = Trait.LINEAR | Trait.SMOOTH | Trait.KINKED
_PLAIN = (Tensor, nn.Parameter)


def value_of(values: Values, call: Call, result: Tensor, overwritten: View | None, saves: bool) -> Computed | None:
    """Return a cheap call's result as a value, if a chain can hold it.

    `overwritten` is what an in-place call lost, and `saves` whether the call saved a large tensor.
    """
    x, traits = call.args[0], call.traits
    if traits & Trait.POINTWISE:
        is_real = result.dtype in FLOATS or result.dtype is torch.bool
        return _pointwise(values, call, result, overwritten, saves) if is_real else None
    if result is x or type(x) is not Tensor or not result.requires_grad or result.dtype not in FLOATS:
        return None
    if traits & Trait.DROPOUT:
        source = values.known(x)
        return None if source is None else _dropout(result.grad_fn, source, result)
    if not is_activation(x) or x.dtype not in FLOATS:
        return None
    if traits & Trait.CASTS:
        if result.device != x.device or result.shape != x.shape:
            return None
        if result.dtype is torch.float32 and x.dtype is not torch.float32 and x.is_contiguous():
            values.of(result).upcast_from = x, version(x)
        return cast_of(values.view(x), result)
    if traits & Trait.COPIES and result.untyped_storage() is x.untyped_storage():
        return None
    repeats = bool(traits & Trait.COPIES) and (0 in x.stride() or x.numel() < result.numel())
    if call.name == "instance_norm" and (len(call.args) > 1 or call.kwargs.get("running_mean") is not None):
        return None  # a second run would update its running statistics again
    is_coded = call.name == "instance_norm" or bool(node_traits(result.grad_fn) & Trait.ROW_NORM)  # by its own rule
    args = (values.view(x, starts=repeats or is_coded), *map(_fixed, call.args[1:]))
    kwargs = {name: _fixed(each) for name, each in call.kwargs.items()}
    value = Computed(result, call.function, args, kwargs)
    value.repeats = repeats
    return value


def _fixed(argument: Any) -> Any:
    """Return an argument in a form that the caller cannot change unseen."""
    if isinstance(argument, Tensor):
        return Constant(argument)
    return tuple(argument) if type(argument) is list else argument


def _pointwise(values: Values, call: Call, result: Tensor, overwritten: View | None, saves: bool) -> Computed | None:
    in_place, x, count, traits = call.in_place, call.args[0], result.numel(), call.traits
    if in_place and overwritten is None:
        return None
    if traits & Trait.KINKED and not in_place and values.known(x) is None:
        return None  # its mask is all that it needs, and the next layer's own codes are unbiased
    given = [*call.args, *call.kwargs.values()]
    large, small = list[int](), list[int]()
    for position, each in enumerate(given):
        if isinstance(each, Tensor):
            if type(each) not in _PLAIN or each.layout is not torch.strided:
                return None
            is_operand = each.numel() == count and type(view_base(each)) is Tensor and 0 not in each.stride()
            (large if is_operand else small).append(position)
    # A residual sum starts a chain of its own. So does a product with a table, as in a rotary embedding.
    may_start = len(large) == 1 and not (small and given[small[0]].ndim > 1 and not given[small[0]].requires_grad)
    if not (saves or may_start or (large and all(values.known(given[position]) for position in large))):
        return None
    for position in large:
        given[position] = overwritten if in_place and given[position] is x else values.view(given[position])
    for position in small:
        each = given[position]  # autograd does not save a term, so the caller is free to change it
        is_term = traits & Trait.LINEAR and not traits & Trait.MULTIPLIES and not (each.is_leaf and each.requires_grad)
        given[position] = Constant(each.detach().clone() if is_term else each)
    is_scaling = traits & Trait.DIVIDES and large == [0] and not call.kwargs
    kwargs = None
    if call.kwargs:
        kwargs = dict(zip(call.kwargs, given[len(call.args) :], strict=True))
        kwargs.pop("inplace", None)
    value = Computed(result, call.function, tuple(given[: len(call.args)]), kwargs, bool(traits & _SAFE or is_scaling))
    value.in_place = call.in_place and "inplace" not in call.kwargs
    value.promotes = bool(traits & (Trait.LINEAR | Trait.DIVIDES))
    return value if result.requires_grad or any(each.needs_gradient for each in value.inputs) else None


def overwritten_by(values: Values, x: Tensor) -> View | None:
    """Return what x is before an in-place call, if that can be had afterwards."""
    view = values.known(x)
    if (
        view is not None
        and isinstance(root := view.value, Input)
        and not (root.is_kept() and root.saved.tensor is None)
    ):
        return None
    return view


def cast_of(view: View, result: Tensor) -> Computed:
    """Return a cast. Autocast makes one for each reader; they are one value, so that backward makes it once."""
    last = view.value.last_cast and view.value.last_cast()
    if not last or (last.args[0], last.dtype, last.strides) != (view, result.dtype, result.stride()):
        view.value.last_cast = weakref.ref(last := Computed(result, None, (view,)))
    return last


def _dropout(node: Any, source: View, result: Tensor) -> Computed | None:
    """A GPU's dropout saves a boolean mask, and the CPU's a factor."""
    if not all(map(Input.is_needed, source.value.inputs)):
        return None
    saved = saved_by(node)
    if op_name(node) == "NativeDropout" and "result1" in saved and (p := saved_value(node, "p")) < 1:
        return Computed(result, drop, (source, saved["result1"], 1 / (1 - p)))
    if op_name(node) == "Mul" and "other" in saved:
        return Computed(result, torch.mul, (source, saved["other"]))
    return None


def record_inner(values: Values, call: Call, pending: Iterable["weakref.ref[Pending]"]) -> None:
    """Record the tensors that a call made and saved inside, such as autocast's casts, from their autograd nodes."""
    for found in pending:
        if (saved := found()) is None or (derive := _INNER.get(op_name(node := (x := saved.base).grad_fn))) is None:
            continue
        if values.of(x).computed is not None or any(x is view_base(each) for each in call.tensors()):
            continue
        if (value := derive(values, call, node, x)) is not None:
            values.record(x, value)


def _argument(call: Call, node: Any) -> Tensor | None:
    """Return the argument that is this node's first input, perhaps after casts."""
    source, output = node.next_functions[0]
    while source is not None:
        for each in call.tensors():
            if (each.grad_fn is source and each.output_nr == output) or getattr(source, "variable", None) is each:
                return each if is_activation(each) and each.dtype in FLOATS else None
        source, output = source.next_functions[0] if op_name(source) == "ToCopy" else (None, 0)
    return None


def _inner_cast(values: Values, call: Call, node: Any, x: Tensor) -> Computed | None:
    source = _argument(call, node)
    if source is None or source.shape != x.shape or source.device != x.device:
        return None
    share_casts(values, source, x)
    return cast_of(values.view(source), x)


def share_casts(values: Values, source: Tensor, x: Tensor) -> None:
    if source.stride() == x.stride() and is_dense(source):
        values.info(source).share_among_casts(values.info(x), x.dtype)


def _inner_product(values: Values, call: Call, node: Any, x: Tensor) -> Computed | None:
    """The product in an RMSNorm that has no kernel of its own, or dropout inside attention."""
    if not call.traits & Trait.ROW_NORM:
        return _inner_dropout(values, call, node, x)
    saved = saved_by(node)
    rows, factors = (saved[slot].tensor if slot in saved else None for slot in ("self", "other"))
    if rows is None or factors is None or factors.numel() >= rows.numel():
        return None
    return Computed(x, torch.mul, (values.view(rows, node.next_functions[0][0]), Constant(factors)))


def _inner_dropout(values: Values, call: Call, node: Any, x: Tensor) -> Computed | None:
    source = node.next_functions[0][0]
    if not call.traits & Trait.WEIGHTED or not node_traits(source) & Trait.SOFTMAX:
        return None
    result = saved_by(source).get("result")
    if result is None or result.tensor is None or result.tensor.shape != x.shape:
        return None
    view = values.view(result.tensor, source)
    view.value.inputs[0].is_wanted = True
    return _dropout(node, view, x)


def _inner_reciprocal(values: Values, call: Call, node: Any, x: Tensor) -> Computed | None:
    """`2 / x` is a reciprocal and a product."""
    source = _argument(call, node)
    return None if source is None else Computed(x, torch.reciprocal, (values.view(source),), is_safe_op=False)


def _inner_log_softmax(values: Values, call: Call, node: Any, x: Tensor) -> Computed | None:
    if (source := _argument(call, node)) is None or source.shape != x.shape:
        return None
    axis = (saved_value(node, "dim") + 2**63) % 2**64 - 2**63  # a node shows a negative one as unsigned
    return Computed(x, torch.log_softmax, (values.view(source), axis), is_safe_op=False)


_INNER = {
    "ToCopy": _inner_cast,
    "Mul": _inner_product,
    "NativeDropout": _inner_dropout,
    "Reciprocal": _inner_reciprocal,
    "LogSoftmax": _inner_log_softmax,
}


def record_projection(values: Values, call: Call, result: Tensor) -> None:
    """Note a Linear that widens. If a loss reads its result, that is computed again from its exact input."""
    if len(call.args) < 2 or type(x := call.args[0]) is not Tensor or not is_large(result):
        return
    if result.size(-1) < MIN_WIDENING * x.size(-1) or not result.requires_grad:
        return
    if call.kwargs.keys() - {"bias"} or not fills_storage(result):
        return
    weight, bias = call.args[1], call.args[2] if len(call.args) > 2 else call.kwargs.get("bias")
    if weight.ndim == 2 and all(type(each) in _PLAIN and each.layout is torch.strided for each in call.tensors()):
        values.of(result).projection = Projection(result, x, weight if call.name == "linear" else weight.T, bias)
