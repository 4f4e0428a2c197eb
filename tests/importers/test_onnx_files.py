"""ONNX files as exporters write them, against onnxruntime."""

import copy
import io
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.errors import ArgumentError, BitwrightWarning
from bitwright.importers.operators import OPERATORS
from bitwright.io.sources import open_source
from tests.importers.files import in_onnxruntime, on_chip_and_host, photos, written
from tests.models import Net, conv, images, randomize_norms, relative_error, unit

pytest.importorskip("onnxruntime")
onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


def forward(m, x):
    a, b = F.max_pool2d(m.stem(x), 2).chunk(2, 1)
    x = torch.cat([F.hardswish(m.left(a)), F.relu6(m.right(F.pad(b, (1, 1, 1, 1))))], 1)
    x = x.view(-1, 2, 4, 8, 8).transpose(1, 2).reshape(-1, 8, 8, 8)
    x = x * F.hardsigmoid(m.gate(F.adaptive_avg_pool2d(x, 1)))
    x = m.last(F.avg_pool2d(F.interpolate(x, scale_factor=2), 2) + x)
    return m.fc(F.adaptive_avg_pool2d(x, 1).flatten(1))


@pytest.mark.parametrize(
    "options",
    [{}, {"dynamic_shapes": {"inputs": ({0: "batch"},)}}, {"dynamo": False}, {"dynamo": False, "opset_version": 13}],
    ids=["default", "dynamic", "older", "opset 13"],
)
def test_it_loads_and_exports(tmp_path, options):
    parts = {"stem": unit(3), "left": conv(4, 4), "right": conv(4, 4, padding=0), "gate": conv(8, 8, 1), "last": conv()}
    original, x = randomize_norms(Net(forward, **parts, fc=nn.Linear(8, 3))).eval(), images(3)
    original.right.bias.data.copy_(original.left.bias)  # which is then stored once
    torch.onnx.export(original, (x[: 2 if "dynamic_shapes" in options else 1],), tmp_path / "float.onnx", **options)
    source = open_source(tmp_path / "float.onnx", None, None, None)
    assert (source.size, source.any_batch) == ((16, 16), True)
    torch.testing.assert_close(source.model(x), original(x))
    assert bw.export_nnie(source.model, x[:1], tmp_path / "out").float_error < 1e-5


@pytest.mark.parametrize("layer", [nn.GELU(), nn.Mish(), nn.AdaptiveMaxPool2d(1), nn.AvgPool2d(2)])
def test_newer_opsets(tmp_path, layer):
    original, x = nn.Sequential(conv(3), layer).eval(), images(1)
    torch.onnx.export(original, (x,), path := tmp_path / "float.onnx", dynamo=False, opset_version=20)
    torch.testing.assert_close(bw.load(str(path))(x), original(x))


def test_shared_weights_and_one_output_of_a_split(tmp_path):
    text = """
    <ir_version: 8, opset_import: ["": 13]>
    net (float[1, 3, 4, 4] x) => (float[1, 1, 4, 4] y) <float[1, 1, 1, 1] w = {2}> {
        shared = Identity(w)
        a, b, c = Split<axis = 1>(x)
        doubled = Conv(b, w)
        d = Conv(doubled, shared)
        joined = Concat<axis = 1>(a, d)
        first, second = Split<axis = 1>(joined)
        y = Identity(second)
    }
    """
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "float.onnx")
    x = torch.rand(1, 3, 4, 4)
    torch.testing.assert_close(bw.load(str(path))(x), 4 * x[:, 1:2])


def assert_read_right(path, *inputs):
    model, expected = bw.load(path), in_onnxruntime(path, *inputs)
    got = model(*inputs)
    torch.testing.assert_close(list(got) if isinstance(got, tuple) else [got], expected, rtol=1e-4, atol=1e-4)
    return model


@pytest.mark.parametrize("opset", [7, 8, 9, 10, 11, 12, 17, 20])
def test_each_opset_at_sizes_that_the_file_leaves_free(opset, tmp_path):
    def function(m, x):
        y = F.interpolate(m.stem(F.pad(x, (0, 1, 1, 0))).clamp(0, 4), scale_factor=2)[:, 1:5]
        return y.softmax(1), y.mean((2, 3)).unsqueeze(1), y.permute(0, 2, 3, 1).reshape(y.shape[0], -1, 2)

    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "n", 2: "h", 3: "w"}}} if opset > 8 else {}
    original = Net(function if opset > 8 else lambda m, x: F.avg_pool2d(m.stem(x), 2), stem=unit(3)).eval()
    torch.onnx.export(original, (images(1),), path := tmp_path / "m.onnx", dynamo=False, opset_version=opset, **options)
    assert_read_right(path, torch.randn(3, 3, 10, 14) if options else images(1))


