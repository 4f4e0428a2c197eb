"""Nested inputs and outputs. Only torch's private registry knows the containers of other libraries."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .lookup import find, needed


def _leaves(tree: Any, is_leaf: Any = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def _map(function: Callable[..., Any], tree: Any, *others: Any, is_leaf: Any = None) -> Any:
    leaves, layout = tree_flatten(tree, is_leaf)
    return layout.unflatten(list(map(function, leaves, *map(layout.flatten_up_to, others))))


def _map_only(kind: Any, function: Callable[[Any], Any], tree: Any, is_leaf: Any = None) -> Any:
    return tree_map(lambda each: function(each) if isinstance(each, kind) else each, tree, is_leaf=is_leaf)


if TYPE_CHECKING:
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only
else:
    tree_flatten = needed("torch.utils._pytree:tree_flatten", "Taking nested inputs and outputs apart")
    tree_leaves = find("torch.utils._pytree:tree_leaves") or _leaves
    tree_map = find("torch.utils._pytree:tree_map") or _map
    tree_map_only = find("torch.utils._pytree:tree_map_only") or _map_only

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only"]
