"""Gates, pads, norms, stand-ins, merged branches and other spellings, against OpenCV and against training."""

import copy
import math
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.errors import BitwrightWarning, ExportError
from bitwright.graph.ops import resample
from bitwright.nnie.lowering import LOWERINGS
from bitwright.nnie.lowering.stand_ins import STAND_INS
from bitwright.runtime.prepared import runtime_of
from tests.models import Net, conv, images, randomize_norms, relative_error
from tests.nnie.agreement import check_export
from tests.nnie.opencv import run_in_opencv
from tests.nnie.test_lowering import CHANNEL, VARIANTS

MATRIX = torch.linspace(-1, 2, 64).reshape(8, 8).sin()
ROWS, PIXELS = torch.eye(12)[::2] * 0.75, torch.outer(torch.linspace(1, 2, 12), torch.linspace(1, 0.5, 10))


def with_parts(function, **parts):
    return partial(Net, function, **parts)


def eca(m, x):
    return x * m.conv(x.mean((2, 3)).view(len(x), 1, -1)).sigmoid().view(len(x), -1, 1, 1).expand_as(x)


def eca_by_transposes(m, x):
    y = m.conv(F.adaptive_avg_pool2d(x, 1).squeeze(-1).transpose(-1, -2))
    return x * y.transpose(-1, -2).unsqueeze(-1).sigmoid()


def spatial_attention(m, x):
    return x * m.conv(torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True)[0]], 1)).sigmoid()


def split_attention(groups, m, x):
    parts = x.reshape(len(x), 2, 4, 12, 10)
    weights = m.conv(parts.sum(1).mean((2, 3), keepdim=True)).view(len(x), groups, 2, -1).transpose(1, 2).softmax(1)
    return (parts * weights.reshape(len(x), 2, 4, 1, 1)).sum(1)


def selective_kernel(m, x):
    paths = torch.stack([x, m.other(x)], 1)
    weights = m.conv(paths.sum(1).mean((2, 3), keepdim=True)).view(len(x), 2, 8, 1, 1).softmax(1)
    return (paths * weights).sum(1)


def same_pool(kernel, stride, sides):
    return lambda x: F.max_pool2d(F.pad(x, sides, value=-math.inf), kernel, stride)


def by_channel(x):
    return torch.cat([x[:, i].unsqueeze(1) * (i + 1) + 0.25 for i in range(3)], 1)


def moved(shape, order, result):
    return lambda x: x.reshape(-1, *shape).permute(order).reshape(-1, *result)


