import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.errors import ExportError
from bitwright.int8.marks import Marking
from bitwright.int8.session import Session
from bitwright.io.images import Framing, find_images
from tests.models import NOISE, Block, Net, calibrated, conv, images, photos, randomize_norms, relative_error, unit


def int8(model, x, **options):
    return calibrated(randomize_norms(model), x, **{"target": bw.Int8(), **options}).eval()


def mobile(m, x):
    x = m.block(F.max_pool2d(m.stem(x), 2))
    y = F.relu6(m.depthwise(F.pad(x, (0, 1, 0, 1))), inplace=True)
    y = y * m.gate(y.mean((2, 3), keepdim=True)).sigmoid()
    y = torch.cat([m.swish(y), F.hardtanh(m.capped(y), 0.0, 0.2)], 1)
    tokens = m.mix(y.flatten(2).transpose(1, 2))
    return {"scores": m.fc(F.dropout(m.hidden(F.gelu(tokens).view(tokens.size(0), -1)).relu(), 0.5, m.training))}


def test_a_network_runs_in_integers_at_any_batch_size(tmp_path, device):
    parts = {
        "stem": unit(3),
        "block": Block(),
        "depthwise": conv(padding=0, stride=2, groups=8),
        "gate": conv(kernel=1),
    }
    parts |= {
        "swish": nn.Sequential(unit(activation=nn.SiLU), nn.BatchNorm2d(8)),
        "capped": nn.utils.parametrizations.weight_norm(conv()),
    }
    parts |= {"mix": nn.Linear(16, 4), "hidden": nn.Linear(64, 32), "fc": nn.Linear(32, 5)}
    x, path = images(16, device=device), tmp_path / "a 模型.onnx"
    model = int8(Net(mobile, **parts).to(device), x).train()
    export = bw.export_onnx(model, x[:1], path)
    runtime = Session(path)
    assert (export.integer_layers, export.float_layers, runtime.ops["Pad"], model.training) == (10, 0, 0, True)
    assert relative_error(runtime([x])[0], model.eval()(x)["scores"].cpu()) < 0.003
    file = onnx.load(path)
    assert {node.domain for node in file.graph.node} == {""}
    assert b"test_export" not in path.read_bytes()  # no stack traces


@pytest.mark.parametrize("per", ["group", "channel"])
def test_other_convolutions_and_a_float_override(tmp_path, per):
    def forward(m, x, gain):
        y = m.up(m.plain(m.first(x))) * gain
        return m.volume(y.unsqueeze(1)), m.line(y.flatten(2))

    parts = {"first": unit(3), "plain": conv(), "up": nn.ConvTranspose2d(8, 6, 2, 2, groups=2)}
    model = int8(
        Net(forward, **parts, volume=nn.Conv3d(1, 2, 2), line=nn.Conv1d(6, 4, 3, groups=2)),
        inputs := (images(4, 8), 2.0),
        target=bw.Int8(per),
        overrides={"plain": None},
    )
    with pytest.warns(bw.BitwrightWarning, match="1 of the 4 layers in float"):
        export = bw.export_onnx(model, inputs, tmp_path / "model.onnx")
    assert (export.error < 0.002, export.integer_layers, export.float_layers) == (True, 3, 2)


@pytest.mark.parametrize("fuse", [True, False])
def test_a_bias_cannot_overflow(tmp_path, fuse):
    layer, x = conv(3, 2), images() / 100
    layer.weight.data *= 1e-4
    layer.bias.data = torch.tensor([50.0, -30.0])
    model = int8(nn.Sequential(layer), x, fuse=fuse)
    assert 1e-5 < relative_error(model(x), layer(x)) < 0.01
    export = bw.export_onnx(model, x, tmp_path / "model.onnx")
    assert (export.integer_layers, export.error) == (1, 0)


@pytest.mark.parametrize("reduce_range", [False, True])
def test_saturation_in_a_default_session_is_warned_of(tmp_path, recwarn, reduce_range):
    layer, x, path = conv(16, 4, 1, bias=False), torch.rand(2, 16, 4, 4) + 9, str(tmp_path / "model.onnx")
    layer.weight.data.fill_(1)
    model = int8(nn.Sequential(layer), x, target=bw.Int8(reduce_range=reduce_range))
    bw.export_onnx(model, x, path)
    (got,) = onnxruntime.InferenceSession(path).run(None, {"input": x.numpy()})
    saturates = relative_error(torch.from_numpy(got), model(x)) > 0.1  # it depends on the CPU
    assert any("no VNNI" in str(each.message) for each in recwarn) == saturates
    assert not (saturates and reduce_range)


