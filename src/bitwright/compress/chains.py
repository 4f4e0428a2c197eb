"""The rule for cheap chains: keep the input once, and run the ops again in backward.

What a chain's ops save is held as it is until a layer reads the chain's result. Only then is it known that the chain
is no part of a loss, where a small difference of large numbers would drown in the noise, and what its function is.
"""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from ..saved_tensors import Saved
from ..torch_internals import node_number
from .block import BlockState
from .calls import Call, callee_of
from .codecs import ACTIVATION_BITS, FLOATS, GATE_BITS, MIN_CHAIN_BITS
from .context import SavedContext
from .inputs import keep_coded, keep_exact, keep_projected
from .lineage import is_bounded, is_layer_output, is_weight
from .op_facts import Trait, op_name, variant_name
from .replay import EXACT, Computed, Input, Value, View
from .scaling import by_token, for_activation
from .smoothness import curve_of, tolerates_noise

_IN_LOSS = "no layer reads its result, as in a loss"
_TOO_SHARP = "its derivative changes too fast to be computed from a noisy input"
_UNBOUNDED = "its input is a weight or data, may hold a mask's values, or is normalized across its rows in memory"
_MIN_ROW = 8  # of a norm


class _Link:
    """One call of a chain, whose saved tensors await their form. Its autograd node owns it."""

    def __init__(self, op: str, call: Call, saves: list[tuple[Saved, View]], result: Value) -> None:
        self.op, self.traits, self.saves, self.result = op, call.traits, saves, result
        self.inputs = {root: None for _, view in saves for root in view.value.inputs} or dict.fromkeys(result.inputs)
        name = variant_name(call.name.rstrip("_"), call.kwargs.get("approximate"))
        self.activation = name if call.traits & Trait.SMOOTH else None

    def family(self) -> str:
        """Return the name by which `exact=` switches it off."""
        result = self.result
        if not isinstance(result, Computed) or result.is_reduced or self.traits & Trait.ROW_NORM:
            return "layer_norm"
        if not self.traits & (Trait.LINEAR | Trait.DIVIDES) or curve_of(result) is not None:
            return "activation"
        return "multiply" if len(result.operands) > 1 else "layer_norm"