# By the entry of the lowering table that each reaches. Each gets 8 channels of 12 x 10, and a layer follows.
MORE = {
    "mul": {
        "one_channel": with_parts(lambda m, x: x * m.gate(x).sigmoid(), gate=conv(8, 1)),
        "one_channel_first": with_parts(lambda m, x: m.gate(x).sigmoid() * x, gate=conv(8, 1)),
        "one_number": with_parts(lambda m, x: x * m.gate(x.mean((2, 3), keepdim=True)), gate=conv(8, 1, 1)),
        "expanded_constant": lambda x: CHANNEL.expand_as(x) * x,
        "number_with_axes": lambda x: x * torch.full((1, 1, 1, 1), 0.5),
    },
    "add": {"one_channel": with_parts(lambda m, x: x + m.gate(x), gate=conv(8, 1))},
    "mul_by_pixel": {"plain": lambda x: x * PIXELS},
    "div_by_pixel": {"plain": lambda x: x / PIXELS},
    "conv": {
        "eca": with_parts(eca, conv=nn.Conv1d(1, 1, 3, padding=1, bias=False)),
        "eca_by_transposes": with_parts(eca_by_transposes, conv=nn.Conv1d(1, 1, 5, padding="same")),
        "sequence": with_parts(
            lambda m, x: m.conv(x.flatten(2)).unflatten(2, (6, 10)), conv=nn.Conv1d(8, 4, 3, 2, 2, 2)
        ),
    },
    "sum": {
        "split_attention": with_parts(partial(split_attention, 1), conv=conv(4, 8, 1)),
        "pixels": lambda x: x.sum((2, 3), keepdim=True),
        "channels": lambda x: x.sum(1, keepdim=True),
        "four_parts": lambda x: x.unflatten(1, (4, 2)).sum(1),
        "neighbours": lambda x: x.unflatten(1, (4, 2)).sum(2),
    },
    "mean": {
        "flattened": lambda x: x.flatten(2).mean(-1)[..., None, None],
        "one_at_a_time": lambda x: x.mean(3).mean(2).view(-1, 8, 1, 1),
        "everything": lambda x: x.mean((1, 2, 3), keepdim=True),
    },
    "amax": {
        "odd_channels": lambda x: x[:, :7].amax(1, keepdim=True),
        "maxout": lambda x: x.view(-1, 4, 2, 12, 10).amax(2),
    },
    "max_along": {"spatial_attention": with_parts(spatial_attention, conv=conv(2, 1, 7))},
    "stack": {"selective_kernel": with_parts(selective_kernel, other=conv(), conv=conv(8, 16, 1))},
    "stacked_total": {
        "two": lambda x: torch.stack([x, x.tanh()]).sum(0),
        "three": lambda x: torch.stack([x, x.tanh(), x.relu()], -1).mean(-1),
    },
    "softmax": {"pixels": lambda x: x.flatten(2).softmax(-1).view_as(x), "rows": lambda x: x.softmax(2)},
    "rearrange": {
        "grouped_split_attention": with_parts(partial(split_attention, 2), conv=conv(4, 8, 1)),
        "pixel_shuffle": moved((2, 2, 2, 12, 10), (0, 1, 4, 2, 5, 3), (2, 24, 20)),
        "depth_to_space": moved((2, 2, 2, 12, 10), (0, 3, 4, 1, 5, 2), (2, 24, 20)),
        "pixel_unshuffle": moved((8, 6, 2, 5, 2), (0, 1, 3, 5, 2, 4), (32, 6, 5)),
        "space_to_depth": moved((8, 6, 2, 5, 2), (0, 3, 5, 1, 2, 4), (32, 6, 5)),
        "rows_for_channels": lambda x: x.transpose(1, 2),
    },
    "broadcast": {"into_a_cat": lambda x: torch.cat([x, x.mean((2, 3), keepdim=True).expand(-1, -1, 12, 10)], 1)},
    "pad": {
        "reflect": partial(nn.ReflectionPad2d, (3, 1, 2, 0)),
        "replicate": partial(nn.ReplicationPad2d, 2),
        "circular": partial(F.pad, pad=(1, 2, 1, 1), mode="circular"),
        "padding_mode": partial(nn.Conv2d, 8, 8, 3, padding=1, padding_mode="reflect"),
        "channels": partial(F.pad, pad=(0, 0, 0, 0, 2, 3)),
        "channels_and_sides": partial(F.pad, pad=(1, 0, 0, 2, 0, 4)),
        "negative": partial(F.pad, pad=(-1, 2, 0, -3)),
    },
    "cat": {"zeros": lambda x: torch.cat([x, x.new_zeros(len(x), 4, 12, 10)], 1)},
    "max_pool": {
        "same": same_pool(3, 2, (0, 1, 0, 1)),
        "same_stride_1": same_pool(2, 1, (0, 1, 0, 1)),
        "same_wide": same_pool(5, 2, (1, 2, 1, 2)),
    },
    "normalize": {
        "functional": F.normalize,
        "vector": lambda x: F.normalize(x.flatten(1)).view_as(x),
        "by_norm": lambda x: x / x.norm(dim=1, keepdim=True),
        "ssd": lambda x: CHANNEL * torch.div(x, x.pow(2).sum(1, keepdim=True).sqrt() + 1e-10),
        "by_rsqrt": lambda x: torch.rsqrt((x * x).sum(1, True).clamp(min=1e-12)) * x,
        "linalg": lambda x: x / torch.linalg.vector_norm(x, 2, 1, True).clamp_min(1e-12).expand_as(x),
    },
    "local_response_norm": {"plain": partial(nn.LocalResponseNorm, 3, 0.1)},
    "clip": {
        "hardtanh": nn.Hardtanh,
        "floor": lambda x: x.clamp_min(0),
        "ceiling": lambda x: x.clamp(max=1.5),
        "in_place": lambda x: x.clamp_(-0.5, 2),
    },
    "larger": {"tensors": lambda x: torch.max(x, x.tanh())},
    "minimum": {"tensors": lambda x: torch.min(x, x.tanh()), "constant": lambda x: torch.minimum(x, CHANNEL)},
    "maximum": {"constant": lambda x: torch.maximum(x, torch.tensor(0.5))},
    "abs": {"plain": torch.abs},
    "expit": {"plain": torch.special.expit},
    "square": {"plain": torch.square},
    "sqrt": {"plain": lambda x: (x.relu() + 1).sqrt()},
    "pow": {"square": lambda x: x**2, "as_in_an_lrn": lambda x: (x.relu() + 1) ** -0.75},
    "matmul": {"vector": lambda x: (x.mean((2, 3)) @ MATRIX).view(-1, 8, 1, 1)},
    "resample": {"rows": lambda x: resample(x, [ROWS, None])},
    "pick": {
        "swap": lambda x: x[:, [2, 1, 0]],
        "by_channel": by_channel,
        "part": lambda x: x.unflatten(1, (2, 4))[:, 1],
    },
    "slice": {"of_five_axes": lambda x: x.unflatten(1, (2, 4))[:, :, 1:3].flatten(1, 2)},
    "select": {"row": lambda x: x.select(2, 3).unsqueeze(-1)},
    "index_select": {"channels": lambda x: x.index_select(1, torch.tensor([3, 3, 0]))},
    "narrow": {"columns": lambda x: x.narrow(3, 2, 5)},
    "unbind": {"halves": lambda x: torch.mul(*x.unflatten(1, (2, 4)).unbind(1))},
    "flip": {"channels": lambda x: x.flip(1), "mirror": lambda x: torch.flip(x, [3])},
    "roll": {"sides": lambda x: x.roll((1, -2), (2, 3))},
    "repeat": {
        "channels": lambda x: x.repeat(1, 2, 1, 1),
        "gate": lambda x: x * x.mean((2, 3), True).repeat(1, 1, 12, 10),
    },
    "repeat_interleave": {"nearest": lambda x: x.repeat_interleave(2, 2).repeat_interleave(2, 3)},
}
APPROXIMATE = {
    "gelu": nn.GELU(),
    "gelu_tanh": nn.GELU("tanh"),
    "mish": nn.Mish(inplace=True),
    "erf": lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2))),
    "softplus": lambda x: F.softplus(x).tanh() * x,
}
CASES = [pytest.param(op, id=f"{entry}-{name}") for entry, ops in MORE.items() for name, op in ops.items()]


