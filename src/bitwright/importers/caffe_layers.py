"""Caffe's layers in terms of the table of operators."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..graph.signature import Port
from ..nnie.chip import Chip
from ..nnie.layers import Network, blob_shapes
from ..nnie.rare_layers import crop_offsets, interpolated_size, log_of_base
from .program import HIDDEN, Operation, Program

_SAME = {
    "Sigmoid": "Sigmoid",
    "TanH": "Tanh",
    "AbsVal": "Abs",
    "BNLL": "Softplus",
    "Mish": "Mish",
    "Dropout": "Identity",
}


class Translator:
    """Makes the `program` of a network. Of the layers that write one blob in place, the last gets its name."""

    def __init__(self, network: Network) -> None:
        ports = [Port(name, shape, torch.float32) for name, shape in network.inputs.items()]
        self.program = Program(ports, network.outputs())
        self.current = {name: name for name in network.inputs}
        writes = Counter(top for layer in network.layers for top in layer.tops)
        chip, shapes = Chip(network, check=True), [torch.empty(each, device="meta") for each in network.inputs.values()]
        chip.network = network  # with each Eltwise whole
        for step in chip.trace(shapes):
            self.layer, self.inputs, self.outputs = step  # which the functions below read
            given, first = [self.current[name] for name in self.layer.bottoms], len(self.program.operations)
            self.program.ranks |= {name: x.dim() for name, x in zip(given, self.inputs, strict=True)}
            pairs = zip(self.layer.blobs, blob_shapes(self.layer, self.inputs), strict=False)
            self.p, self.blobs = self.layer.params, [blob.reshape(shape) for blob, shape in pairs]
            made = self.translated(*given)
            self.program.operations[-1].module = self.layer.name.replace(".", "/")
            for top, name in zip(self.layer.tops, [made] if isinstance(made, str) else made, strict=True):
                writes[top] -= 1
                is_last = not writes[top] and top not in network.inputs
                self.current[top] = self._renamed(name, top, first) if is_last else name
        _join_norms(self.program)
        self.program.outputs = [self.current[name] for name in self.program.outputs]
        self.program.prune()

    def _renamed(self, old: str, new: str, first: int) -> str:
        for each in self.program.operations[first:]:
            each.outputs = [new if name == old else name for name in each.outputs]
        return new

    def op(self, op: str, *inputs: Any, count: int = 0, **attributes: Any) -> Any:
        """Add an operation, and return its result's name, or `count` of them. Inputs are names or constants."""
        names = [each if isinstance(each, str) else self.program.add_constant(np.asarray(each, "f")) for each in inputs]
        place, layer = len(self.program.operations), self.layer
        outputs = [f"{layer.name}{HIDDEN}{place}.{index}" for index in range(count or 1)]
        module, label = f"{layer.name.replace('.', '/')}/{op}", f"{layer.name!r} ({layer.type})"
        self.program.operations.append(Operation(op, module, names, outputs, attributes, label))
        return outputs if count else outputs[0]

    def translated(self, *given: str) -> Any:
        if self.layer.type in _SAME:
            return self.op(_SAME[self.layer.type], *given)
        return _LAYERS[self.layer.type](self, *given)

    def affine(self, x: str, scale: float, shift: float = 0.0) -> str:
        x = x if scale == 1 else self.op("Mul", x, scale)
        return self.op("Add", x, shift) if shift else self.op("Identity", x) if scale == 1 else x

    def reshape(self, x: str, shape: Any) -> str:
        return self.op("Reshape", x, shape=[0, *shape[1:]])


def _join_norms(program: Program) -> None:
    """Make a Scale the gamma and beta of the BatchNorm before it."""
    readers = program.readers()
    for norm in (each for each in program.operations if each.op == "BatchNormalization"):
        for op, position in (("Mul", 1), ("Add", 2)):
            step, *others = readers[norm.outputs[0]] or [norm]
            factors = program.constants.get(step.inputs[-1])
            count, rank = len(program.constants[norm.inputs[1]]), program.ranks[norm.inputs[0]]
            if others or step.op != op or factors is None or norm.outputs[0] in program.outputs:
                break
            if factors.shape != (count, *[1] * (rank - 2)):
                break
            norm.inputs[position], norm.outputs = program.add_constant(factors.reshape(-1)), step.outputs
            program.operations.remove(step)


def _window(p: Any) -> dict[str, Any]:
    return {"strides": list(p["stride"]), "pads": [*p["pad"], *p["pad"]]}


def _convolution(t: Translator, x: str) -> str:
    x = x if t.inputs[0].dim() == 4 else t.reshape(x, [*t.inputs[0].shape, 1, 1][:4])
    op = "ConvTranspose" if t.layer.type == "Deconvolution" else "Conv"
    return t.op(op, x, *t.blobs, dilations=list(t.p["dilation"]), group=t.p["group"], **_window(t.p))