class Chains:
    """One block's open chains."""

    def __init__(self, block: BlockState) -> None:
        self.block = block
        self._links: dict[int, weakref.ref[_Link]] = {}  # by node number, oldest first
        self._walked: set[int] = set()  # nodes with no open chain before them

    def add(self, call: Call, node: Any, saved: Iterable[Saved], result: Value) -> list[Saved]:
        """Hold what a call saved, if that is computed from its result's inputs. Return the other tensors."""
        saves, others = [], []
        for each in saved:
            x = each.tensor
            view = self.block.values.known(x) if x is not None and x.dtype in FLOATS else None
            if view is not None and all(map(result.inputs.__contains__, view.value.inputs)):
                saves.append((each, view))
            else:
                others.append(each)
        if saves or not result.is_safe:  # a mask may cut off the sharp part of a function, as in ELU
            link = node.metadata[__name__] = _Link(op_name(node), call, saves, result)
            self._links[node_number(node)] = weakref.ref(link)
            for root in link.inputs if saves else ():
                root.is_wanted = True
        return others

    def end_at(self, tensors: Iterable[Tensor]) -> None:
        """Settle the chains that lead to a layer's inputs."""
        if not self._links:
            return
        first, reached, stack = next(iter(self._links)), {}, [x.grad_fn for x in tensors if type(x) is Tensor]
        while stack and self._links:
            node: Any = stack.pop()
            if node is not None and (number := node_number(node)) >= first and number not in self._walked:
                self._walked.add(number)
                if self._links.pop(number, None) is not None:
                    reached[number] = node.metadata.pop(__name__)
                if number > first:  # or what it reads is older than every open link
                    stack += [each for each, _ in node.next_functions]
        if not self._links:
            self._walked.clear()
        for links in _connected([reached[number] for number in sorted(reached)]):
            self._settle(links)

    def end_all(self) -> None:
        """Settle the chains that no layer has read. One whose result leaves the block may still lead to a layer."""
        links = [link for found in self._links.values() if (link := found()) is not None]
        self._links.clear()
        self._walked.clear()
        living = self.block.values.computed() if links else set()
        for group in _connected(links):
            if _leaves_block(group, living):
                self._settle(group)
            elif not self._project(group):
                self._fall_back(group, _IN_LOSS)
            for link in group:
                vars(link).clear()  # its node may live on

    def _project(self, links: list[_Link]) -> bool:
        """Compute a loss's tensors again from the Linear that made the logits. Return whether that can be done."""
        keep, roots = partial(keep_projected, self.block, links[0].op), _inputs(links)
        if "loss" in self.block.exact or not _can_replay(links, roots) or not all(map(keep, roots)):
            return False
        self._replay(links)
        return True

    def _settle(self, links: list[_Link]) -> None:
        if self.block.exact and (excluded := [each for each in map(_Link.family, links) if each in self.block.exact]):
            return self._fall_back(links, f'exact= names "{excluded[0]}"')
        if not _can_replay(links, roots := _inputs(links)):
            return self._fall_back(links, "what it was computed from has changed")
        new = [root for root in roots if root.is_wanted and not root.is_kept()]
        bears_noise = all(tolerates_noise(link.result) for link in links) or all(map(tolerates_noise, _ends(links)))
        coded = [root for root in new if _is_codable(root)] if bears_noise else []
        why = _UNBOUNDED if bears_noise else _TOO_SHARP
        if not coded:
            has_noise = not bears_noise and any(root.bits not in (None, EXACT) for root in roots)
            if has_noise or len(_saved_values(links)) <= len(new):
                return self._fall_back(links, why)
        for root in new:
            first = next(link.op for link in links if root in link.inputs)
            if root not in coded:
                keep_exact(self.block, first, root, why, root in _saved_values(links))
            elif root.row_length:
                keep_coded(self.block, first, root, partial(by_token, width=root.row_length), MIN_CHAIN_BITS)
            else:
                is_gate = first in ("Sigmoid", "Tanh") and root not in _saved_values(links)
                keep_coded(self.block, first, root, for_activation, GATE_BITS if is_gate else ACTIVATION_BITS)
        return self._replay(links)

    def _replay(self, links: list[_Link]) -> None:
        for link in links:
            for saved, view in link.saves:
                if view.value.info.is_exact and isinstance(view.value, Computed):  # another op holds it anyway
                    self._context(link, [saved]).finish()
                else:
                    self.block.replay(link.op, saved, view)

    def _fall_back(self, links: list[_Link], why: str) -> None:
        """Apply the ops' own rules, which are unbiased, and keep the rest exact."""
        for link in links:
            ctx = self._context(link, [saved for saved, _ in link.saves])
            for slot, (_, view) in zip(ctx.saved, link.saves, strict=True):
                if link.activation is not None and "activation" not in self.block.exact:
                    ctx.derivative(slot, link.activation)
                elif (
                    link.traits & Trait.MULTIPLIES and "multiply" not in self.block.exact and _is_from_layer(view.value)
                ):
                    ctx.encode_factor(slot)
            ctx.finish(why)

    def _context(self, link: _Link, saved: list[Saved]) -> SavedContext:
        return SavedContext.without_node(self.block, link.op, saved)


def _inputs(links: list[_Link]) -> list[Input]:
    return list({root: None for link in links for root in link.inputs})


def _saved_values(links: list[_Link]) -> set[Value]:
    return {view.value for link in links for _, view in link.saves}


def _connected(links: list[_Link]) -> list[list[_Link]]:
    """Group the links that share inputs, in their order."""
    if len(links) == 1:
        return [links]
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
    behind: set[Value] = set()
    stack = [link.result for link in links]
    while stack:
        if isinstance(value := stack.pop(), Computed):
            stack += (found := set(value.operands) - behind)
            behind |= found
    return [link.result for link in links if link.result not in behind]


def _can_replay(links: list[_Link], roots: list[Input]) -> bool:
    for link in links:
        for saved, view in link.saves:
            if not saved.is_intact() or (view.value.constants and not view.value.are_constants_intact()):
                return False
    return all(root.saved.tensor is None or root.saved.is_intact() for root in roots)


def _is_codable(root: Input) -> bool:
    x = root.saved.restore()
    if not root.needs_gradient or x.dtype not in FLOATS or is_weight(root.source):
        return False
    if (length := root.row_length) is None:
        return is_bounded(root.source)
    return (
        length >= _MIN_ROW
        and x.stride(-1) == 1
        and (x.size(-1) == length or (x.is_contiguous() and root.numel % length == 0))
    )


def _is_from_layer(value: Value) -> bool:
    if isinstance(value, Computed):
        function = value.function
        return _is_from_layer(value.operands[0]) if function is None else bool(callee_of(function).traits & Trait.LAYER)
    return isinstance(value, Input) and is_layer_output(value.source)


def _leaves_block(links: list[_Link], living: set[Computed]) -> bool:
    """Return whether the chain's result is still held, and codes would free more than one op's own rule does."""
    saves, roots = _saved_values(links), set(_inputs(links))
    results = [each for each in living - saves if not each.is_reduced and roots.issubset(each.inputs)]
    return len(saves) > 1 and bool(results) and all(root.needs_gradient for each in results for root in each.inputs)
