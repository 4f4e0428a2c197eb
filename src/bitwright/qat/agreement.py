"""Keeps the ranges the same on all the ranks of DDP or FSDP2, with one small collective a step."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import ranks
from ..errors import ArgumentError
from ..kernels.tracing import opaque
from ..torch_internals import unintercepted
from ..torch_internals.parallel import Peers, ddp_peers, fsdp_peers, sharded_modules, wrap_sharding_hooks
from .forward_pass import show_to_hooks


def sharding_of(model: nn.Module) -> Peers | None:
    """If FSDP2 runs the model, its peers. Its hooks are then hidden, or their calls would count as the model's."""
    if torch.compiler.is_compiling() or not ranks.is_job():
        return None
    sharded = sharded_modules(model)
    for module in sharded:
        wrap_sharding_hooks(module, partial(partial, _hidden))
    return fsdp_peers(sharded)


def _hidden(hook: Callable[..., Any], module: nn.Module, *arguments: Any) -> Any:
    show_to_hooks(arguments)
    with unintercepted():
        return hook(module, *arguments)


def refuse_sharded(model: nn.Module, verb: str) -> None:
    if isinstance(model, nn.Module) and sharded_modules(model):
        raise ArgumentError(
            f"{verb} needs whole weights, and this model is sharded. Call it before fully_shard, or on an unsharded "
            "copy that has loaded the full state_dict."
        )


def widest(reach: Tensor, groups: list[Any]) -> Tensor:
    """In place."""
    for group in groups:
        dist.all_reduce(reach, dist.ReduceOp.MAX, group)
    return reach


def agreed(seen: Tensor, waiting: Tensor, peers: Peers | None) -> Tensor:
    """What all ranks saw in this step. Until its last micro-batch that gathers in `waiting`, and the result is zero."""
    if peers is not None:
        return _agreed(seen, waiting, peers)
    return agreed_under_ddp(seen, waiting) if ranks.is_job() else seen


@opaque(fake=lambda seen, waiting: torch.empty_like(seen), mutates=("waiting",))
def agreed_under_ddp(seen: Tensor, waiting: Tensor) -> Tensor:
    """An op, so that a compiled model asks at run time whether DDP is running it."""
    peers = ddp_peers()
    return seen.clone() if peers is None else _agreed(seen, waiting, peers)


def _agreed(seen: Tensor, waiting: Tensor, peers: Peers) -> Tensor:
    if peers.accumulates:
        waiting.clamp_(min=seen)
        return torch.zeros_like(seen)
    total = seen.maximum(waiting)
    waiting.zero_()
    return widest(total, peers.groups)
