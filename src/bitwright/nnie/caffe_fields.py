"""What each field of a prototxt's layer means here. A field that no table names is refused."""

from typing import Any

from .layers import Layer

# By layer type: the field that holds its parameters, and the defaults of those that are honoured as they are.
PARAMETERS: dict[str, tuple[str, dict[str, Any]]] = {
    "Convolution": ("convolution_param", {"num_output": 0, "bias_term": True, "group": 1}),
    "DepthwiseConv": ("convolution_param", {"num_output": 0, "bias_term": True, "group": 1}),
    "Deconvolution": ("convolution_param", {"num_output": 0, "bias_term": True, "group": 1}),
    "InnerProduct": ("inner_product_param", {"num_output": 0, "bias_term": True, "axis": 1, "transpose": False}),
    "Pooling": ("pooling_param", {"pool": "MAX", "global_pooling": False, "round_mode": "CEIL", "ceil_mode": True}),
    "Eltwise": ("eltwise_param", {"operation": "SUM", "coeff": []}),
    "Concat": ("concat_param", {"axis": 1}),
    "Slice": ("slice_param", {"axis": 1, "slice_point": []}),
    "Permute": ("permute_param", {"order": []}),
    "Reshape": ("reshape_param", {"shape": [], "axis": 0, "num_axes": -1}),
    "Flatten": ("flatten_param", {"axis": 1, "end_axis": -1}),
    "ReLU": ("relu_param", {"negative_slope": 0.0}),
    "PReLU": ("prelu_param", {"channel_shared": False}),
    "Sigmoid": ("sigmoid_param", {}),
    "TanH": ("tanh_param", {}),
    "Softmax": ("softmax_param", {"axis": 1}),
    "BatchNorm": ("batch_norm_param", {"eps": 1e-5}),
    "Scale": ("scale_param", {"axis": 1, "num_axes": 1, "bias_term": False}),
    "Bias": ("bias_param", {"axis": 1, "num_axes": 1}),
    "Power": ("power_param", {"power": 1.0, "scale": 1.0, "shift": 0.0}),
    "Normalize": ("norm_param", {"across_spatial": True, "channel_shared": True, "eps": 1e-10}),
    "Dropout": ("dropout_param", {}),
    "Upsample": ("upsample_param", {"scale": 0.0}),
    "LRN": ("lrn_param", {"local_size": 5, "alpha": 1.0, "beta": 0.75, "k": 1.0, "norm_region": "ACROSS_CHANNELS"}),
    "Reduction": ("reduction_param", {"operation": "SUM", "axis": 0, "coeff": 1.0}),
    "Threshold": ("threshold_param", {"threshold": 0.0}),
    "ELU": ("elu_param", {"alpha": 1.0}),
    "Exp": ("exp_param", {"base": -1.0, "scale": 1.0, "shift": 0.0}),
    "Log": ("log_param", {"base": -1.0, "scale": 1.0, "shift": 0.0}),
    "MVN": ("mvn_param", {"normalize_variance": True, "across_channels": False, "eps": 1e-9}),
    "Clip": ("clip_param", {"min": None, "max": None}),
    "Swish": ("swish_param", {"beta": 1.0}),
    "Crop": ("crop_param", {"axis": 2, "offset": []}),
    "Tile": ("tile_param", {"axis": 1, "tiles": 0}),
    "ShuffleChannel": ("shuffle_channel_param", {"group": 1}),
    "Reorg": ("reorg_param", {"stride": 2}),
    "Interp": ("interp_param", {"height": 0, "width": 0, "zoom_factor": 1, "shrink_factor": 1}),
    "PassThrough": ("pass_through_param", {"num_output": 0, "block_height": 0, "block_width": 0}),
}
# What forks of Caffe call a DepthwiseConv.
OTHER_NAMES = ("ConvolutionDepthwise", "DepthwiseConvolution")
# Parameters with a height and a width: the field that gives both at once, and the default.
SIDED = {"kernel": ("kernel_size", 0), "stride": ("stride", 1), "pad": ("pad", 0)}
SPATIAL = {"dilation", "kernel_size", "stride", "pad", *(f"{name}_{side}" for name in SIDED for side in "hw")}
OLD_NAMES = {"concat_dim": "axis", "slice_dim": "axis"}
# These matter only in training, or choose between implementations.
HARMLESS = {
    *("filler", "weight_filler", "bias_filler", "scale_filler", "engine", "force_nd_im2col"),
    *("stable_prod_grad", "moving_average_fraction", "dropout_ratio"),
}
# These can have only the values that the chip has.
RESTRICTED = {
    ("convolution_param", "axis"): (1, -3),
    ("pooling_param", "pool"): ("MAX", "AVE"),
    ("batch_norm_param", "use_global_stats"): (True,),
    ("interp_param", "pad_beg"): (0,),
    ("interp_param", "pad_end"): (0,),
    ("reorg_param", "reverse"): (False,),
}
_MANY = 1 << 30
_BOTTOMS = {"Eltwise": (2, _MANY), "Concat": (1, _MANY), "Scale": (1, 2), "Bias": (1, 2)}  # the others take one
_BOTTOMS |= {"Crop": (2, 2), "Interp": (1, 2), "Axpy": (3, 3)}
_TRAIN, _TEST = 0, 1


