"""Copy and pickle a prepared `torch.fx.GraphModule` whole. Its own ways keep only what its graph names."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule

from ..torch_internals import pickled_by_name
from .observers import OBSERVERS


def override_copying(module: GraphModule) -> None:
    vars(module).update(
        __deepcopy__=partial(copy_graph_module, module), __reduce_ex__=partial(reduce_graph_module, module)
    )


def restore_copying(module: GraphModule) -> None:
    for name in ("__deepcopy__", "__reduce_ex__"):
        vars(module).pop(name, None)


@pickled_by_name
def copy_graph_module(module: GraphModule, memo: dict[int, Any]) -> nn.Module:
    twin = type(module).__deepcopy__(module, memo)
    vars(twin)["forward"] = copy.deepcopy(vars(module)["forward"], memo)
    override_copying(twin)
    if hasattr(module, OBSERVERS):
        twin.add_module(OBSERVERS, copy.deepcopy(getattr(module, OBSERVERS), memo))
    return twin


@pickled_by_name
def reduce_graph_module(module: GraphModule, protocol: int) -> tuple[Any, ...]:
    """Pickle the graph over placeholder members, and the real ones as state.

    Torch traces the code again as it loads, and needs the members for that. The real ones are not whole by then,
    since they refer back to the module.
    """
    members: dict[str, Any] = {
        node.target: nn.Identity() if node.op == "call_module" else nn.Parameter(torch.empty(0))
        for node in module.graph.nodes
        if node.op in ("call_module", "get_attr")
    }
    build, arguments = GraphModule(members, copy.deepcopy(module.graph)).__reduce__()[:2]
    return build, arguments, {name: each for name, each in vars(module).items() if not isinstance(each, Graph)}
