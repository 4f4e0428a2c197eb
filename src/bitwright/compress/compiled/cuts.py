"""Chooses the values to code: only those that let more memory go than their codes take."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache

import torch
from torch.fx import Node

from ...kernels.packing import GROUP
from ..policy import LEAST_ELEMENTS
from .graphs import Graphs, elements, name_of, owner, value
from .uses import MASK, RESHAPES, SHAPE_ONLY, Use, Uses


@dataclass(eq=False)
class Cut:
    """An early node that the backward is to get from codes."""

    node: Node
    family: str
    bits: int
    needs: frozenset[Node]  # the large tensors that are saved for it, as the forward's nodes that own them
    # For values: each late user, with the steps between it and the node. The other readers stay exact.
    paths: list[tuple[Node, list[Node]]] = field(default_factory=list)

    @property
    def bytes_each(self) -> float:
        return self.bits / 8 + (4 / GROUP if self.family not in (MASK.family, SHAPE_ONLY.family) else 0)


def bytes_of(node: Node) -> int:
    return elements(node) * value(node).element_size()


def choose_cuts(graphs: Graphs, bits: int | None, exact: Collection[str]) -> list[Cut]:
    uses = Uses(graphs)
    needs: dict[Node, frozenset[Node]] = {}
    for node in graphs.backward.nodes:
        if node in graphs.saved:
            memory = owner(graphs.saved[node])
            needs[node] = frozenset([memory] if elements(memory) >= LEAST_ELEMENTS else [])
        elif node in graphs.early:
            sources = [each for each in node.all_input_nodes if isinstance(value(each), torch.Tensor | tuple | list)]
            needs[node] = frozenset().union(*(needs[each] for each in sources))
    # The caller holds weights, and the inputs that no layer has made, whatever happens here.
    kept = {node for node in graphs.forward.find_nodes(op="placeholder") if node not in graphs.partition.activations}
    cuts: dict[tuple[Node, bool], Cut] = {}

    @cache
    def keep_exact(node: Node) -> None:
        if elements(node) >= LEAST_ELEMENTS and value(node).dtype == torch.bool and not _is_repeatable(node):
            cuts[node, False] = Cut(node, MASK.family, 1, needs[node])
        elif node in graphs.saved:
            kept.update(needs[node])
        else:
            for each in node.all_input_nodes:
                keep_exact(each)

    def width(use: Use | None, node: Node) -> int | None:
        if use is None or use == SHAPE_ONLY:
            return use and 0
        is_data = any(each in uses.data for each in needs[node])
        return max(bits, use.least_bits) if bits and is_data and use.family not in exact else None

    for user in [node for node in graphs.backward.nodes if node not in graphs.early]:
        for x in [each for each in user.all_input_nodes if each in graphs.early]:
            node, path = x, list[Node]()
            while _is_repeatable(node):
                node, path = node.all_input_nodes[0], [node, *path]
            use = uses.of(user, x) if user in graphs.late and elements(node) >= LEAST_ELEMENTS else None
            if use is None or (wanted := width(use, node)) is None:
                keep_exact(x)
            else:
                cut = cuts.setdefault((node, not wanted), Cut(node, use.family, wanted, needs[node]))
                cut.bits = max(cut.bits, wanted)
                cut.paths.append((user, path or [x]))
    return _worthwhile(list(cuts.values()), kept)


def _is_repeatable(node: Node) -> bool:
    """Whether the backward can do this step on a restored tensor, which it may then share with other readers."""
    return name_of(node.target) in RESHAPES | {"neg"}


def _worthwhile(cuts: list[Cut], kept: set[Node]) -> list[Cut]:
    """A tensor only goes if all its readers are cut off, so cuts that share one stand or fall together."""
    teams: list[tuple[set[Node], list[Cut]]] = []
    for cut in cuts:
        freed, members = set(cut.needs - kept), [cut]
        for team in [team for team in teams if team[0] & freed]:
            teams.remove(team)
            freed, members = freed | team[0], team[1] + members
        teams.append((freed, members))
    chosen = {
        cut
        for freed, members in teams
        if sum(elements(cut.node) * cut.bytes_each for cut in members) < sum(map(bytes_of, freed))
        for cut in members
    }
    return [cut for cut in cuts if cut in chosen]
