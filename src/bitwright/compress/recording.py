"""Write down how the results of cheap calls were computed, and the tensors that such calls made inside."""

import weakref
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..kernels.strides import is_dense
from ..saved_tensors import Saved
from ..torch_internals import saved_value, view_base
from .codecs import FLOATS, MIN_ELEMENTS
from .context import saved_by
from .op_facts import Trait, has_trait, op_name, traits_of
from .replay import Computed, Constant, Input, View
from .values import Values, is_kept, is_needed

_SAFE = Trait.LINEAR | Trait.SMOOTH | Trait.KINKED | Trait.ROW_NORM | Trait.GATED_UNIT | Trait.COPIES
_PLAIN = (Tensor, nn.Parameter)
_MIN_WIDENING = 2  # outputs for each input, for a Linear to count as a projection to classes


class Callee(NamedTuple):
    """What is known of a torch function."""

    name: str
    traits: int
    writes: bool  # its name says that it works in place


@lru_cache(maxsize=4096)
def callee_of(function: Callable[..., Any]) -> Callee:
    """A function that is not torch's own gets a name that no table holds."""
    name, module = getattr(function, "__name__", "other"), getattr(function, "__module__", None) or "torch"
    if name == "__get__":  # an attribute
        name = getattr(getattr(function, "__self__", None), "__name__", name)
    elif module.partition(".")[0] != "torch" or module.startswith("torch._ops"):
        name = f"{module}.{name}"
    return Callee(name, traits_of(name), name[-1] == "_" != name[0])


