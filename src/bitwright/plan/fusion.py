"""Schedule a plan for the fused executor: which calls, weights and tables share a kernel."""

from functools import partial
from typing import Any

from torch import nn

from ..formats import Format
from ..graph.nodes import Node, Value
from .annotation import Annotation
from .plan import Fusion, Link, Quantizer, Schedule, Site
from .settings import Settings
from .target import Rewrite


def schedule_fusion(
    annotation: Annotation, sites: dict[Node, Site], formats: list[Format], settings: Settings
) -> Schedule | None:
    """Schedule the sites of one format, the target's if it has a fused kernel. Return None if no format has."""
    preferred = settings.target.activation_format
    fmt = next((each for each in (preferred, *formats) if each in formats and each.kernel is not None), None)
    if fmt is None:
        return None
    nodes, last_weighted = annotation.graph.nodes, max(site.index for site in sites.values() if site.weights)
    fusions: list[Fusion | None] = [None] * (max(site.index for site in sites.values()) + 1)
    table_groups: dict[Any, list[Site]] = {}
    batched: list[Site] = []
    links = {node: _link(node, site, fmt) for node, site in sites.items()}
    links |= {node: None for node, layer in annotation.folded_into.items() if not annotation.fold_of(layer).is_plain}
    for node, following in zip(nodes, [*nodes[1:], None], strict=True):
        site = sites.get(node)
        if site is None or (link := links[node]) is None:
            continue
        output = site.output or _readers_quantizer(node.outputs[0], sites, last_weighted, fmt)
        if settings.batchnorm == "live" and site.output is None and _feeds_branches(node.outputs[0], sites):
            output = None  # the merged branches then run too, on the unrounded value
        next_site = table = weight_index = None
        if following in sites and site.output is None and node.outputs[0].sole_consumer is following:
            next_link = links[following]
            if following.direct and next_link is not None and next_link > link > Link.JOIN:
                next_site = sites[following].index
        if site.rewrite is not None:
            key = (site.op.name, _identity(site.rewrite), output is None, *site.arguments.items())
            group = table_groups.setdefault(key, [])
            table = (list(table_groups).index(key), len(group))
            group.append(site)
        if _joins_batch(site, annotation.modules[site.module], batched):
            weight_index = len(batched)
            batched.append(site)
        fusions[site.index] = Fusion(link, next_site, output, table, weight_index)
    return Schedule(formats.index(fmt), tuple(fusions), tuple(map(tuple, table_groups.values())), tuple(batched))


def _feeds_branches(value: Value, sites: dict[Node, Site]) -> bool:
    layers = (sites[reader].weights for reader in value.consumers if reader in sites)
    return any(each is not None and each.fold.has_branches for each in layers)


def _identity(rewrite: Rewrite) -> tuple[Any, ...]:
    """Return a key that two rewrites share only if they compute the same."""
    run = rewrite.run
    parts = (run.func, *run.args) if isinstance(run, partial) and not run.keywords else (run,)
    return (*map(id, parts), rewrite.inner, rewrite.relu_first)


def _joins_batch(site: Site, module: nn.Module, batched: list[Site]) -> bool:
    weights, first = site.weights, (batched[0] if batched else site).weights
    if weights is None or first is None or not weights.are_own or weights.input_scales is not None:
        return False
    if not weights.fold.is_plain or site.smoothed:
        return False
    # Weights are rounded ahead of their layer, so its `forward` must not be one that could change them first.
    is_stock = type(module).forward.__module__.startswith("torch.nn.modules")
    kernel = weights.format.weight_kernel
    return is_stock and kernel is not None and kernel == first.format.weight_kernel


def _link(node: Node, site: Site, fmt: Format) -> Link | None:
    """Return the site's place in a chain, or None if it runs by itself."""
    quantizers = [site.output, *dict(site.inputs).values()]
    if not node.has_gradient or any(each is not None and each.format != fmt for each in quantizers):
        return None
    if site.rewrite is not None:
        return Link.ACTIVATION if site.op.derivative is not None and site.inputs else None
    if node.kind in ("conv", "linear"):
        return None if site.weights is None or node.arguments.get("padding") in ("same", "valid") else Link.LAYER
    if site.folded_into is not None:
        return Link.NORM
    if node.kind == "cat" and site.output is None and not site.only_observes and len(site.inputs) == len(node.inputs):
        return Link.JOIN if all(quantizer.factor == 1 for _, quantizer in site.inputs) else None
    if node.name == "add" and node.arguments["alpha"] == 1 and len(site.inputs) == 2:
        a, b = node.inputs
        return Link.SUM if a is not b and a.shape == b.shape else None
    return Link.ACTIVATION if site.op.in_epilogue and site.op.pointwise and not site.inputs else None


def _readers_quantizer(value: Value, sites: dict[Node, Site], last_weighted: int, fmt: Format) -> Quantizer | None:
    """Return the quantizer that all readers begin with. The value's producer may then round it, in the same pass."""
    found: set[Quantizer] = set()
    for reader in value.consumers:
        site = sites.get(reader)
        if site is None or site.only_observes or not (reader.direct or reader.kind == "pick_channels"):
            return None
        if (site.rewrite is not None and site.rewrite.relu_first) or len(site.inputs) != len(reader.inputs):
            return None
        found.update(each for (_, each), read in zip(site.inputs, reader.inputs, strict=True) if read is value)
    # A last op may belong to eval mode alone, and training must then get the unrounded value.
    is_optional = all(sites[reader].index > last_weighted and not reader.op.pool for reader in value.consumers)
    if value.escapes or is_optional or len(found) != 1:
        return None
    (quantizer,) = found
    return quantizer if quantizer.format == fmt and quantizer.factor == 1 and not quantizer.smoothed_width else None