def between_layers(op):
    op = copy.deepcopy(op()) if isinstance(getattr(op, "func", op), type) else op
    model = Net(lambda m, x: m.last(m.op(m.first(x))), first=conv(3), op=op, last=nn.Identity()).eval()
    model.last = conv(model(torch.zeros(1, 3, 12, 10)).shape[1], 12, 1)
    return model


def layer_types(export):
    return re.findall(r'type: "(\w+)"', export.cfg.with_suffix(".prototxt").read_text())


def test_every_entry_has_a_case():
    assert {*VARIANTS, *MORE, *STAND_INS, "rescaled"} == LOWERINGS.keys()  # that one is in test_channel_ranges.py


@pytest.mark.parametrize("op", CASES)
def test_export_and_training_agree(op, tmp_path):
    export = check_export(between_layers(op), (3 * torch.randn(2, 3, 12, 10),), tmp_path)
    assert export.host is None


@pytest.mark.parametrize("op", [*CASES, *(pytest.param(op, id=name) for name, op in APPROXIMATE.items())])
def test_fused_training_follows_the_reference(op, device):
    model, x, found = between_layers(op).to(device), torch.randn(2, 3, 12, 10, device=device), []
    if (
        device != "cpu"
        and getattr(op, "__code__", None)
        and {"CHANNEL", "PIXELS", "MATRIX", "ROWS", "tensor", "full"} & set(op.__code__.co_names)
    ):
        pytest.skip("its constant is on the CPU")
    for fuse in (False, True):
        each = bw.prepare(copy.deepcopy(model), x, fuse=fuse).train()
        bw.calibrate(each, [x])
        bw.freeze(each)
        for _ in range(2):  # the first step is the fused path's warm-up
            each.zero_grad()
            (y := each(x)).square().mean().backward()
        found.append((y, each.first.weight.grad))
        assert not runtime_of(each).plan.floats
    assert relative_error(found[1][0], found[0][0]) < 0.02
    assert found[0][1].any()
    assert relative_error(found[1][1], found[0][1]) < 0.1


