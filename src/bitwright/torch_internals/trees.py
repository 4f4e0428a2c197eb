"""Nested inputs and outputs. Only torch's private registry knows the containers of other libraries."""

from typing import TYPE_CHECKING

from .lookup import needed

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

if TYPE_CHECKING:
    from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten
else:
    tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten = (
        needed(f"torch.utils._pytree:{name}", "Taking nested inputs and outputs apart") for name in __all__
    )
