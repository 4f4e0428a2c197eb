"""The scales and shifts that were chosen, and writing them into a model."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...errors import ArgumentError, BitwrightWarning
from ...graph.activations import function_of
from ...graph.constant_channel import add_input_channel, add_output_channel, channels_restorer
from ...graph.inputs import Inputs
from ...graph.rescaled import Rescaled
from ...graph.trace import evaluating
from ...runtime.calibration import calibrate
from ...runtime.install import uninstall
from ...runtime.prepared import runtime_of
from ..layers import TunableLayer, tunable_layers
from ..loss import ValidationLoss
from ..teacher import Teacher, snapshot

# By "<module path>/<what>", a vector with a number for each channel. A tensor t becomes scale * (t - shift).
# A layer has "input_scale", "input_shift", "output_scale" and "output_shift", and an activation "scale" and "shift".
# "input_constant" and "output_constant" are one number: the value of one more channel, where a layer reads or makes it.
Rescaling = dict[str, Tensor]
_MAX_FLOAT_LOSS = 1e-6


def has_constants(rescaling: Rescaling) -> bool:
    return any(key.endswith("/input_constant") for key in rescaling)


@torch.no_grad()
def rescale_if_better(
    model: nn.Module, rescaling: Rescaling, prepare: Callable[[], object], batches: Sequence[Inputs]
) -> tuple[float, float] | None:
    """Rescale a prepared model, and return its calibrated loss before and after. If that is no lower, undo it.

    It is left without ranges. Those of so few examples would clip, and fine-tuning would take them for the user's.
    """
    modules = {
        path: runtime_of(model).modules[path] for key in rescaling if (path := key.removesuffix("/scale")) != key
    }
    tensors = [(x, x.clone()) for x in (*model.parameters(), *model.buffers())]
    restore_channels = channels_restorer(model.modules())
    with evaluating(model):
        loss = ValidationLoss(Teacher(model, snapshot(model)), batches)
        calibrate(model, batches)
        before = loss()
    try:
        rescale(model, rescaling, prepare)
        with evaluating(model), runtime_of(model).measuring():
            is_same = loss() < _MAX_FLOAT_LOSS
    except ArgumentError:  # as from a forward that counts on a number of channels
        is_same = False
    if is_same:
        with evaluating(model):
            calibrate(model, batches)
            after = loss()
        if after < before:
            runtime_of(model).observers.clear()
            return before, after
    elif not has_constants(rescaling):  # for which the caller tries again without
        message = "Equalization would change this model's outputs, so it is left out. Pass --no-equalize to skip it."
        warnings.warn(message, BitwrightWarning, stacklevel=1)
    uninstall(model)
    restore_channels()
    for x, old in tensors:
        x.copy_(old)
    for path, module in modules.items():
        model.set_submodule(path, module)
    prepare()
    return None


@torch.no_grad()
def rescale(model: nn.Module, rescaling: Rescaling, prepare: Callable[[], object]) -> None:
    """Change a prepared model's parameters and activations, and `prepare` it again."""
    runtime, layers = runtime_of(model), {site.module: layer for site, layer in tunable_layers(model).items()}
    by_path: dict[str, dict[str, Tensor]] = {}
    for key, vector in rescaling.items():
        path, _, name = key.rpartition("/")
        by_path.setdefault(path, {})[name] = vector
    uninstall(model)
    for path, own in by_path.items():
        module = runtime.modules.get(path, model)
        if path in layers and _fits(layers[path], own):
            _rescale_layer(layers[path], module, own)
        elif "scale" in own and (function := function_of(module)):
            model.set_submodule(path, Rescaled(function, own["scale"], own.get("shift")).to(runtime.device).eval())
        else:
            raise ArgumentError(f"The resume file has scales for {path!r}, which is not this model's. Delete the file.")
    prepare()


def _fits(layer: TunableLayer, vectors: dict[str, Tensor]) -> bool:
    outputs, inputs = layer.spec.shape[0], layer.spec.shape[1] * layer.spec.channels.groups
    sizes = {name: 1 if "constant" in name else inputs if "input" in name else outputs for name in vectors}
    return all(x.shape == (sizes[name],) for name, x in vectors.items())


def _rescale_layer(layer: TunableLayer, module: Any, vectors: dict[str, Tensor]) -> None:
    weight, offset, channels = layer.weight, layer.offset, layer.spec.channels
    norm: Any = layer.norm
    on_constant = None
    if (shift := vectors.get("input_shift")) is not None:
        # On the host and in float64, so that a resumed run gets the same bits.
        lost = weight.cpu().double() * channels.per_input(shift.double(), weight)
        if "input_constant" in vectors:
            on_constant = (lost.sum(1) / vectors["input_constant"]).to(weight)
        elif norm is None:
            module.bias.add_(lost.flatten(1).sum(1).to(weight))
        else:
            norm.running_mean.sub_(lost.flatten(1).sum(1).to(weight))
    if (scale := vectors.get("input_scale")) is not None:
        weight.div_(channels.per_input(scale.to(weight), weight))
    if (shift := vectors.get("output_shift")) is not None:
        assert offset is not None
        offset.sub_(shift.to(offset))
    if (scale := vectors.get("output_scale")) is not None:
        for x in [weight, offset, on_constant] if norm is None else [norm.weight, offset]:
            if x is not None:
                x.mul_(scale.to(x).reshape(-1, *[1] * (x.dim() - 1)))
    if on_constant is not None:
        add_input_channel(module, on_constant)
    if (constant := vectors.get("output_constant")) is not None:
        add_output_channel(module, float(constant) if norm is None else 0.0)
        if norm is not None:
            add_output_channel(norm, float(constant))