def test_resizes_agree_with_onnxruntime_at_random(tmp_path):
    draw = random.Random(0)
    for _ in range(150):
        mode = draw.choice(["nearest", "linear", "cubic"])
        ways = ["half_pixel", "pytorch_half_pixel", "asymmetric", "half_pixel_symmetric", "align_corners"]
        attributes = f'mode = "{mode}", coordinate_transformation_mode = "{(way := draw.choice(ways))}"'
        attributes += f', nearest_mode = "{draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])}"'
        scales = [draw.choice([0.5, 0.6, 1.0, 1.5, 2.0, 3.0]) for _ in "hw"]
        sizes = [draw.randint(2, 20) for _ in "hw"]
        operands = ",, sizes" if way == "align_corners" or draw.random() < 0.5 else ", scales"
        constants = (
            f"float[4] scales = {{1, 1, {scales[0]}, {scales[1]}}}, int64[4] sizes = {{1, 2, {sizes[0]}, {sizes[1]}}}"
        )
        body = f"y = Resize<{attributes}>(x, {operands.replace(',', chr(34) * 2 + ',')})"
        assert_read_right(written(tmp_path, "float[1, 2, 7, 9] x", "y", body, 19, constants), torch.randn(1, 2, 7, 9))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
def test_older_resizes(op, opset, mode, tmp_path):
    body = f'y = {op}<mode = "{mode}">(x, scales)'
    path = written(tmp_path, "float[1, 2, 5, 4] x", "y", body, opset, "float[4] scales = {1, 1, 2, 2.5}")
    assert_read_right(path, torch.randn(1, 2, 5, 4))


@pytest.mark.thorough
def test_windows_agree_with_onnxruntime_at_random(tmp_path):
    draw = random.Random(0)
    for _ in range(200):
        op = draw.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
        kernel = [draw.randint(2, 4) for _ in "hw"]
        attributes = f"kernel_shape = {kernel}, strides = {[draw.randint(1, 2) for _ in 'hw']}"
        if draw.random() < 0.5:
            attributes += f', auto_pad = "{draw.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}"'
        else:
            attributes += f", pads = {[draw.randrange(k) for k in kernel * 2]}"
            attributes += f", ceil_mode = {draw.randint(0, 1)}" * (op == "MaxPool")
        attributes += f", count_include_pad = {draw.randint(0, 1)}" * (op == "AveragePool")
        body = f"y = {op}<{attributes}>(x{', w' * ('Conv' in op)})"
        path = written(tmp_path, "float[1, 2, h, w_] x", "y", body, 19, w=(2, 2, *kernel))
        assert_read_right(path, torch.randn(1, 2, draw.randint(7, 10), draw.randint(7, 10)))


FROM_TENSORFLOW = """
    centred = Sub(image, mean)
    padded = Pad(centred, sides)
    planar = Transpose<perm = [0, 3, 1, 2]>(padded)
    first = Conv<strides = [2, 2]>(planar, w)
    last = Transpose<perm = [0, 2, 3, 1]>(first)
    biased = Add(last, b)
    pooled = ReduceMean<axes = [1, 2]>(biased)
    gate = Sigmoid(pooled)
    gated = Mul(biased, gate)
    again = Transpose<perm = [0, 3, 1, 2]>(gated)
    second = Conv<auto_pad = "SAME_UPPER", strides = [2, 2]>(again, v)
    vector = ReduceMean<axes = [2, 3], keepdims = 0>(second)
    product = MatMul(vector, m)
    logits = Add(product, c)
"""


def from_tensorflow(folder):
    weights = {"mean": (3,), "w": (8, 3, 3, 3), "b": (8,), "v": (8, 8, 3, 3), "m": (8, 5), "c": (5,)}
    sides = "int64[8] sides = {0, 0, 0, 0, 0, 1, 1, 0}"
    return written(folder, "float[1, 16, 16, 3] image", "logits, vector", FROM_TENSORFLOW, 13, sides, **weights)


