"""`fold_batchnorm`: a float copy of a model with its BatchNorms folded for good."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .errors import ArgumentError, BitwrightWarning
from .graph.nodes import Graph, Node
from .graph.trace import trace
from .plan.folding import Channels, Fold, Vectors, find_folds, fold_weights, norm_vectors
from .runtime.prepared import find_runtime, unwrapped
from .torch_internals import BatchNormBase, ConvBase, pickled_by_name

_PLAIN_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def fold_batchnorm(model: nn.Module, example_inputs: Any) -> nn.Module:
    """Return a copy of a float model in which each BatchNorm is part of the layer before it. `model` is not changed.

    So is each module that only scales and shifts the channels, such as torchvision's `FrozenBatchNorm2d`. The copy
    gives the model's eval outputs. A BatchNorm that cannot fold stays, and a warning says why.
    """
    if find_runtime(model) is not None:
        raise ArgumentError("A prepared model already folds BatchNorm as it runs. Pass the float model.")
    folded = copy.deepcopy(unwrapped(model))
    pairs, reasons = foldable_modules(folded, example_inputs)
    for layer, channels, norm in pairs:
        _fold(layer, channels, partial(norm_vectors, norm))
    _remove(folded, {norm for _, _, norm in pairs})
    for path in _fold_frozen_norms(folded, example_inputs):
        reasons.pop(path, None)
    if reasons:
        listed = "".join(f"\n  {path}: {why}" for path, why in reasons.items())
        warnings.warn(f"These BatchNorms were not folded:{listed}", BitwrightWarning, stacklevel=2)
    return folded


def foldable_modules(
    model: nn.Module, example_inputs: Any
) -> tuple[list[tuple[nn.Module, Channels, BatchNormBase]], dict[str, str]]:
    """Return each layer that can take its BatchNorm in for good, and by path why each other BatchNorm cannot fold."""
    graph, modules = trace(model, example_inputs), dict(model.named_modules())
    folds, reasons = find_folds(graph, modules, lambda node, step: not step.constants)
    pairs = {layer: chain[0] for layer, chain in folds.items()}
    layers: dict[str, list[Node]] = defaultdict(list)
    for layer in pairs:
        layers[layer.module].append(layer)
    found = []
    for path, calls in layers.items():
        norms = [pairs[call] for call in calls]
        if reason := _why_not_folded(graph, modules[path], calls, norms):
            reasons.update(dict.fromkeys(norms, reason))
        else:
            found.append((modules[path], Channels.of(calls[0]), cast(BatchNormBase, modules[norms[0].module])))
    return found, {node.module: why for node, why in reasons.items()}


def _fold_frozen_norms(model: nn.Module, example_inputs: Any) -> list[str]:
    """Fold the modules whose whole forward a layer can take in, and return their paths."""
    graph, modules, paths = trace(model, example_inputs), dict(model.named_modules()), []
    for layer, chain in find_folds(graph, modules, lambda node, step: bool(step.constants))[0].items():
        path, owner = chain[0].module, modules[layer.module]
        own = [node for node in graph.nodes if node.module == path]
        is_whole = own == chain[: len(own)] and graph.results[path] == own[-1].outputs
        is_plain = isinstance(owner, ConvBase | nn.Linear) and layer.has_own_weights
        if is_whole and is_plain and graph.calls[layer.module, layer.kind] == 1 and not list(modules[path].children()):
            _fold(
                owner,
                Channels.of(layer),
                partial(Fold.of(own, modules).vectors, modules, cast(Tensor, owner.weight).device),
            )
            _replace(model, modules[path])
            paths.append(path)
    return paths


def _replace(model: nn.Module, norm: nn.Module) -> None:
    for path, module in list(model.named_modules(remove_duplicate=False)):
        if module is norm:
            model.set_submodule(path, nn.Identity().train(module.training))


def _why_not_folded(graph: Graph, layer: nn.Module, calls: list[Node], norms: list[Node]) -> str:
    """Return why the pair cannot fold, or "". All calls of a layer must lead to one BatchNorm, which has no others."""
    if not isinstance(layer, ConvBase | nn.Linear) or not all(call.has_own_weights for call in calls):
        return "the weights before it are computed in the forward"
    counts = {graph.calls[node.module, node.kind] for node in (calls[0], norms[0])}
    if len({norm.module for norm in norms}) > 1 or counts != {len(calls)}:
        return "it, or the layer before it, is also called with another partner"
    return ""


@torch.no_grad()
def _fold(layer: Any, channels: Channels, vectors: Vectors) -> None:
    """Fold into new Parameters, so that a layer tied to this one keeps its values."""
    weight, bias = fold_weights(layer.weight, layer.bias, channels, vectors)
    trains = layer.weight.requires_grad
    if bias is not None:
        layer.bias = nn.Parameter(
            bias.to(layer.weight.dtype), trains if layer.bias is None else layer.bias.requires_grad
        )
    layer.weight = nn.Parameter(torch.empty_like(layer.weight).copy_(weight), trains)


def _remove(model: nn.Module, norms: set[nn.Module]) -> None:
    for module in norms:
        if type(module) in _PLAIN_NORMS:
            _replace(model, module)
        else:  # a subclass does more than normalize: timm's holds the activation
            vars(module)["forward"] = partial(forward_without_norm, module)
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)


class _SkipNorm(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is F.batch_norm else func(*args, **(kwargs or {}))


@pickled_by_name
def forward_without_norm(norm: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    training, norm.training = norm.training, False
    try:
        with _SkipNorm():
            return type(norm).forward(norm, *args, **kwargs)
    finally:
        norm.training = training