def test_the_stand_ins_are_as_near_as_they_say():
    x = torch.linspace(-20, 20, 40001)
    assert (STAND_INS["gelu"](x) - F.gelu(x)).abs().max() < 0.016
    assert (STAND_INS["gelu"](x) - F.gelu(x, approximate="tanh")).abs().max() < 0.016
    assert (STAND_INS["mish"](x) - F.mish(x)).abs().max() < 0.008


@pytest.mark.parametrize("name", APPROXIMATE)
@torch.no_grad()
def test_stand_ins_are_trained_exported_and_reported(name, tmp_path):
    model, x = between_layers(APPROXIMATE[name]), 3 * torch.randn(2, 3, 12, 10)
    exact = model(x)
    bw.calibrate(bw.prepare(model, x, bw.NNIE(16)), [x])
    with pytest.warns(BitwrightWarning, match=r"within 0\.0(16|08) of it\. In float, that moves the outputs by"):
        export = bw.export_nnie(model, x, tmp_path)
    (in_float,) = run_in_opencv(export, x)
    assert export.float_error < 1e-5
    assert relative_error(in_float[:1], exact[:1]) == pytest.approx(export.stand_in_error, rel=0.05)
    assert 1e-4 < export.stand_in_error < 0.02
    with bw.float_mode(model):
        assert torch.equal(model(x), exact)


