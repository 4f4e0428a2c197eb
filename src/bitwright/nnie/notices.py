"""What an export warns of: files that are valid, but not what the user may think."""

import torch
from torch import Tensor

from ..errors import ExportError
from ..formats import GFPQ
from ..graph.nodes import Graph, Value
from ..kernels.weights import MAX_BIAS
from ..plan.annotation import Annotation
from ..plan.plan import Plan
from .chip import Chip
from .cost import Cost
from .fixed_point import truncated
from .layers import WEIGHTED
from .limits import MAX_SEEN_LAYERS
from .parameters import bias_steps, factor_and_shift

_MAX_LOST = 0.01  # of a standalone layer's factors, to truncation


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


def host_work(annotation: Annotation, sources: list[Value], results: list[Value]) -> list[str]:
    notices = []
    readers = [node for value in sources if value.producer is not None for node in value.consumers]
    if starts := list(dict.fromkeys(str(node) for node in readers if node in annotation.network)):
        notices.append(f"The network starts at {some(starts)}. The host must run what comes before; report() lists it.")
    cut = [value for value in results if any(node not in annotation.network for node in value.consumers)]
    if cut and any(value not in results for value in annotation.graph.outputs):
        ends = some([str(value.producer) for value in cut])
        notices.append(f"The network ends after {ends}. The host must run what follows; report() lists it.")
    return notices


def missing_outputs(graph: Graph, results: list[Value], names: list[str], made: dict[str, Value]) -> list[str]:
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
    return [f"Of the model's outputs, the files lack {some(missing)}."] if missing else []


def some(items: list[str]) -> str:
    return "; ".join(items[:12]) + (f"; and {len(items) - 12} more" if len(items) > 12 else "")


def lost_numbers(chip: Chip, ops: dict[str, str], inputs: list[Tensor]) -> list[str]:
    """Describe the biases and factors that the chip cannot hold. `ops` has each layer's op, and `inputs` an example."""
    chip.calibrate([inputs])
    clipped, coarse = [], []
    for unit in chip.hardware.units:
        layer, fmt = unit.layer, GFPQ(unit.bits)
        if layer.type in WEIGHTED and len(layer.blobs) > 1:
            z = chip.z[layer.name][0].cpu()
            has_input = z != fmt.qparams(*torch.zeros(2, device="cpu"))
            if has_input and (layer.blobs[1].abs() > MAX_BIAS * bias_steps(layer, fmt, z)).any():
                clipped.append(ops[layer.name])
        elif layer.type == "BatchNorm":
            factors = factor_and_shift([layer])[0]
            if (factors - truncated(factors)).norm() > _MAX_LOST * factors.norm():
                coarse.append(ops[layer.name])
    notices = []
    if clipped:
        notices.append(
            f"The chip's 32 bits cannot hold the bias of {some(clipped)}, since the weights or the inputs are tiny "
            "beside it. Training clips it too. Prune those channels, or use 8 bits there."
        )
    if coarse:
        notices.append(
            f"The chip counts factors in 4096ths, and that of {some(coarse)} is too small for it. Training does not "
            "show the loss. Move the factor into a convolution."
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