def _inner_product(t: Translator, x: str) -> str:
    axis = t.p["axis"] % t.inputs[0].dim()
    x = x if axis == t.inputs[0].dim() - 1 else t.op("Reshape", x, shape=[0] * axis + [-1])
    return t.op("Gemm", x, *t.blobs, transB=int(not t.p["transpose"]))


def _pooling(t: Translator, x: str) -> str:
    is_max = t.p["pool"] == "MAX"
    if t.p["global_pooling"]:
        return t.op("GlobalMaxPool" if is_max else "GlobalAveragePool", x)
    window: dict[str, Any] = _window(t.p) | {"kernel_shape": list(t.p["kernel"])}
    window["ceil_mode"] = int(t.p["ceil_mode"] and t.p["round_mode"] != "FLOOR")
    return t.op("MaxPool", x, **window) if is_max else t.op("AveragePool", x, count_include_pad=1, **window)


def _eltwise(t: Translator, *given: str) -> str:
    op, factors = {"SUM": "Add", "PROD": "Mul", "MAX": "Max"}[t.p["operation"]], t.p["coeff"] or [1] * len(given)
    total, *terms = (x if factor == 1 else t.op("Mul", x, factor) for x, factor in zip(given, factors, strict=True))
    for x in terms:
        total = t.op(op, total, x)
    return total


def _aligned(t: Translator, operand: Tensor | str) -> Any:
    """Line a Scale's or a Bias's operand up with the first input, from `axis` on."""
    shape = operand.shape if isinstance(operand, Tensor) else t.inputs[1].shape
    extra = t.inputs[0].dim() - t.p["axis"] % t.inputs[0].dim() - len(shape)
    if isinstance(operand, Tensor):
        return operand.reshape(*shape, *[1] * extra) if shape else operand
    return t.op("Reshape", operand, shape=[0] * len(shape) + [1] * extra) if extra > 0 else operand


def _scale(t: Translator, x: str, *others: str) -> str:
    factors, *bias = [_aligned(t, each) for each in others] + [_aligned(t, each) for each in t.blobs]
    y = t.op("Add" if t.layer.type == "Bias" else "Mul", x, factors)
    return t.op("Add", y, *bias) if bias else y


def _batch_norm(t: Translator, x: str) -> str:
    mean, variance, count = t.blobs
    weight = 1 / count if count else 0.0  # Caffe stores sums
    statistics = torch.ones_like(mean), torch.zeros_like(mean), mean * weight, variance * weight
    return t.op("BatchNormalization", x, *statistics, epsilon=t.p["eps"])


def _slice(t: Translator, x: str) -> list[str]:
    return t.op("Split", x, count=len(t.outputs), axis=t.p["axis"], split=[y.shape[t.p["axis"]] for y in t.outputs])


def _reshape(t: Translator, x: str) -> str:
    if t.layer.type == "Reshape" and (t.p["axis"], t.p["num_axes"]) == (0, -1):
        return t.op("Reshape", x, shape=t.p["shape"])
    return t.reshape(x, [0, -1] if t.outputs[0].dim() == 2 else t.outputs[0].shape)


def _power(t: Translator, x: str) -> str:
    y = t.affine(x, t.p["scale"], t.p["shift"])
    return y if t.p["power"] == 1 else t.op("Pow", y, t.p["power"])


def _normalize(t: Translator, x: str) -> str:
    squares = t.op("ReduceSumSquare", x, axes=[1, 2, 3] if t.p["across_spatial"] else [1])
    y = t.op("Div", x, t.op("Sqrt", t.op("Add", squares, t.p["eps"])))
    return t.op("Mul", y, t.blobs[0].reshape(-1, *[1] * (t.inputs[0].dim() - 2)))


