"""The names of layers and tensors.

Programs know their outputs by name. So an op's result is named as version 0.1 named it, whatever layers make it now.
"""

import re
from collections.abc import Mapping
from string import digits

from ..graph.nodes import Node, Value
from ..plan.annotation import Annotation
from ..runtime.observers import OBSERVERS
from .layers import Network, pooled_size
from .limits import MAX_NAME
from .lowering import placeholder, pooling, resizing
from .released import bilinear_steps

_MAX_STEM = MAX_NAME - len("_report")


class Names:
    """Hands out unique names, and notes those that are to change once the network is finished."""

    def __init__(self) -> None:
        self.taken: dict[str, int] = {}
        self.changes: dict[str, str] = {}
        self.output_changes: dict[str, str] = {}  # made only if the tensor is an output

    def unique(self, stem: str) -> str:
        name = first = _shortened(stem, _MAX_STEM)
        while name in self.taken:
            self.taken[first] += 1
            suffix = f"_{self.taken[first]}"
            name = _shortened(stem, _MAX_STEM - len(suffix)) + suffix
        self.taken[name] = 0
        return name

    def pass_on(self, old: str, new: str) -> None:
        """Give the tensor `new` the name that `old` would have had."""
        self.changes[new], self.changes[old] = self.changes.get(old, old), self.unique(f"{old}_map")
        if old in self.output_changes:
            self.output_changes[new] = self.output_changes.pop(old)

    def finish(self, network: Network, outputs: list[str]) -> Mapping[str, str]:
        """Rename the network's tensors, and the layers that are named after them. Return the changes.

        An output that a layer also reads gets the suffix that makes the mapper report it.
        """
        changes = self.changes | {name: self.output_changes[name] for name in outputs if name in self.output_changes}
        read = set(outputs) - {*network.outputs(), *network.inputs}
        tensors = changes | {name: f"{changes.get(name, name)}_report" for name in read}
        for layer in network.layers:
            layer.name = changes.get(layer.name, layer.name)
            layer.bottoms, layer.tops = ([tensors.get(n, n) for n in names] for names in (layer.bottoms, layer.tops))
        return tensors

    def adopt(self, network: Network, wanted: Mapping[str, str], as_they_are: bool) -> Mapping[str, str]:
        """Rename tensors. Unless names are to stay as they are, those that the mapper may not take are respelled."""
        changes = {}
        for new, old in {new: old for old, new in wanted.items()}.items():  # if two have one name, the last keeps it
            if not as_they_are and not re.fullmatch(rf"(?!.*_(hp|report|cpu)$)\w{{1,{MAX_NAME}}}", new, re.ASCII):
                new = self.unique(re.sub(r"[^A-Za-z0-9]+", "_", new).strip("_") or "tensor")
            changes[old] = new + "_report" * (old.endswith("_report") and not new.endswith("_report"))
        self.taken |= dict.fromkeys(set(changes.values()) - self.taken.keys(), 0)
        changes |= {name: self.unique(name) for name in sorted(set(changes.values()) - changes.keys())}
        network.inputs = {changes.get(name, name): shape for name, shape in network.inputs.items()}
        for layer in network.layers:
            layer.bottoms, layer.tops = ([changes.get(n, n) for n in names] for names in (layer.bottoms, layer.tops))
        return changes


def stem_of(node: Node, annotation: Annotation) -> str:
    """Return the module's path, and the op's name if the module does more than that op."""
    is_leaf = all(name == OBSERVERS for name, _ in annotation.modules[node.module].named_children())
    text = node.module if is_leaf and node.module else f"{node.module}_{node.name}"
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_") or node.kind


def _shortened(stem: str, max_length: int) -> str:
    """Shorten the longest words first. Numbers tell layers apart, so they go last."""
    words = [[text := word.rstrip(digits), word[len(text) :]] for word in stem.split("_")]
    while len(name := "_".join(map("".join, words))) > max_length:
        longest = max(words, key=lambda word: len(word[0]))
        if len(longest[0]) > 1:
            longest[0] = longest[0][:-1]
        elif len(words) > 2:
            del words[1]
        else:
            name = name[:max_length]
            break
    return re.sub(r"_(?=(hp|report|cpu)$)", "", name)  # which the mapper would take as marks


def names_taken(node: Node) -> int:
    """Return how many names the op's layers took then. Its result had the last. 0 if it still has those layers."""
    given, made = node.inputs[0].shape, node.outputs[0].shape
    if node.kind in ("add", "mul", "maximum"):
        return 1 + sum(value.shape != made for value in node.inputs)
    if node.kind == "resize" and (form := resizing.resize_method(node.arguments, placeholder(node.inputs[0]))):
        return {"repeat": int(given != made), "bilinear": bilinear_steps(node) + 2}.get(form, 0)
    if node.kind == "max_pool" and pooling.has_gaps(node.arguments):
        return 1 + (pooled_size(given[2:], *pooling.window(node.arguments)) != made[2:])
    if node.kind == "lp_pool" and node.arguments["norm_type"] == 1:
        return 3 + (pooled_size(given[2:], *pooling.window(node.arguments)) != made[2:])
    if node.kind == "slice":
        return (given[1] != made[1]) + (given[2:] != made[2:])
    one = ("batch_norm", "affine", "pick_channels", "channel_shuffle", "pixel_shuffle")
    return {"relu6": 5, "hardsigmoid": 6, "hardswish": 7}.get(node.kind, int(node.kind in one))


def was_unfolded(node: Node, annotation: Annotation) -> bool:
    """Return whether a call that is folded now had a layer, and so a name, of its own."""
    layer = annotation.folded_into.get(node)
    return layer is not None and any(
        each.call == node.call and not each.is_norm_module for each in annotation.fold_of(layer).steps
    )


def vectors(annotation: Annotation) -> set[Value]:
    """Return the values after a last Linear. It was an InnerProduct, so they needed no layer to flatten them."""
    found: set[Value] = set()
    is_last: dict[Node, bool] = {}
    for node in reversed(annotation.graph.nodes):
        after = [each for each in node.consumers if each in annotation.network]
        is_last[node] = all(is_last[each] and _was_harmless(each, annotation) for each in after)
    for node in annotation.graph.nodes:
        if (node.kind == "linear" and is_last[node]) or not found.isdisjoint(node.inputs):
            found.update(value for value in node.outputs if len(value.shape) == 2)
    return found


def _was_harmless(node: Node, annotation: Annotation) -> bool:
    return (
        node.op.pointwise or node.kind in ("identity", "reshape", "softmax", "batch_norm") or annotation.is_folded(node)
    )
