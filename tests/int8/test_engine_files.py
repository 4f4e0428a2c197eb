"""The form of each engine's file, and OpenVINO's own results. `make rknn` and `make qnn` run the other two."""

import json
import os
import subprocess
import sys
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import numpy_helper
from torch import nn

import bitwright as bw
from benchmarks import in_engine
from bitwright.int8.session import Session
from bitwright.int8.tensorrt import broken_rules
from tests import writing
from tests.models import Block, Net, calibrated, conv, images, randomize_norms, relative_error, unit


def with_class_token(m, x):
    y = m.up(F.hardtanh(m.block(m.stem(x)), 0.0, 0.7))
    return m.head(torch.cat([m.token.expand(x.shape[0], -1, -1), m.last(y).flatten(2).transpose(1, 2)], 1))


def network():
    parts = {"stem": unit(3, activation=nn.SiLU), "block": Block(), "up": nn.ConvTranspose2d(8, 6, 2, 2)}
    head, token = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 4)), nn.Parameter(torch.randn(1, 1, 16))
    return randomize_norms(Net(with_class_token, **parts, last=conv(6, 16), head=head, token=token)).eval()


def exported(folder, target, model=None, **options):
    x = images(4, 8)
    model = calibrated(model or network(), x, target=target, **options).eval()
    export = bw.export_onnx(model, x[:1], folder / "model.onnx")
    return model, x, export, onnx.load(export.path)


def stored(file):
    return {each.name: numpy_helper.to_array(each) for each in file.graph.initializer}


@pytest.mark.parametrize(
    "target", [bw.Int8(engine="rknn"), bw.Int8(engine="qnn", symmetric=True, weight_bits=4)], ids=["rknn", "qnn"]
)
def test_an_npu_gets_fixed_shapes_every_zero_point_and_no_op_on_codes(tmp_path, target):
    model, x, export, file = exported(tmp_path, target)
    nodes, numbers = file.graph.node, stored(file)
    codes = {node.output[0] for node in nodes if node.op_type == "QuantizeLinear"}
    assert (export.dynamic_batch, export.integer_layers, export.float_layers) == (False, 6, 0)
    assert [axis.dim_value for axis in file.graph.input[0].type.tensor_type.shape.dim] == [1, 3, 8, 8]
    assert {node.op_type for node in nodes if codes.intersection(node.input)} == {"DequantizeLinear"}
    assert {
        len(node.input) for node in nodes if node.op_type.endswith("QuantizeLinear") or "Dequant" in node.op_type
    } == {3}
    assert {numbers[node.input[2]].dtype for node in nodes if node.op_type == "QuantizeLinear"} == {np.dtype("uint8")}
    assert set(numbers["last:conv0:weight/zero_point"].astype(int)) == {-1 if target.engine == "rknn" else 0}
    readers = {name: node.op_type for node in nodes for name in node.input}
    assert {readers[node.output[0]] for node in nodes if node.op_type == "Conv"} == {"QuantizeLinear"}
    assert relative_error(Session(export.path, fuses=False)([x[1:2]])[0], model(x[1:2])) < 2e-3


@pytest.fixture(scope="module")
def for_tensorrt(tmp_path_factory):
    torch.manual_seed(0)
    return exported(tmp_path_factory.mktemp("trt"), bw.Int8(engine="tensorrt"), overrides={"last": bw.Int8("tensor")})


def test_tensorrt_gets_signed_codes_at_inputs_and_float_biases(for_tensorrt):
    model, x, export, file = for_tensorrt
    numbers, ops = stored(file), Counter(node.op_type for node in file.graph.node)
    zero_points = [each for name, each in numbers.items() if name.endswith("/zero_point")]
    assert {(each.dtype.name, bool(each.any())) for each in zero_points} == {("int8", False)}
    assert {numbers[node.input[2]].dtype.name for node in file.graph.node if node.op_type == "Conv"} == {"float32"}
    assert (ops["QuantizeLinear"], broken_rules(file), export.error < 1e-3) == (7, [], True)  # six layers and a sum
    assert relative_error(Session(export.path, fuses=False)([1.5 * x])[0], model(1.5 * x)) < 2e-3


def replaced(name, change):
    def damage(graph):
        (tensor,) = (each for each in graph.initializer if each.name == name)
        tensor.CopyFrom(numpy_helper.from_array(change(numpy_helper.to_array(tensor)), name))

    return damage


def first(graph, op):
    return next(node for node in graph.node if node.op_type == op)


def on_axis_0(graph):
    (node,) = (each for each in graph.node if each.input[:1] == ["up:deconv0:weight"])
    node.attribute[0].i = 0


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (replaced("last:conv0:in0/zero_point", lambda x: np.array(1, np.int8)), "zero points of 0"),
        (replaced("last:conv0:in0/zero_point", lambda x: x.astype(np.uint8)), "int8 zero points"),
        (replaced("last:conv0:in0/scale", lambda x: np.array(-x)), "positive float32 scale"),
        (on_axis_0, "another axis"),
        (lambda g: first(g, "Conv").input.__setitem__(2, first(g, "Conv").input[1]), "quantized bias"),
        (lambda g: first(g, "Conv").input.__setitem__(0, "input"), "float input"),
        (lambda g: first(g, "Sigmoid").input.__setitem__(0, first(g, "QuantizeLinear").output[0]), "reads codes"),
        (lambda g: setattr(first(g, "Conv"), "op_type", "QLinearConv"), "integer op"),
    ],
)
def test_the_checker_finds_each_breach(for_tensorrt, damage, message):
    file = onnx.load(for_tensorrt[2].path)
    damage(file.graph)
    assert message in " ".join(broken_rules(file))


