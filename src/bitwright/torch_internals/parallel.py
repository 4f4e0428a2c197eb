"""The private APIs that tell how DDP and FSDP2 are running a model."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from .lookup import unsupported
from .modules import hooks_of

_FSDP = "torch.distributed.fsdp"


class Peers(NamedTuple):
    """The ranks that run the same model on other data."""

    groups: list[Any]  # together they span those ranks
    accumulates: bool  # whether this forward's gradients stay local for now


def ddp_peers() -> Peers | None:
    """Return the running DDP forward's peers. None under `join`, where a rank that is done would not take part."""
    try:
        wrapper: Any = nn.parallel.DistributedDataParallel._get_active_ddp_module()
        if wrapper is None or wrapper._join_config.enable:
            return None
        return Peers([wrapper.process_group], not wrapper.require_backward_grad_sync)
    except AttributeError as error:
        raise unsupported("Sharing a prepared model's ranges between ranks", error) from error


def is_sharded(module: nn.Module) -> bool:
    """Return whether `fully_shard` was called on it."""
    return hasattr(type(module), "set_requires_gradient_sync")  # a public method of FSDPModule


def sharded_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(is_sharded, model.modules())) if _FSDP in sys.modules else []


def fsdp_peers(sharded: list[Any]) -> Peers | None:
    try:
        for state in (module._get_fsdp_state() for module in sharded):
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for group in filter(None, groups):
                return Peers(group.mesh_info.mesh.get_all_groups(), not group.reduce_grads)
    except AttributeError as error:
        raise unsupported("Sharding a prepared model", error) from error
    return None


def wrap_sharding_hooks(module: nn.Module, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Wrap each FSDP2 hook of the module, once."""
    try:
        both = module._forward_pre_hooks, module._forward_hooks
    except AttributeError:
        both = hooks_of(module.register_forward_pre_hook), hooks_of(module.register_forward_hook)
    for hooks in both:
        for key, hook in hooks.items():
            if getattr(hook, "__module__", "").startswith(_FSDP):
                hooks[key] = wrap(hook)