def _lrn(t: Translator, x: str) -> str:
    size, alpha, beta = t.p["local_size"], t.p["alpha"], t.p["beta"]
    if t.p["norm_region"] == "ACROSS_CHANNELS":
        return t.op("LRN", x, size=size, alpha=alpha, beta=beta, bias=t.p["k"])
    mean = t.op("AveragePool", t.op("Mul", x, x), kernel_shape=[size] * 2, pads=[size // 2] * 4, count_include_pad=1)
    return t.op("Mul", x, t.op("Pow", t.affine(mean, alpha, 1.0), -beta))


def _crop(t: Translator, x: str, like: str) -> str:
    offsets = {axis: start for axis, start in crop_offsets(t.p, t.inputs[0].dim()).items() if axis}
    ends = [start + t.inputs[1].shape[axis] for axis, start in offsets.items()]
    return t.op("Slice", x, starts=list(offsets.values()), ends=ends, axes=list(offsets))


def _interp(t: Translator, x: str, *like: str) -> str:
    size = interpolated_size(t.p, t.inputs[0].shape[2:], *(each.shape[2:] for each in t.inputs[1:]))
    return t.op("Resize", x, sizes=size, axes=[2, 3], mode="linear", coordinate_transformation_mode="align_corners")


def _moved(t: Translator, x: str, shape: list[int], order: list[int]) -> str:
    return t.reshape(t.op("Transpose", t.reshape(x, [0, *shape]), perm=order), t.outputs[0].shape)


def _reorg(t: Translator, x: str) -> str:
    (_, _, height, width), stride = t.inputs[0].shape, t.p["stride"]
    return _moved(t, x, [-1, height, stride, width, stride], [0, 3, 5, 1, 2, 4])


def _pass_through(t: Translator, x: str) -> str:
    channels, (height, width) = t.inputs[0].shape[1], t.outputs[0].shape[2:]
    return _moved(t, x, [channels, height, t.p["block_height"], width, t.p["block_width"]], [0, 3, 5, 1, 2, 4])


def _reduction(t: Translator, x: str) -> str:
    op = {"SUM": "ReduceSum", "ASUM": "ReduceL1", "SUMSQ": "ReduceSumSquare", "MEAN": "ReduceMean"}[t.p["operation"]]
    axes = list(range(t.inputs[0].dim()))[t.p["axis"] :]
    return t.affine(t.op(op, x, axes=axes, keepdims=0), t.p["coeff"])


def _mvn(t: Translator, x: str) -> str:
    axes = list(range(1 if t.p["across_channels"] else 2, t.inputs[0].dim()))
    y = t.op("Sub", x, t.op("ReduceMean", x, axes=axes))
    if not t.p["normalize_variance"]:
        return y
    return t.op("Div", y, t.op("Add", t.op("Sqrt", t.op("ReduceMean", t.op("Mul", y, y), axes=axes)), t.p["eps"]))


def _permute(t: Translator, x: str) -> str:
    return t.op("Transpose", x, perm=list(dict.fromkeys([*t.p["order"], *range(t.inputs[0].dim())])))


def _tile(t: Translator, x: str) -> str:
    return t.op("Tile", x, repeats=[m // n for m, n in zip(t.outputs[0].shape, t.inputs[0].shape, strict=True)])


def _relu(t: Translator, x: str) -> str:
    return t.op("LeakyRelu", x, alpha=t.p["negative_slope"]) if t.p["negative_slope"] else t.op("Relu", x)


_LAYERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(["Convolution", "DepthwiseConv", "Deconvolution"], _convolution),
    **dict.fromkeys(["Scale", "Bias"], _scale),
    **dict.fromkeys(["Reshape", "Flatten"], _reshape),
    "Axpy": lambda t, a, x, y: t.op("Add", t.op("Mul", x, t.op("Reshape", a, shape=[0, 0, 1, 1])), y),
    "BatchNorm": _batch_norm,
    "Clip": lambda t, x: t.op("Clip", x, min=t.p["min"], max=t.p["max"]),
    "Concat": lambda t, *given: t.op("Concat", *given, axis=t.p["axis"]),
    "CReLU": lambda t, x: t.op("Relu", t.op("Concat", x, t.op("Neg", x), axis=1)),
    "Crop": _crop,
    "Eltwise": _eltwise,
    "ELU": lambda t, x: t.op("Elu", x, alpha=t.p["alpha"]),
    "Exp": lambda t, x: t.op("Exp", t.affine(x, t.p["scale"] * log_of_base(t.p), t.p["shift"] * log_of_base(t.p))),
    "InnerProduct": _inner_product,
    "Interp": _interp,
    "Log": lambda t, x: t.affine(t.op("Log", t.affine(x, t.p["scale"], t.p["shift"])), 1 / log_of_base(t.p)),
    "LRN": _lrn,
    "MVN": _mvn,
    "Normalize": _normalize,
    "PassThrough": _pass_through,
    "Permute": _permute,
    "Pooling": _pooling,
    "Power": _power,
    "PReLU": lambda t, x: t.op("PRelu", x, t.blobs[0].reshape(-1, *[1] * (t.inputs[0].dim() - 2))),
    "Reduction": _reduction,
    "ReLU": _relu,
    "ReLU6": lambda t, x: t.op("Clip", x, min=0.0, max=6.0),
    "Reorg": _reorg,
    "ShuffleChannel": lambda t, x: _moved(t, x, [t.p["group"], -1, *t.inputs[0].shape[2:]], [0, 2, 1, 3, 4]),
    "Slice": _slice,
    "Softmax": lambda t, x: t.op("Softmax", x, axis=t.p["axis"]),
    "Split": lambda t, x: [t.op("Identity", x) for _ in t.outputs],
    "Swish": lambda t, x: t.op("Swish", x, alpha=t.p["beta"]),
    "Threshold": lambda t, x: t.op("Cast", t.op("Greater", x, t.p["threshold"]), to=1),
    "Tile": _tile,
    "Upsample": lambda t, x: t.op("Upsample", x, scales=[1.0, 1.0, float(t.p["scale"]), float(t.p["scale"])]),
}
