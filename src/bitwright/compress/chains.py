"""The rule for cheap chains: keep the input once, and run the ops again in backward.

What a chain's ops save is held as it is until a layer reads the chain's result. Only then is it known that the chain
is no part of a loss, where a small difference of large numbers would drown in the noise, and what its function is.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ..graph.inputs import tensors_in
from ..torch_internals import node_number
from .codecs import FLOATS, MIN_CHAIN_BITS
from .context import BlockState, SavedContext
from .lineage import is_bounded, is_weight
from .op_facts import Trait, has_trait
from .recording import Call
from .replay import EXACT, Computed, Input, Replayed, Value, View
from .scaling import by_token, for_activation
from .smoothness import curve_of, tolerates_noise
from .values import is_kept

Fallback = Callable[[SavedContext], None]

IN_LOSS = "no layer reads its result, as in a loss"
_TOO_SHARP = "its derivative changes too fast to be computed from a noisy input"
_UNBOUNDED = "its input is a weight or data, or may hold values such as -inf"


class _Link:
    """One autograd node of a chain, whose tensors await their form. The node owns it, and it does not hold the node."""

    def __init__(self, ctx: SavedContext, views: dict[str, View], result: Value, fallback: Fallback | None) -> None:
        self.ctx, self.views, self.result, self.fallback = ctx, views, result, fallback
        self.inputs = [root for view in views.values() for root in view.value.inputs]

    def family(self) -> str:
        """Return the name by which `exact=` switches it off."""
        result = self.result
        if not isinstance(result, Computed) or result.is_reduced or has_trait(self.ctx.call, Trait.ROW_NORM):
            return "layer_norm"
        if curve_of(result) is not None or not result.is_safe or has_trait(self.ctx.call, Trait.GATED_UNIT):
            return "activation"
        return "multiply" if len(result.operands) > 1 else "layer_norm"


class Chains:
    """One block's open chains."""

    def __init__(self, block: BlockState) -> None:
        self.block = block
        self._links: weakref.WeakValueDictionary[int, _Link] = weakref.WeakValueDictionary()  # by node number
        self._walked: set[int] = set()  # nodes with no open chain before them

    def add(self, ctx: SavedContext, node: Any, result: Value, fallback: Fallback | None) -> None:
        """Hold the tensors that a node saved, if they are the result's operands or are computed from those."""
        views = {}
        for slot in sorted(ctx.pending):
            x = ctx.tensor(slot)
            view = self.block.values.known(x) if x is not None and x.dtype in FLOATS else None
            if view is not None and set(view.value.inputs).issubset(result.inputs):
                views[slot] = view
            else:
                ctx.why = "it is a small operand of a chain"
                ctx.keep_exact(slot)
        if views:
            ctx.node = None
            link = node.metadata[__name__] = self._links[node_number(node)] = _Link(ctx, views, result, fallback)
            for root in link.inputs:
                root.is_wanted = True

    def end_at(self, call: Call) -> None:
        """Settle the chains that lead to a layer's inputs."""
        if not self._links:
            self._walked.clear()
            return
        tensors = tensors_in(call.args) if call.name == "einsum" else call.tensors()
        first, reached, stack = min(self._links), [], [x.grad_fn for x in tensors if type(x) is not nn.Parameter]
        while stack:
            node: Any = stack.pop()
            if node is not None and (number := node_number(node)) >= first and number not in self._walked:
                self._walked.add(number)
                if (link := self._links.pop(number, None)) is not None:
                    del node.metadata[__name__]
                    reached.append((number, link))
                stack += [each for each, _ in node.next_functions]
        for links in _connected([link for _, link in sorted(reached)]) if reached else ():
            self._settle(links)

    def end_all(self) -> None:
        """Settle the chains that no layer has read. One whose result leaves the block may still lead to a layer."""
        links = [link for _, link in sorted(self._links.items())]
        self._links.clear()
        living = self.block.values.living() if links else set()
        for group in _connected(links):
            if _leaves_block(group, living):
                self._settle(group)
            elif not self._project(group):
                _fall_back(group, IN_LOSS)
            for link in group:
                vars(link).clear()  # its node may live on

    def _project(self, links: list[_Link]) -> bool:
        """Compute a loss's tensors again from the Linear that made the logits. Return whether that can be done."""
        if "loss" in self.block.exact or not _can_replay(links):
            return False
        if not all(keep_projected(links[0].ctx, root) for root in _inputs(links)):
            return False
        _replay(links)
        return True

    def _settle(self, links: list[_Link]) -> None:
        if excluded := [link.family() for link in links if self.block.exact and link.family() in self.block.exact]:
            return _fall_back(links, f'exact= names "{excluded[0]}"')
        if not _can_replay(links):
            return _fall_back(links, "what it was computed from has changed")
        roots, ends = _inputs(links), _ends(links)
        new = [root for root in roots if not is_kept(root)]
        is_gentle = all(map(tolerates_noise, ends))
        coded = [root for root in new if is_gentle and _is_codable(root)]
        why = _UNBOUNDED if is_gentle else _TOO_SHARP
        has_noise = any(root.bits not in (None, EXACT) for root in roots)
        saves = {view.value for link in links for view in link.views.values()}
        if (has_noise and not is_gentle) or (not coded and len(saves) <= len(new)):
            return _fall_back(links, why)
        standardize = by_token if any(link.family() == "layer_norm" for link in links) else for_activation
        for root in new:
            ctx = next(link.ctx for link in links if root in link.inputs)
            ctx.why = why
            ctx.keep_input(root, standardize, MIN_CHAIN_BITS if root in coded else None)
        _replay(links)
        return None


