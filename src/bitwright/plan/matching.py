"""Find the quantizers of two plans that round the same tensor, after the model was edited between them."""

from collections.abc import Hashable

from ..graph.nodes import CallKey, Node, Value
from .plan import Plan


def matching_rows(old: Plan, new: Plan, replaced: set[str]) -> dict[int, int]:
    """Return, for each row of `new` whose tensor is computed as one of `old` was, that one's row.

    `replaced` has the paths of the modules that differ. A layer among them may only have taken in its norm.
    """
    if old.graph is None:
        rows: dict[Hashable, int] = {each.name: each.row for each in old.quantizers}
        return {each.row: rows[each.name] for each in new.quantizers if each.name in rows}
    numbers: dict[Hashable, int] = {}
    rows = _rows_by_origin(old, numbers, set())
    assert new.graph is not None
    changed = {node.call for node in new.graph.nodes if node.module in replaced and not node.op.weighted}
    found = _rows_by_origin(new, numbers, changed | _refolded(old, new))
    return {row: rows[origin] for origin, row in found.items() if origin in rows}


def _refolded(old: Plan, new: Plan) -> set[CallKey]:
    """Return the layers that have gained a norm, or lost one without a bias that it could have been merged into."""
    assert new.graph is not None
    found = set()
    for node in new.graph.nodes:
        sites = [plan.site_of(node.call) for plan in (old, new)]
        before, after = (
            {step.call for step in each.weights.fold.steps} if each and each.weights else set() for each in sites
        )
        if after - before or (before - after and node.arguments["bias"] is None):
            found.add(node.call)
    return found


def _rows_by_origin(plan: Plan, numbers: dict[Hashable, int], changed: set[CallKey]) -> dict[Hashable, int]:
    """Number each value by the calls that led to it. What folds is left out, so merging it by hand changes nothing."""
    assert plan.graph is not None
    origins: dict[Value, Hashable] = {value: ("input", index) for index, value in enumerate(plan.graph.inputs)}
    rows: dict[Hashable, int] = {(each.argument, each.factors): each.quantizer.row for each in plan.scaled_inputs}
    for node in plan.graph.nodes:
        site, read = plan.site_of(node.call), [origins.get(value) for value in node.inputs]
        passes = node.kind == "identity" or (site is not None and site.folded_into is not None)
        for index, value in enumerate(node.outputs):
            made = (_description(node), node.call in changed, index, *read)
            origins[value] = read[0] if passes else numbers.setdefault(made, len(numbers))
        if site is not None:
            # The chip may change a tensor before it rounds it.
            change: Hashable = (
                (site.weights and site.weights.input_scales) or (site.rewrite and site.rewrite.relu_first) or None
            )
            change = "smoothed" if site.smoothed else change
            by_position, result = dict(zip(node.positions, read, strict=False)), origins[node.outputs[0]]
            for position, each in site.inputs:
                rows[by_position.get(position), change if each.factor == 1 else each.factor] = each.row
            rows.update({(result, "step", step): each.row for step, each in enumerate(site.inner)})
            rows.update({(result, None): site.output.row} if site.output else {})
    return rows


def _description(node: Node) -> Hashable:
    # Not a view's sizes, or a tensor's: those follow the example.
    settings = [each for each in node.arguments.items() if type(each[1]) in (int, float, str) and not node.op.view]
    layer = (
        [node.arguments["weight"].shape, *map(node.arguments.get, ("stride", "dilation"))] if node.op.weighted else []
    )
    return node.call, node.name, *settings, repr(layer)
