"""Marks in a plan which calls run as one kernel, and which weights and tables are made together."""

from typing import Any

from torch import nn

from ...capture.graph import Node, Value
from ...capture.ops import POOLS
from ...formats import Format
from ..layout import Layout
from ..plan import Plan, Quantizer, Site, Stage


def plan_fusion(plan: Plan, layout: Layout, sites: dict[Node, Site]) -> None:
    """A chain is a weighted layer, its BatchNorm, a residual sum and an activation; any of them may be missing."""
    # Only a format of up to 256 levels can be kept as bytes and looked up in tables.
    formats = [each for each in (plan.target.activation_format, *plan.formats.values()) if each.bits in plan.formats]
    fmt = plan.fused_format = next((each for each in formats if each.bits <= 8), None)
    nodes = layout.graph.nodes
    trailing = set(plan.sites[plan.sites.index(plan.last_weighted) + 1 :]) if plan.last_weighted else set()
    groups: dict[Any, list[Site]] = {}
    for node, following in zip(nodes, [*nodes[1:], None], strict=True):
        site = sites.get(node)
        if site is None or not node.has_gradient or (stage := _stage(node, site, fmt)) is None:
            continue
        site.stage = stage
        site.output = site.result or _shared_quantizer(node.outputs[0], sites, trailing, fmt)
        if (
            following in sites
            and site.result is None
            and node.outputs[0].sole_consumer is following
            and following.has_gradient
            and following.direct
        ):
            next_stage = _stage(following, sites[following], fmt)
            site.then = sites[following] if next_stage is not None and next_stage > stage else None
        if site.rule.rewrite is not None:
            key = (site.kind, site.rule.rectifies, site.output is None, *site.arguments.items())
            group = groups.setdefault(key, [])
            site.table = (list(groups).index(key), len(group))
            group.append(site)
        if (
            site.weights is not None
            and _is_stock(site.weights.module)
            and site.weights.gain is None
            and site.weights.format.bits == 8
        ):
            site.weights.slot = len(plan.batched)
            plan.batched.append(site)
    plan.table_groups = list(groups.values())


def _is_stock(module: nn.Module | None) -> bool:
    """Weights are rounded ahead of their layer, so its `forward` must not be one that could change them first."""
    return module is not None and type(module).forward.__module__.startswith("torch.nn.modules")


def _stage(node: Node, site: Site, fmt: Format | None) -> Stage | None:
    if any(each is not None and each.format != fmt for each in [site.result, *dict(site.inputs).values()]):
        return None
    if node.kind in ("conv", "linear"):
        return None if node.arguments.get("padding") in ("same", "valid") else Stage.WEIGHTED
    if site.folded_into is not None:
        return Stage.NORM
    if node.name == "add" and node.arguments["alpha"] == 1 and len(site.inputs) == 2:
        a, b = node.inputs
        return Stage.SUM if a is not b and a.shape == b.shape else None
    if node.kind in ("relu", "relu6", "leaky_relu") and not site.inputs:
        return Stage.ACTIVATION
    return Stage.ACTIVATION if site.rule.rewrite is not None and site.rule.rewrite.slope is not None else None


def _shared_quantizer(
    value: Value, sites: dict[Node, Site], trailing: set[Site], fmt: Format | None
) -> Quantizer | None:
    """The quantizer that all readers begin with. A value's producer may then round it, in the same pass."""
    found: set[Quantizer] = set()
    for reader in value.consumers:
        site = sites.get(reader)
        direct = reader.direct or reader.kind == "pick_channels"
        if site is None or not direct or site.rule.rectifies or len(site.inputs) != len(reader.inputs):
            return None
        found.update(
            quantizer for (_, quantizer), read in zip(site.inputs, reader.inputs, strict=True) if read is value
        )
    # A last op may belong to eval mode alone, and training must then get the unrounded value.
    optional = all(sites[reader] in trailing and reader.kind not in POOLS for reader in value.consumers)
    if value.escapes or optional or len(found) != 1:
        return None
    (quantizer,) = found
    return quantizer if quantizer.format == fmt else None