def keep_projected(ctx: SavedContext, root: Input) -> bool:
    """Let a wide Linear's exact input stand for its result. Return whether the root is now kept without loss."""
    if is_kept(root):
        return root.bits == EXACT
    view = root.projection
    if view is None or not isinstance(view.value, Computed) or not root.saved.is_intact() or not view.value.secure():
        return False
    ctx.keep_projection(root, Replayed(view, caches=False), view.value.args[0].restore())
    return True


def _inputs(links: list[_Link]) -> list[Input]:
    return list(dict.fromkeys(root for link in links for root in link.inputs))


def _connected(links: list[_Link]) -> list[list[_Link]]:
    """Group the links that share inputs, in their order."""
    groups: list[tuple[set[Input], list[_Link]]] = []
    for link in links:
        roots, members = set(link.inputs), [link]
        for group in [group for group in groups if group[0] & roots]:
            groups.remove(group)
            roots, members = roots | group[0], group[1] + members
        groups.append((roots, members))
    return [members for _, members in groups]


def _ends(links: list[_Link]) -> list[Value]:
    """Return the links' results that no other link builds on."""
    behind, stack = set(), [link.result for link in links]
    while stack:
        if isinstance(value := stack.pop(), Computed):
            found = {each.value for each in value.operands} - behind
            behind |= found
            stack += found
    return [link.result for link in links if link.result not in behind]


def _can_replay(links: list[_Link]) -> bool:
    values = [view.value for link in links for view in link.views.values()]
    is_whole = all(link.ctx.saved[slot].is_intact() for link in links for slot in link.views)
    has_inputs = all(is_kept(root) or root.saved.is_intact() for root in _inputs(links))
    return is_whole and has_inputs and all(each.secure() for each in values)


def _is_codable(root: Input) -> bool:
    x = root.saved.restore()
    return root.needs_gradient and x.dtype in FLOATS and is_bounded(root.source) and not is_weight(root.source)


def _leaves_block(links: list[_Link], living: set[Computed]) -> bool:
    """Return whether the chain's result is still held, and codes would free more than one op's own rule does."""
    saves = {view.value for link in links for view in link.views.values()}
    roots = _inputs(links)
    results = [each for each in living - saves if not each.is_reduced and set(each.inputs) >= set(roots)]
    return len(saves) > 1 and bool(results) and all(root.needs_gradient for each in results for root in each.inputs)


def _replay(links: list[_Link]) -> None:
    for link in links:
        for slot, view in link.views.items():
            if isinstance(view.value, Computed) and link.ctx.is_exact(slot):
                link.ctx.keep_exact(slot)  # another op holds it anyway
            else:
                link.ctx.replay(slot, view)


def _fall_back(links: list[_Link], why: str) -> None:
    for link in links:
        link.ctx.pending = {slot for slot in link.ctx.pending if link.ctx.saved[slot].is_intact()}
        if link.fallback is not None:
            link.fallback(link.ctx)
        link.ctx.finish(why)
