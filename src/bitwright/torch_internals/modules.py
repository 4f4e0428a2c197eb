"""The private parts of `nn.Module`: its base classes, tensors and hooks."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils.hooks import RemovableHandle

from .lookup import needed_for


def _base_of(*names: str) -> Any:
    """Return the nearest base that these classes of `nn` share, whatever it is called; or else their union."""
    classes = [getattr(nn, name) for name in names]
    base = next(each for each in classes[0].__mro__ if all(issubclass(other, each) for other in classes))
    return reduce(operator.or_, classes) if base is nn.Module else base


if TYPE_CHECKING:
    BatchNormBase = nn.modules.batchnorm._BatchNorm
    ConvBase = nn.modules.conv._ConvNd
    DropoutBase = nn.modules.dropout._DropoutNd
else:
    BatchNormBase = _base_of("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm")
    ConvBase = _base_of("Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d")
    DropoutBase = _base_of("Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "AlphaDropout", "FeatureAlphaDropout")


# Among a module's attributes: the hooks around its forward and backward, and what else no forward reads.
FORWARD_HOOKS = frozenset(f"_{way}{when}_hooks" for way in ("forward", "backward") for when in ("", "_pre"))
BOOKKEEPING = frozenset(name for name in vars(nn.Module()) if "hook" in name or "non_persistent" in name)


def own_tensor(module: nn.Module, name: str) -> Tensor | None:
    """Return a parameter or buffer registered on the module itself. Unlike getattr, it never runs a parametrization."""
    try:
        found = module._parameters.get(name)
        return module._buffers.get(name) if found is None else found
    except AttributeError:
        own = (each(recurse=False, remove_duplicate=False) for each in (module.named_parameters, module.named_buffers))
        return next((x for tensors in own for key, x in tensors if key == name), None)


def own_tensors(places: Sequence[tuple[nn.Module, str, bool]]) -> list[Any]:
    """Return `own_tensor` for many (module, name, is a parameter), quickly."""
    try:
        return [(module._parameters if learned else module._buffers).get(name) for module, name, learned in places]
    except AttributeError:
        return [own_tensor(module, name) for module, name, _ in places]


# Returns a module's own table of children. `named_children` leaves repeats out, and is slow.
children_of: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """Return the module's own table of parameters, which also takes plain tensors."""
    return vars(module).get("_parameters", {})


def is_built(module: nn.Module) -> bool:
    """Return False for a module whose `__init__` has not run, and for a scripted one."""
    return isinstance(vars(module).get("_modules"), dict)


def shallow_copy(module: nn.Module) -> nn.Module:
    """Return a module with the same parameters, buffers and hooks, whose children can be replaced apart."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _modules=dict(module._modules))
    return twin


def compiled_original(model: nn.Module) -> nn.Module | None:
    """Return the module that `torch.compile` wrapped, if `model` is such a wrapper."""
    if not isinstance(model, nn.Module):
        return None
    if type(model).__module__.startswith("torch._dynamo"):
        return next(model.children(), None)
    return next((child for name, child in model.named_children() if name == "_orig_mod"), None)


def has_hooks(module: nn.Module) -> bool:
    """Return whether other code may get to see the module's inputs or outputs."""
    try:
        own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
        return bool(own or _module._global_forward_hooks or _module._global_forward_pre_hooks)
    except AttributeError:
        return True  # which takes the slower route


def has_global_hooks() -> bool:
    """Return whether a hook is registered for all modules."""
    kinds = ("forward", "forward_pre", "backward", "backward_pre")
    return any(getattr(_module, f"_global_{kind}_hooks", True) for kind in kinds)


@needed_for("Finding a module's hooks")
def hooks_of(register: Callable[[Callable[..., None]], RemovableHandle]) -> dict[int, Any]:
    """Return the live dict of hooks that a method such as `module.register_forward_hook` adds to."""
    with register(lambda *args: None) as handle:
        hooks: Any = handle.hooks_dict_ref()
    return hooks


def remove_load_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Undo `register_load_state_dict_pre_hook` in a copy of the module, for which there is no handle."""
    hooks = hooks_of(module.register_load_state_dict_pre_hook)
    for key, wrapper in list(hooks.items()):
        if any(each is hook for each in (wrapper, *getattr(wrapper, "__dict__", {}).values())):
            del hooks[key]
