"""What an export warns of: files that are valid, but not what the user may think."""

from itertools import islice

import torch

from ..errors import ExportError
from ..formats import GFPQ
from ..formats.base import max_level
from ..graph.nodes import Graph, Value
from ..kernels.weights import MAX_BIAS
from ..plan.annotation import Annotation
from ..plan.plan import Plan
from .cost import Cost
from .layers import WEIGHTED
from .limits import MAX_SEEN_LAYERS
from .lowering import stand_ins_of
from .parameters import bias_steps
from .simulator import Simulator

_EXAMPLES = 4
_SMALL = 0.01  # a range of which a 4096th is more than GFPQ loses


def unlike_training(annotation: Annotation, plan: Plan) -> list[str]:
    """Describe where the traced model rounds otherwise than the planned one. Other layers than those are an error."""
    others, is_rescaled = [], False
    for node, spec in annotation.specs.items():
        site = plan.site_of(node.call)
        if node.op.weighted:
            if site is None or site.weights is None or site.weights.shape != node.arguments["weight"].shape:
                raise ExportError(
                    f"On these inputs the model runs {node}, which it did not run in that form when it was prepared, "
                    "so nothing was written. Export with inputs that take the same path, or prepare it again."
                )
            is_rescaled |= site.weights.input_scales != annotation.folded_scales(node.inputs[0])
        planned = (bool(site and site.inputs), len(site.inner) if site else 0)
        if planned != (spec.inputs == "own" and not node.op.view, spec.rewrite.inner if spec.rewrite else 0):
            others.append(str(node))
    notices = []
    if is_rescaled:
        notices.append("The first layer is rounded otherwise than in training. Give prepare() the same preprocess=.")
    traced = {node.call for node in annotation.graph.nodes}
    if skipped := [site.label for site in plan.sites if site.weights is not None and site.call not in traced]:
        notices.append(f"On these inputs the model skips {some(skipped)}, which it ran when it was prepared.")
    if others:
        notices.append(
            f"On these inputs the chip rounds otherwise than training did, at {some(others)}. Prepare the model again, "
            "with an example of the size that you export."
        )
    return notices


def host_work(annotation: Annotation, sources: list[Value], results: list[Value], rest: str) -> list[str]:
    """`rest` says where what follows the network can be found."""
    notices = []
    readers = [node for value in sources if value.producer is not None for node in value.consumers]
    if starts := list(dict.fromkeys(str(node) for node in readers if node in annotation.network)):
        notices.append(f"The network starts at {some(starts)}. The host must run what comes before; report() lists it.")
    cut = [value for value in results if any(node not in annotation.network for node in value.consumers)]
    if cut and any(value not in results for value in annotation.graph.outputs):
        ends = some([str(value.producer) for value in cut])
        notices.append(f"The network ends after {ends}. The host must run what follows. {rest}")
    return notices


def missing_outputs(
    graph: Graph, results: list[Value], names: list[str], made: dict[str, Value], rest: str | None
) -> list[str]:
    """Describe the model's outputs that have no tensor of their own in the files, and do not follow from one."""
    name_of, seen, missing = dict(zip(results, names, strict=True)), set(), []
    later = graph.descendants(node for value in made.values() for node in value.consumers)
    for index, value in enumerate(graph.outputs):
        if (name := name_of.get(value)) in seen:
            missing.append(f"output {index}, which is {name!r} again")
        elif name in made:
            seen.add(name)
        elif value.producer not in later:
            missing.append(f"output {index}, which the host must make from the inputs")
    if graph.constant_outputs:
        missing.append(f"{graph.constant_outputs} that do not depend on the inputs")
    return [f"Of the model's outputs, the files lack {some(missing)}. {rest or ''}".strip()] if missing else []


def stand_ins(annotation: Annotation, error: float | None) -> list[str]:
    if error is None:
        return []
    notes = dict.fromkeys(annotation.specs[node].note for node in stand_ins_of(annotation.specs))
    return [
        f"The chip runs {some(list(notes))}. In float, that moves the outputs by {error:.1%} on the example. "
        "A prepared model computes the same, so training or fine-tuning it can make up for that."
    ]


def some(items: list[str]) -> str:
    return "; ".join(items[:12]) + (f"; and {len(items) - 12} more" if len(items) > 12 else "")


def lost_numbers(simulator: Simulator, ops: dict[str, str], device: torch.device) -> list[str]:
    """Describe the numbers that the chip cannot hold, on the first listed inputs. `ops` has each layer's op."""
    chip, clipped, coarse = simulator.chip, [], []
    chip.move_weights(device)
    peaks = chip.calibrate([x.to(device) for x in each] for each in islice(simulator.calibration_inputs(), _EXAMPLES))
    coarse += [f"the output {name!r}" for name, peak in peaks.items() if 0 < peak < _SMALL]
    for unit in chip.hardware.units:
        layer, fmt = unit.layer, GFPQ(unit.bits)
        if layer.type in WEIGHTED and len(layer.blobs) > 1:
            steps = bias_steps(layer, fmt, chip.z[layer.name][0])
            # Where all weights are zero, the mapper writes a multiplier of zero, which takes the bias with it.
            is_live = layer.blobs[0].reshape(layer.groups, -1).any(1).repeat_interleave(len(steps) // layer.groups)
            clipped += [ops[layer.name]] * bool((layer.blobs[1].abs() > MAX_BIAS * steps * is_live).any())
        for buffer, z, rounds in zip(unit.inputs, chip.z.get(layer.name, ()), unit.rounds, strict=False):
            if rounds and (writer := buffer.writer) and writer.layer.type in ("Scale", "ReLU", "PReLU"):
                coarse += [ops[writer.layer.name]] * bool(max_level(fmt, z) < _SMALL)
    notices = []
    if clipped:
        notices.append(
            f"The chip's 32 bits cannot hold the bias of {some(clipped)}, since the weights or the inputs are tiny "
            "beside it. Prune those channels, and give that layer 8 bits if it has 16."
        )
    if coarse:
        notices.append(
            f"The values of {some(list(dict.fromkeys(coarse)))} stay under {_SMALL}, and the chip computes them in "
            "steps of 1/4096. Training does not show that loss. Scale them up."
        )
    return notices


def too_deep(cost: Cost) -> list[str]:
    if cost.hardware_layers <= MAX_SEEN_LAYERS:
        return []
    most = max(cost.layers, key=lambda each: each.hardware_layers)
    cure = f" Each group is one, as are the {most.hardware_layers} of {most.op}." * (most.hardware_layers > 1)
    return [
        f"The network has {cost.hardware_layers:,} hardware layers, and the largest that is known to compile has "
        f"{MAX_SEEN_LAYERS:,}.{cure}"
    ]
