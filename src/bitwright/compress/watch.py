"""Finds out which autograd node saved each tensor. A pack hook is not told, and the right codec depends on it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..capture.record import tensors_in
from ..torch_internals import never_compiled, next_node_number, node_number
from .chunking import chunked
from .claim import Claim, saved_by
from .rules import Rule
from .running import Block


class Watch(TorchFunctionMode):
    """After each torch call, walks back from its results through the nodes that are new."""

    def __init__(self, block: Block, rules: Mapping[str, Rule], chunk_bytes: int | None) -> None:
        super().__init__()
        self.unclaimed, self.means, self.chunk_bytes = block.unclaimed, block.means, chunk_bytes
        self.rules, self.first_new = rules, next_node_number()

    @never_compiled
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            # Under a function mode, torch 2.11's Dynamo cannot trace this one method.
            return (torch.unflatten if func is Tensor.unflatten else func)(*args, **(kwargs or {}))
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
        claims = [
            Claim(node, saved_by(node), self.unclaimed, self.means, call if node_number(node) >= first_own else "")
            for node in self._new_nodes(results)
        ]
        for claim in claims:
            for slot in claim.open:
                del self.unclaimed[claim.saved[slot]]
        rest = {str(index): each for index, each in enumerate(self.unclaimed)}
        claims.append(Claim(None, rest, self.unclaimed, self.means, ""))
        self.unclaimed.clear()
        self.first_new = next_node_number()
        with torch.no_grad():
            for claim in claims:
                if claim.open:
                    rule = self.rules.get(type(claim.node).__name__)
                    self.means.resume(claim if rule else None)
                    if rule:
                        rule(claim)
                    claim.finish()
            if not results:
                self.means.resume(None)

    def _new_nodes(self, results: list[Tensor]) -> list[Any]:
        """Oldest first, so that a ReLU's mask is there for the next layer."""
        found, waiting = set(), [x.grad_fn for x in results]
        while waiting:
            node: Any = waiting.pop()
            if node is not None and node not in found and node_number(node) >= self.first_new:
                found.add(node)
                waiting += [each for each, _ in node.next_functions]
        return sorted(found, key=node_number)
