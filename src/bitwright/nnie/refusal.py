"""Say why the chip cannot run a model, and what can be done with it instead."""

import shlex
from collections import defaultdict
from collections.abc import Mapping

from ..errors import ExportError
from ..graph.nodes import Graph, Node, Value
from ..plan.settings import Settings
from ..preprocess import Preprocess
from . import limits
from .emit import Emitter
from .lowering import family_of

_MAX_PLACES, _MAX_ENDS = 3, 6
_HOST_ONLY = "it leads to an op that NNIE cannot run. Name earlier modules in outputs="


def check_network(
    emitter: Emitter,
    sources: list[Value],
    results: list[Value],
    steps: dict[Value, Preprocess | None],
    settings: Settings,
) -> None:
    """Raise an error that lists every problem."""
    annotation, problems = emitter.annotation, _by_cause(emitter.problems)
    if not results or not (emitter.network.layers or problems):
        problems.append("(model): no convolution or Linear lies between its inputs and its outputs")
    if settings.outputs:  # the caller chose the outputs, so nothing before them may be left to the host
        for node in annotation.graph.nodes:
            if node not in annotation.network and any(value in results for value in node.inputs):
                problems.append(f"{node}: {settings.target.annotate(node, False).unsupported or _HOST_ONLY}")
    for value, step in steps.items():
        if step is not None and value not in sources and value.consumers:
            early = annotation.graph.needed_for(sources) & annotation.graph.descendants(value.consumers)
            causes = (
                (node, settings.target.annotate(node, False).unsupported)
                for node in annotation.graph.nodes
                if node in early
            )
            node, cause = next(
                (each for each in causes if each[1]), (value.consumers[0], "it is not a part of the network")
            )
            problems.append(
                f"{node}: {cause}. The host must run this first, so the chip cannot preprocess. Take it out of the "
                "model, or call export_nnie without preprocess="
            )
        elif step is not None and not all(side in limits.IMAGE_SIDES for side in value.shape[2:]):
            problems.append(
                f"(model): the image is {value.shape[2]} x {value.shape[3]}, and sides must be 8 to 4096. Resize it"
            )
    problems += limits.problems(emitter.network, emitter.shapes)
    if problems:
        listed = "".join(f"\n  {problem}." for problem in dict.fromkeys(problems))
        raise ExportError(
            f"NNIE cannot run this model, and nothing was written:{listed}{_advice(annotation.graph, emitter.problems)}"
        )


def _by_cause(problems: Mapping[Node, str]) -> list[str]:
    """Return a line for each problem. Of many with one cause, only the first few are named."""
    nodes = defaultdict(list)
    for node, cause in problems.items():
        nodes[cause].append(node)
    lines = []
    for cause, own in nodes.items():
        lines += [f"{node}: {cause}" for node in own[:_MAX_PLACES]]
        lines += [f"{len(own) - _MAX_PLACES} more ops, up to {own[-1]}: the same"] * (len(own) > _MAX_PLACES)
    return lines


def _advice(graph: Graph, problems: Mapping[Node, str]) -> str:
    """Return the ways on, if ops lie between the layers."""
    blocked = graph.descendants(problems)
    layers = [node for node in graph.nodes if node.op.weighted]
    if not blocked.intersection(layers):
        return ""
    ways = ["Convert it with --target int8, which leaves such ops in float."]
    ends = list(dict.fromkeys(_ends_before(graph, blocked)))
    kept = len(graph.needed_for(graph.results_of(ends)).intersection(layers))
    if kept and len(ends) <= _MAX_ENDS:
        flags = " ".join(f"--output {shlex.quote(name)}" for name in ends)
        ways.insert(
            0,
            f"End the chip's part before them, with {flags} (convert's output=, or else outputs=). It then has {kept} "
            f"of the {len(layers)} layers, and the rest is written as ONNX for the host.",
        )
    if any(map(family_of, problems)):
        ways.append("Or train a model that has BatchNorm and convolutions in their place.")
    return "\nWhat you can do:" + "".join(f"\n  {way}" for way in ways)


def _ends_before(graph: Graph, blocked: set[Node]) -> list[str]:
    """Return names for `--output` that give the host all that it needs, as late as they can."""
    names = {own[0]: path for path, own in graph.results.items() if path and len(own) == 1}
    names |= {value: name for name, value in graph.named.items()}
    wanted = {value for node in blocked for value in node.inputs} | set(graph.outputs)
    after_layers, found = graph.descendants(node for node in graph.nodes if node.op.weighted), []
    for node in reversed(graph.nodes):
        values: list[Value] = [each for each in node.outputs if each in wanted]
        if values and node not in blocked and node in after_layers:
            if all(each in names and len(each.shape) in (2, 4) for each in values) and not node.op.view:
                found += [names[each] for each in values]
            else:
                wanted.update(node.inputs)
    return found[::-1]