def test_rounding_that_the_exporter_loses_is_named(tmp_path, monkeypatch):
    model, real = int8(nn.Sequential(conv(3), nn.Sigmoid(), nn.AvgPool2d(2), conv()), images()), Marking.quantize
    monkeypatch.setattr(Marking, "quantize", lambda self, x, at, *_: x if "avg_pool" in at.name else real(self, x, at))
    with pytest.warns(bw.BitwrightWarning, match="does not round at 2:avg_pool"):
        bw.export_onnx(model, images(), tmp_path / "model.onnx")


def test_what_cannot_be_exported_leaves_the_old_file(tmp_path):
    x, path = images(), tmp_path / "model.onnx"
    old = bw.export_onnx(int8(conv(3), x), x, path).path.read_bytes()
    cases = {
        "not prepared": conv(3),
        "export_nnie for NNIE": calibrated(conv_net(), x),
        "no ranges": bw.prepare(conv_net(), x, bw.Int8()),
        r"\.float\(\)": int8(conv_net(), x).half(),
        "head:linear0:in0 has no range": trained_without_its_head(x),
        "branches on its data": int8(Net(lambda m, x: m.a(x if float(x.sum()) else -x), a=conv(3)), x),
    }
    for message, model in cases.items():
        with pytest.raises(bw.BitwrightError, match=message):
            bw.export_onnx(model, x, path)
    fixed = int8(Net(lambda m, x: m.a(x.view(1, 3, 16, 16)), a=conv(3)), x[:1])
    with pytest.raises(ExportError, match="dynamic_batch=False"):
        bw.export_onnx(fixed, x[:1], path)
    with pytest.raises(bw.BitwrightError, match="export_onnx for Int8"):
        bw.export_nnie(fixed, x[:1], tmp_path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [old]


def shuffled(m, x):
    a, b = m.stem(x).chunk(2, 1)
    x = torch.cat([a, m.slope(m.branch(b))], 1)
    count, channels, height, width = x.shape
    x = x.view(count, 2, channels // 2, height, width).transpose(1, 2).reshape(count, -1, height, width)
    x = torch.maximum(m.last(x[:, :6]), x)
    x = x * m.gate(F.adaptive_avg_pool2d(x, 1)).sigmoid()
    return m.fc(F.adaptive_avg_pool2d(x, 1).view(x.size(0), -1))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:Using a non-tuple")
@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("axes", [None, {"x": {0: "batch"}}], ids=["fixed", "dynamic"])
def test_a_model_that_came_from_onnx_keeps_all_its_rounding(tmp_path, opset, axes):
    pytest.importorskip("onnxruntime")
    parts = {"stem": unit(3), "branch": conv(4, 4), "slope": nn.PReLU(4), "last": conv(6), "gate": conv(8, 8, 1)}
    original, x = Net(shuffled, **parts, fc=nn.Linear(8, 3)).eval(), photos(6, 16)
    options = {"dynamo": False, "opset_version": opset, "input_names": ["x"], "dynamic_axes": axes}
    torch.onnx.export(original, (x[:1],), tmp_path / "float.onnx", **options)
    model = calibrated(bw.load(str(tmp_path / "float.onnx")), x, target=bw.Int8())
    export = bw.export_onnx(model, x[:1], tmp_path / "model.onnx")
    assert (export.integer_layers, export.float_layers) == (5, 0)
    (got,) = Session(export.path)([x])
    assert relative_error(got, model(x)) < 1e-6 < relative_error(got, original(x)) < 0.02


@pytest.mark.thorough
def test_a_detector_that_came_from_onnx(outside_data, tmp_path):
    path, photos = outside_data("weights/FastestDet.onnx"), find_images(outside_data("coco128"))[:6]
    x = Framing(3, 352, 352, None).load_all(photos).flip(1) / 255  # it takes BGR
    model = bw.prepare(bw.load(path), x[:1], bw.Int8())
    bw.calibrate(model, x, method="error")
    export = bw.export_onnx(model, x[:1], tmp_path / "model.onnx", dynamic_batch=False)
    assert (export.integer_layers, export.float_layers) == (70, 0)
    # Both are held against the user's own file. The export must lose what the simulation said that it would.
    exact, exported = (torch.cat([Session(each)([one])[0] for one in x.split(1)]) for each in (path, export.path))
    assert NOISE < relative_error(model(x), exact) < 0.2
    assert relative_error(exported, exact) == pytest.approx(relative_error(model(x), exact), rel=0.15)


def conv_net():
    return nn.Sequential(conv(3))


def trained_without_its_head(x):
    model = Net(lambda m, x: m.a(x) if m.training else m.head(m.a(x)), a=conv(3), head=nn.Linear(16, 2))
    bw.prepare(model, x, bw.Int8())(x)
    return model
