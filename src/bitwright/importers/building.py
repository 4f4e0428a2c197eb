"""Make a program's modules. Where one of torch's own fits, it is used, since training has a short cut for those."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..graph.signature import Signature
from ..runtime.observers import OBSERVERS
from .modules import Choice, Embedded, ImportedModel, Operator, SizeOperator, Step
from .operators import OPERATORS, RefusedError
from .operators.layers import last_first, positive, sides_of, spans_of
from .program import CHOOSE, EMBEDDED, HIDDEN, Operation, Program
from .sizes import SIZE_OPERATORS, SOURCES

_LEARNED = {"weight", "bias", "slope", "recurrence"}  # the parameters of operators that fine-tuning may change


def build_model(program: Program, signature: Signature) -> ImportedModel:
    """Return the model in eval mode. `signature` lacks the names, which the program has."""
    for name in [each for each in program.outputs if each in program.constants]:
        copy = program.add_constant(program.constants[name])
        program.operations.append(Operation("Identity", "constant", [copy], [name], label=repr(name)))
    made = {name for each in program.operations for name in each.outputs}
    constants = {name: value for name, value in program.constants.items() if name not in made}
    last_reader = {name: each for each in program.operations for name in each.reads}
    modules: dict[str, nn.Module] = {}
    steps, sizes = [], set[str]()
    for each in program.operations:
        try:
            module = _module(each, constants, program.ranks, sizes)
        except RefusedError as error:
            raise ArgumentError(f"The node {each.label} {error}.") from error
        given = tuple(name for name in each.inputs if name and name not in constants)
        if isinstance(module, SizeOperator) or (each.op == CHOOSE and sizes.issuperset(given)):
            sizes.update(each.outputs)
        name = each.module.lstrip("+") or each.op
        while name in modules or name in ("training", "_wiring", OBSERVERS) or hasattr(ImportedModel, name):
            name += "_"
        frees = tuple(read for read in each.reads if last_reader[read] is each and read not in program.outputs)
        modules[name] = module
        steps.append(Step(name, each.label, given, tuple(each.outputs), each.when, frees))
    results = {step.module: tuple("" if HIDDEN in name else name for name in step.outputs) for step in steps}
    signature = replace(
        signature, inputs=tuple(program.inputs), outputs=tuple(program.outputs), results=results, joined=program.joined
    )
    types = {name: program.types[name] for name in program.outputs if name in sizes and name in program.types}
    model = ImportedModel(signature, steps, program.planar, types)
    for name, module in modules.items():
        model.add_module(name, module)
    return model.eval()


def _module(each: Operation, constants: dict[str, np.ndarray], ranks: dict[str, int], sizes: set[str]) -> nn.Module:
    if each.op == EMBEDDED:
        return Embedded(**each.attributes)
    if each.op == CHOOSE:
        return Choice()
    given = [name for name in each.inputs if name not in constants]
    if each.op in SOURCES or (each.op in SIZE_OPERATORS and given and sizes.issuperset(given)):
        arguments = each.attributes | ({"outputs": len(each.outputs)} if each.op == "Split" else {})
        return SizeOperator(
            each.op, [constants[n].tolist() if n in constants else None for n in each.inputs], arguments
        )
    operator = operator_for(each, constants)
    is_plain = operator.given == list(OPERATORS[each.op].parameters[:1]) and each.inputs[0] not in sizes
    if is_plain and each.op in _STOCK and len(each.outputs) == 1:
        own = {name: getattr(operator, name).detach() for name in operator.own}
        return _STOCK[each.op](ranks.get(each.inputs[0]), **own, **operator.arguments) or operator
    return operator


def operator_for(each: Operation, constants: dict[str, np.ndarray]) -> Operator:
    definition, arguments = OPERATORS[each.op], dict(each.attributes)
    given, own = [], {}
    for position, name in enumerate(each.inputs):
        parameter = definition.parameter_of(position)
        key, value = f"input{position}" if definition.variadic else parameter, constants.get(name)
        if value is None:
            given += [key] * bool(name)
        elif parameter not in definition.tensors or (parameter in definition.numbers and value.ndim == 0):
            arguments[key] = value.tolist()
        else:
            own[key] = _tensor(value)
    if "outputs" in definition.parameters:
        arguments["outputs"] = len(each.outputs)
    named = dict.fromkeys([*arguments, *([] if definition.variadic else [*given, *own])])
    try:
        inspect.signature(definition.function).bind(**named | dict.fromkeys({"device"} & {*definition.parameters}))
    except TypeError as error:
        raise RefusedError(f"cannot be read: {error}. Export the model again, at opset 13 or later") from error
    operator = Operator(each.op, arguments, given, list(own))
    for key, x in own.items():
        if key in _LEARNED and x.is_floating_point():
            operator.register_parameter(key, nn.Parameter(x))
        else:
            operator.register_buffer(key, x)
    return operator


def _tensor(value: np.ndarray) -> Tensor:
    try:
        return torch.from_numpy(value.copy())
    except TypeError as error:
        raise RefusedError(
            f"has a constant of type {value.dtype}, which torch lacks. Export the float model"
        ) from error


def _holding(kind: Callable[..., Any], *args: Any, tensors: dict[str, Tensor | None], **options: Any) -> nn.Module:
    """Build a module around these tensors. On the meta device it draws no random numbers."""
    module = kind(*args, **options, device="meta")
    state = {name: x.contiguous() for name, x in tensors.items() if x is not None}
    try:
        module.load_state_dict(state, assign=True)
    except RuntimeError as error:
        raise RefusedError("has weights that do not fit each other. Export the model again") from error
    return module


def _convolution(
    rank: int | None,
    weight: Tensor,
    bias: Tensor | None = None,
    auto_pad: str = "NOTSET",
    dilations: list[int] | None = None,
    group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
    **_: Any,
) -> nn.Module | None:
    kernel, ones = weight.shape[2:], [1] * (weight.dim() - 2)
    if not 1 <= len(kernel) <= 3 or group < 1 or len(weight) % group:
        raise RefusedError(f"has weights of shape {list(weight.shape)} in {group} groups. Export the model again")
    if auto_pad.startswith("SAME") and max(strides or ones) > 1:
        return None  # its padding depends on the input's size
    sides = sides_of(auto_pad, pads, ones, spans_of(kernel, dilations), ones)
    is_even = all(a == b >= 0 for a, b in sides)
    layer = _holding(
        getattr(nn, f"Conv{len(kernel)}d"),
        weight.shape[1] * group,
        len(weight),
        *map(tuple, (kernel, strides or ones, [a * is_even for a, _ in sides], dilations or ones)),
        groups=group,
        bias=bias is not None,
        tensors={"weight": weight, "bias": bias},
    )
    return layer if is_even else nn.Sequential(getattr(nn, f"ZeroPad{len(kernel)}d")(tuple(last_first(sides))), layer)


def _linear(
    rank: int | None,
    b: Tensor,
    c: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> nn.Module | None:
    if (
        transA
        or b.dim() != 2
        or not b.numel()
        or not b.is_floating_point()
        or (c is not None and c.shape[:-1].numel() > 1)
    ):
        return None
    weight = (b if transB else b.T) * alpha
    bias = None if c is None else c.flatten().expand(len(weight)) * beta
    return _holding(nn.Linear, *weight.shape[::-1], bias is not None, tensors={"weight": weight, "bias": bias})


def _batch_norm(rank: int | None, epsilon: float = 1e-5, training_mode: int = 0, **rest: Any) -> nn.Module | None:
    tensors = {name: rest[name] for name in ("weight", "bias", "running_mean", "running_var")}
    if rank not in (2, 3, 4, 5) or training_mode or tensors["weight"].dim() != 1:
        return None
    kind, counted = getattr(nn, f"BatchNorm{max(rank - 2, 1)}d"), {"num_batches_tracked": torch.tensor(0)}
    return _holding(kind, len(tensors["weight"]), positive(epsilon), tensors=tensors | counted)


_STOCK: dict[str, Callable[..., nn.Module | None]] = {
    "Conv": _convolution,
    "Gemm": _linear,
    "MatMul": _linear,
    "BatchNormalization": _batch_norm,
    "Relu": lambda rank: nn.ReLU(),
    "LeakyRelu": lambda rank, alpha=0.01: nn.LeakyReLU(alpha),
    "HardSwish": lambda rank: nn.Hardswish(),
    "Swish": lambda rank, alpha=1.0: nn.SiLU() if alpha == 1 else None,
    "Clip": lambda rank, min=None, max=None: nn.ReLU6() if [repr(min), repr(max)] == ["0.0", "6.0"] else None,
}
