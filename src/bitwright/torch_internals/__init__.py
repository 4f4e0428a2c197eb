"""Every private PyTorch API that the library uses. Check this package first when a new torch breaks something.

None is needed to import it. Where one is missing, a public route gives the same values, or else the feature that needs
it raises a `TorchVersionError`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .autograd import (
    backward_number,
    direct_apply,
    fused_attention,
    in_backward,
    next_node_number,
    node_number,
    packed_by,
    packed_in,
    require_slots,
    running_node,
    saved_slots,
    saved_tensor_hooks,
    saved_value,
    saver,
    shows_hooks,
)
from .capturing import (
    DispatchMode,
    abandon_capture,
    clone_all,
    copy_all,
    expandable_segments,
    free_cublas_workspaces,
    has_tensor_hooks,
    has_torch_modes,
    is_plain_backward,
    storage_users,
    will_run,
    written_arguments,
)
from .checkpoints import Checkpoint, enclosing_checkpoints
from .cuda import (
    cudnn_settings,
    cudnn_shortcut,
    current_device,
    current_stream,
    triton_launcher,
    use_expandable_segments,
)
from .dynamo import (
    breaks_graph,
    cause_in_compiler,
    dynamo_is_watching,
    never_compiled,
    run_while_tracing,
    show_to_modes_when_traced,
    traceable_in_mode,
)
from .lookup import find, needed, unsupported
from .modules import (
    BOOKKEEPING,
    FORWARD_HOOKS,
    BatchNormBase,
    ConvBase,
    DropoutBase,
    children_of,
    compiled_original,
    has_global_hooks,
    has_hooks,
    hooks_of,
    is_built,
    own_tensor,
    own_tensors,
    parameters_of,
    remove_load_hook,
    shallow_copy,
)
from .trees import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = [
    "BOOKKEEPING",
    "FORWARD_HOOKS",
    "BatchNormBase",
    "Checkpoint",
    "ConvBase",
    "DispatchMode",
    "DropoutBase",
    "abandon_capture",
    "backward_number",
    "breaks_graph",
    "cause_in_compiler",
    "children_of",
    "clone_all",
    "compiled_original",
    "convolution_backward",
    "copy_all",
    "cudnn_settings",
    "cudnn_shortcut",
    "current_device",
    "current_stream",
    "direct_apply",
    "dynamo_is_watching",
    "eager_version",
    "enclosing_checkpoints",
    "expandable_segments",
    "free_cublas_workspaces",
    "fused_attention",
    "has_global_hooks",
    "has_hooks",
    "has_storage",
    "has_tensor_hooks",
    "has_torch_modes",
    "hooks_of",
    "in_backward",
    "in_function_transform",
    "is_built",
    "is_exporting",
    "is_jit_tracing",
    "is_plain_backward",
    "never_compiled",
    "next_node_number",
    "node_number",
    "on_replicas",
    "outside_tracing",
    "own_tensor",
    "own_tensors",
    "packed_by",
    "packed_in",
    "parameters_of",
    "pickled_by_name",
    "remove_load_hook",
    "require_slots",
    "run_while_tracing",
    "running_node",
    "saved_slots",
    "saved_tensor_hooks",
    "saved_value",
    "saver",
    "shallow_copy",
    "show_to_modes_when_traced",
    "shows_hooks",
    "storage_users",
    "traceable_in_mode",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
    "triton_launcher",
    "unintercepted",
    "use_expandable_segments",
    "version",
    "view_base",
    "will_run",
    "written_arguments",
]

F = TypeVar("F", bound=Callable[..., Any])

convolution_backward = torch.ops.aten.convolution_backward.default
is_jit_tracing: Callable[[], bool] = find("torch._C:_is_tracing") or torch.jit.is_tracing  # type: ignore[attr-defined]
in_function_transform: Callable[[], bool] = find("torch._C:_are_functorch_transforms_active") or bool
# False for a sparse tensor, and for one of `vmap`'s.
has_storage: Callable[[Tensor], bool] = find("torch._C:_has_storage") or (lambda x: x.layout == torch.strided)
_without_dispatch_modes = needed(
    "torch.utils._python_dispatch:_disable_current_modes", "Computing on real tensors while a model is traced"
)


@contextmanager
def _function_modes_popped() -> Iterator[None]:
    feature = "A prepared model"
    count = needed("torch._C:_len_torch_function_stack", feature)()
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(needed("torch.overrides:_pop_mode_temporarily", feature)())
        yield


# Inside, torch calls reach no function mode.
unintercepted: Callable[[], Any] = find("torch._C:DisableTorchFunction") or _function_modes_popped


def version(x: Tensor) -> int:
    """Return how often x's storage was changed in place. Inference tensors and traced ones keep no count."""
    return 0 if is_dynamo_compiling() else eager_version(x)


def eager_version(x: Tensor) -> int:
    """Do as `version` does, in code that is never traced."""
    try:
        return x._version
    except RuntimeError:  # an inference tensor
        return 0
    except AttributeError as error:
        raise unsupported("Noticing in-place writes", error) from error


def view_base(x: Tensor) -> Tensor:
    """Return the tensor that x is a view of, or x."""
    try:
        return x if (base := x._base) is None else base
    except AttributeError as error:
        raise unsupported("Following views", error) from error


def on_replicas(module: nn.Module, adjust: Callable[[nn.Module], None]) -> None:
    """Call `adjust` on each replica that `nn.DataParallel` makes of the module."""
    if hasattr(type(module), "_replicate_for_data_parallel"):
        vars(module)["_replicate_for_data_parallel"] = partial(_adjusted_replica, module, adjust)
    elif torch.cuda.device_count() > 1:
        raise unsupported("Changing a forward in place with several GPUs", "_replicate_for_data_parallel is missing")


def _adjusted_replica(module: nn.Module, adjust: Callable[[nn.Module], None]) -> nn.Module:
    """Pickles name this function, so it must stay in this file."""
    replica = type(module)._replicate_for_data_parallel(module)
    adjust(replica)
    return replica


def is_exporting() -> bool:
    """Return whether `torch.export` or `torch.jit.trace` is writing down a graph, as for ONNX."""
    return torch.compiler.is_exporting() or is_jit_tracing()


@contextmanager
def outside_tracing() -> Iterator[None]:
    """Make real tensors for a block, even while `torch.export` runs the caller on fake ones."""
    can_skip = not (_without_dispatch_modes or torch.compiler.is_exporting())
    with nullcontext() if can_skip else _without_dispatch_modes(), unintercepted():
        yield


def pickled_by_name(function: F) -> F:
    """Make pickles find the function in `bitwright.pickles`, so that it can move without breaking them."""
    function.__module__ = "bitwright.pickles"
    return function