class Call:
    __slots__ = ("args", "function", "in_place", "kwargs", "name", "traits")

    def __init__(self, function: Callable[..., Any], callee: Callee, args: Any, kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        self.name, self.traits, writes = callee
        self.in_place = writes or kwargs.get("inplace", False)

    def tensors(self) -> list[Tensor]:
        return [each for each in (*self.args, *self.kwargs.values()) if isinstance(each, Tensor)]


def is_activation(x: Any) -> bool:
    """Return whether x is a large, ordinary tensor, and no view of a parameter."""
    return (
        type(x) is Tensor
        and x.layout is torch.strided
        and not (x.is_nested or x.is_meta)
        and x.numel() >= MIN_ELEMENTS
        and type(view_base(x)) is Tensor
    )


def record(values: Values, call: Call, result: Tensor, overwritten: View | None, saves: bool) -> Computed | None:
    """Return the call's result as a value, if a chain can hold it.

    `overwritten` is what an in-place call lost, and `saves` whether the call saved a large tensor.
    """
    x = call.args[0]
    if result.dtype not in FLOATS and result.dtype != torch.bool:
        return None
    if call.traits & Trait.POINTWISE:
        value = _pointwise(values, call, result, overwritten, saves)
    elif result is x or not is_activation(x) or x.dtype not in FLOATS or not x.requires_grad:
        return None
    elif call.traits & Trait.DROPOUT:
        source = values.known(x)
        value = None if source is None else _dropout(result.grad_fn, source, result)
    elif call.traits & Trait.CASTS:
        value = _cast(values, x, result) if result.device == x.device and result.shape == x.shape else None
        if value is not None and result.dtype == torch.float32 != x.dtype and x.is_contiguous():
            values.record_upcast(result, x)
    elif call.traits & Trait.COPIES and result.untyped_storage() is x.untyped_storage():
        return None
    else:
        args, kwargs = _with_constants(call.args[1:], call.kwargs)
        value = Computed(result, call.function, (values.view(x), *args), kwargs, casts=True)
        value.repeats = bool(call.traits & Trait.COPIES) and value.inputs[0].numel < result.numel()
    if value is not None:
        values.record(result, value)
    return value


def _pointwise(values: Values, call: Call, result: Tensor, overwritten: View | None, saves: bool) -> Computed | None:
    in_place, x, count = call.in_place, call.args[0], result.numel()
    if in_place and overwritten is None:
        return None
    if call.traits & Trait.KINKED and not in_place and values.known(x) is None:
        return None  # its mask is all that it needs, and the next layer's own codes are unbiased

    large = []
    for each in call.tensors():
        if type(each) not in _PLAIN:
            return None
        if each.numel() == count and is_activation(each) and 0 not in each.stride():
            large.append(each)
    if not (saves or len(large) == 1 or all(map(values.known, large))):
        return None  # as a residual sum, which starts a chain of its own

    def given(each: Any) -> Any:
        if not isinstance(each, Tensor):
            return each
        if in_place and each is x:
            return overwritten
        return values.view(each) if id(each) in map(id, large) else Constant(each)

    kwargs = {name: given(each) for name, each in call.kwargs.items() if name != "inplace"} if call.kwargs else None
    in_place_function = in_place and "inplace" not in call.kwargs
    promotes = call.traits & (Trait.LINEAR | Trait.DIVIDES) and not call.name.startswith("__")
    args = tuple(map(given, call.args))
    value = Computed(result, call.function, args, kwargs, casts=not promotes, in_place=in_place_function)
    if not value.operands or not any(each.needs_gradient for each in value.inputs):
        return None
    is_scaling = call.traits & Trait.DIVIDES and len(value.operands) == 1 and type(args[0]) is View and not kwargs
    value.is_safe = bool(is_scaling or call.traits & _SAFE)
    return value


def overwritten_by(values: Values, x: Tensor) -> View | None:
    """Return what x is before an in-place call, if that can be had afterwards."""
    view = values.known(x)
    if view is not None and isinstance(view.value, Input) and not (is_kept(view.value) and view.value.saved.form):
        return None
    return view


def _with_constants(args: Iterable[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    def given(each: Any) -> Any:
        return Constant(each) if isinstance(each, Tensor) else each

    return list(map(given, args)), {name: given(each) for name, each in kwargs.items()}


def _cast(values: Values, x: Tensor, result: Tensor) -> Computed:
    """Autocast makes a cast for each reader. They are one value, so that backward makes it once."""
    view = values.view(x)
    key, casts = (view[1:], result.dtype, result.stride()), view.value.casts_to
    if (found := casts.get(key)) is None or (value := found()) is None:
        casts[key] = weakref.ref(value := Computed(result, None, (view,)))
    return value


def _dropout(node: Any, source: View, result: Tensor) -> Computed | None:
    """A GPU's dropout saves a boolean mask, and the CPU's a factor."""
    saved = saved_by(node)
    if not all(map(is_needed, source.value.inputs)):
        return None
    if op_name(node) == "NativeDropout" and "result1" in saved and (p := saved_value(node, "p")) < 1:
        return Computed(result, _drop, (source, saved["result1"], 1 / (1 - p)))
    if op_name(node) == "Mul" and "other" in saved:
        return Computed(result, torch.mul, (source, saved["other"]))
    return None


def _drop(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return torch.where(mask, x * scale, 0)


def record_inner(values: Values, call: Call, inner: Iterable[Tensor]) -> None:
    """Record the tensors that a call made and saved inside, such as autocast's casts, from their autograd nodes."""
    for x in inner:
        node = x.grad_fn
        derive = None if node is None else _INNER.get(op_name(node))
        if derive is not None and values.computed(x) is None and not any(x is each for each in call.args):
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
    return record_cast(values, source, x)


def record_cast(values: Values, source: Tensor, x: Tensor) -> Computed:
    """Record a cast that a call made of its argument."""
    if source.stride() == x.stride() and is_dense(source):
        values.infos.of(source).share_among_casts(values.infos.of(x), x.dtype)
    values.record(x, value := _cast(values, source, x))
    return value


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
    if not call.traits & Trait.WEIGHTED or not has_trait(op_name(source), Trait.SOFTMAX):
        return None
    result: Saved | None = saved_by(source).get("result")
    if result is None or result.tensor is None or result.tensor.shape != x.shape:
        return None
    view = values.view(result.tensor, source)
    view.value.inputs[0].is_wanted = True
    return _dropout(node, view, x)


def _inner_reciprocal(values: Values, call: Call, node: Any, x: Tensor) -> Computed | None:
    """`2 / x` is a reciprocal and a product."""
    if (source := _argument(call, node)) is None:
        return None
    value = Computed(x, torch.reciprocal, (values.view(source),), casts=True)
    value.is_safe = False
    return value


def _inner_log_softmax(values: Values, call: Call, node: Any, x: Tensor) -> Computed | None:
    if (source := _argument(call, node)) is None or source.shape != x.shape:
        return None
    axis = (saved_value(node, "dim") + 2**63) % 2**64 - 2**63  # a node shows a negative one as unsigned
    value = Computed(x, torch.log_softmax, (values.view(source), axis), casts=True)
    value.is_safe = False
    return value


_INNER = {
    "ToCopy": _inner_cast,
    "Mul": _inner_product,
    "NativeDropout": _inner_dropout,
    "Reciprocal": _inner_reciprocal,
    "LogSoftmax": _inner_log_softmax,
}


def record_projection(values: Values, call: Call, result: Tensor) -> None:
    """Note a Linear that widens. If a loss reads its result, that is computed again from its exact input."""
    if call.name not in ("linear", "matmul") or len(call.args) < 2 or call.kwargs.keys() - {"bias"}:
        return
    if not (is_activation(result) and result.requires_grad):
        return
    x, weight, bias, *_ = *call.args, call.kwargs.get("bias")
    if type(x) is not Tensor or weight.dim() != 2 or result.shape[-1] < _MIN_WIDENING * x.shape[-1]:
        return
    if all(type(each) in _PLAIN and each.layout is torch.strided for each in call.tensors()):
        # Autograd relies on a frozen weight's staying as it is too, so it is no buffer.
        weights = (
            Constant(weight if call.name == "linear" else weight.T, False),
            None if bias is None else Constant(bias),
        )
        values.record_projection(result, Computed(result, F.linear, (Constant(x), *weights), casts=True))