class Branches(nn.Module):
    """As RepVGG, ACNet and MobileOne have them."""

    def __init__(self, kernels, identity=True, stride=1, groups=1, spelling="+", inputs=8):
        super().__init__()
        layers = (
            nn.Conv2d(inputs, 8, k, stride, (k[0] // 2, k[1] // 2), groups=groups, bias=k == (1, 1)) for k in kernels
        )
        self.paths = nn.ModuleList(nn.Sequential(each, nn.BatchNorm2d(8)) for each in layers)
        self.paths.extend([nn.BatchNorm2d(8)] * identity)
        self.spelling = spelling

    def forward(self, x):
        total, *rest = (path(x) for path in self.paths)
        if self.spelling == "sum":
            return sum([total, *rest]).relu()
        for y in rest:
            total = total + y if self.spelling == "+" else total.add_(y)
        return total.relu()


BRANCHES = {
    "repvgg": partial(Branches, [(3, 3), (1, 1)]),
    "main_last": partial(Branches, [(1, 1), (3, 3)], spelling="in place"),
    "strided": partial(Branches, [(3, 3), (1, 1)], False, 2),
    "acnet": partial(Branches, [(1, 3), (3, 3), (3, 1)], False, spelling="sum"),
    "mobileone": partial(Branches, [(1, 1), (3, 3), (3, 3)], groups=8, spelling="sum"),
    "grouped": partial(Branches, [(3, 3)], groups=2),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_branches_merge_into_one_layer(name, tmp_path, device):
    model, x = randomize_norms(nn.Sequential(conv(3), BRANCHES[name](), conv())), images()
    export = check_export(copy.deepcopy(model), (x,), tmp_path)
    assert len(layer_types(export)) == 4
    model, x = model.to(device), x.to(device)
    exact = copy.deepcopy(model).eval()
    exact(x).square().mean().backward()
    bw.calibrate(bw.prepare(model, x).train(), [x])
    for _ in range(2):
        model.zero_grad()
        model(x).square().mean().backward()
    for (key, ours), theirs in zip(model.named_parameters(), exact.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.2, key


def test_merged_branches_take_in_the_preprocessing_and_fine_tune(tmp_path):
    model = randomize_norms(nn.Sequential(Branches([(3, 3), (1, 1)], False, inputs=3), Branches([(3, 3)]), conv()))
    preprocess = bw.nnie.Preprocess((0.4, 0.5, 0.6), (0.2, 0.25, 0.3))
    x = preprocess(torch.randint(256, (32, 3, 16, 16)))
    tuned = bw.finetune(bw.prepare(model, x, preprocess=preprocess), x.split(8), steps=3, progress=False)
    assert tuned.error < 0.9 * tuned.calibrated_error
    export = bw.export_nnie(model, x, tmp_path)
    assert (layer_types(export).count("Convolution"), export.float_error < 1e-5) == (3, True)


def test_live_batchnorm_runs_every_branch():
    model, x = randomize_norms(nn.Sequential(conv(3), BRANCHES["repvgg"](), conv())), images(8)
    exact, unfused = copy.deepcopy(model), bw.prepare(copy.deepcopy(model), x, batchnorm="live", fuse=False)
    bw.prepare(model, x, batchnorm="live")
    for _ in range(2):  # the first step only finds the ranges
        y = model(x)
        assert relative_error(y, exact(x)) < 0.1
        torch.testing.assert_close(y, unfused(x))


def test_a_bare_residual_and_unlike_windows_stay_apart(tmp_path):
    parts = {"first": conv(3), "a": conv(), "b": conv(8, 8, 3, dilation=2, padding=2), "c": conv()}
    model = Net(lambda m, x: m.c(y := m.a(x := m.first(x)) + m.b(x)) + y, **parts)
    assert layer_types(check_export(model, (images(),), tmp_path)).count("Eltwise") == 2


def normalized(m, x):
    return m.layers((x.flip(1) / 255 - m.mean) / m.std)


@torch.no_grad()
def test_a_model_that_normalizes_its_own_input(tmp_path):
    model = Net(normalized, layers=nn.Sequential(conv(3), nn.ReLU(), conv()))
    model.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(1, 3, 1, 1))
    model.register_buffer("std", torch.tensor([0.2, 0.25, 0.3]).view(1, 3, 1, 1))
    pixels = torch.randint(256, (20, 3, 16, 16)).float()
    exact = model(pixels)
    bw.calibrate(bw.prepare(model, pixels, preprocess=bw.nnie.Preprocess(scale=1)), [pixels])
    simulator = bw.nnie.Simulator(bw.export_nnie(model, pixels, tmp_path, calibration=pixels).cfg)
    (in_float,), (rounded,) = (simulator.run(simulator.from_pixels(pixels), quantized=each).values() for each in (0, 1))
    assert relative_error(in_float, exact) < 1e-5
    assert relative_error(rounded, model(pixels)) < 0.3 * relative_error(rounded, exact) < 0.02


@pytest.mark.parametrize(
    "op", [F.normalize, F.gelu, lambda x: x.sum(1), lambda x: x.unflatten(1, (2, 4)).permute(0, 1, 3, 4, 2)]
)
def test_after_the_last_layer_they_stay_on_the_host(op, tmp_path):
    """Version 0.1 ended the network there, and boards' programs expect those outputs."""
    pytest.importorskip("onnxscript")
    with pytest.warns(BitwrightWarning, match="ends after last: conv.*model.host.onnx"):
        export = bw.export_nnie(Net(lambda m, x: op(m.last(x)), last=conv(3)), images(), tmp_path)
    assert (list(export.outputs), export.host_error < 1e-6) == (["last"], True)


def test_what_cannot_be_exported_trains_as_it_did():
    model = nn.Sequential(conv(3), nn.GELU(), conv(), nn.GroupNorm(2, 8), conv(), nn.GELU(), conv())
    floats = dict(runtime_of(bw.prepare(model, images())).plan.floats)
    assert floats.keys() == {"3: group_norm", "5: gelu"}


class Attention(nn.Module):
    def forward(self, x):
        rows = x.flatten(2)
        return (rows @ (rows.transpose(1, 2) @ rows).softmax(-1)).view_as(x)


@pytest.mark.parametrize(("middle", "cause"), [(Attention(), "attention"), (nn.InstanceNorm2d(8), "a norm")])
def test_the_error_says_where_to_end_and_that_works(middle, cause, tmp_path):
    pytest.importorskip("onnxscript")
    model = nn.Sequential(conv(3), nn.ReLU(), conv(), nn.SiLU(), middle, conv())
    with pytest.raises(ExportError, match=rf"(?s)it is {cause}.*--output 3 .*2 of the 3 layers.*--target int8"):
        bw.export_nnie(model, images(), tmp_path)
    assert bw.export_nnie(model, images(), tmp_path, outputs="3").host_error < 1e-5


def test_branches_at_the_end(tmp_path):
    """They stay apart, and the output keeps its name, unless the network is only cut there."""
    model = Net(lambda m, x: m.a(y := m.first(x)) + m.b(y), first=conv(3), a=conv(), b=conv(8, 8, 1))
    assert list(check_export(model, (images(),), tmp_path).outputs) == ["add"]
    model = bw.prepare(randomize_norms(nn.Sequential(conv(3), BRANCHES["repvgg"](), conv())).eval(), x := images())
    assert layer_types(bw.export_nnie(model, x, tmp_path / "cut", outputs="1")) == ["Convolution"] * 2 + ["ReLU"]


@pytest.mark.parametrize(
    ("function", "constant"),
    [
        (lambda x, p: x * p, PIXELS),
        (lambda x, p: x * p.sigmoid(), torch.zeros(12, 10)),
        (lambda x, p: x * (PIXELS + 1) + p, torch.zeros(())),
        (lambda x, p: (x.relu() + 1) ** p, torch.tensor([0.75])),
    ],
    ids=["map", "computed map", "fixed map of full rank", "exponent"],
)
def test_a_constant_that_layers_cannot_follow_stays_float_and_learns(function, constant):
    parts = {"first": conv(3), "last": conv(), "p": nn.Parameter(constant.clone())}
    model, x = Net(lambda m, x: m.last(function(m.first(x), m.p)), **parts), torch.randn(2, 3, 12, 10)
    bw.calibrate(bw.prepare(model, x), [x])
    model.p.data += torch.rand_like(constant) / 10
    model(x).square().sum().backward()
    assert model.p.grad.any()
    assert "constant" in str(bw.report(model).floats)


def test_ahead_of_the_first_layer_they_stay_on_the_host_unless_the_chip_preprocesses(tmp_path):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")), torch.rand(1, 3, 8, 8)
    with pytest.warns(bw.BitwrightWarning, match="The host must run what comes before"):
        export = bw.export_nnie(model, x, tmp_path / "tensor")
    assert (export.inputs, list(export.outputs)) == ({"data": (1, 3, 10, 10)}, ["0"])
    assert bw.export_nnie(model, x, tmp_path, preprocess=bw.nnie.Preprocess()).inputs == {"data": (1, 3, 8, 8)}


def test_an_output_too_small_for_the_chips_steps_is_reported(tmp_path):
    model = nn.Sequential(conv(3), nn.ReLU(), conv(bias=False)).eval()
    model[2].weight.data *= 1e-3
    with pytest.warns(BitwrightWarning, match="output '2' stay under 0.01"):
        bw.export_nnie(model, images(1), tmp_path, calibration=[images(20)])
