"""What the mapper accepts. From HiSilicon's tutorial and headers and from porters' notes, so probably not complete."""

from collections.abc import Iterator, Mapping

import torch

from .layers import WEIGHTED, Layer, Network, Shape

MAX_NAME = 31
MAX_INPUTS = MAX_OUTPUTS = 16
MAX_WIDTH = 4096
MAX_KERNEL = 255  # and padding, stride and dilation
MAX_GROUPS = 2048
MAX_CONCAT_INPUTS = 32
IMAGE_SIDES = range(8, 4097)
EXPONENTS = (0.5, 1, 2, 3)  # of a Power, with either sign
MAX_SEEN_LAYERS = 1435  # hardware layers, in the largest compiled network that is known

Shapes = Mapping[str, Shape]


def max_pooling_rows(width: int) -> int:
    return min(MAX_KERNEL, 2048 // -(-width // 16))


def problems(network: Network, shapes: Shapes) -> Iterator[str]:
    """Yield each limit that the network breaks, with its place and a cure."""
    if len(network.inputs) > MAX_INPUTS:
        yield f"(model): {len(network.inputs)} inputs, and the limit is {MAX_INPUTS}. Concatenate some"
    if len(outputs := network.outputs()) > MAX_OUTPUTS:
        cure = "Concatenate some, or choose with outputs="
        yield f"(model): {len(outputs)} outputs, and the limit is {MAX_OUTPUTS}. {cure}"
    for name, shape in network.inputs.items():
        if len(shape) == 4 and shape[3] > MAX_WIDTH:
            yield f"{name}: the input is {shape[3]} wide, and the limit is {MAX_WIDTH}. Use a smaller input"
    for layer in network.layers:
        for problem in _layer_problems(layer, shapes):
            yield f"{layer.lowered_from}: {problem}"


def _layer_problems(layer: Layer, shapes: Shapes) -> Iterator[str]:
    given, made = shapes[layer.bottoms[0]], shapes[layer.tops[0]]
    if len(made) == 4 and made[3] > MAX_WIDTH >= given[-1]:
        yield f"the result is {made[3]} wide, and the limit is {MAX_WIDTH}. Use a smaller input"
    sizes = {name: layer.params.get(name, (0,)) for name in ("kernel", "pad", "stride", "dilation")}
    for name, size in ({"scale": (layer.params["scale"],) * 2} if layer.type == "Upsample" else sizes).items():
        if max(size) > MAX_KERNEL:
            yield f"a {layer.type} {name} of {size}, and the limit is {MAX_KERNEL}. Do it in smaller steps"
    if layer.type == "Power" and abs(layer.params.get("power", 1)) not in EXPONENTS:
        yield (
            f"a Power with the exponent {layer.params['power']:.4g}, and NNIE has only 1/2, 1, 2, 3 and their "
            "negatives. Pool with norm_type 1 or 2"
        )
    if layer.type == "Pooling" and MAX_KERNEL >= layer.params.get("kernel", (0,))[0] > max_pooling_rows(given[3]):
        most = max_pooling_rows(given[3])
        yield f"pooling over {layer.params['kernel'][0]} rows, and the limit at this width is {most}. Pool in two steps"
    if layer.type in WEIGHTED and layer.params.get("group", 1) > MAX_GROUPS:
        yield f"{layer.params['group']} groups, and the limit is {MAX_GROUPS}. Split the channels, or use fewer"
    if not all(blob.is_meta or torch.isfinite(blob).all() for blob in layer.blobs):
        yield "its weights hold NaN or infinity. Load a checkpoint from before training diverged"
