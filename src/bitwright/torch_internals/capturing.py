"""The private APIs that capturing and replaying CUDA graphs needs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage

from .lookup import find, needed, needed_for

_FEATURE = "cuda_graphs=True"
_mode_counts = [needed(f"torch._C:_len_torch_{kind}_stack", _FEATURE) for kind in ("function", "dispatch")]
free_cublas_workspaces = needed("torch._C:_cuda_clearCublasWorkspaces", _FEATURE)
# In a backward: whether it was called without naming any inputs, and whether it will run a node.
is_plain_backward = needed("torch.autograd:_is_checkpoint_valid", _FEATURE)
will_run = needed("torch._C:_will_engine_execute_node", _FEATURE)
_use_count = find("torch._C:_storage_Use_Count")
_copy_all = needed("torch:_foreach_copy_", _FEATURE)
_multiply_all = find("torch:_foreach_mul") or (lambda tensors, factor: [x * factor for x in tensors])

if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = find("torch.utils._python_dispatch:TorchDispatchMode") or object


class DispatchMode(TorchDispatchMode):
    """Receives each ATen op, below autograd, in `__torch_dispatch__`."""

    def __init__(self) -> None:
        needed("torch.utils._python_dispatch:TorchDispatchMode.__init__", _FEATURE)(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the compiler would be imported, which takes seconds


def has_torch_modes() -> bool:
    """Return whether a function or dispatch mode is on, apart from the one that sets the default device."""
    functions, dispatches = (count() for count in _mode_counts)
    if functions == 1:
        mode = needed("torch._C:_get_function_stack_at", _FEATURE)(0)
        functions = type(mode).__module__ != "torch.utils._device"
    return bool(functions or dispatches)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the arguments whose values an ATen op changes. BatchNorm's schemas leave its statistics out."""
    if torch.Tag.inplace_view in op.tags:
        return []
    with needed_for(_FEATURE):
        parameters = op._schema.arguments
    given = dict(zip([each.name for each in parameters], args, strict=False)) | kwargs
    names = [each.name for each in parameters if each.alias_info is not None and each.alias_info.is_write]
    return [given.get(name) for name in (*names, *(("running_mean", "running_var") if given.get("training") else ()))]


def clone_all(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copy tensors of numbers, in a few launches for each type."""
    by_type, copies = defaultdict(list), dict[int, Tensor]()
    for place, x in enumerate(tensors):
        by_type[x.dtype].append(place)
    for places in by_type.values():
        copies.update(zip(places, _multiply_all([tensors[place] for place in places], 1), strict=True))
    return [copies[place] for place in range(len(tensors))]


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """Copy each source into its target, in a few launches."""
    with torch.no_grad():
        _copy_all(targets, sources)


def storage_users(storage: UntypedStorage) -> int | None:
    """Return a number that grows with each tensor in this memory, or None if this torch does not tell."""
    return _use_count(storage._cdata) if _use_count and hasattr(storage, "_cdata") else None


def has_tensor_hooks(x: Tensor) -> bool:
    """Return whether a hook waits for x's gradient."""
    return bool(getattr(x, "_backward_hooks", True))


def abandon_capture(device: torch.device, pool: Any) -> None:
    """Stop allocating into the pool of a capture that CUDA has refused. Newer versions do that themselves."""
    with suppress(RuntimeError):
        needed("torch._C:_cuda_endAllocateToPool", _FEATURE)(device.index, pool)
        needed("torch._C:_cuda_releasePool", _FEATURE)(device.index, pool)


@contextmanager
def expandable_segments() -> Iterator[None]:
    """Let CUDA memory that is reserved in a block grow in place. Without these APIs there is only more waste."""

    change, snapshot = find("torch._C:_accelerator_setAllocatorSettings"), find("torch.cuda.memory:_snapshot")
    is_native = torch.cuda.get_allocator_backend() == "native"
    settings = snapshot().get("allocator_settings", {}) if snapshot and change and is_native else {}
    if settings.get("expandable_segments", True):
        yield
        return
    change("expandable_segments:True")
    try:
        yield
    finally:
        change(",".join(filter(None, [settings.get("PYTORCH_CUDA_ALLOC_CONF"), "expandable_segments:False"])))
