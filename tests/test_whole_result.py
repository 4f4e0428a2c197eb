"""An export holds the whole result, or says what it lacks, and is verified the way that it will be used."""

from dataclasses import dataclass, replace

import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import bitwright as bw
from bitwright.nnie import export as nnie_export
from tests.models import Net, calibrated, conv, images, relative_error


def exported(function, target, folder):
    model = calibrated(Net(function, a=conv(3), b=conv()), x := images(), target=target).eval()
    if isinstance(target, bw.NNIE):
        return bw.export_nnie(model, x, folder)
    return bw.export_onnx(model, x, folder / "model.onnx")


def joined_then_cut(m, x, pixels=640):
    y = m.a(x)
    joined = torch.cat([y[:, :4].sigmoid() * pixels, y[:, 4:].sigmoid()], 1)
    return torch.cat([joined[:, :4] - 3, joined[:, 4:] * 2], 1)


def joined_then_scaled(m, x):
    y = m.a(x)
    return F.avg_pool2d(torch.cat([y * 500, m.b(y).sigmoid()], 1), 2) * 0.5


def scaled_by_channel(m, x):
    return m.a(x).sigmoid() * torch.tensor([640.0] * 4 + [1.0] * 4).view(8, 1, 1) + 1e-3


@pytest.mark.parametrize(
    ("function", "target", "tensor"),
    [
        (joined_then_cut, bw.NNIE(), "cat"),
        (joined_then_scaled, bw.NNIE(), "cat"),
        (lambda m, x: F.max_pool2d(scaled_by_channel(m, x), 2), bw.NNIE(), "add"),
        (lambda m, x: F.avg_pool2d(scaled_by_channel(m, x).relu(), 2), bw.NNIE(), "mul|add"),
        (lambda m, x: F.max_pool2d(torch.cat([(y := m.a(x)) * 900, y.sigmoid()], 1).relu(), 2), bw.NNIE(), "cat"),
        (lambda m, x: F.max_pool2d(torch.cat([m.a(x * 500), m.b(m.a(x)).sigmoid()], 1), 2), bw.Int8(), "cat"),
    ],
)
def test_unlike_ranges_in_one_tensor_are_named(function, target, tensor, tmp_path):
    with pytest.warns(bw.BitwrightWarning, match=rf"result of \(model\): ({tensor}).* one range"):
        exported(function, target, tmp_path)


def test_like_ranges_and_a_last_concatenation_give_no_warning(tmp_path):
    assert exported(lambda m, x: joined_then_cut(m, x, pixels=2), bw.NNIE(), tmp_path).outputs
    assert exported(lambda m, x: torch.cat([(y := m.a(x)) * 500, y.sigmoid()], 1), bw.NNIE(), tmp_path).outputs
    assert exported(scaled_by_channel, bw.NNIE(), tmp_path).outputs  # no layer rounds it


@dataclass
class Result:
    scores: torch.Tensor


@pytest.mark.parametrize(
    ("function", "lacks"),
    [
        (lambda m, x: (m.a(x), F.max_pool2d(x, 3, dilation=2)), "output 1, which the host must make"),
        (lambda m, x: (x, m.a(x)), "output 0, which the host must make"),
        (lambda m, x: (m.a(x), x[:, :, :]), "output 1, which the host must make"),
        (lambda m, x: (y := m.a(x), m.b(y), y), "output 2, which is 'a_report' again"),
        (lambda m, x: (m.a(x), torch.arange(4.0)), "1 that do not depend on the inputs"),
        (lambda m, x: (y := m.a(x), Result(y * 2)), "of type Result"),
        (lambda m, x: (y := m.a(x), m.b(y).detach().numpy()), "of type ndarray"),
        (lambda m, x: (y := m.a(x), m.b(y).mean().item()), "of type float"),
    ],
)
def test_an_output_that_the_files_lack_is_named(function, lacks, tmp_path):
    with pytest.warns(bw.BitwrightWarning, match=lacks):
        exported(function, bw.NNIE(), tmp_path)


def test_a_result_that_no_export_can_see_is_refused(target, tmp_path):
    with pytest.raises(bw.BitwrightError, match="of type Result"):
        exported(lambda m, x: Result(m.a(x)), target, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_cfg_that_preprocesses_otherwise_is_not_written(tmp_path, monkeypatch):
    write = nnie_export.write_input
    monkeypatch.setattr(nnie_export, "write_input", lambda *arguments: replace(write(*arguments), order="BGR"))
    with pytest.raises(bw.BitwrightError, match="A cfg cannot hold"):
        bw.export_nnie(conv(3), images(), tmp_path, preprocess=bw.nnie.Preprocess())


@pytest.mark.parametrize("size", [{"scale_factor": 0.5}, {"size": (7, 20)}])
def test_a_bicubic_downscale_runs_in_the_documented_session(size, tmp_path):
    def forward(m, x):
        return m.b(F.interpolate(m.a(x.mul_(2)), mode="bicubic", **size))

    model = calibrated(Net(forward, a=conv(3), b=conv()), x := images(), target=bw.Int8()).eval()
    assert bw.export_onnx(model, x, tmp_path / "model.onnx").integer_layers == 2
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")
    (got,) = onnxruntime.InferenceSession(tmp_path / "model.onnx", options).run(None, {"input": x.numpy()})
    assert relative_error(torch.from_numpy(got), model(x)) < 0.005


def test_a_file_that_is_right_at_only_some_batch_sizes_is_refused(tmp_path):
    with pytest.raises(bw.BitwrightError, match="dynamic_batch=False"):
        exported(lambda m, x: -m.a(x) if x.shape[0] == 1 else m.a(x), bw.Int8(), tmp_path)


def test_a_batch_size_that_the_model_does_not_take_is_not_held_against_the_file(tmp_path):
    assert exported(lambda m, x: m.a(x).mean((2, 3)).squeeze().softmax(1), bw.Int8(), tmp_path).dynamic_batch
