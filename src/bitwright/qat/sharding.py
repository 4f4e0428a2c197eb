"""Lets a prepared model run under FSDP2."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import ranks
from ..torch_internals import breaks_graph, unintercepted
from ..torch_internals.parallel import Peers, fsdp_peers, is_sharded, sharded_modules, wrap_sharding_hooks
from .forward_pass import show_to_hooks


def adapt_to_sharding(model: nn.Module) -> Peers | None:
    """If FSDP2 runs the model, hides its hooks, whose calls would count as the model's, and returns its peers."""
    if torch.compiler.is_compiling():
        if is_sharded(model):
            _run_eagerly()
        return None
    sharded = sharded_modules(model) if ranks.is_job() else []
    for module in sharded:
        wrap_sharding_hooks(module, partial(partial, _hidden))
    return fsdp_peers(sharded)


@breaks_graph
def _run_eagerly() -> None:
    """A compiled graph could not find the peers. A prepared model whose graph breaks runs eagerly, and says so."""


def _hidden(hook: Callable[..., Any], module: nn.Module, *arguments: Any) -> Any:
    show_to_hooks(arguments)
    with unintercepted():
        return hook(module, *arguments)
