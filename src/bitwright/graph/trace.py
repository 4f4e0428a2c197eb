"""Run a model once in eval mode and record its graph."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Number
from typing import Any

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import ArgumentError, BitwrightError
from ..torch_internals import own_tensor, tree_flatten, tree_leaves, tree_map_only, version, view_base
from .composite import COMPOSITES
from .constants import Recipes, compacted, is_outer_product, is_vector
from .inputs import Inputs, call_model, keywords_of, readings, tensors_in
from .intercept import Forward, Interceptor, attached
from .nodes import VIEW_WRITE, CallKey, Graph, Node, Value
from .ops import METADATA, OPS, OPS_BY_FUNCTION, Call
from .patterns import join_patterns
from .replay import LoggedCall
from .signature import Signature, signature_of

# What a model raises on inputs that it does not take.
MODEL_ERRORS = (RuntimeError, TypeError, ValueError, AssertionError, LookupError, AttributeError)
_MAX_OUTPUT_DEPTH = 4


def as_arguments(model: nn.Module, example_inputs: Any) -> Inputs:
    """Return the example as one call's arguments. Of two readings, take the first that the model runs on."""
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ArgumentError(f"The model must be a plain torch.nn.Module, not a {type(model).__name__}.")
    candidates = readings(model, example_inputs)
    if not any(map(tensors_in, candidates)):
        raise ArgumentError("example_inputs must be a tensor, or a tuple or dict of arguments that holds a tensor.")
    for arguments in candidates if len(candidates) > 1 else ():
        with suppress(ArgumentError):
            trace(model, arguments)
            return arguments
    return candidates[0]


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Switch to eval mode for a block. Each module then gets its own flag back."""
    flags = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in flags:
            module.training = False
        yield
    finally:
        for module, training in flags:
            module.training = training


def trace(model: nn.Module, example_inputs: Any, keep_values: bool = False, spells_out: bool = False) -> Graph:
    """Return the graph of the float model, whether or not it is prepared.

    With `keep_values`, as for an export, nodes refer to the model's weights, and each value has a sample. Without,
    the graph holds none of the model's memory, and so can be kept. If it `spells_out`, composite calls are
    recorded as their parts.
    """
    arguments = as_arguments(model, example_inputs)
    recorder = _Recorder(model, keep_values, spells_out)
    with torch.inference_mode(False), torch.enable_grad(), evaluating(model), attached(model, recorder):
        arguments = tree_map_only(Tensor, lambda x: x.detach().clone(), arguments)
        recorder.graph.inputs = [recorder.track(x, None) for x in tensors_in(arguments)]
        try:
            recorder.note_outputs(recorder.run(call_model, model, arguments))
        except BitwrightError:
            raise
        except MODEL_ERRORS as error:
            given = ", ".join(f"{x.dtype} {list(x.shape)} on {x.device}" for x in tensors_in(arguments))
            raise ArgumentError(
                f"The model failed on the example inputs ({given}): {error}\n"
                "Pass what the model's forward takes, on the model's device: several arguments in a tuple, or by "
                "name in a dict."
            ) from error
    recorder.mark_escapes()  # with `arguments` alive, since the caller sees what was written into those
    graph, recorded = recorder.graph, list(recorder.graph.nodes)
    join_patterns(graph)
    if (signature := signature_of(model)) is not None:
        graph.named = _named_values(graph, signature, keywords_of(arguments))
    graph.unused_weights = _unused_weights(graph, recorder.modules)
    if not keep_values:
        for node in {*recorded, *graph.nodes}:  # a named result can still lead to one that was joined away
            node.arguments, node.move = tree_map_only(Tensor, _stand_in, node.arguments), None
    return graph


def _named_values(graph: Graph, signature: Signature, keywords: Iterable[str]) -> dict[str, Value]:
    named = dict(zip(keywords or [port.name for port in signature.inputs], graph.inputs, strict=False))
    for path, names in signature.results.items():
        if len(values := graph.results.get(path, [])) == len(names):
            named |= {name: value for name, value in zip(names, values, strict=True) if name}
    return named | dict(zip(signature.outputs, graph.outputs, strict=False) if not graph.constant_outputs else ())


def _stand_in(constant: Tensor) -> Tensor:
    """Copy a scalar or a vector, even if expanded, since its values can decide a lowering. Else keep the shape."""
    if is_vector(constant) and not constant.is_meta:
        return constant.detach().to("cpu", copy=True)
    is_plain = not constant.is_meta and type(constant) is Tensor and constant.layout == torch.strided
    if is_plain and is_vector(compact := compacted(constant)):
        return compact.detach().to("cpu", copy=True).expand(constant.shape)
    return torch.empty(constant.shape, dtype=constant.dtype, device="meta")


def _unused_weights(graph: Graph, modules: dict[str, nn.Module]) -> dict[str, list[str]]:
    used = {id(node.arguments["weight"]) for node in graph.nodes if node.op.weighted}
    return {
        path: [name for name, x in module.named_parameters(recurse=False) if x.dim() > 1 and id(x) not in used]
        for path, module in modules.items()
    }


@dataclass
class _Memory:
    """What has happened to one storage, which a tensor shares with its views."""

    writes: int = 0
    last_written: Value | None = None
    views: list[Node] = field(default_factory=list)  # the calls that made views of it


class _Recorder(Interceptor):
    def __init__(self, model: nn.Module, keep_values: bool, spells_out: bool) -> None:
        super().__init__(self)
        self.modules, self.keep_values, self.spells_out = dict(model.named_modules()), keep_values, spells_out
        self.graph = Graph()
        self.tracked = WeakIdKeyDictionary()  # tensor: (value, how often it had been written then)
        self.memories: dict[StorageWeakRef, _Memory] = defaultdict(_Memory)
        self.recipes = Recipes(self.modules)
        self.learned = WeakIdKeyDictionary()  # the constants that are computed from parameters
        self.paused = False

    def run_outermost(self, module: nn.Module, path: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        return forward(module, *args, **kwargs)  # another thread is using the model

    def run_module(self, module: nn.Module, path: str, forward: Forward, args: Any, kwargs: Any) -> Any:
        result = super().run_module(module, path, forward, args, kwargs)
        self.paused = True  # the look-ups below are torch calls too
        self.graph.results.setdefault(path, []).extend(self.values_in(result))
        self.paused = False
        return result

    def track(self, x: Tensor, producer: Node | None) -> Value:
        value = Value(tuple(x.shape), x.dtype, producer)
        if self.keep_values and x.dim():
            value.sample = x[:1].detach().to("cpu", torch.float32, copy=True)
        self.tracked[x] = (value, self._writes(x))
        if producer is not None:
            producer.outputs.append(value)
        return value

    def values_in(self, structure: Any) -> list[Value]:
        return [value for x in tensors_in(structure) if (value := self._value(x)) is not None]

    def note_outputs(self, result: Any) -> None:
        self.graph.outputs = self.values_in(result)
        if self.keep_values:
            self.graph.returned = [(self._value(x), x.detach().to("cpu", copy=True)) for x in tensors_in(result)]
        self.graph.constant_outputs = len(tensors_in(result)) - len(self.graph.outputs)
        left_torch = any(node.name in ("numpy", "array", "tolist", "item", "float", "int") for node in self.graph.nodes)
        numbers = [each for each in tree_leaves(result) if left_torch and isinstance(each, Number | numpy.ndarray)]
        hiding = list(filter(_hides_tensors, tree_leaves(result)))
        self.graph.opaque_outputs = [type(each).__name__ for each in hiding + numbers]

    def mark_escapes(self) -> None:
        if self.tracked:
            gc.collect()
        kept = [value for value, _ in self.tracked.values() if value.producer is not None]
        for value in self.graph.outputs + kept:
            value.escapes = True

    def _value(self, x: Tensor) -> Value | None:
        """Return x's value, or None for a constant: a weight, or anything else not derived from the inputs."""
        value, writes = self.tracked.get(x, (None, None))
        if value is not None and writes == self._writes(x):
            return value
        memory = self._memory(x)
        sources = [value or self.tracked.get(view_base(x), (None,))[0], memory.last_written]
        if not any(sources):
            return None
        for node in memory.views:
            node.keeps_view = True
        node = self._add(self._other(VIEW_WRITE, list(filter(None, sources))))
        renewed = self.track(x, node)
        if self.keep_values:
            self.graph.log.append(LoggedCall(node, None, [value or x, *node.inputs], None, [renewed], [0]))
        return renewed

    def _memory(self, x: Tensor) -> _Memory:
        has_storage = x.layout == torch.strided and not x.is_nested
        return self.memories[StorageWeakRef(x.untyped_storage())] if has_storage else _Memory()

    def _writes(self, x: Tensor) -> tuple[int, int]:
        """Count both ways: `x.data` has a version of its own, and code outside torch is seen only in the version."""
        return version(x), self._memory(x).writes

    def _other(self, name: str, inputs: list[Value]) -> Node:
        return Node("other", name, CallKey(self.path, "other", 0), inputs)

    def _add(self, node: Node) -> Node:
        self.graph.nodes.append(node)
        for value in node.inputs:
            value.consumers.append(node)
        return node

    def intercept(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if self.paused or function in METADATA or not tensors_in((args, kwargs)):
            return function(*args, **kwargs)
        if function is F.embedding:  # with `max_norm` it changes its table
            is_plain = args[1] is own_tensor(self.modules[self.path], "weight") and kwargs.get("max_norm") is None
            self.graph.lookups[self.path] = self.graph.lookups.get(self.path, True) and is_plain
        if self.spells_out and function in COMPOSITES:
            start = len(self.graph.nodes)
            result = COMPOSITES[function](self.run_part, *args, **kwargs)
            for node in self.graph.nodes[start:]:
                node.part_of = function.__name__
            if result is not None:
                return result
        node = self._describe(function, args, kwargs)
        first = args[0] if args and isinstance(args[0], Tensor) else None
        targets = tensors_in((kwargs.get("out"), first))
        # Of the others only activations count, and not, say, statistics that the op updates.
        targets += [x for x in tensors_in((args, kwargs)) if x in self.tracked and not any(x is y for y in targets)]
        before = [version(x) for x in targets]
        logged = self._logged(node, function, args, kwargs) if self.keep_values and node.inputs else None
        with torch.no_grad():
            result = function(*args, **kwargs)
        if not node.inputs:
            self.recipes.note(function, args, kwargs, result)
            if self._is_learned((args, kwargs)):
                self.learned.update((x, None) for x in tensors_in(result))
            return result
        self._add(node)
        if isinstance(result, Tensor) and len(node.inputs) == 1 and first is not None:
            node.move = _mover(node, function, args, kwargs)
        changed = [x for x, count in zip(targets, before, strict=True) if version(x) != count]
        written = {id(self._memory(x)): x for x in reversed(changed)}.values()  # the others only share its memory
        for x in written:
            self._memory(x).writes += 1
        for x in written:
            self._memory(x).last_written = self.track(x, node)
        for x in () if written else tensors_in(result):
            self.track(x, node)
            if first is not None and self._memory(x) is self._memory(first):
                self._memory(x).views.append(node)
        if logged is not None:
            leaves = tree_leaves((args, kwargs))
            logged.written = [next(place for place, each in enumerate(leaves) if each is x) for x in written]
            logged.outputs = list(node.outputs)
            self.graph.log.append(logged)
        return result

    def _logged(self, node: Node, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> LoggedCall:
        """Constants are held as they are now, if this call may write into them."""
        leaves, structure = tree_flatten((args, kwargs))
        name = getattr(function, "__name__", "")
        may_write = name.endswith("_") or kwargs.get("out") is not None

        def held(x: Tensor) -> Value | Tensor:
            return self._value(x) or (x.detach().clone() if may_write else x)

        return LoggedCall(node, function, [held(x) if isinstance(x, Tensor) else x for x in leaves], structure)

    def _describe(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Node:
        op = OPS_BY_FUNCTION.get(function)
        call = None if op is None else Call(function, op, args, kwargs)
        if call is None or call.kind == "other":
            name = getattr(function, "__name__", "op").strip("_")
            name = function.__self__.__name__ if name == "get" else name  # type: ignore[attr-defined]
            # x.new_zeros and the like copy the type and device of x, and none of its values.
            reads = not (name.startswith("new_") or name.endswith("_like") or name == "requires_grad")
            return self._other(name, self.values_in((args, kwargs)) if reads else [])
        number = self.graph.calls.get((self.path, call.kind), 0)
        self.graph.calls[self.path, call.kind] = number + 1
        operands = call.operands()
        if OPS[call.kind].weighted and self._value(operands[0]) is None:
            self.track(operands[0], self._add(self._other("code outside torch", [])))
        values = [self._value(x) if isinstance(x, Tensor) else None for x in operands]
        arguments = tree_map_only(Tensor, lambda x: self._value(x) or x, call.arguments())
        inputs = [value for value in values if value is not None]
        if not OPS[call.kind].view:  # whose other tensors only lend a shape or type
            named = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Value)]
            if len(named) > len(inputs):  # such as a convolution with weights made from the input
                return self._other(f"{call.op.name} with computed arguments", named)
        if call.kind in ("pow", "pixel_gain"):  # whose layers depend on the constant's values
            if self._is_learned(arguments):
                return self._other(f"{call.op.name} with a learned constant", inputs)
            if call.kind == "pixel_gain" and not all(map(is_outer_product, tensors_in(arguments))):
                return self._other(f"{call.op.name} with a constant for each pixel", inputs)
        positions = [index for index, value in enumerate(values) if value is not None]
        module = self.modules[self.path]
        return Node(
            call.kind,
            call.op.name,
            CallKey(self.path, call.kind, number),
            inputs,
            positions,
            arguments,
            own_tensors=frozenset(name for name, x in arguments.items() if x is own_tensor(module, name)),
            in_place=call.in_place,
            has_gradient=torch.is_grad_enabled(),
            constant=self._statistics(call)
            if call.kind == "batch_norm"
            else self._channel_constant(operands, positions),
        )

    def _is_learned(self, structure: Any) -> bool:
        return any(isinstance(x, nn.Parameter) or x in self.learned for x in tensors_in(structure))

    def _statistics(self, call: Call) -> list[Any] | None:
        """Return the recipes of a batch_norm's mean, variance, weight, bias and eps, if it has them all."""
        given = [call.arguments()[name] for name in ("running_mean", "running_var", "weight", "bias", "eps")]
        recipes = [*map(self.recipes.of, given[:4]), given[4]]
        return recipes if all((a is None) == (b is None) for a, b in zip(given, recipes, strict=True)) else None

    def _channel_constant(self, operands: list[Any], positions: list[int]) -> Any:
        """Return the recipe of the operand beside one activation, if that has one number, or one for each channel."""
        if len(operands) != 2 or len(positions) != 1:
            return None
        x, constant = operands[positions[0]], operands[1 - positions[0]]
        if isinstance(constant, Tensor):
            shape = (1,) * (x.dim() - constant.dim()) + tuple(constant.shape)
            if len(shape) != x.dim() or x.dim() < 2 or constant.numel() != shape[1] or shape[1] not in (1, x.shape[1]):
                return None
        return self.recipes.of(constant)


def _hides_tensors(leaf: Any, depth: int = 0) -> bool:
    """Return whether an object that torch cannot look into, such as a dataclass, holds tensors."""
    if isinstance(leaf, Tensor | nn.Module | type) or depth > _MAX_OUTPUT_DEPTH:
        return isinstance(leaf, Tensor) and depth > 0
    if isinstance(leaf, set | frozenset):
        return any(isinstance(each, Tensor) for each in leaf)
    fields = [getattr(leaf, name, None) for name in getattr(leaf, "__slots__", ())], getattr(leaf, "__dict__", None)
    return leaf is not None and any(_hides_tensors(each, depth + 1) for each in tree_leaves(fields))


def _mover(node: Node, function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[[Tensor], Tensor] | None:
    """Return a function that repeats the call on another tensor, if the call only moves elements."""
    if node.kind in ("identity", "reshape"):
        return lambda x: x  # the order of the elements stays
    if node.kind in ("permute", "slice", "pick") or node.name == "getitem":
        rest, named = tree_map_only(Tensor, Tensor.cpu, (args[1:], kwargs))
        return lambda x: function(x, *rest, **named)
    return None
