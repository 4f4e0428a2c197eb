"""The ops that networks are made of. An entry takes a `Draw`, and returns source code.

It need not check sizes: a step that PyTorch cannot run is drawn again.
"""

from collections.abc import Callable
from typing import NamedTuple


class Op(NamedTuple):
    write: Callable
    weight: float  # how often it is drawn
    ranks: tuple[int, ...]  # of the tensors that it takes, with the batch
    statement: bool  # whether it writes into x, and has no result


OPS: dict[str, Op] = {}
MAPS, VECTORS, ANY = (4,), (2,), (2, 3, 4)


def op(weight=1.0, ranks=MAPS, statement=False):
    def enter(write):
        OPS[write.__name__] = Op(write, weight, ranks, statement)
        return write

    return enter


def _call(function, *args, **options):
    """Leave out the options that are None, to keep the source short."""
    named = [f"{name}={value!r}" for name, value in options.items() if value is not None]
    return f"{function}({', '.join([*map(str, args), *named])})"


# Layers.


def _convolution(d, outputs):
    kernel = d.pick(1, 3, 3, 5, (1, 3))
    return _call("nn.Conv2d", d.c, outputs, kernel, padding=(0, 1) if kernel == (1, 3) else kernel // 2)


def _activation(d):
    name = d.pick("ReLU", "ReLU", "ReLU6", "LeakyReLU", "SiLU", "Hardswish", "Hardsigmoid")
    return _call(f"nn.{name}", inplace=d.pick(None, True))


@op(4)
def conv(d):
    return d.layer("conv", _convolution(d, d.pick(d.c, d.c, 4, 6, 8)))


@op(4)
def odd_conv(d):
    groups, stride = d.pick(1, d.divisor(d.c), d.c), d.pick(None, d.pair(1, 2, 3))
    options = {
        "stride": stride,
        "padding": d.pick(None, d.pair(0, 1, 2, 3), d.pair(1, 2), "valid" if stride else "same"),
        "dilation": d.pick(None, None, d.pair(1, 2, 3)),
        "groups": groups if groups > 1 else None,
        "bias": d.pick(None, False),
        "padding_mode": d.pick(*[None] * 20, "reflect", "replicate"),
    }
    outputs = groups * d.between(1, max(2, 8 // groups))
    return d.layer("conv", _call("nn.Conv2d", d.c, outputs, d.pair(1, 2, 3, 4, 5), **options))


@op(2)
def deconv(d):
    groups = d.pick(1, d.divisor(d.c))
    options = {
        "stride": d.pair(1, 2, 2, 3),
        "padding": d.pick(None, d.pair(0, 1, 2)),
        "output_padding": d.pick(None, d.pair(0, 1, 2)),
        "dilation": d.pick(None, None, d.pair(1, 2)),
        "groups": groups if groups > 1 else None,
        "bias": d.pick(None, False),
    }
    outputs = groups * d.between(1, max(2, 6 // groups))
    return d.layer("deconv", _call("nn.ConvTranspose2d", d.c, outputs, d.pair(1, 2, 3, 4), **options))


@op(3)
def unit(d):
    outputs = d.pick(d.c, 4, 8)
    norm = d.pick("nn.BatchNorm2d", "nn.BatchNorm2d", "FrozenNorm")
    return d.layer("unit", f"nn.Sequential({_convolution(d, outputs)}, {norm}({outputs}), {_activation(d)})")


@op(6, VECTORS)
def linear(d):
    return d.layer("linear", _call("nn.Linear", d.c, d.pick(3, 8, 12), bias=d.pick(None, False)))


@op(1.5)
def classifier(d):
    return f"{d.member('linear', _call('nn.Linear', d.c * d.h * d.w, d.pick(5, 12)))}({d.x}.flatten(1))"


@op(0.3, (3, 4))
def linear_on_last_axis(d):
    d.nnie_lacks("linear.*one vector an image")
    return d.layer("linear", _call("nn.Linear", d.shape[-1], d.pick(4, d.shape[-1])))


@op(1, (3,))
def conv1d(d):
    return d.layer("conv", _call("nn.Conv1d", d.c, 4, d.pick(1, 3), padding=1))


@op(2, ANY)
def shared_module(d):
    return f"{d.earlier_layer()}({d.x})"


@op(3, ANY)
def batch_norm(d):
    tracks = d.pick(*[None] * 15, False)
    d.nnie_lacks("batch_norm.*no running statistics", tracks is False)
    options = {"affine": d.pick(None, None, False), "eps": d.pick(None, None, 0.1), "track_running_stats": tracks}
    return d.layer("norm", _call(f"nn.BatchNorm{2 if len(d.shape) == 3 else 1}d", d.c, **options))


@op(1.5)
def frozen_norm(d):
    return d.layer("norm", _call("FrozenNorm", d.c, functional=d.pick(None, True)))


# Activations.


@op(3, ANY)
def activation(d):
    return d.layer("act", _activation(d))


@op(4, ANY)
def function(d):
    return d.pick(
        *("F.relu({})", "{}.relu()", "F.relu6({})", "{}.clamp(0, 2)", "{}.clamp(min=0)", "F.hardtanh({}, 0.0, 1.5)"),
        *("F.leaky_relu({}, 0.2)", "F.silu({})", "F.hardswish({})", "F.hardsigmoid({})", "{}.sigmoid()", "{}.tanh()"),
    ).format(d.x)


@op(1, ANY)
def prelu(d):
    return d.layer("act", f"nn.PReLU({d.pick(1, d.c)})")


@op(0.7, ANY)
def softmax(d):
    axis = d.pick(1, 1, 1, len(d.shape))
    return f"{d.x}.softmax({axis})"


@op(0.6, ANY)
def foreign_function(d):
    name, source = d.pick(("elu", "F.elu({})"), ("abs", "{}.abs()"), ("clamp", "{}.clamp(-1, 1)"))
    d.nnie_lacks("elu.*no layer for it", name == "elu")
    return source.format(d.x)


@op(1, ANY)
def identity(d):
    source = d.pick("{}.clone()", "{}.contiguous()", "{}.float()", "nn.Identity()", "nn.Dropout(0.2)")
    return d.layer("skip", source) if source.startswith("nn.") else source.format(d.x)


# Pooling, resizing and padding.


def _window(d):
    kernel = d.pair(1, 2, 2, 3, 3, 4)
    padding = tuple(d.between(0, size // 2) for size in kernel)
    stride = d.pick(None, d.pair(1, 2, 3), d.pair(1, 2, 4))
    return {"kernel_size": kernel, "stride": stride, "padding": padding, "ceil_mode": d.pick(None, True)}


@op(2)
def max_pool(d):
    dilation = d.pick(*[None] * 12, 2)
    d.nnie_lacks("max_pool.*no dilation", dilation)
    return _call("F.max_pool2d", d.x, **_window(d), dilation=dilation)


@op(2)
def avg_pool(d):
    return d.layer("pool", _call("nn.AvgPool2d", **_window(d), count_include_pad=d.pick(None, None, False)))


@op(0.4)
def lp_pool(d):
    return _call("F.lp_pool2d", d.x, 2, d.pair(2, 3), stride=d.pick(None, 1, 2), ceil_mode=d.pick(None, True))


@op(1.5)
def adaptive_pool(d):
    kind = d.pick("avg", "avg", "max")
    size = d.pick((1, 1), (d.divisor(d.h), d.divisor(d.w)), d.pair(1, 2, 3, 5))
    is_uneven_maximum = kind == "max" and (d.h % size[0] or d.w % size[1])
    d.nnie_lacks("adaptive_max_pool.*unequal size", is_uneven_maximum)
    d.onnx_lacks("adaptive_max_pool", is_uneven_maximum)
    return _call(f"F.adaptive_{kind}_pool2d", d.x, size)


@op(1.5)
def reduction(d):
    axes = d.pick((2, 3), (2, 3), (-1, -2), 2, 3, -1, 1)
    return _call(f"{d.x}.{d.pick('mean', 'mean', 'amax')}", axes, keepdim=d.pick(None, True, True))


@op(2.5)
def resize(d):
    mode = d.pick("nearest", "nearest", "nearest-exact", "bilinear", "bilinear", "bicubic", "area")
    size = d.pick({"scale_factor": d.pair(1, 2, 2, 3)}, {"scale_factor": d.pair(0.5, 1.5)}, {"size": d.pair(1, 5, 12)})
    corners = d.pick(None, None, True)
    return _call("F.interpolate", d.x, **size, mode=mode, align_corners=corners if mode.startswith("bi") else None)


@op(1.5)
def pad(d):
    sides = tuple(d.between(0, 2) for _ in range(d.pick(4, 4, 2)))
    foreign = d.pick(*[{}] * 10, {"value": 1.0}, {"mode": "replicate"})
    d.nnie_lacks("pad.*cannot pad with", "value" in foreign)
    return _call("F.pad", d.x, sides, **foreign)


# Arithmetic.


@op(4, ANY)
def elementwise(d):
    forms = ("{} + {}", "{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})", "torch.add({}, {}, alpha=-2)")
    return d.pick(*forms).format(d.x, d.other())


@op(2)
def residual(d):
    return f"{d.x} + {d.layer('conv', _convolution(d, d.c))}"


@op(2, ANY)
def with_number(d):
    return d.pick("{} * 0.7", "-1.5 * {}", "{} + 1", "1 - {}", "{} - 0.5", "{} / 3", "-{}").format(d.x)


@op(1.5, ANY)
def with_channels(d):
    shape = (*d.pick((), (1,)), d.c, *[1] * (len(d.shape) - 1))
    constant = d.member("constant", f"nn.Parameter(torch.empty({shape}))")
    return d.pick("{} * {}", "{1} * {0}", "{} + {}", "{} - {}", "{1} - {0}", "{} / {}").format(d.x, constant)


@op(1.5)
def broadcast(d):
    axes = d.pick((2, 3), (2, 3), 2, 3)
    form = d.pick("{0} * {1}", "{1} + {0}", "{0} - {1}", "{0} * {1}.sigmoid()", "{0} * {1}.expand_as({0})")
    return form.format(d.x, f"{d.other()}.mean({axes}, keepdim=True)")


@op(1)
def gate(d):
    channels = d.pick(d.c, d.c, d.c, 1)
    source = f"F.adaptive_avg_pool2d({d.x}, 1)" if channels == d.c else d.x
    return f"{d.x} * {d.member('gate', f'nn.Conv2d({d.c}, {channels}, 1)')}({source}).sigmoid()"


# Joins, copies and views.


@op(3, ANY)
def cat(d):
    axis = d.pick(1, 1, d.between(1, len(d.shape)))

    def fits(shape):
        return len(shape) == len(d.shape) and (shape[: axis - 1], shape[axis:]) == (d.shape[: axis - 1], d.shape[axis:])

    return f"torch.cat([{', '.join([d.x, *(d.other(fits) for _ in range(d.pick(1, 1, 2)))])}], {axis})"


@op(2, ANY)
def split(d):
    axis = d.pick(1, 1, d.between(1, len(d.shape)))
    first = d.between(1, d.shape[axis - 1] - 1)
    sizes = [first, d.shape[axis - 1] - first]
    return d.pick(f"{d.x}.chunk({d.pick(2, 3)}, {axis})", f"{d.x}.split({sizes}, {axis})")


def _part(d):
    ranges = (":", ":", ":", "1:", ":-1", ":2", "::2", "1::2", "1:3", "-2:")
    parts = [d.pick(*ranges if size > 1 else [":"]) for size in d.shape[: d.between(1, len(d.shape))]]
    return f"{d.x}[:, {', '.join(parts)}]"


@op(2)
def slicing(d):
    return _part(d)


@op(1)
def shuffle(d):
    groups = d.divisor(d.c)
    by_hand = f"{d.x}.reshape(-1, {groups}, {d.c // groups}, {d.h}, {d.w}).transpose(1, 2).reshape(-1, *{d.shape})"
    forms = (f"F.channel_shuffle({d.x}, {groups})", f"F.pixel_shuffle({d.x}, 2)", f"F.pixel_unshuffle({d.x}, 2)")
    return d.pick(by_hand, *forms)


@op(2, ANY)
def reshape(d):
    count = d.c * d.h * d.w
    channels = d.pick(d.c, d.divisor(count))
    rows = d.divisor(count // channels)
    shape = f"-1, {channels}, {rows}, {count // channels // rows}"
    forms = (f"reshape({shape})", f"view({shape})", "flatten(1)", "flatten(2)", f"view_as({d.x})")
    return f"{d.x}.{d.pick(*forms)}"


@op(1)
def permute(d):
    form = d.pick("permute(0, 2, 3, 1)", "permute(0, 3, 1, 2)", "flatten(2).transpose(1, 2)", "transpose(2, 3)")
    d.nnie_lacks("transpose.*reorders over", form == "transpose(2, 3)")
    return f"{d.x}.{form}"


@op(2)
def reordering(d):
    forms = ("{}.flip(1)", "{}.flip(3)", "{}.roll(1, 2)", "{}.repeat(1, 2, 1, 1)", "{}.repeat_interleave(2, 3)")
    return d.pick(*forms, "{}[:, [0, 0, -1]]", "F.pad({}, (0, 0, 0, 0, 1, 2))").format(d.x)


@op(1.5)
def across_channels(d):
    forms = ("{0}.sum(1, keepdim=True)", "F.normalize({0}.sigmoid())", "{0}.square()", "torch.minimum({0}, {1})")
    return d.pick(*forms, "torch.stack([{0}, {1}]).sum(0)").format(d.x, d.other())


@op(1.5)
def branches(d):
    terms = [f"nn.Sequential(nn.Conv2d({d.c}, {d.c}, {k}, padding={k // 2}), nn.BatchNorm2d({d.c}))" for k in (3, 1)]
    terms = [*terms[:: d.pick(1, -1)], *[f"nn.BatchNorm2d({d.c})"] * d.pick(0, 1)]
    return " + ".join(d.layer("branch", each) for each in terms)


# Writes.

_IN_PLACE = ("{}.relu_()", "F.relu({}, inplace=True)", "F.silu({}, inplace=True)", "F.relu6({}, inplace=True)")
_IN_PLACE += ("F.leaky_relu_({}, 0.1)", "{}.sigmoid_()", "{}.mul_(-2)", "{}.add_(1)", "{}.clamp_(0, 1)", "{}.neg_()")


@op(3, ANY, statement=True)
def in_place(d):
    return d.pick(*_IN_PLACE).format(d.x)


@op(2, ANY, statement=True)
def accumulate(d):
    return f"{d.x} {d.pick('+=', '+=', '-=', '*=')} {d.other()}"


@op(1.5, statement=True)
def write_through_view(d):
    part = _part(d)
    same_part = d.other() + part.removeprefix(d.x)
    forms = ("{}.zero_()", "{} = 0.5", "{} *= 2", "{}.copy_({}.tanh())", "{} = {}.tanh()", "{} += {}.tanh()")
    d.nnie_lacks("write|written|(setitem|zero|copy): NNIE has no layer")
    return d.pick(d.pick(*_IN_PLACE), d.pick(*forms)).format(part, same_part)
