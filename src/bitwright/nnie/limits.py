"""What the mapper accepts. From HiSilicon's tutorial and headers and from porters' notes, so probably not complete."""

from collections.abc import Iterator, Mapping

import torch

from .layers import WEIGHTED, Layer, Network

MAX_NAME = 31
MAX_INPUTS = MAX_OUTPUTS = 16
MAX_WIDTH = 4096
MAX_KERNEL = 255  # and padding
MAX_GROUPS = 2048
MAX_CONCAT_INPUTS = 32
IMAGE_SIDES = range(8, 4097)
MIN_DATA_SCALE = 1 / 4096

Shapes = Mapping[str, tuple[int, ...]]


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
    for name in ("kernel", "pad"):
        if max(size := layer.params.get(name, (0,))) > MAX_KERNEL:
            yield f"a {layer.type} {name} of {size}, and the limit is {MAX_KERNEL}. Do it in smaller steps"
    if layer.type == "Pooling" and MAX_KERNEL >= layer.params.get("kernel", (0,))[0] > max_pooling_rows(given[3]):
        most = max_pooling_rows(given[3])
        yield f"pooling over {layer.params['kernel'][0]} rows, and the limit at this width is {most}. Pool in two steps"
    if layer.type in WEIGHTED and layer.params.get("group", 1) > MAX_GROUPS:
        yield f"{layer.params['group']} groups, and the limit is {MAX_GROUPS}. Split the channels, or use fewer"
    if not all(torch.isfinite(blob).all() for blob in layer.blobs):
        yield "its weights hold NaN or infinity. Load a checkpoint from before training diverged"
