"""The private APIs through which a graph of `torch.compile`'s is rewritten."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from . import tree_leaves
from .dynamo import require_never_compiled
from .lookup import needed, needed_for, unsupported

_FEATURE = "compress_activations around a compiled model"

convert = needed("torch:ops.prims.convert_element_type.default", _FEATURE)


class Partition(NamedTuple):
    """The two graphs of a `torch.compile`d function, before they go to the back end."""

    forward: GraphModule
    backward: GraphModule
    results: int  # how many of the forward's outputs come before what it saves
    data: list[Node]  # the forward's tensor inputs, except parameters and buffers
    activations: list[Node]  # those of them that need a gradient
    channels_last: bool  # whether Inductor will move the convolutions to that layout
    uses_cuda_graphs: bool


class RewritingHook(GraphModule):
    """A saved-tensor hook that calls a function in eager code, and gets to `rewrite` what is compiled under it.

    If both hooks are graph modules, Dynamo keeps what it compiles under them apart, and they are off while it runs.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        graph = Graph()
        graph.output(graph.placeholder("x"))
        super().__init__(nn.Module(), graph)

        def read_graph(_: GraphModule) -> Graph:
            _intercept_partitions()  # only the compiler asks, so nobody else pays for importing it
            return graph

        own_class: Any = type(self)  # each graph module has one
        own_class.__call__, own_class.graph = staticmethod(function), property(read_graph)

    def rewrite(self, partition: Partition) -> None:
        raise NotImplementedError


@cache
@needed_for(_FEATURE)
def _intercept_partitions() -> None:
    """Hand our hook both graphs, where AOTAutograd would inline it for each saved tensor. Other hooks stay so.

    What stands in for torch's functions runs for every compiled model, so all that it needs is looked up first.
    """
    from torch._functorch._aot_autograd import autograd_cache, graph_compile
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
    from torch._functorch._aot_autograd.utils import top_saved_tensors_hooks

    require_never_compiled(_FEATURE)
    inline, check_cacheable = graph_compile.maybe_inline_graph_saved_tensors_hooks, autograd_cache.check_cacheable

    def rewriter() -> RewritingHook | None:
        hooks = top_saved_tensors_hooks()
        return hooks[0] if hooks and isinstance(hooks[0], RewritingHook) else None

    def rewrite(*args: Any, **kwargs: Any) -> None:
        if (hook := rewriter()) is None:
            return inline(*args, **kwargs)
        try:
            partition = _partition(*args, **kwargs)
        except (ImportError, AttributeError, TypeError) as error:
            raise unsupported(_FEATURE, error) from error
        return None if partition is None else hook.rewrite(partition)

    def check_not_rewritten(*args: Any, **kwargs: Any) -> None:
        # This cache's key is made before the rewrite. Inductor's is made after it, so that cache still serves.
        if rewriter() is not None:
            raise BypassAOTAutogradCache("The graphs will be rewritten.")
        check_cacheable(*args, **kwargs)

    vars(graph_compile)["maybe_inline_graph_saved_tensors_hooks"] = rewrite
    vars(autograd_cache)["check_cacheable"] = check_not_rewritten


def _partition(
    forward: GraphModule, backward: GraphModule, results: int, meta: Any, aot: Any, static: Any
) -> Partition | None:
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import NullHandler, V

    if torch._dynamo.compiled_autograd.in_compiled_autograd_region:
        return None
    inputs, fixed = zip(forward.graph.find_nodes(op="placeholder"), meta.input_info, strict=False), set(static)
    data = {
        node: info.requires_grad
        for index, (node, info) in enumerate(inputs)
        if index not in fixed and isinstance(node.meta.get("val"), Tensor)
    }
    is_inductor = not isinstance(V.fake_mode, NullHandler)
    channels_last = is_inductor and GraphLowering.decide_layout_opt(forward, is_inference=False)
    activations = [node for node in data if data[node]]
    return Partition(forward, backward, results, list(data), activations, channels_last, config.triton.cudagraphs)


def traced_call(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return the fake result of a call on fake tensors, while a graph is compiled."""
    with needed_for(_FEATURE):
        from torch._dispatch.python import enable_python_dispatcher
        from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode(tree_leaves(args))
    with mode, enable_python_dispatcher():
        return target(*args, **kwargs)


@needed_for(_FEATURE)
def size_hint(size: int | torch.SymInt) -> int:
    """Return a traced size in the call that is being compiled, without a guard on it; 0 if the data decides it."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


@needed_for(_FEATURE)
def is_plain_op(node: Node) -> bool:
    """Return whether the node is arithmetic of torch's own, which gives the same result wherever it stands."""
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return node.op == "call_function" and getattr(target, "__module__", "") in ("_operator", "math", "torch")
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return target.namespace in ("aten", "prims") and not is_random and not target._schema.is_mutable


@needed_for(_FEATURE)
def named_arguments(node: Node) -> dict[str, Any]:
    """Return what an ATen call was given: the positional arguments, then the others."""
    target: Any = node.target
    return dict(zip((each.name for each in target._schema.arguments), node.args, strict=False)) | dict(node.kwargs)