def test_a_channels_last_file_for_both_targets(tmp_path):
    path, x = from_tensorflow(tmp_path), torch.rand(1, 16, 16, 3)
    model = assert_read_right(path, x)
    torch.testing.assert_close(model(x.permute(0, 3, 1, 2)), model(image=x))
    options = {"images": photos(tmp_path / "photos"), "steps": 2, "progress": False}
    export = bw.convert(path, out=tmp_path / "nnie", **options).export
    assert "Permute" not in export.cfg.with_suffix(".prototxt").read_text()
    assert [each["source_name"] for each in json.loads(export.manifest.read_text())["outputs"]] == ["logits", "vector"]
    export = bw.convert(path, out=tmp_path / "int8", target="int8", **options).export
    assert (export.integer_layers, export.dynamic_batch) == (3, True)
    assert relative_error(in_onnxruntime(export.path, x)[0], model(x)[0]) < 0.1


NAMED = """
    stem = Conv(pixels, w)
    active = Relu(stem)
    "head/raw" = Conv(active, v)
    sizes = Exp("head/raw")
    scores = Conv(active, v)
"""


def named(folder):
    path = written(folder, "float[1, 3, 16, 16] pixels", "sizes, scores", NAMED, 13, w=(8, 3, 3, 3), v=(4, 8, 1, 1))
    onnx.helper.set_model_props(file := onnx.load(path), {"names": "{0: 'cat'}"})
    onnx.save(file, path)
    return path


@pytest.mark.parametrize("keep_names", [False, True])
def test_names_order_and_metadata(keep_names, tmp_path):
    path, options = named(tmp_path), {"steps": 0, "progress": False, "keep_names": keep_names}
    with pytest.warns(BitwrightWarning, match="model.host.onnx computes"):
        export = bw.convert(path, folder := photos(tmp_path / "photos"), tmp_path / "nnie", **options).export
    expected = ["pixels", "scores", "head_raw"] if keep_names else ["data", "Conv_2", "Conv_1"]
    manifest = json.loads(export.manifest.read_text())
    assert [*export.inputs, *export.outputs] == expected
    assert [each["source_name"] for each in manifest["inputs"] + manifest["outputs"]] == [
        "pixels",
        "head/raw",
        "scores",
    ]
    assert manifest["host"]["outputs"] == ["sizes", "scores"]
    pixels = torch.randint(256, (1, 3, 16, 16))
    torch.testing.assert_close(
        on_chip_and_host(export, pixels), in_onnxruntime(path, pixels / 255), rtol=1e-4, atol=1e-5
    )
    file = onnx.load(bw.convert(path, folder, tmp_path / "int8", target="int8", **options).export.path)
    names = [each.name for each in (*file.graph.input, *file.graph.output)]
    assert names == (["pixels", "sizes", "scores"] if keep_names else ["input", "output0", "output1"])
    assert [(each.key, each.value) for each in file.metadata_props] == [("names", "{0: 'cat'}")]


def test_output_takes_a_tensors_name(tmp_path, target):
    options = {"target": target, "steps": 0, "progress": False, "keep_names": True}
    arguments = named(tmp_path), photos(tmp_path / "photos"), tmp_path / "out"
    export = bw.convert(*arguments, output="active", **options).export
    is_nnie = target == bw.NNIE()
    assert (list(export.outputs) if is_nnie else [each.name for each in onnx.load(export.path).graph.output]) == [
        "active"
    ]
    with pytest.raises(ArgumentError, match="Did you mean 'active'"):
        bw.convert(*arguments, output="activ", **options)


