"""ONNX files as PyTorch's two exporters write them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.io.sources import open_source
from tests.models import Net, conv, images, randomize_norms, unit

pytest.importorskip("onnx2torch")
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


@pytest.mark.parametrize(
    ("layer", "cause"), [(nn.GELU(), "uses Gelu"), (nn.AdaptiveMaxPool2d(1), None), (nn.AvgPool2d(2), None)]
)
def test_what_has_no_older_form_is_named(tmp_path, layer, cause):
    original, x = nn.Sequential(conv(3), layer).eval(), images(1)
    torch.onnx.export(original, (x,), path := tmp_path / "float.onnx", dynamo=False, opset_version=20)
    if cause is None:
        torch.testing.assert_close(bw.load(str(path))(x), original(x))
    else:
        with pytest.raises(bw.BitwrightError, match=cause):
            bw.load(str(path))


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