def is_included(entry: Any, state: Any) -> bool:
    """Return whether Caffe keeps a layer in the TEST phase, at the net's level and stages."""

    def is_met(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or rule.phase == _TEST)
            and (not rule.HasField("min_level") or state.level >= rule.min_level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and all(stage in state.stage for stage in rule.stage)
            and not any(stage in state.stage for stage in rule.not_stage)
        )

    return any(map(is_met, entry.include)) if entry.include else not any(map(is_met, entry.exclude))


def to_layer(entry: Any) -> Layer:
    """Raise ValueError, with what follows the layer's name, for what Caffe or the chip would not take."""
    kind, params = entry.type, entry.convolution_param
    if kind in OTHER_NAMES:
        kind = "DepthwiseConv" if params.group in (0, 1, params.num_output) else "Convolution"
    layer = Layer(kind, name=entry.name, bottoms=list(entry.bottom), tops=list(entry.top), lowered_from=entry.name)
    fewest, most = _BOTTOMS.get(kind, (1, 1))
    if not fewest <= len(entry.bottom) <= most:
        raise ValueError(f"has {len(entry.bottom)} bottoms, which {kind} cannot take. Give it {fewest}")
    if kind not in PARAMETERS:
        return layer
    field, defaults = PARAMETERS[kind]
    params = getattr(entry, field)
    layer.params = defaults | _given(field, params, defaults)
    if any(each.name for each in entry.param):
        layer.params["shared_as"] = [each.name for each in entry.param]
    trains = entry.HasField("phase") and entry.phase == _TRAIN
    if trains and (kind == "Dropout" or (kind == "BatchNorm" and not params.use_global_stats)):
        raise ValueError("has phase: TRAIN, and the chip does not train. Remove that field")
    if field in ("convolution_param", "pooling_param"):
        layer.params |= _geometry(kind, params)
    if kind == "DepthwiseConv":
        if layer.params["group"] not in (1, params.num_output):
            raise ValueError("has a group that is not its num_output. Make it a Convolution")
        layer.params["group"] = params.num_output
    elif kind == "Upsample":
        if not (1 <= params.scale <= _MANY and params.scale % 1 == 0):
            raise ValueError("needs a scale that is a whole number from 1 up. Give it one")
        layer.params["scale"] = int(params.scale)
    elif kind == "LRN" and layer.params["local_size"] % 2 == 0:
        raise ValueError("has an even local_size, which Caffe refuses. Make it odd")
    elif kind == "Slice":
        layer.params["pieces"] = len(entry.top)
    elif kind == "Eltwise" and params.coeff:
        if len(params.coeff) != len(entry.bottom) or layer.params["operation"] == "PROD":
            raise ValueError("has coeff, which Caffe takes only for a sum, and one for each bottom. Correct that")
        if layer.params["operation"] == "MAX":
            layer.params["coeff"] = []  # Caffe accepts them, and does not use them
    return layer


def _given(field: str, params: Any, defaults: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for described, value in params.ListFields():
        name = OLD_NAMES.get(described.name, described.name)
        if described.enum_type is not None:
            value = described.enum_type.values_by_number[value].name
        allowed = RESTRICTED.get((field, name))
        if allowed is not None and value not in allowed:
            raise ValueError(f"sets {name} to {value}, which the chip has no way to run. Set it to {allowed[0]}")
        if name in given:
            raise ValueError(f"sets both {name} and {described.name}. Keep one")
        if name in defaults:
            given[name] = list(getattr(value, "dim", value)) if isinstance(defaults[name], list) else value
        elif allowed is None and name not in HARMLESS | SPATIAL:
            raise ValueError(f"sets {name}, which cannot be simulated. Remove it")
    return given


def _geometry(kind: str, params: Any) -> dict[str, tuple[int, int]]:
    pools, found = kind == "Pooling", {}
    for name, (both, default) in SIDED.items():
        sides = [f"{name}_h", f"{name}_w"]
        if not (count := sum(map(params.HasField, sides))):
            found[name] = _pair(params, both, default, 1 if pools else 2)
        elif getattr(params, both) or (count == 1 and (pools or name != "pad")):
            raise ValueError(f"must set either {both}, or both {' and '.join(sides)}. Correct that")
        else:
            found[name] = (getattr(params, sides[0]), getattr(params, sides[1]))
    if pools and params.global_pooling:
        if found != {"kernel": (0, 0), "stride": (1, 1), "pad": (0, 0)}:
            raise ValueError("has global_pooling, and so can have no kernel, stride or pad. Remove those")
    elif not all((*found["kernel"], *found["stride"])):
        raise ValueError("needs a kernel and a stride above 0. Give it those")
    elif pools and any(pad >= kernel for pad, kernel in zip(found["pad"], found["kernel"], strict=True)):
        raise ValueError("has a pad that is not below its kernel. Correct that")
    return found if pools else found | {"dilation": _pair(params, "dilation", 1, 2)}


def _pair(params: Any, name: str, default: int, most: int) -> tuple[int, int]:
    if len(given := list(getattr(params, name)) or [default]) > most:
        raise ValueError(f"sets {name} {len(given)} times. Keep {most} at most")
    return given[0], given[-1]