def test_a_wrong_operator_is_found_and_named(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Exp", replace(OPERATORS["Exp"], function=lambda x: x.exp() * 1.01))
    with pytest.raises(ArgumentError, match=r"not read right: the node 'sizes' \(Exp\) is off by .* in onnxruntime"):
        bw.convert(named(tmp_path), photos(tmp_path / "photos"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("layer", "op"),
    [
        (nn.SiLU(), "SiLU"),
        (nn.Hardswish(), "Hardswish"),
        (nn.GELU(), "Gelu"),
        (nn.GELU("tanh"), "Gelu"),
        (nn.Mish(), "Mish"),
    ],
)
def test_spelled_out_activations_become_one(layer, op, tmp_path):
    original = nn.Sequential(conv(3), layer, conv()).eval()
    torch.onnx.export(original, (images(1),), path := tmp_path / "m.onnx", dynamo=False, opset_version=11)
    _, middle, _ = assert_read_right(path, images(1)).children()
    assert op in repr(middle)


def test_an_if_follows_the_shape(tmp_path):
    original = Net(lambda m, x: m.conv(x).squeeze(2), conv=conv(3, padding=0)).eval()
    options = {"input_names": ["x"], "dynamic_axes": {"x": {2: "h"}}, "dynamo": False, "opset_version": 13}
    torch.onnx.export(original, (torch.rand(1, 3, 3, 8),), path := tmp_path / "m.onnx", **options)
    assert "If" in {node.op_type for node in onnx.load(path).graph.node}
    for height in (3, 5):
        assert_read_right(path, torch.rand(1, 3, height, 8))


WITH_NMS = """
    raw = Conv<strides = [4, 4]>(x, w)
    rows = Reshape(raw, shape)
    corners, logits = Split<axis = 1>(rows, sizes)
    boxes = Transpose<perm = [0, 2, 1]>(corners)
    scores = Sigmoid(logits)
    kept = NonMaxSuppression(boxes, scores, most, overlap)
    picked = Gather<axis = 1>(kept, last)
    y = Gather<axis = 1>(boxes, picked)
"""


def test_post_processing_that_torch_lacks_goes_into_both_exports(tmp_path):
    constants = "int64[3] shape = {1, 5, 16}, int64[2] sizes = {4, 1}"
    constants += ", int64 most = {3}, float overlap = {0.5}, int64 last = {2}"
    path = written(tmp_path, "float[1, 3, 16, 16] x", "y", WITH_NMS, 13, constants, w=(5, 3, 4, 4))
    pixels, options = torch.randint(256, (1, 3, 16, 16)), {"images": photos(tmp_path / "photos"), "steps": 1}
    assert_read_right(path, pixels / 255)
    with pytest.warns(BitwrightWarning, match="model.host.onnx computes"):
        export = bw.convert(path, out=tmp_path / "nnie", **options | {"steps": 0}).export
    torch.testing.assert_close(on_chip_and_host(export, pixels), in_onnxruntime(path, pixels / 255))
    export = bw.convert(path, out=tmp_path / "int8", target="int8", **options).export
    assert in_onnxruntime(export.path, pixels / 255)[0].shape == (1, 3, 4)


def test_half_precision_and_external_data(tmp_path):
    original = nn.Sequential(conv(3, 64), nn.ReLU(), conv(64)).eval()
    torch.onnx.export(copy.deepcopy(original).half(), (images(1).half(),), file := io.BytesIO(), dynamo=False)
    onnx.save(
        onnx.load_from_string(file.getvalue()), path := tmp_path / "m.onnx", save_as_external_data=True, location="w"
    )
    assert relative_error(bw.load(path)(x := images()), original(x)) < 5e-3
    (tmp_path / "w").unlink()
    with pytest.raises(ArgumentError, match="data file beside it"):
        bw.load(path)


def test_a_loaded_model_trains_copies_and_pickles(tmp_path, target, device):
    model, x = bw.load(from_tensorflow(tmp_path)).to(device), torch.rand(4, 3, 16, 16, device=device)
    bw.prepare(model, x).train()
    for _ in range(2):
        model(x)[0].square().mean().backward()
    assert all(each.grad.any() for each in model.parameters())
    torch.save(model.eval(), tmp_path / "model.pt")
    for twin in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        torch.testing.assert_close(twin(x), model(x))


def test_a_prepared_model_with_a_channel_shuffle_pickles(tmp_path):
    body = """
        w = Constant<value = float[4, 4, 1, 1] {1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5, 6, 7}>()
        apart = Constant<value = int64[5] {1, 2, 2, 4, 4}>()
        whole = Constant<value = int64[4] {1, 4, 4, 4}>()
        a = Conv(x, w)  b = Reshape(a, apart)  c = Transpose<perm = [0, 2, 1, 3, 4]>(b)  d = Reshape(c, whole)
        y = Conv(d, w)"""
    model, x = bw.load(written(tmp_path, "float[1, 4, 4, 4] x", "y", body, 13)), torch.rand(1, 4, 4, 4)
    bw.calibrate(bw.prepare(model, x), [x])
    torch.save(model, tmp_path / "model.pt")
    assert torch.equal(torch.load(tmp_path / "model.pt", weights_only=False)(x), model(x))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Det(x)", r"cannot be read: 'y' \(Det\)"),
        ("y = mine.Thing(x)", r"cannot be read: 'y' \(Thing\)"),
        ("y = Relu<slope = 2>(x)", r"node 'y' \(Relu\) cannot be read.*slope"),
        ("y = Add(x, nothing)", "not a valid ONNX model"),
    ],
)
def test_what_cannot_be_read_is_named(body, cause, tmp_path):
    with pytest.raises(ArgumentError, match=cause):
        bw.load(written(tmp_path, "float[1, 3, 4, 4] x", "y", body, 13))


