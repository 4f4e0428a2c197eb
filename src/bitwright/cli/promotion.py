"""`--high-precision`: chooses the layers that gain most from 16-bit inputs."""

import glob
from collections import defaultdict
from itertools import islice

from torch import Tensor, nn

from ..capture.graph import Graph, Node
from ..capture.ops import VIEWS
from ..capture.record import evaluating, record
from ..nnie.target import NNIE
from ..qat.batches import Batches, cut, model_inputs
from ..qat.calibration import calibrate
from ..qat.plan import Plan
from ..qat.ranges import RANGES
from ..qat.simulation import required_simulation
from ..tuning.sensitivity import blame

_EXAMPLES, _BATCH = 48, 4
# These pass values on unchanged, so their precision is lost again unless all their readers have it too.
_COPYING = VIEWS | {"relu", "relu6", "max_pool", "adaptive_max_pool", "amax", "cat", "split", "slice", "pad"}
_COPYING |= {"pick_channels", "channel_shuffle", "pixel_shuffle", "pixel_unshuffle"}


def promotions(trial: nn.Module, example: Tensor, batches: Batches, count: int) -> dict[str, NNIE]:
    """Overrides that give 16 bits to at most `count` modules. `trial` is a prepared copy, to measure on."""
    inputs = (part for batch in model_inputs(batches, 1) for part in cut(batch, _BATCH))
    few = list(islice(inputs, _EXAMPLES // _BATCH))
    calibrate(trial, few)
    with evaluating(trial):
        errors = {site.name: parts[0] for site, parts in blame(trial, few).items()}
    gains: dict[frozenset[str], float] = defaultdict(float)
    for name, group in _groups(record(trial, example), required_simulation(trial).plan).items():
        gains[group] += errors.get(name, 0.0)
    return _overrides(trial, _choose(gains, count))


def _groups(graph: Graph, plan: Plan) -> dict[str, frozenset[str]]:
    """For each site, the modules that must all have 16 bits for its error to go."""
    sites = {node.call: site for node in graph.nodes if (site := plan.site_of(node.call)) and site.inputs}
    needs: dict[Node, frozenset[str]] = {}
    for node in reversed(graph.nodes):
        copies = node.kind in _COPYING or (node.kind == "resize" and node.arguments["mode"].startswith("nearest"))
        own = frozenset([node.module] if node.call in sites else [])
        needs[node] = own.union(*(needs[each] for each in node.consumers if copies))
    return {sites[node.call].name: group for node, group in needs.items() if node.call in sites}


def _choose(gains: dict[frozenset[str], float], count: int) -> frozenset[str]:
    """Greedily, by the gain for each module that is added."""
    chosen = frozenset[str]()

    def worth(group: frozenset[str]) -> float:
        together = chosen | group
        return sum(gain for each, gain in gains.items() if each <= together and not each <= chosen) / len(
            group - chosen
        )

    while fitting := [group for group in gains if len(chosen) < len(chosen | group) <= count]:
        chosen |= max(fitting, key=worth)
    return chosen


def _overrides(model: nn.Module, chosen: frozenset[str]) -> dict[str, NNIE]:
    """An override covers a module's children too, so those come first, and are held at 8 bits unless chosen."""
    bits = dict.fromkeys(chosen, 16)
    for path in chosen - {""}:
        for name, _ in model.get_submodule(path).named_children():
            if name != RANGES:
                bits.setdefault(f"{path}.{name}", 8)
    return {glob.escape(path): NNIE(bits[path]) for path in sorted(bits, key=lambda path: (-path.count("."), path))}
