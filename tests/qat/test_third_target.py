"""A target that the library does not know: symmetric int8 with power-of-two scales, as shift-only engines have.

It is written against the public API alone, and runs the training and folding tests of the two built-in targets.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

import bitwright as bw
from bitwright.extend import Format, QuantSpec, Rewrite, Target
from tests.models import NOISE, Net, TinyResNet, calibrated, conv, images, photos, randomize_norms, relative_error, unit
from tests.qat import test_folding, test_fused, test_training_scenarios
from tests.qat.test_training_scenarios import process_group  # noqa: F401 (a fixture of the shared tests)


@dataclass(frozen=True)
class PowerOfTwo(Format):
    """Codes from -127 to 127. Its qparams are the exponents of the scales."""

    bits: int = 8

    def qparams(self, low, high):
        return (high.maximum(-low).float().clamp(min=1e-12) / 127).log2().ceil()

    def scale(self, qparams):
        return qparams.exp2()

    def limits(self, qparams):
        return -127 * self.scale(qparams), 127 * self.scale(qparams)

    def round(self, x, qparams):
        scale = self.scale(qparams).reshape(())
        levels = (x.to(torch.promote_types(x.dtype, scale.dtype)) / scale).round().clamp(-127, 127) * scale
        return torch.empty_like(x).copy_(levels.where(x.isfinite(), x))


@dataclass(frozen=True)
class FusedPowerOfTwo(bw.Affine):
    """The same levels. It changes only the scales, so it can declare the affine kernel."""

    kernel = "affine"

    def qparams(self, low, high):
        top = PowerOfTwo().limits(PowerOfTwo().qparams(low, high))[1]
        return super().qparams(-top, top)


@dataclass(frozen=True)
class ShiftExport:
    path: Path


@dataclass(frozen=True)
class Shift(Target):
    fused: bool = False

    name = "shift"

    @property
    def activation_format(self):
        return FusedPowerOfTwo(symmetric=True) if self.fused else PowerOfTwo()

    @property
    def weight_format(self):
        return FusedPowerOfTwo(symmetric=True) if self.fused else PowerOfTwo()

    def annotate(self, node, sole_reader):
        op = node.op
        if op.weighted:
            return QuantSpec("own", "own")
        if op.clamps:
            return QuantSpec()
        if op.derivative is not None:
            return QuantSpec("own", rewrite=Rewrite.as_table(op))
        if op.view:
            return QuantSpec("pass")
        if op.copies or op.reduces or op.pointwise or node.kind in ("add", "mul", "resize", "batch_norm"):
            return QuantSpec("own")
        return QuantSpec(unsupported="the engine lacks it")

    def export(self, model, example, folder, name, calibration, any_batch):
        path = folder / f"{name}.json"
        path.write_text(json.dumps({row.site: row.scale for row in bw.report(model).rows}))
        return ShiftExport(path)


pytestmark = pytest.mark.usefixtures("target")


@pytest.fixture(params=[Shift(), pytest.param(Shift(fused=True), marks=pytest.mark.thorough)], ids=["own", "fused"])
def target(request, monkeypatch):
    monkeypatch.setattr(bw.prepare, "__defaults__", (request.param,))
    return request.param


for shared in (test_training_scenarios, test_folding):
    globals().update({name: test for name, test in vars(shared).items() if name.startswith(("test_", "Test"))})


def by_hand(x, amax=None):
    """Return x's levels and their scale, by search and not by the format's formula."""
    scale = min(2.0**power for power in range(-40, 20) if 127 * 2.0**power >= (amax or x.abs().max()))
    return (x / scale).round() * scale, scale


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("training", [False, True])
@torch.no_grad()
def test_its_values_are_its_own(device, fused, training):
    original, x = nn.Sequential(conv(3), nn.ReLU(), conv()).to(device), images(device=device)
    exact = [x, original[:2](x), original(x)]
    y, scale = by_hand(x)
    for layer, output in zip(original[::2], exact[1:], strict=True):
        weight, weight_scale = by_hand(layer.weight)
        bias = (layer.bias / (scale * weight_scale)).round() * scale * weight_scale
        y = F.conv2d(y.double(), weight.double(), bias.double(), padding=1).float()
        y, scale = by_hand(y.relu() if layer is original[0] else y, output.abs().max())

    model = calibrated(original, x, target=Shift(fused)).train(training)
    bw.freeze(model)
    for _ in range(2):  # the second runs fused chains
        assert torch.equal(model(x), y)
    for other in (bw.Int8("tensor"), bw.NNIE()):
        assert relative_error(calibrated(original, x, target=other).eval()(x), y) > NOISE


@pytest.mark.parametrize("name", ["resnet", "relu6", "silu", "gated", "shared_input"])
def test_its_symmetric_activations_run_fused(device, name):
    test_fused.step_both(test_fused.MODELS[name]().to(device), images(3, 12, device), target=Shift(fused=True))


def test_a_subclass_that_declares_no_kernel_is_not_taken_for_its_parent(device):
    @dataclass(frozen=True)
    class Ternary(bw.Affine):
        def round(self, x, qparams):
            top = self.limits(qparams)[1].reshape(())
            return (x / top).round() * top

    @dataclass(frozen=True)
    class TernaryWeights(bw.Int8):
        weight_format = Ternary(symmetric=True)

    layer, x = conv(3, bias=False).to(device), images(device=device)
    model, top = calibrated(nn.Sequential(layer), x, target=TernaryWeights()).train(), layer.weight.abs().max()
    for _ in range(2):
        assert relative_error(model(x), F.conv2d(x, (layer.weight / top).round() * top, padding=1)) < 0.03
    assert relative_error(model(x), layer(x)) > 0.3


def changed_int8(change):
    """Int8 with another spec for the nodes for which `change` gives one."""

    @dataclass(frozen=True)
    class Changed(bw.Int8):
        def annotate(self, node, sole_reader):
            return change(node) or super().annotate(node, sole_reader)

    return Changed()


@pytest.mark.parametrize("spec", [QuantSpec(unsupported="no depthwise"), QuantSpec(), QuantSpec("float", "own")])
@pytest.mark.parametrize("fuse", [True, False])
def test_a_layer_that_a_target_leaves_in_float_keeps_its_batchnorm(spec, fuse):
    original, x = randomize_norms(nn.Sequential(unit(3), unit(groups=8), conv())).eval(), images()
    model = calibrated(original, x, target=changed_int8(lambda node: node.module == "1.0" and spec), fuse=fuse).train()
    for _ in range(2):
        assert NOISE < relative_error(model(x), original(x)) < 0.05
    assert "1.0: conv" in dict(bw.report(model).floats)


@pytest.mark.parametrize(
    ("kind", "spec"),
    [
        ("split", QuantSpec("own", "own")),
        ("conv", QuantSpec("pass")),
        ("add", QuantSpec("own", rewrite=Rewrite(lambda rounding, arguments, x: x))),
    ],
)
def test_a_spec_that_cannot_be_followed_is_refused(kind, spec):
    model = Net(lambda m, x: m.b(torch.add(*m.a(x).chunk(2, 1))), a=conv(3), b=conv(4))
    with pytest.raises(bw.BitwrightError, match=r"Changed\.annotate gave a spec for"):
        bw.prepare(model, images(), changed_int8(lambda node: node.kind == kind and spec))


def test_two_rewrites_of_one_op_are_not_taken_for_each_other():
    rough = QuantSpec("own", rewrite=Rewrite(lambda rounding, arguments, x: F.hardswish(x)))
    model = nn.Sequential(conv(3), nn.SiLU(), conv(), nn.SiLU(), conv())
    test_fused.step_both(model, images(), target=changed_int8(lambda node: node.module == "3" and rough))


def test_convert_and_checkpoints_find_it_by_name(tmp_path):
    for index, photo in enumerate(photos(24).sigmoid()):
        Image.fromarray((255 * photo).byte().permute(1, 2, 0).numpy()).save(tmp_path / f"{index}.png")
    done = bw.convert(TinyResNet(), tmp_path, tmp_path / "out", target="shift", size=16, steps=2, progress=False)
    scales = torch.tensor(list(json.loads(done.export.path.read_text()).values()))
    assert len(scales) > 10
    assert torch.equal(scales, scales.log2().round().exp2())
    assert done.report.stages[-1].sqnr > 20
    with pytest.raises(bw.BitwrightError, match=r"its target is Shift\(\), and the model's is Int8\(\)"):
        bw.prepare(TinyResNet(), images(), bw.Int8()).load_state_dict(done.model.state_dict())
