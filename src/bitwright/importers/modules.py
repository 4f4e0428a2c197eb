"""The modules of a model that was read from a file. Whole-model pickles name these classes, and hold their fields."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ArgumentError, BitwrightError
from ..graph.nodes import unknown_output
from ..graph.signature import SIGNATURE, Port, Signature
from ..io.embedded import run_in_onnxruntime
from ..kernels.constants import on_device
from ..torch_internals import children_of
from .operators import OPERATORS, RefusedError
from .sizes import SIZE_OPERATORS, SOURCES, as_sizes

Values = dict[str, Any]  # tensors and sizes, by name


class Step(NamedTuple):
    """One call of a module, on tensors by name."""

    module: str
    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    when: tuple[tuple[str, bool], ...]
    frees: tuple[str, ...]  # the tensors that no later step reads


class Operator(nn.Module):
    """An operator from the table. Its constant tensors are its own parameters and buffers."""

    def __init__(self, op: str, arguments: dict[str, Any], given: Sequence[str], own: Sequence[str]) -> None:
        """`given` are the parameters that `forward` gets, and `own` those that the module holds."""
        super().__init__()
        self.op, self.arguments, self.given, self.own = op, arguments, list(given), list(own)
        self.register_buffer("anchor", torch.empty(0), persistent=False)  # shows the device to an op without tensors

    def extra_repr(self) -> str:
        return ", ".join([self.op, *(f"{name}={value!r:.40}" for name, value in self.arguments.items())])

    def forward(self, *values: Any) -> Any:
        definition, arguments = OPERATORS[self.op], dict(self.arguments)
        for name, value in zip(self.given, values, strict=True):
            if not (definition.variadic or name in definition.tensors):
                arguments[name] = value.tolist()
            else:
                arguments[name] = as_tensor(value, self.get_buffer("anchor").device)
        arguments |= {name: getattr(self, name) for name in self.own}
        if "device" in definition.parameters:
            arguments["device"] = self.get_buffer("anchor").device
        operands = [arguments.pop(f"input{n}") for n in range(len(self.given + self.own)) if definition.variadic]
        return definition.function(*operands, **arguments)


class SizeOperator(nn.Module):
    """An operator on shapes. `constants` has None in the place of each input that `forward` gets."""

    def __init__(self, op: str, constants: list[Any], arguments: dict[str, Any]) -> None:
        super().__init__()
        self.op, self.constants, self.arguments = op, constants, arguments

    def extra_repr(self) -> str:
        return self.op

    def forward(self, *values: Any) -> Any:
        given = iter(values)
        inputs = [next(given) if each is None else as_sizes(each) for each in self.constants]
        result = (SOURCES.get(self.op) or SIZE_OPERATORS[self.op])(*inputs, **self.arguments)
        return result if self.op == "Split" else as_sizes(result)


class Choice(nn.Module):
    """Gives the result of the branch of an If that ran."""

    def forward(self, a: Any, b: Any) -> Any:
        return b if a is None else a


class Embedded(nn.Module):
    """Post-processing that torch has no form of, such as NonMaxSuppression. onnxruntime runs it."""

    def __init__(self, part: bytes, input_types: Sequence[torch.dtype], output_types: Sequence[torch.dtype]) -> None:
        super().__init__()
        self.part, self.input_types, self.output_types = part, list(input_types), list(output_types)

    def forward(self, *values: Any) -> list[Tensor]:
        device = next(x.device for x in values if isinstance(x, Tensor))
        inputs = [as_tensor(x, device).to(dtype) for x, dtype in zip(values, self.input_types, strict=True)]
        return run_in_onnxruntime(self.part, tuple(self.output_types), *inputs)


class _Wiring(NamedTuple):
    steps: tuple[Step, ...]
    planar: dict[str, str]  # as in `Program`
    output_types: dict[str, torch.dtype]  # of those that may be sizes


class ImportedModel(nn.Module):
    """A network from an ONNX or Caffe file, with a module for each node.

    It takes the file's inputs in order or by name, and returns its output, or a tuple of them in the file's order.
    An image that the file has channels-last may also be given as (N, C, H, W).
    """

    def __init__(
        self, signature: Signature, steps: Sequence[Step], planar: dict[str, str], output_types: dict[str, torch.dtype]
    ) -> None:
        super().__init__()
        vars(self)[SIGNATURE] = signature
        self._wiring = _Wiring(tuple(steps), planar, output_types)

    def forward(self, *inputs: Tensor, **by_name: Tensor) -> Any:
        outputs = self.run(inputs, by_name)
        return outputs[0] if len(outputs) == 1 else outputs

    def run(
        self, inputs: Sequence[Tensor], by_name: dict[str, Tensor], after: Callable[[Step, Values], None] | None = None
    ) -> tuple[Tensor, ...]:
        """Return all outputs. `after` sees the tensors after each step, and may replace them."""
        signature: Signature = vars(self)[SIGNATURE]
        values: Values = self._named(signature.inputs, inputs, by_name)
        device, modules = next(iter(values.values())).device, children_of(self)
        for step in self._wiring.steps:
            if all(bool(values[name]) == wanted for name, wanted in step.when):
                try:
                    result = modules[step.module](*map(values.get, step.inputs))
                except RefusedError as error:
                    raise ArgumentError(f"The node {step.label} {error}.") from error
                except RuntimeError as error:
                    _blame_shapes(error, step, signature.inputs, inputs, by_name)
                    raise
                values.update(zip(step.outputs, result if isinstance(result, list) else [result], strict=False))
                if after is not None:
                    after(step, values)
            for name in step.frees:
                values.pop(name, None)
        types = self._wiring.output_types
        return tuple(as_tensor(values[name], device, types.get(name)) for name in signature.outputs)

    @property
    def steps(self) -> tuple[Step, ...]:
        return self._wiring.steps

    def end_at(self, names: Sequence[str]) -> None:
        """Make these tensors, or these modules' results, the outputs. What they do not need is removed."""
        signature: Signature = vars(self)[SIGNATURE]
        known = {path: own for path, own in signature.results.items() if all(own)}
        known |= {name: (name,) for own in signature.results.values() for name in own if name}
        for name in (each for each in names if each not in known):
            raise unknown_output(name, known)
        outputs = tuple(each for name in names for each in known[name])
        needed, steps = set(outputs), []
        for step in reversed(self._wiring.steps):
            if needed.isdisjoint(step.outputs):
                delattr(self, step.module)
            else:
                reads = {*step.inputs, *(name for name, _ in step.when)}
                steps.append(step._replace(frees=tuple(reads - needed)))
                needed |= reads
        vars(self)[SIGNATURE] = replace(signature, outputs=outputs)
        self._wiring = self._wiring._replace(steps=tuple(steps[::-1]))

    def _named(self, ports: Sequence[Port], inputs: Sequence[Tensor], by_name: dict[str, Tensor]) -> dict[str, Tensor]:
        names = [port.name for port in ports]
        values = dict(zip(names, inputs, strict=False)) | by_name
        if len(inputs) + len(by_name) != len(names) or values.keys() != set(names):
            raise TypeError(f"The model takes the inputs {names}, and got {len(inputs)} and {list(by_name)}")
        for port in ports:
            if port.name in self._wiring.planar:
                x = values.pop(port.name)
                values[self._wiring.planar[port.name]] = x if port.is_planar(x) else x.permute(0, 3, 1, 2)
        return values


def _blame_shapes(
    error: RuntimeError, step: Step, ports: Sequence[Port], inputs: Sequence[Tensor], by_name: dict[str, Tensor]
) -> None:
    """Raise a clearer error if an input is not of the shape that the file states."""
    if isinstance(error, BitwrightError | torch.OutOfMemoryError):
        return
    for index, port in enumerate(ports):
        x = inputs[index] if index < len(inputs) else by_name[port.name]
        if not port.fits(x):
            raise ArgumentError(
                f"The node {step.label} fails: {str(error).splitlines()[0][:200]}. The file's {port.name!r} has the "
                f"shape {list(port.shape or ())}, not {list(x.shape)}. Give that shape, or export it with free sizes."
            ) from error


def as_tensor(value: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor as it is, and sizes as a tensor."""
    if not isinstance(value, np.ndarray):
        return value
    sizes = torch.tensor(value.tolist(), dtype=dtype or (None if value.size else torch.int64))
    return on_device(sizes, device).clone()  # the caller may get it as an output
