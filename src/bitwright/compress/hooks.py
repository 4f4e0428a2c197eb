"""Connect the rules to autograd, with a pack hook and a function mode.

The right codec depends on which node saves a tensor, and a pack hook is not told. So the hook only wraps the tensor.
After each torch call, the function mode finds the wrappers in the new autograd nodes, and applies each node's rule.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..errors import PlanError
from ..graph.inputs import tensors_in
from ..saved_tensors import Packer, Saved
from ..torch_internals import (
    never_compiled,
    next_node_number,
    node_number,
    saved_slots,
    saver_is_compiled,
    traceable_in_mode,
    view_base,
)
from ..torch_internals.aot import Partition, RewritingHook
from .chunking import chunked
from .codecs import MIN_ELEMENTS
from .compiled import PassOptions, rewrite
from .context import BlockState, SavedContext, active, saved_by
from .rules import Rule


def _is_parameter(x: Tensor) -> bool:
    """Return whether x is a parameter, or autocast's copy of one."""
    node: Any = x.grad_fn
    if node is None or type(node).__name__ != "ToCopyBackward0":
        return isinstance(x, nn.Parameter)
    return isinstance(getattr(node.next_functions[0][0], "variable", None), nn.Parameter)


@never_compiled
def _wrap(x: Tensor) -> Saved:
    """Wrap a saved tensor, and mark it as pending if it is a large activation."""
    saved = Saved(x)
    plain = type(x) is Tensor and x.layout == torch.strided and not x.is_nested and not x.is_meta
    if not plain or x.numel() < MIN_ELEMENTS or not active.blocks or _is_parameter(view_base(x)):
        return saved
    if saver_is_compiled():
        raise PlanError(
            "compress_activations cannot see into this compiled graph, and would only raise its memory. "
            "Compile it with torch.compile and without compiled autograd, or run it outside the `with` block."
        )
    active.blocks[-1].pending[saved] = None
    return saved


class PackHook(RewritingHook, Packer):
    """The pack hook, which also rewrites compiled graphs. Saved tensors keep it alive, so it holds only settings."""

    def __init__(self, settings: PassOptions) -> None:
        super().__init__(_wrap)
        self.settings, self.unpack = settings, RewritingHook(never_compiled(Saved.restore))

    def rewrite(self, partition: Partition) -> None:
        rewrite(self.settings, partition)

    def installed(self) -> AbstractContextManager[Any]:
        return torch.autograd.graph.saved_tensors_hooks(self, self.unpack)


@cache
def pack_hook_for(settings: PassOptions) -> PackHook:
    """Return the one hook for these settings, since a compiled graph is reused only under the same hook objects."""
    return PackHook(settings)


class CompressionMode(TorchFunctionMode):
    """After each torch call, walks back from its results through the new nodes, and applies their rules."""

    def __init__(self, block: BlockState, rules: Mapping[str, Rule], chunk_bytes: int | None) -> None:
        super().__init__()
        self.pending, self.block, self.chunk_bytes = block.pending, block, chunk_bytes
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
        if self.pending and (results := [result] if isinstance(result, Tensor) else tensors_in(result)):
            self.apply_rules(results, getattr(func, "__name__", ""), first_own)
        return result

    def apply_rules(self, results: list[Tensor], call: str = "", first_own: int = 0) -> None:
        """Apply the rules of the new nodes behind `results`, and keep all other pending tensors exact.

        Nodes numbered below `first_own` come from code that no function mode sees, and not from `call`.
        """
        contexts, pending = [], set(self.pending)
        self.pending.clear()
        for number, node in self._new_nodes(results):
            ctx = SavedContext(node, saved_by(node), pending, self.block, call if number >= first_own else "")
            if ctx.pending:
                contexts.append(ctx)
                pending.difference_update(ctx.saved.values())
        if pending:
            contexts.append(
                SavedContext(None, {str(i): each for i, each in enumerate(pending)}, pending, self.block, "")
            )
        self.first_new = next_node_number()
        with torch.no_grad():
            for ctx in contexts:
                rule = self.rules.get(type(ctx.node).__name__)
                self.block.resume(ctx if rule else None)
                if rule:
                    rule(ctx)
                ctx.finish()
            if not results:
                self.block.resume(None)

    def _new_nodes(self, results: list[Tensor]) -> list[tuple[int, Any]]:
        """Return the new nodes that save tensors, with their numbers.

        The oldest come first, so that a ReLU's mask exists before the next layer's input is encoded.
        """
        numbers, stack = {}, [x.grad_fn for x in results]
        while stack:
            node: Any = stack.pop()
            if node is not None and node not in numbers and (number := node_number(node)) >= self.first_new:
                numbers[node] = number
                stack += [each for each, _ in node.next_functions]
        saving = [(number, node) for node, number in numbers.items() if saved_slots(node.__class__)]
        return sorted(saving, key=itemgetter(0))
