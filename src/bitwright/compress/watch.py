"""Finds out which autograd node saved each tensor. A pack hook is not told, and the right codec depends on it."""

from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..capture.record import tensors_in
from ..torch_internals import never_compiled, next_node_number, node_number, saved_slots, traceable_in_mode
from .chunking import chunked
from .claim import Claim, saved_by
from .rules import Rule
from .running import Block


class Watch(TorchFunctionMode):
    """After each torch call, walks back from its results through the nodes that are new."""

    def __init__(self, block: Block, rules: Mapping[str, Rule], chunk_bytes: int | None) -> None:
        super().__init__()
        self.unclaimed, self.shared, self.chunk_bytes = block.unclaimed, block.shared, chunk_bytes
        self.rules, self.first_new = rules, next_node_number()

    @never_compiled
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return traceable_in_mode(func)(*args, **(kwargs or {}))
        if not torch.is_grad_enabled():
            return func(*args, **(kwargs or {}))
        first_own = next_node_number()
        result = None if self.chunk_bytes is None else chunked(func, args, kwargs or {}, self.chunk_bytes)
        if result is None:
            result = func(*args, **(kwargs or {}))
        if self.unclaimed and (results := [result] if isinstance(result, Tensor) else tensors_in(result)):
            self.settle(results, getattr(func, "__name__", ""), first_own)
        return result

    def settle(self, results: list[Tensor], call: str = "", first_own: int = 0) -> None:
        """Nodes before `first_own` come from code that no function mode sees, and not from this call."""
        claims, unclaimed = [], set(self.unclaimed)
        self.unclaimed.clear()
        for number, node in self._new_nodes(results):
            claim = Claim(node, saved_by(node), unclaimed, self.shared, call if number >= first_own else "")
            if claim.open:
                claims.append(claim)
                unclaimed.difference_update(claim.saved.values())
        if unclaimed:
            claims.append(Claim(None, {str(i): each for i, each in enumerate(unclaimed)}, unclaimed, self.shared, ""))
        self.first_new = next_node_number()
        with torch.no_grad():
            for claim in claims:
                rule = self.rules.get(type(claim.node).__name__)
                self.shared.resume(claim if rule else None)
                if rule:
                    rule(claim)
                claim.finish()
            if not results:
                self.shared.resume(None)

    def _new_nodes(self, results: list[Tensor]) -> list[tuple[int, Any]]:
        """Those that save tensors, with their numbers. Oldest first, so a ReLU's mask is there for the next layer."""
        numbers, waiting = {}, [x.grad_fn for x in results]
        while waiting:
            node: Any = waiting.pop()
            if node is not None and node not in numbers and (number := node_number(node)) >= self.first_new:
                numbers[node] = number
                waiting += [each for each, _ in node.next_functions]
        saving = [(number, node) for node, number in numbers.items() if saved_slots(node.__class__)]
        return sorted(saving, key=itemgetter(0))