def test_a_model_is_exported_only_for_an_engine_that_it_suits(tmp_path):
    model = calibrated(nn.Sequential(conv(3)), x := images(1, 8), target=bw.Int8())
    for engine in ("openvino", "tensorrt"):
        with pytest.raises(bw.BitwrightError, match=rf"Prepare it with Int8\(engine='{engine}'\)"):
            bw.export_onnx(model, x, tmp_path / "model.onnx", engine=engine)
    with pytest.raises(bw.BitwrightError, match="needs fixed shapes"):
        bw.export_onnx(model, x, tmp_path / "model.onnx", engine="qnn", dynamic_axes={"input": [2]})
    with pytest.raises(bw.BitwrightError, match="override is for qnn"):
        bw.prepare(model, x, bw.Int8(engine="rknn"), overrides={"0": bw.Int8(engine="qnn")})
    assert not list(tmp_path.iterdir())
    assert not bw.export_onnx(model, x, tmp_path / "model.onnx", engine="rknn").dynamic_batch


@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=pytest.mark.thorough)])
def test_openvino_runs_every_layer_in_integers_with_and_without_vnni(tmp_path, bits):
    """In a free batch, a class token once made it lose a convolution's biases."""
    model = network()
    model.block.first[0].weight.data.abs_().add_(1)  # so that pairs of products would saturate at 8 bits
    model.block.first[1].running_var.fill_(400)
    model, x, export, _ = exported(tmp_path, bw.Int8(engine="openvino", weight_bits=bits), model)
    with torch.no_grad():
        simulated = model(x)
        with bw.float_mode(model):
            np.savez(tmp_path / "io.npz", input=x, simulated=simulated, float=model(x))
    for isa in ("ALL", "AVX2"):
        command = [sys.executable, in_engine.__file__, "openvino", export.path, tmp_path / "io.npz"]
        done = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"ONEDNN_MAX_CPU_ISA": isa})
        found = json.loads(done.stdout)
        assert (found["integer_layers"], found["float_layers"]) == (6, 0)
        assert found["engine_to_simulation"] < found["float_to_simulation"]


def test_an_npu_gets_a_quantizer_right_after_each_product(tmp_path):
    original = nn.Sequential(nn.Embedding(9, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)).eval()
    model = calibrated(original, ids := torch.randint(9, (2, 5)), target=bw.Int8(engine="qnn"))
    export = bw.export_onnx(model, ids, tmp_path / "model.onnx")
    nodes = onnx.load(export.path).graph.node
    readers = {name: node.op_type for node in nodes for name in node.input}
    assert [readers[node.output[0]] for node in nodes if node.op_type == "Gemm"] == ["QuantizeLinear"] * 6
    assert export.error < 1e-3
    with pytest.raises(bw.BitwrightError, match="QNN needs uint8 for"):
        bw.export_onnx(calibrated(original, ids, target=bw.Int8()), ids, export.path, engine="qnn")


def test_the_command_takes_an_engine_and_spares_layers_from_4_bits(tmp_path, run):
    folder, factory = writing.save_photos(tmp_path / "photos"), f"{__name__}:separable"
    flags = ["--images", folder, "--out", tmp_path / "out", "--size", 8, "--steps", 0, "--device", "cpu"]
    code, text = run("convert", factory, *flags, "--engine", "qnn", "--weight-bits", 4)
    file = onnx.load(tmp_path / "out/model.onnx")
    types = [
        each.data_type for each in sorted(file.graph.initializer, key=lambda x: x.name) if each.name.endswith(":weight")
    ]
    assert types == [getattr(onnx.TensorProto, name) for name in ("INT8", "INT8", "INT4", "INT8")]
    assert (code, "Weights keep 8 bits in 3 layers" in text, "none has run" in text) == (0, True, True)
    assert "only for --target int8" in run("convert", factory, *flags, "--target", "nnie", "--engine", "qnn")[1]
    assert "--fixed-batch does not apply" in run("convert", factory, *flags, "--fixed-batch")[1]


def separable():
    return nn.Sequential(conv(3), conv(groups=8), conv(kernel=1), conv())


def with_an_outlier():
    """One channel of the second layer's result is a thousand times the others, and the third ignores it."""
    torch.manual_seed(0)
    model = randomize_norms(nn.Sequential(unit(3), unit(), unit(), unit(), conv())).eval()
    model[1][1].bias.data[0], model[2][0].weight.data[:, 0] = 300, 0
    return model


@pytest.mark.parametrize(("engine", "wording"), [("qnn", "16 bits"), ("rknn", "Float precision")])
def test_the_fewest_wide_layers_meet_a_loss(tmp_path, engine, wording):
    options = {"engine": engine, "equalize": False, "task": "other", "max_loss": 0.02}
    done = writing.convert(writing.save_photos(tmp_path / "photos"), tmp_path / "out", with_an_outlier(), **options)
    assert (f"{wording} for: 1.0, 2.0\n" in str(done), done.report.verdict.fine) == (True, True)
    assert done.export.float_layers == (2 if engine == "rknn" else 0)
