"""Measure how much each coded tensor's noise adds to the variance of the parameters' gradient, in one backward.

GACT (Liu et al., 2022) runs the whole step again for each tensor, which a `with` block cannot. Here each node runs
again with other noise on each tensor that it reads, which gives the error in the gradients that it passes on. An error
then grows or shrinks on its way to the parameters as the gradient itself does.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ..kernels.packing import Scheme
from ..kernels.strides import dense
from ..torch_internals import node_number, running_node

_STRIDE, _MIN_SAMPLED = 13, 1 << 16  # only a sample of a large gradient is held, so that the peak does not rise
_OTHER_LEAF = 1e-6  # the weight of a gradient that is no parameter's

Edge = int | float  # where a gradient goes: a node's number, or a leaf's weight
Gradients = Sequence[Tensor | None]


class Measurement:
    """One step's measurement. `is_wanted` is asked in backward, in case nothing is left to use the result."""

    def __init__(self, is_wanted: Callable[[], bool]) -> None:
        self._is_wanted, self._is_closed = is_wanted, False
        self._norms: list[Tensor] = []  # all that is measured, which the others refer to by position
        self._flows: dict[int, tuple[list[int], list[tuple[Edge, int]]]] = {}  # by node: what it took, and passed on
        self._errors: list[tuple[Hashable, Edge, int, float]] = []  # whose, where to, its norm, and the sampling factor
        self._read: dict[Hashable, None] = {}
        self._disturbed: Hashable = None

    def watch(self, node: Any) -> None:
        """Measure the noise of the codes that this node will read. Its backward must have no side effects."""
        node.register_prehook(self._run_again)

    def restoring(self, key: Hashable, scheme: Scheme) -> Scheme:
        """Note that a tensor's codes are read. Another seed takes other noise off them, and so adds twice their own."""
        self._read[key] = None
        return scheme._replace(seed=scheme.seed ^ 0x5BD1E995) if key == self._disturbed else scheme

    def close(self) -> list[Tensor]:
        """Stop measuring, and return the numbers that `variances` needs on the host."""
        self._is_closed = True
        norms, self._norms = self._norms, []
        return norms

    def variances(self, norms: list[float]) -> dict[Hashable, float]:
        """Return the variance that each tensor adds."""
        arriving: dict[Edge, float] = defaultdict(float)
        for _, passed in self._flows.values():
            for edge, position in passed:
                arriving[edge] += norms[position] ** 2 if isinstance(edge, int) else 0
        # The parameters' squared gradient that comes through each node. Its readers share it, so none counts twice.
        effects: dict[int, float] = {}
        gains: dict[int, float] = {}

        def effect(edge: Edge, energy: float) -> float:
            return edge * energy if isinstance(edge, float) else effects.get(edge, 0.0) * energy / (arriving[edge] or 1)

        def gain(edge: Edge) -> float:
            return edge if isinstance(edge, float) else gains.get(edge, 0.0)

        for number, (taken, passed) in sorted(self._flows.items()):
            effects[number] = sum(effect(edge, norms[position] ** 2) for edge, position in passed)
            gains[number] = effects[number] / (sum(norms[position] ** 2 for position in taken) or 1)
        found: dict[Hashable, float] = defaultdict(float)
        for key, edge, position, factor in self._errors:
            found[key] += norms[position] ** 2 * factor * gain(edge) / 2
        return found

    @torch.no_grad()
    def _run_again(self, grads: Gradients) -> None:
        if self._is_closed or grads[0] is None or not self._is_wanted():
            return
        node = running_node()
        self._follow_from(node)
        self._read = {}
        before, edges = _samples(node, grads), _edges(node)
        for key in list(self._read):
            self._disturbed = key
            try:
                after = _samples(node, grads)
            finally:
                self._disturbed = None
            for edge, first, second in zip(edges, before, after, strict=False):
                if edge is not None and first is not None and second is not None:
                    self._errors.append((key, edge, self._norm(first[0] - second[0]), first[1]))

    def _follow_from(self, node: Any) -> None:
        """Have each node before this one note how its gradient's size changes."""
        stack = [node]
        while stack:
            node = stack.pop()
            if node is None or hasattr(node, "variable") or (number := node_number(node)) in self._flows:
                continue
            stack += [each for each, _ in node.next_functions]
            self._flows[number] = [], []
            node.register_hook(self._note_flow)

    @torch.no_grad()
    def _note_flow(self, passed: Gradients, taken: Gradients) -> None:
        if not self._is_closed:
            node = running_node()
            edges = zip(_edges(node), passed, strict=False)
            self._flows[node_number(node)] = (
                [self._norm(grad) for grad in taken if _is_plain(grad)],
                [(edge, self._norm(grad)) for edge, grad in edges if edge is not None and _is_plain(grad)],
            )

    def _norm(self, x: Tensor) -> int:
        self._norms.append(torch.linalg.vector_norm(x, dtype=torch.promote_types(x.dtype, torch.float32)))
        return len(self._norms) - 1


def _is_plain(x: Tensor | None) -> TypeGuard[Tensor]:
    return x is not None and type(x) is Tensor and x.layout == torch.strided and not x.is_nested


def _edges(node: Any) -> list[Edge | None]:
    def edge(source: Any) -> Edge:
        if hasattr(source, "variable"):
            return 1.0 if isinstance(source.variable, nn.Parameter) else _OTHER_LEAF
        return node_number(source)

    return [None if source is None else edge(source) for source, _ in node.next_functions]


def _samples(node: Any, grads: Gradients) -> list[tuple[Tensor, float] | None]:
    """Run a node's backward. Return a sample of each gradient, and how many elements each sampled one stands for."""
    results = node.apply(*grads) if isinstance(node, torch.autograd.function.FunctionCtx) else node(*grads)  # type: ignore[attr-defined]
    found: list[tuple[Tensor, float] | None] = []
    for x in [results] if isinstance(results, Tensor) else results:
        stride = _STRIDE if x is not None and x.numel() >= _MIN_SAMPLED else 1
        flat = dense(x).as_strided((x.numel() // stride,), (stride,)) if _is_plain(x) else None
        found.append(None if flat is None else (flat.to(torch.float32, copy=True), stride))
    return found