def test_damaged_files_are_refused_or_read_right(tmp_path):
    data, draw, refused = from_tensorflow(tmp_path).read_bytes(), np.random.default_rng(0), 0
    for _ in range(150):
        damaged = bytearray(data)
        for place in draw.integers(len(data) - 900, len(data), 2):  # among the nodes that follow the weights
            damaged[place] = draw.integers(256)
        (path := tmp_path / "damaged.onnx").write_bytes(damaged)
        try:
            bw.load(path)
        except ArgumentError:
            refused += 1
    assert refused > 100


SHARED = {
    "espcn": ({}, None),
    "ppocr_cls": ({"size": "48x192", "bgr": True, "mean": 0.5, "std": 0.5}, bw.nnie.Preprocess(0.5, 0.5, order="BGR")),
    "ppocr_det": ({"size": 160, "bgr": True, "mean": 0.5, "std": 0.5}, bw.nnie.Preprocess(0.5, 0.5, order="BGR")),
    "ultraface_rfb": ({"mean": 127, "std": 128, "scale": 1}, bw.nnie.Preprocess(127, 128, scale=1)),
    "yolox_nano": ({"bgr": True, "scale": 1}, bw.nnie.Preprocess(scale=1, order="BGR")),
    "yunet": ({"bgr": True, "scale": 1}, bw.nnie.Preprocess(scale=1, order="BGR")),
}


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[pytest.mark.thorough] * (each not in ("ppocr_cls", "yunet"))) for each in SHARED]
)
def test_public_models_match_their_files_with_the_hosts_part(name, tmp_path, outside_data, recwarn):
    path, (options, preprocess) = outside_data(f"models/{name}.onnx"), SHARED[name]
    photo = sorted(outside_data("coco128/train").glob("*.jpg"))[0]
    (folder := tmp_path / "photos").mkdir()
    (folder / photo.name).write_bytes(photo.read_bytes())
    export = bw.convert(path, folder, tmp_path / "out", steps=0, progress=False, **options).export
    pixels = bw.nnie.Simulator(export.cfg).pixels_of(photo)
    expected = in_onnxruntime(path, (preprocess or bw.nnie.Preprocess())(pixels))
    for ours, theirs in zip(on_chip_and_host(export, pixels), expected, strict=True):
        assert (ours - theirs).abs().max() < 1e-4 * max(theirs.abs().max(), 1)


def test_a_logarithm_of_the_image_does_not_blind_the_check(tmp_path, monkeypatch):
    path = written(tmp_path, "float[1, 3, 8, 8] x", "y", "a = Log(x) b = Conv(a, w) y = Sigmoid(b)", 13, w=(4, 3, 5, 5))
    monkeypatch.setitem(OPERATORS, "Sigmoid", OPERATORS["Tanh"])
    with pytest.raises(ArgumentError, match=r"not read right: the node 'y' \(Sigmoid\)"):
        bw.load(path)


def test_an_identity_is_no_activation(tmp_path):
    body = "a = Conv(x, w) b = Identity(a) c = Identity(b) d = Relu(c) e = Identity(d) y = Conv(e, v)"
    model = bw.load(written(tmp_path, "float[1, 3, 8, 8] x", "y", body, 13, w=(4, 3, 1, 1), v=(4, 4, 1, 1)))
    assert [name for name, each in model.named_children() if "ReLU" in type(each).__name__] == ["Relu"]


@pytest.mark.parametrize(
    ("output", "shape"), [("Conv", (4, 8, 6)), ("gate", (4, 8, 6)), ("moved", (8, 6, 4)), ("active", (8, 6, 4))]
)
def test_output_keeps_apart_what_would_be_joined(output, shape, tmp_path, recwarn):
    body = """a = Conv(x, w) b = Add(a, bias) gate = Sigmoid(b) c = Mul(b, gate)
        moved = Transpose<perm = [0, 2, 3, 1]>(c) active = Relu(moved)
        d = Transpose<perm = [0, 3, 1, 2]>(active) y = Conv(d, v)"""
    path = written(tmp_path, "float[1, 3, 8, 8] x", "y", body, 13, w=(4, 3, 1, 3), bias=(4, 1, 1), v=(4, 4, 1, 1))
    export = bw.convert(path, photos(tmp_path / "photos"), tmp_path / "out", steps=0, output=output).export
    assert list(export.outputs.values()) == [(1, *shape)]


