"""Every private PyTorch API that the library uses. Check this file first when a new torch breaks something."""

import sys
from collections.abc import Callable, Iterable
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.nn.modules import module as _module
from torch.utils import _pytree

F = TypeVar("F", bound=Callable[..., Any])

_AOT_AUTOGRAD = "torch._functorch._aot_autograd"

BatchNormBase = nn.modules.batchnorm._BatchNorm
ConvBase = nn.modules.conv._ConvNd
convolution_backward = torch.ops.aten.convolution_backward.default
convert = torch.ops.prims.convert_element_type.default
tree_flatten = _pytree.tree_flatten
tree_map = _pytree.tree_map
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only


current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", int)
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", int)
# Inside, torch calls reach no function mode.
unintercepted = torch._C.DisableTorchFunction
# Truthy in code that runs eagerly inside `torch.compile`, which then tries to compile each function that it calls.
dynamo_is_watching = torch._C._dynamo.eval_frame.get_eval_frame_callback
# The innermost saved-tensor hooks, or None.
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


def triton_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """A compiled Triton kernel's launcher, and its arguments between the stream and the kernel's own."""
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


def cudnn_shortcut(x: Tensor, weight: Tensor, *geometry: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """The call that `torch.convolution` would end in, if that is cuDNN's. Getting there costs twice the call itself."""
    if x.dim() != 4 or torch._C._select_conv_backend(x, weight, None, *geometry).name != "Cudnn":
        return None
    stride, padding, dilation, _, _, groups = geometry
    options = (padding, stride, dilation, groups, *cudnn_settings()[1:])
    return lambda x, weight: torch.cudnn_convolution(x, weight, *options)


def cudnn_settings() -> tuple[bool, bool, bool, bool]:
    """Enabled, benchmark, deterministic, and TF32, which half types do not use."""
    deterministic = torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()
    return torch._C._get_cudnn_enabled(), torch._C._get_cudnn_benchmark(), deterministic, False


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def version(x: Tensor) -> int:
    """How often x's storage was changed in place. Inference tensors and traced ones keep no count."""
    return 0 if torch.compiler.is_dynamo_compiling() or x.is_inference() else x._version


def view_base(x: Tensor) -> Tensor:
    """The tensor that x is a view of, or x."""
    return x if x._base is None else x._base


def own_tensor(module: nn.Module, name: str) -> Tensor | None:
    """A parameter or buffer registered on the module itself. Unlike getattr, it never runs a parametrization."""
    found = module._parameters.get(name)
    return module._buffers.get(name) if found is None else found


def compiled_original(model: nn.Module) -> nn.Module | None:
    """The module that `torch.compile` wrapped, if `model` is such a wrapper."""
    return getattr(model, "_modules", {}).get("_orig_mod")


def own_tensors(places: Iterable[tuple[nn.Module, str, bool]]) -> list[Any]:
    """`own_tensor` for many (module, name, is a parameter), quickly."""
    return [(module._parameters if learned else module._buffers).get(name) for module, name, learned in places]


def on_replicas(module: nn.Module, adjust: Callable[[nn.Module], None]) -> None:
    """Call `adjust` on each replica that `nn.DataParallel` makes of the module."""
    vars(module)["_replicate_for_data_parallel"] = partial(_adjusted_replica, module, adjust)


def _adjusted_replica(module: nn.Module, adjust: Callable[[nn.Module], None]) -> nn.Module:
    replica = type(module)._replicate_for_data_parallel(module)
    adjust(replica)
    return replica


def has_hooks(module: nn.Module) -> bool:
    """Whether other code gets to see the module's inputs or outputs."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or _module._global_forward_hooks or _module._global_forward_pre_hooks)


def next_node_number() -> int:
    """Autograd numbers the nodes that this thread makes."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


@cache
def saved_slots(node_type: type) -> list[str]:
    """The names under which this kind of autograd node saves tensors."""
    return [name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_")]


def packed_in(node: Any, slot: str) -> list[Any]:
    """What the pack hook returned for the tensors in a slot."""
    try:
        found = getattr(node, f"_raw_saved_{slot}")
    except RuntimeError:  # a backward has freed them
        return []
    return [each.data for each in (found if isinstance(found, tuple) else [found]) if each is not None]


def saved_value(node: Any, name: str) -> Any:
    """A number or tensor that the node saved."""
    return getattr(node, f"_saved_{name}")


def fused_attention(variant: str) -> Callable[..., tuple[Any, ...]]:
    """One of the kernels behind `scaled_dot_product_attention`. It returns the output, then the log-sum-exp."""
    return getattr(torch.ops.aten, f"_scaled_dot_product_{variant}")


def saver_is_compiled() -> bool:
    """In a pack hook: whether the tensor comes from a graph of `torch.compile`'s."""
    # `Function.apply`, and what called it. On autograd's own threads there may be neither.
    frame = sys._getframe(1).f_back
    callers = (frame, frame and frame.f_back)
    return any(each and each.f_globals.get("__name__", "").startswith(_AOT_AUTOGRAD) for each in callers)


def never_compiled(function: F) -> F:
    """Called at a graph break, the function and all that it calls run as they are. It can still be inlined."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def breaks_graph(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return never_compiled(function)


def cause_in_compiler(error: BaseException | None) -> BaseException | None:
    """What a back end of `torch.compile` raised, if `error` is Dynamo's wrapping of that."""
    return getattr(error, "inner_exception", None)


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
def _intercept_partitions() -> None:
    """AOTAutograd would inline the hooks for each saved tensor alone. Under other hooks, it goes on doing so."""
    from torch._functorch._aot_autograd import autograd_cache, graph_compile, utils
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import NullHandler, V

    inline, check_cacheable = graph_compile.maybe_inline_graph_saved_tensors_hooks, autograd_cache.check_cacheable

    def rewriter() -> RewritingHook | None:
        hooks = utils.top_saved_tensors_hooks()
        return hooks[0] if hooks and isinstance(hooks[0], RewritingHook) else None

    def rewrite(forward: GraphModule, backward: GraphModule, results: int, meta: Any, aot: Any, static: Any) -> None:
        if (hook := rewriter()) is None:
            return inline(forward, backward, results, meta, aot, static)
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
        return hook.rewrite(
            Partition(forward, backward, results, list(data), activations, channels_last, config.triton.cudagraphs)
        )

    def check_not_rewritten(*args: Any, **kwargs: Any) -> None:
        # This cache's key is made before the rewrite. Inductor's is made after it, so that cache still serves.
        if rewriter() is not None:
            raise autograd_cache.BypassAOTAutogradCache("The graphs will be rewritten.")
        check_cacheable(*args, **kwargs)

    vars(graph_compile)["maybe_inline_graph_saved_tensors_hooks"] = rewrite
    vars(autograd_cache)["check_cacheable"] = check_not_rewritten


def traced_call(target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """While a graph is compiled: the stand-in for what a call on stand-ins returns."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import detect_fake_mode

    mode: Any = detect_fake_mode(tree_leaves(args))
    with mode, enable_python_dispatcher():
        return target(*args, **kwargs)


def size_hint(size: int | torch.SymInt) -> int:
    """A traced size in the call that is being compiled, without a guard on it; 0 if the data decides it."""
    return size if isinstance(size, int) else int(size.node.hint or 0)


def is_plain_op(node: Node) -> bool:
    """Whether the node is arithmetic of torch's own, which gives the same result wherever it stands."""
    target: Any = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return node.op == "call_function" and getattr(target, "__module__", "") in ("_operator", "math", "torch")
    is_random = torch.Tag.nondeterministic_seeded in target.tags
    return target.namespace in ("aten", "prims") and not is_random and not target._schema.is_mutable


def named_arguments(node: Node) -> dict[str, Any]:
    """What an ATen call was given: the positional arguments, then the others."""
    target: Any = node.target
    return dict(zip((each.name for each in target._schema.arguments), node.args, strict=False)) | dict(node.kwargs)


def use_expandable_segments() -> None:
    """For the rest of the process, CUDA's allocator joins its free blocks."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def is_exporting() -> bool:
    """Whether `torch.export` or `torch.jit.trace` is writing down a graph, as for ONNX."""
    return torch.compiler.is_exporting() or torch._C._is_tracing()


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def show_to_modes_when_traced(functions: Iterable[Callable[..., Any]]) -> None:
    """Eager torch shows a function mode calls such as F.hardswish and F.pad, which Dynamo alone would hide from it."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().update(functions, [torch._C._nn.pad])


def run_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class Checkpoint(NamedTuple):
    """A running `torch.utils.checkpoint` call. In backward it calls the attribute `replay` of `owner`."""

    owner: Any
    replay: str

    def wrap_replay(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        setattr(self.owner, self.replay, wrap(getattr(self.owner, self.replay)))


def enclosing_checkpoints() -> list[Checkpoint]:
    """The checkpoint calls on this thread's stack, innermost first. PyTorch has no hook that tells of them."""
    found = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is torch.utils.checkpoint.__dict__:
            names = frame.f_locals
            if frame.f_code.co_name == "forward" and "run_function" in names and "ctx" in names:
                found.append(Checkpoint(names["ctx"], "run_function"))
            elif "gen" in names and "new_frame" in names["gen"].gi_frame.f_locals:
                found.append(Checkpoint(names["gen"].gi_frame.f_locals["new_frame"], "recompute_fn"))
        frame = frame.f_back
    return found
