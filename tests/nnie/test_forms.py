"""Exports use forms that are known and cheap, keep the mapper's limits, and say what they cost."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import models

import bitwright as bw
from benchmarks import latency, rewrites
from bitwright.nnie.caffe import read_prototxt
from tests.models import Net, conv, images
from tests.nnie.agreement import check_export

X = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))


def layers_of(export):
    return read_prototxt(export.cfg.with_suffix(".prototxt")).layers


def exported(op, folder, channels=64, side=16):
    model = Net(
        lambda m, x: m.op(m.a(x)), a=conv(3, channels), op=op if isinstance(op, nn.Module) else Net(lambda m, x: op(x))
    )
    return check_export(model, (images(2, side),), folder, ends=lambda m, x: [m(x)], outputs=["op"])


@pytest.mark.parametrize("name", ["efficientnet_b0", "regnet_y_400mf", "mobilenet_v3_small"])
def test_gates_take_no_layer_for_each_channel(name, tmp_path):
    export = bw.export_nnie(models.get_model(name).eval(), X, tmp_path)
    assert export.cost.hardware_layers < 900
    assert not {"Power", "Deconvolution"} & {layer.type for layer in layers_of(export)}


def test_relu6_has_only_the_best_grades_even_where_its_input_is_tiny(tmp_path):
    export = bw.export_nnie(models.mobilenet_v2().eval(), X, tmp_path)
    assert [form.name for form in export.forms if form.grade not in "AB"] == ["Average pooling 7x7 or 14x14"]
    assert export.float_error < 1e-4


@pytest.mark.parametrize("name", rewrites.CASES)
def test_no_form_has_more_error_than_the_other(name):
    deviation, op, _, other = rewrites.CASES[name]
    ours, theirs, _ = rewrites.errors(deviation, op, other)
    assert 0.005 < ours <= theirs


@pytest.mark.parametrize(
    ("op", "types"),
    [
        (nn.Upsample(scale_factor=2), "Upsample"),
        (nn.Upsample(scale_factor=4), "Upsample Upsample"),
        (
            nn.Upsample(scale_factor=2, mode="bilinear"),
            "Slice Concat Slice Concat Upsample DepthwiseConv DepthwiseConv",
        ),
        (nn.PixelShuffle(2), "Deconvolution"),
        (nn.PixelShuffle(4), "Deconvolution Deconvolution"),
        (nn.PixelUnshuffle(2), "Convolution"),
        (lambda x: x[:, :32] * x[:, 32:], "Slice Eltwise"),
        (lambda x: torch.cat([x[:, 40:], x[:, :8], x[:, 8:40]], 1), "Slice Concat"),
        (lambda x: x[:, :32] * x[:, 32:] + x[:, :32], "Slice Eltwise Convolution Eltwise"),
        (lambda x: x[:, :32], "Convolution"),  # a Slice would make the rest an output
        (nn.ChannelShuffle(2), "Convolution"),  # which costs less than 64 copies
        (lambda x: x[..., 1::2, ::2], "DepthwiseConv"),
        (lambda x: 1 - x, "BatchNorm Scale"),
    ],
)
def test_the_layers_of_an_op(op, types, tmp_path):
    export = exported(op, tmp_path)
    assert " ".join(layer.type for layer in layers_of(export)[1:]) == types
    assert len(export.outputs) == 1


def test_whole_blocks_of_channels_move_by_slice_and_concat(tmp_path):
    export = exported(lambda x: x.view(-1, 2, 2, 64, 16, 16).transpose(1, 2).reshape(-1, 256, 16, 16), tmp_path, 256)
    assert [layer.type for layer in layers_of(export)[1:]] == ["Slice", "Concat"]


@pytest.mark.parametrize("seed", range(12))
def test_any_gate_or_whole_factor_is_spread_exactly(seed, tmp_path):
    rng = torch.Generator().manual_seed(seed)
    height, width, rows, columns = (int(torch.randint(1, top, (), generator=rng)) for top in (24, 24, 7, 7))
    axes, mode = [(2,), (3,), (2, 3)][seed % 3], ["nearest", "bilinear"][seed % 2]

    def forward(m, x):
        x = m.a(x)
        return m.b(F.interpolate(x * x.amax(axes, keepdim=True), scale_factor=(rows, columns), mode=mode))

    check_export(Net(forward, a=conv(3, 40), b=conv(40)), (torch.randn(2, 3, height, width),), tmp_path)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        *((nn.LPPool2d(p, 2), "Power with the exponent") for p in (3, 4, 1.5)),
        (nn.Conv2d(8, 8, 1, stride=300), r"stride of \(300, 300\)"),
        (nn.Conv2d(8, 8, 2, dilation=300, padding=150), r"dilation of \(300, 300\)"),
        (nn.MaxPool2d(3, 300, 1), r"stride of \(300, 300\)"),
    ],
)
def test_limits(op, message, tmp_path):
    with pytest.raises(bw.BitwrightError, match=message):
        bw.export_nnie(nn.Sequential(conv(3), nn.Sigmoid(), op, conv()), images(), tmp_path)


def test_no_name_moves_a_layer_to_the_host(tmp_path):
    export = bw.export_nnie(Net(lambda m, x: m.proj_cpu(x), proj_cpu=conv(3)), images(), tmp_path)
    assert [layer.name for layer in layers_of(export)] == ["projcpu"]


@pytest.mark.parametrize(
    ("last", "name", "is_inner_product"),
    [(nn.ReLU(), "1", True), (nn.Softmax(1), "2", True), (nn.Sigmoid(), "1", False), (nn.Hardswish(), "2_6", False)],
)
def test_only_known_layers_follow_an_inner_product_and_the_output_keeps_its_name(
    last, name, is_inner_product, tmp_path
):
    export = check_export(nn.Sequential(nn.Flatten(), nn.Linear(768, 10), last), (images(),), tmp_path)
    assert export.outputs == {name: (1, 10)}
    assert (layers_of(export)[0].type == "InnerProduct") == is_inner_product


@pytest.mark.parametrize(
    ("head", "names"),
    [
        (lambda y: (y, y.softmax(1), y.sigmoid()), ["fc_report", "softmax", "sigmoid"]),
        (lambda y: ((z := y.sigmoid()).view(-1, 8, 1, 1), z), ["output", "fc_report"]),
        (lambda y: F.hardswish(y).softmax(1), ["softmax"]),
    ],
)
def test_outputs_after_a_last_linear_have_their_released_names(head, names, tmp_path):
    model = Net(lambda m, x: head(m.fc(x.flatten(1))), fc=nn.Linear(768, 8))
    assert list(check_export(model, (images(),), tmp_path).outputs) == names


def test_a_classifier_is_inner_products_unless_its_hidden_vector_is_an_output_too(tmp_path):
    def forward(m, x):
        return m.b(hidden := m.a(x.flatten(1)).relu()), hidden

    parts = {"a": nn.Linear(768, 32), "b": nn.Linear(32, 5)}
    export = check_export(Net(lambda m, x: forward(m, x)[0], **copy.deepcopy(parts)), (images(),), tmp_path)
    assert [layer.type for layer in layers_of(export)] == ["InnerProduct", "ReLU", "InnerProduct"]
    assert list(check_export(Net(forward, **parts), (images(),), tmp_path).outputs) == ["b", "output"]


def test_a_ceiling_that_the_chip_cannot_reach_is_left_out(tmp_path):
    assert [layer.type for layer in layers_of(exported(lambda x: x.clamp(0, 1e9), tmp_path))] == ["Convolution", "ReLU"]


def test_the_cost_of_a_small_network(tmp_path):
    model = nn.Sequential(conv(3, 6), nn.ReLU(), conv(6, 6, groups=2), nn.MaxPool2d(4, 2, 1))
    export = bw.export_nnie(model, images(1, 10), tmp_path)
    first, second = export.cost.layers[1:3]
    assert (first.type, first.macs, first.values_moved) == ("Convolution + ReLU", 27 * 8 * 10 * 16, 900)
    assert (second.hardware_layers, second.macs, second.weight_bytes) == (2, 27 * 2 * 4 * 10 * 16, 6 * (27 + 4))
    assert (export.cost.hardware_layers, "rough estimate" in str(export.cost)) == (6, True)
    doubtful = {form.name: form.layers for form in export.forms if form.has_little_evidence}
    assert doubtful == {"Convolution with several channels a group": ["2"], "Max pooling of another size": ["3"]}


def test_a_network_that_is_deeper_than_any_known_is_warned_of(tmp_path):
    with pytest.warns(bw.BitwrightWarning, match="1,503 hardware layers.* the 1500 of 1: conv"):
        bw.export_nnie(nn.Sequential(conv(3, 1500, 1), conv(1500, 3000, 1, groups=1500)), images(1, 2), tmp_path)


QUICK = ("RegNetX 0.2G", "GoogLeNet", "ResNet-18, 1/4 wide")


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.thorough] * (x not in QUICK)) for x in latency.NETWORKS]
)
def test_the_estimate_is_near_the_published_latency(name):
    build, published = latency.NETWORKS[name]
    assert latency.exported_cost(build()).latency_ms == pytest.approx(published, rel=0.2)


@pytest.mark.parametrize("bits", [8, 16])
def test_the_estimate_for_mnet(bits, outside_data):
    assert latency.mnet_cost(outside_data("wk").parent, bits).latency_ms == pytest.approx(latency.MNET[bits], rel=0.2)
