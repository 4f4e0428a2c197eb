"""What a `.wk` file holds. Every z here counts 128ths of an octave, at 8 bits too."""

from collections import Counter
from dataclasses import dataclass, field

from torch import Tensor

from ...console import for_stdout, table

Shape = tuple[int, int, int]  # channels, height, width

Z_STEPS = 128
# By the number in the file. The names of 4, 5, 6, 11, 25, 28 and 46 are inferred from the networks that have them.
LAYER_TYPES = {
    0: "Convolution",
    1: "Deconvolution",
    3: "Pooling",
    4: "DepthwiseConv",
    5: "InnerProduct",
    6: "LRN",
    7: "ReLU",
    11: "PReLU",
    16: "Softmax",
    18: "Normalize",
    24: "BatchNorm",
    25: "Scale",
    27: "Eltwise",
    28: "Unpooling",
    31: "Permute",
    35: "Slice",
    37: "Concat",
    39: "Reshape",
    44: "Preprocess",
    45: "Report",
    46: "Mask",
}


def type_name(number: int) -> str:
    return LAYER_TYPES.get(number, f"Type {number}")


@dataclass(frozen=True, eq=False)
class CompiledWeights:
    """One hardware layer's numbers. A channel gives (sum + bias) * multiplier / 2^exponent + shift / 4096."""

    bits: int
    z: int | None  # None if the weights are so small that the multiplier no longer shows it
    # As `GFPQ.encode` gives them: a row for each output channel, or one for a whole DepthwiseConv. A build for the chip
    # has an order of its own within a row, and pads it with the code of zero.
    codes: Tensor
    biases: Tensor
    multipliers: Tensor
    exponent: int
    shifts: Tensor


@dataclass(frozen=True, eq=False)
class CompiledLayer:
    """One hardware layer. The file has no names."""

    id: int  # its place in the mapper's own graph of its segment
    type: str
    shape: Shape  # of its output
    bits: int | None  # of the codes in which its output is stored; None for linear values
    z: int | None  # of those codes
    input_z: tuple[int, ...]  # for the inputs that it reads as codes, where the file shows them
    activation: str = ""  # merged into it
    kernel: tuple[int, int] | None = None  # the extent, with dilation
    stride: tuple[int, int] | None = None
    weights: CompiledWeights | None = None  # None also where their layout is unknown, as for InnerProduct
    segment: int = 0
    data_scale: float | None = None  # of a Preprocess layer, in a build for the chip


@dataclass(frozen=True, eq=False)
class CompiledNetwork:
    """What `read_wk` returns. `print` it for a table."""

    build: str  # "chip" or "simulator"
    nnie: str  # the hardware's version
    mapper: str  # and the mapper's
    # Names and shapes, in the board's order. A name is cut to 31 characters, and a vector has its length in the width.
    inputs: list[tuple[str, Shape]]
    outputs: list[tuple[str, Shape]]
    layers: list[CompiledLayer] = field(repr=False)  # in the order that they run

    def __str__(self) -> str:
        return for_stdout(describe(self))


def describe(network: CompiledNetwork, every_layer: bool = False) -> str:
    """Return tables of the inputs, outputs and layers. A convolution's groups share a row, unless `every_layer`."""
    runs: list[list[CompiledLayer]] = []
    for layer in network.layers:
        if runs and not every_layer and _is_next_group(runs[-1][-1], layer):
            runs[-1].append(layer)
        else:
            runs.append([layer])
    ends = [("input", network.inputs), ("output", network.outputs)]
    tensors = [[role, name, sides(shape)] for role, shapes in ends for name, shape in shapes]
    numeric = ["z", "Input z", "Weight z", "Max bias", "Max multiplier"]
    counts = ", ".join(f"{count} {name}" for name, count in Counter(x.type for x in network.layers).most_common())
    return "\n\n".join(
        [
            table(
                f"A build for the {network.build}: NNIE {network.nnie}, mapper {network.mapper}",
                ["", "Name", "Shape"],
                tensors,
            ),
            table(
                "Hardware layers. z counts 128ths of an octave",
                ["Id", "Type", "Output", "Stored as", *numeric],
                map(_row, runs),
                numeric,
            ),
            f"{len(network.layers)} layers: {counts}.",
        ]
    )


def sides(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _is_next_group(a: CompiledLayer, b: CompiledLayer) -> bool:
    fields = ("type", "shape", "bits", "z", "input_z", "activation", "kernel", "stride", "segment")
    return a.weights is not None and a.id + 1 == b.id and all(getattr(a, each) == getattr(b, each) for each in fields)


def _row(run: list[CompiledLayer]) -> list[str]:
    first, weights = run[0], [layer.weights for layer in run if layer.weights is not None]
    place = f"{first.segment}:" * bool(first.segment) + _span([layer.id for layer in run])
    kernel = "" if first.kernel is None else " {}x{}".format(*first.kernel)
    return [
        place,
        f"{len(run)} x " * (len(run) > 1) + first.type + kernel + f", {first.activation}" * bool(first.activation),
        sides(first.shape),
        "linear" if first.bits is None else f"{first.bits} bits",
        "" if first.z is None else str(first.z),
        ", ".join(map(str, first.input_z)),
        _span([each.z for each in weights if each.z is not None]),
        str(max((int(each.biases.long().abs().max()) for each in weights), default="")),
        str(max((int(each.multipliers.long().abs().max()) for each in weights), default="")),
    ]


def _span(values: list[int]) -> str:
    return "..".join(map(str, sorted({min(values), max(values)}))) if values else ""
