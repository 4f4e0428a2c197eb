"""Say what of a model's result an exported file would lose, whatever the target."""

import torch
from torch import Tensor

from ..errors import ExportError
from ..formats import Format
from ..formats.base import qparams_from_amax
from ..graph.nodes import Graph, Value
from .annotation import Annotation, weighted_nodes

# A part is lost if it is this much smaller than its tensor, and rounding changes it by this share.
_RATIO, _MAX_ERROR = 16.0, 0.2
_MIN_CHANNEL_SIZE = 4  # single values are often small by chance


def hidden_outputs(graph: Graph) -> list[str]:
    """Describe returned objects whose tensors the trace cannot see. If there are no others, that is an error."""
    if not graph.opaque_outputs:
        return []
    message = (
        f"The model returns an object that an export cannot see into, of type {graph.opaque_outputs[0]}. Return "
        "tensors, in a tuple, a list or a dict"
    )
    if not graph.outputs:
        raise ExportError(f"{message}. Nothing was written.")
    return [f"{message}, since the export lacks it."]


def unlike_ranges(annotation: Annotation) -> list[str]:
    """Name the tensors after the last layers in which one range must serve parts as unlike as boxes and scores.

    The graph must have samples.
    """
    graph, rounded = annotation.graph, dict[Value, Format]()
    for node, spec in annotation.specs.items():
        target = annotation.targets[node]
        assert target is not None
        inputs = node.inputs if spec.inputs == "own" and not node.op.view else []
        outputs = annotation.requantized_at(node).outputs if spec.output == "own" else []
        rounded |= dict.fromkeys([*inputs, *outputs], target.activation_format)
    inner = graph.ancestors(each for node in weighted_nodes(graph) for each in node.producers)
    last = graph.needed_for(graph.outputs) - inner
    found: dict[Value, str] = {}
    for value, fmt in rounded.items():
        if value.producer in last and value.sample is not None and value.sample.numel():
            parts = _parts(value)
            peak = max(float(x.abs().max()) for x in (value.sample, *parts))
            if lost := [x for x in parts if _is_lost(x, value.sample, peak, fmt)]:
                found.setdefault(
                    _origin(value),
                    f"The result of {_origin(value).producer} holds values up to {peak:.3g} beside others up to "
                    f"{float(lost[0].abs().max()):.3g}. It is rounded with one range, which destroys the small ones. "
                    "End the network before it, and leave that step to the host; or keep the parts apart.",
                )
    return list(found.values())


def _parts(value: Value) -> list[Tensor]:
    """Return the pieces that the tensor was joined from, is cut into, or that got factors of their own."""
    cut = [each for node in value.consumers if node.op.aliases for each in node.outputs]
    joined = _joined_from(value)
    parts = [_typical(each) for each in cut + (joined if len(joined) > 1 else [])]
    origin = _origin(value)
    node, x = origin.producer, origin.sample
    while node is not None and node.kind == "affine":  # one number for all channels leaves them as unlike as they were
        node = _origin(node.inputs[0]).producer
    if node is not None and node.kind in ("mul", "add") and len(node.inputs) == 1 and x is not None and x.dim() > 2:
        parts += list(x.unbind(1)) if x[:, 0].numel() >= _MIN_CHANNEL_SIZE else []
    return [x for x in parts if x is not None and x.numel()]


def _joined_from(value: Value) -> list[Value]:
    node = _origin(value).producer
    return [value] if node is None or node.kind != "cat" else [x for each in node.inputs for x in _joined_from(each)]


def _origin(value: Value) -> Value:
    """Go back through the ops that keep the parts and their sizes."""
    node = value.producer
    if node is None or len(node.inputs) != 1 or node.op.aliases:
        return value
    keeps = node.op.copies or node.op.clamps or node.op.pool or node.kind in ("leaky_relu", "resize")
    return _origin(node.inputs[0]) if keeps else value


def _typical(value: Value) -> Tensor | None:
    """Return the value's sample, except for scores, which are all near zero if the example shows nothing."""
    node = value.producer
    while node is not None and node.op.copies and len(node.inputs) == 1:
        node = node.inputs[0].producer
    return torch.linspace(0.1, 0.9, 9) if node is not None and node.kind in ("sigmoid", "softmax") else value.sample


def _is_lost(part: Tensor, whole: Tensor, peak: float, fmt: Format) -> bool:
    if not 0 < float(part.abs().max()) * _RATIO < peak:
        return False
    amax = torch.stack([-whole.min(), whole.max()]).clamp(min=0)[None]
    return bool((fmt.round(part.contiguous(), qparams_from_amax(fmt, amax)) - part).norm() > _MAX_ERROR * part.norm())
