"""Every private PyTorch API that the library uses. Check this package first when a new torch breaks something."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import FrameType
from typing import Any, NamedTuple, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils import _pytree
from torch.utils._python_dispatch import _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])

_AOT_AUTOGRAD = "torch._functorch._aot_autograd"

BatchNormBase = nn.modules.batchnorm._BatchNorm
ConvBase = nn.modules.conv._ConvNd
DropoutBase = nn.modules.dropout._DropoutNd
convolution_backward = torch.ops.aten.convolution_backward.default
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
is_jit_tracing = torch._C._is_tracing
# The innermost saved-tensor hooks, or None.
saved_tensor_hooks = partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


def triton_launcher(compiled: Any) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """Return a compiled Triton kernel's launcher, and its arguments between the stream and the kernel's own."""
    return compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)


def cudnn_shortcut(x: Tensor, weight: Tensor, *geometry: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Return the cuDNN call that `torch.convolution` would end in, if any. Getting there costs twice the call."""
    if x.dim() != 4 or torch._C._select_conv_backend(x, weight, None, *geometry).name != "Cudnn":
        return None
    stride, padding, dilation, _, _, groups = geometry
    options = (padding, stride, dilation, groups, *cudnn_settings()[1:])
    return lambda x, weight: torch.cudnn_convolution(x, weight, *options)


def cudnn_settings() -> tuple[bool, bool, bool, bool]:
    """Return cuDNN's flags: enabled, benchmark, deterministic, and TF32, which half types do not use."""
    deterministic = torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()
    return torch._C._get_cudnn_enabled(), torch._C._get_cudnn_benchmark(), deterministic, False


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Return `function.apply` without the Python that serves `torch.func`."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def version(x: Tensor) -> int:
    """Return how often x's storage was changed in place. Inference tensors and traced ones keep no count."""
    return 0 if torch.compiler.is_dynamo_compiling() or x.is_inference() else x._version


def view_base(x: Tensor) -> Tensor:
    """Return the tensor that x is a view of, or x."""
    return x if x._base is None else x._base


def own_tensor(module: nn.Module, name: str) -> Tensor | None:
    """Return a parameter or buffer registered on the module itself. Unlike getattr, it never runs a parametrization."""
    found = module._parameters.get(name)
    return module._buffers.get(name) if found is None else found


def compiled_original(model: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` wrapped, if `model` is such a wrapper."""
    return getattr(model, "_modules", {}).get("_orig_mod")


def own_tensors(places: Iterable[tuple[nn.Module, str, bool]]) -> list[Any]:
    """Return `own_tensor` for many (module, name, is a parameter), quickly."""
    return [(module._parameters if learned else module._buffers).get(name) for module, name, learned in places]


def on_replicas(module: nn.Module, adjust: Callable[[nn.Module], None]) -> None:
    """Call `adjust` on each replica that `nn.DataParallel` makes of the module."""
    vars(module)["_replicate_for_data_parallel"] = partial(_adjusted_replica, module, adjust)


def _adjusted_replica(module: nn.Module, adjust: Callable[[nn.Module], None]) -> nn.Module:
    replica = type(module)._replicate_for_data_parallel(module)
    adjust(replica)
    return replica


def has_hooks(module: nn.Module) -> bool:
    """Return whether other code gets to see the module's inputs or outputs."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or _module._global_forward_hooks or _module._global_forward_pre_hooks)


def next_node_number() -> int:
    """Return the number that autograd will give this thread's next node."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


@cache
def saved_slots(node_type: type) -> list[str]:
    """Return the names under which this kind of autograd node saves tensors."""
    return [name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_")]


def packed_in(node: Any, slot: str) -> list[Any]:
    """Return what the pack hook returned for the tensors in a slot."""
    try:
        found = getattr(node, f"_raw_saved_{slot}")
    except RuntimeError:  # a backward has freed them
        return []
    return [None if each is None else each.data for each in (found if isinstance(found, tuple) else [found])]


def saved_value(node: Any, name: str) -> Any:
    """Return a number or tensor that the node saved."""
    return getattr(node, f"_saved_{name}")


def fused_attention(variant: str) -> Callable[..., tuple[Any, ...]]:
    """Return one of the kernels behind `scaled_dot_product_attention`. It returns the output, then the log-sum-exp."""
    return getattr(torch.ops.aten, f"_scaled_dot_product_{variant}")


def saver_is_compiled() -> bool:
    """Return whether the tensor in the running pack hook comes from a graph of `torch.compile`'s."""
    # `Function.apply`, and what called it. On autograd's own threads there may be neither.
    frame = sys._getframe(1).f_back
    callers = (frame, frame and frame.f_back)
    return any(each and each.f_globals.get("__name__", "").startswith(_AOT_AUTOGRAD) for each in callers)


def never_compiled(function: F) -> F:
    """Keep the compiler out of the function and its callees, when called at a graph break. It can still be inlined."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def breaks_graph(function: F) -> F:
    """Act as `torch.compiler.disable`, without importing the compiler."""
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return never_compiled(function)


def cause_in_compiler(error: BaseException | None) -> BaseException | None:
    """Return what a back end of `torch.compile` raised, if `error` is Dynamo's wrapping of that."""
    return getattr(error, "inner_exception", None)


def use_expandable_segments() -> None:
    """Turn on CUDA's expandable segments for the rest of the process."""
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def is_exporting() -> bool:
    """Return whether `torch.export` or `torch.jit.trace` is writing down a graph, as for ONNX."""
    return torch.compiler.is_exporting() or is_jit_tracing()


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Make real tensors for a block, even while `torch.export` runs the caller on fake ones."""
    with _disable_current_modes(), unintercepted():
        yield


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def show_to_modes_when_traced(functions: Iterable[Callable[..., Any]]) -> None:
    """Make Dynamo show a function mode calls such as F.hardswish and F.pad, as eager torch does."""
    from torch._dynamo.variables.torch import get_overridable_functions

    get_overridable_functions().update(functions, [torch._C._nn.pad])


def traceable_in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """Replace the one method that torch 2.11's Dynamo cannot trace under a function mode."""
    return torch.unflatten if function is Tensor.unflatten else function


def pickled_by_name(function: F) -> F:
    """Make pickles find the function in `bitwright.pickles`, so that it can move without breaking them."""
    function.__module__ = "bitwright.pickles"
    return function


def remove_load_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Undo `register_load_state_dict_pre_hook` in a copy of the module, for which there is no handle."""
    hooks = module._load_state_dict_pre_hooks
    for key in [key for key, each in hooks.items() if getattr(each, "hook", None) is hook]:
        del hooks[key]


def run_while_tracing(function: Callable[[], None]) -> Callable[[], None]:
    """Act as `torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


class Checkpoint(NamedTuple):
    """A running `torch.utils.checkpoint` call. In backward it calls the attribute `recompute` of `owner`."""

    owner: Any
    recompute: str

    def wrap_recompute(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
        setattr(self.owner, self.recompute, wrap(getattr(self.owner, self.recompute)))


def enclosing_checkpoints() -> list[Checkpoint]:
    """Return the checkpoint calls on this thread's stack, innermost first. PyTorch has no hook that tells of them."""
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
