"""What each engine needs: its settings, where it wants quantizers, and the form of its file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import ArgumentError
from .tensorrt import broken_rules


@dataclass(frozen=True)
class Engine:
    """One runtime or compiler. The defaults are the plainest QDQ form."""

    name: str
    title: str
    evidence: str  # what has been checked of its files
    checker: Callable[[Any], list[str]] | None = None  # lists the rules that a ModelProto breaks

    # Settings.
    symmetric: bool = False  # whether it takes nothing else
    max_weight_bits: int = 8
    int4_ranges: tuple[str, ...] = ()  # the values of `per` with which it takes 4-bit weights
    has_int16: bool = False  # activations

    # Quantizers.
    rounds_results: bool = True  # false if it wants them only at the inputs of layers, sums and pools
    float_results: bool = True  # whether an integer Linear can give floats, as a transformer's should

    # The file.
    fixed_shapes: bool = False
    float_bias: bool = False
    flattens_linear: bool = True  # whether it runs a Linear in integers only as a product of two matrices
    adds_bias_apart: bool = False  # if the file reads a free size
    has_int8_tables: bool = True  # false writes an embedding's rounded values as floats
    unsigned_codes: bool = False  # whether symmetric activations are written around 128
    unpacks_int4: bool = False  # whether 4-bit weights are cast to int8, which it needs for its integer kernels
    weight_zero_point: int = 0  # added to the codes too, so the levels stay
    computes_on_codes: bool = False  # whether Clip and Gather may take integer codes


_ANY = ("tensor", "group", "channel")
ONNXRUNTIME = Engine(
    "onnxruntime",
    "onnxruntime",
    "It runs every export.",
    int4_ranges=_ANY,
    has_int16=True,
    unpacks_int4=True,
    computes_on_codes=True,
)
_ALL = [
    ONNXRUNTIME,
    # Without VNNI, a CPU adds pairs of products in 16 bits. Those of 7-bit weights fit.
    Engine(
        "openvino",
        "OpenVINO",
        "Such files have run on its CPU device.",
        max_weight_bits=7,
        int4_ranges=_ANY,
        flattens_linear=False,  # with free sizes, it can move the scales wrongly past the Reshape after one
        adds_bias_apart=True,
        unpacks_int4=True,
    ),
    Engine(
        "rknn",
        "Rockchip's rknn-toolkit2",
        "Such files have built and run in its simulator, and none on a board.",
        fixed_shapes=True,
        weight_zero_point=-1,  # with 0 it rounds the weights again, to a scale that is 128/127 of the file's
    ),
    Engine(
        "qnn",
        "Qualcomm's QNN",
        "Such files have compiled for its HTP, and none has run.",
        int4_ranges=("channel",),
        has_int16=True,
        fixed_shapes=True,
        has_int8_tables=False,
        unsigned_codes=True,
        float_results=False,
    ),
    Engine(
        "tensorrt",
        "TensorRT",
        "This file keeps its documented rules. None has been built or run.",
        checker=broken_rules,
        symmetric=True,
        rounds_results=False,
        float_bias=True,
    ),
]
ENGINES = {each.name: each for each in _ALL}


def engine_named(name: object) -> Engine:
    if not isinstance(name, str) or name not in ENGINES:
        raise ArgumentError(f"The engine is {name!r:.60}. Give one of {', '.join(ENGINES)}.")
    return ENGINES[name]
