"""The scales and shifts that were chosen, and writing them into a model."""

import torch
from torch import Tensor, nn

from ...errors import ArgumentError
from ...graph.activations import function_of
from ...graph.rescaled import Rescaled
from ...plan.annotation import modules_by_path
from ...runtime.install import uninstall
from ..layers import TunableLayer, tunable_layers

# By "<module path>/<what>", a vector with a number for each channel. A tensor t becomes scale * (t - shift).
# A layer has "input_scale", "input_shift", "output_scale" and "output_shift", and an activation "scale" and "shift".
Rescaling = dict[str, Tensor]


@torch.no_grad()
def apply_rescaling(model: nn.Module, rescaling: Rescaling) -> None:
    """Change a prepared model's parameters and activations. It is a float model afterwards, to be prepared again."""
    layers = {site.module: layer for site, layer in tunable_layers(model).items()}
    by_path: dict[str, dict[str, Tensor]] = {}
    for key, vector in rescaling.items():
        path, _, name = key.rpartition("/")
        by_path.setdefault(path, {})[name] = vector
    uninstall(model)
    modules = modules_by_path(model)
    for path, own in by_path.items():
        if path in layers and _fits(layers[path], own):
            _rescale_layer(layers[path], modules[path], own)
        elif "scale" in own and path in modules and (function := function_of(modules[path])):
            like = next(model.parameters())
            model.set_submodule(path, Rescaled(function, own["scale"], own.get("shift")).to(like.device).eval())
        else:
            raise ArgumentError(f"The resume file has scales for {path!r}, which is not this model's. Delete the file.")


def _fits(layer: TunableLayer, vectors: dict[str, Tensor]) -> bool:
    outputs, inputs = layer.spec.shape[0], layer.spec.shape[1] * layer.spec.channels.groups
    return all(x.shape == (inputs if name.startswith("input") else outputs,) for name, x in vectors.items())


def _rescale_layer(layer: TunableLayer, module: nn.Module, vectors: dict[str, Tensor]) -> None:
    weight, offset, channels = layer.weight, layer.offset, layer.spec.channels
    if (shift := vectors.get("input_shift")) is not None:
        # On the host and in float64, so that a resumed run gets the same bits.
        lost = (weight.cpu().double() * channels.per_input(shift.double(), weight)).flatten(1).sum(1)
        if layer.norm is None:
            module.get_parameter("bias").add_(lost.to(weight))
        else:
            layer.norm.get_buffer("running_mean").sub_(lost.to(weight))
    if (scale := vectors.get("input_scale")) is not None:
        weight.div_(channels.per_input(scale.to(weight), weight))
    if (shift := vectors.get("output_shift")) is not None:
        assert offset is not None
        offset.sub_(shift.to(offset))
    if (scale := vectors.get("output_scale")) is not None:
        gain = weight if layer.norm is None else layer.norm.get_parameter("weight")
        for x in [gain] if offset is None else [gain, offset]:
            x.mul_(scale.to(x).reshape(-1, *[1] * (x.dim() - 1)))