def test_a_batch_norm_with_computed_statistics_trains(tmp_path):
    """TensorFlow's converter writes LayerNorm so."""
    body = """a = Conv(x, w) mean = ReduceMean<axes = [0, 2, 3], keepdims = 0>(a) variance = Mul(mean, mean)
        b = BatchNormalization(a, gamma, beta, mean, variance) y = Conv(b, v)"""
    weights = {"w": (4, 3, 3, 3), "gamma": (4,), "beta": (4,), "v": (4, 4, 1, 1)}
    model, x = bw.load(written(tmp_path, "float[1, 3, 8, 8] x", "y", body, 13, **weights)), torch.rand(1, 3, 8, 8)
    bw.calibrate(bw.prepare(model, x, bw.Int8()), [x])
    model.train()(x).square().sum().backward()
    assert model.Conv.weight.grad.any()


def test_convert_says_that_a_file_takes_no_image(tmp_path):
    path = written(tmp_path, "float[1, 8, 4, 4] x", "y", "y = Conv(x, w)", 13, w=(4, 8, 1, 1))
    with pytest.raises(ArgumentError, match=r"no input to go to among x \[1, 8, 4, 4]"):
        bw.convert(path, photos(tmp_path / "photos"), tmp_path / "out")


ROUNDABOUT = {
    "indexing, by torch's newer exporter": (
        "t = Transpose<perm = [1, 0, 2, 3]>(a)  g = GatherND(t, places)  b = Transpose<perm = [1, 0, 2, 3]>(g)",
        "int64[4, 1] places = {3, 0, 2, 1}",
    ),
    "a simplified shuffle": (
        """r = Reshape(a, pairs)  t = Transpose<perm = [1, 0, 2]>(r)  s = Reshape(t, halves)
        p, q = Split<axis = 0>(s)  n = Relu(q)  b = Concat<axis = 1>(p, n)""",
        "int64[3] pairs = {2, 2, 64}, int64[4] halves = {2, 2, 8, 8}",
    ),
    "Keras' Dense in a gate": (
        """m = GlobalAveragePool(a)  r = Reshape(m, row)  d = MatMul(r, dense)  s = Reshape(d, last)  e = Add(s, bias)
        g = Sigmoid(e)  t = Transpose<perm = [0, 2, 3, 1]>(a)  p = Mul(t, g)  b = Transpose<perm = [0, 3, 1, 2]>(p)""",
        "int64[2] row = {1, 4}, int64[4] last = {1, 1, 1, 4}, float[4] bias = {1, -2, 0.5, 3}",
    ),
}


@pytest.mark.parametrize("name", ROUNDABOUT)
def test_roundabout_spellings_reach_nnie(name, tmp_path):
    body, constants = ROUNDABOUT[name]
    shapes = {"v": (4, 3, 1, 1), "w": (4, 4, 1, 1), "dense": (4, 4)}
    path = written(
        tmp_path, "float[1, 3, 8, 8] x", "y", f"a = Conv(x, v)  {body}  y = Conv(b, w)", 13, constants, **shapes
    )
    pixels = torch.randint(256, (1, 3, 8, 8))
    export = bw.export_nnie(bw.load(path), pixels / 255, tmp_path / "out", preprocess=bw.nnie.Preprocess())
    assert relative_error(on_chip_and_host(export, pixels)[0], in_onnxruntime(path, pixels / 255)[0]) < 1e-4


def test_other_shapes_than_the_files_are_pointed_out(tmp_path):
    body = "a = Conv(x, w)  y = Reshape(a, rows)"
    path = written(tmp_path, "float[1, 3, 8, 16] x", "y", body, 13, "int64[3] rows = {1, 4, 128}", w=(4, 3, 1, 1))
    with pytest.raises(ArgumentError, match=r"\(Reshape\) fails.* \[1, 3, 8, 16\], not \[1, 3, 6, 6\]"):
        bw.load(path)(torch.rand(1, 3, 6, 6))
    with pytest.warns(BitwrightWarning, match="The file is for 8 x 16"):
        bw.convert(path, photos(tmp_path / "photos"), tmp_path / "out", size=(16, 8), steps=0)
