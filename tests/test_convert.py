"""`convert` and `load` from Python. `cli/test_commands.py` covers the same pipeline through its flags."""

import copy
import inspect
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import typer
from PIL import Image

import bitwright as bw
from bitwright import cli
from bitwright.graph import trace
from bitwright.int8.session import Session
from bitwright.nnie import Preprocess
from tests.models import Net, TinyResNet, assert_same_state, calibrated, conv, images, photos

STEP = Preprocess((0.4, 0.5, 0.6), (0.2, 0.3, 0.4), order="BGR")
SOURCE = "tests.models:TinyResNet"
FILES = ("model.prototxt", "model.caffemodel", "model.cfg")


@pytest.fixture
def folder(tmp_path):
    (found := tmp_path / "photos").mkdir()
    for index, photo in enumerate(photos(24).sigmoid()):
        Image.fromarray((255 * photo).byte().permute(1, 2, 0).numpy()).save(found / f"{index}.png")
    return found


def convert(model, folder, out="out", **options):
    return bw.convert(model, folder, folder.parent / out, **{"steps": 0, "progress": False, "device": "cpu", **options})


def test_the_keywords_are_the_commands_flags():
    flags = {each.name for each in typer.main.get_command(cli.app).commands["convert"].params}
    assert set(inspect.signature(bw.convert).parameters) == flags | {"progress"}


def test_a_module_a_source_and_the_command_give_the_same_files(folder, tmp_path, capsys):
    model, weights = TinyResNet(), tmp_path / "float.pth"
    torch.save(before := copy.deepcopy(model.state_dict()), weights)
    done = convert(model, folder, "module", size=16, steps=2)
    convert(bw.load(SOURCE, weights=weights), folder, "loaded", size=16, steps=2)
    convert(SOURCE, folder, "source", weights=weights, size=(16, 16), steps=2)
    assert capsys.readouterr() == ("", "")
    flags = ["--images", folder, "--out", tmp_path / "command", "--weights", weights, "--size", 16, "--steps", 2]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["convert", SOURCE, *map(str, flags), "--device", "cpu"])
    assert capsys.readouterr().out.replace(str(tmp_path / "command"), str(tmp_path / "module")) == f"{done}\n"
    for name in FILES:
        assert len({(tmp_path / out / name).read_bytes() for out in ("module", "loaded", "source", "command")}) == 1
    assert_same_state(model.state_dict(), before)
    assert (model.training, done.model.training, done.export.cfg) == (True, False, tmp_path / "module/model.cfg")
    assert bw.reporting.Report.load(tmp_path / "module/model.report.json") == done.report


@pytest.mark.parametrize("as_module", [False, True])
def test_a_prepared_model_needs_none_of_its_settings_repeated(folder, tmp_path, as_module):
    trained = calibrated(TinyResNet(), images(), overrides={"stem": bw.NNIE(16)}, preprocess=STEP)
    torch.save(trained.state_dict(), tmp_path / "trained.pth")
    done = convert(trained, folder) if as_module else convert(SOURCE, folder, weights=tmp_path / "trained.pth")
    assert [row.format for row in done.report.rows] == [row.format for row in bw.report(trained).rows]
    bw.export_nnie(trained, images(), tmp_path / "direct")
    for name in FILES[:2]:
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "direct" / name).read_bytes()
    assert "RGB_order] BGR" in done.export.cfg.read_text()


def test_an_int8_checkpoint_keeps_its_target_overrides_and_ranges(folder, tmp_path):
    options = {"target": bw.Int8("tensor", reduce_range=True), "overrides": {"fc": None}, "preprocess": STEP}
    trained = calibrated(TinyResNet(), 3 * images(), **options)
    torch.save(trained.state_dict(), tmp_path / "trained.pth")
    done = convert(SOURCE, folder, weights=tmp_path / "trained.pth")
    assert (done.report.rows, done.export.float_layers) == (bw.report(trained).rows, 1)


def test_a_prepared_module_keeps_its_settings_under_other_weights(folder, tmp_path):
    module = calibrated(TinyResNet(), 9 * images(), target=bw.Int8("tensor"), preprocess=STEP)
    torch.save(TinyResNet().state_dict(), tmp_path / "float.pth")
    done = convert(module, folder, weights=tmp_path / "float.pth")
    assert (done.report.target, str(STEP) in str(done), done.report.rows[0].high < 9) == (
        repr(bw.Int8("tensor")),
        True,
        True,
    )
    torch.save(calibrated(TinyResNet(), images()).state_dict(), tmp_path / "nnie.pth")
    with pytest.raises(bw.BitwrightError, match="its target is NNIE"):
        convert(module, folder, weights=tmp_path / "nnie.pth")


@pytest.mark.parametrize("changed", [False, True])
def test_a_loaded_checkpoints_ranges_go_when_its_weights_change(folder, tmp_path, changed):
    trained = calibrated(TinyResNet(), 3 * images(), target=bw.Int8(), preprocess=STEP)
    torch.save(trained.state_dict(), tmp_path / "trained.pth")
    model = bw.load(SOURCE, weights=tmp_path / "trained.pth")
    model.fc.weight.data *= 1 + changed
    done = convert(model, folder)
    assert (done.report.target, done.report.rows != bw.report(trained).rows) == (repr(bw.Int8()), changed)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"target": "int8"}, r"trained for NNIE\(bits=8\)"),
        ({"bits": 16}, "bits=16"),
        ({"mean": 0.5}, "Leave out --mean"),
    ],
)
def test_an_option_that_contradicts_the_checkpoint_is_refused(folder, tmp_path, options, named):
    with pytest.raises(bw.BitwrightError, match=named):
        convert(calibrated(TinyResNet(), images(), preprocess=STEP), folder, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"size": None}, "--size"),
        ({"size": 1.5}, "--size"),
        ({"steps": -1}, "--steps"),
        ({"batch": 0}, "--batch"),
        ({"target": "tpu"}, "nnie or int8"),
        ({"per": "tensor"}, "only for --target int8"),
        ({"classes": 3}, "--classes"),
        ({"name": "a/b"}, "--name"),
        ({"weights": {}}, "file's path"),
        ({"labels": [1]}, "labels must be"),
        ({"bgr": "no"}, "True or False"),
    ],
)
def test_bad_arguments(folder, tmp_path, options, named):
    with pytest.raises(bw.BitwrightError, match=named):
        convert(TinyResNet(), folder, **{"size": 16, **options})
    assert not (tmp_path / "out").exists()


def test_mixed_precision_and_outputs_use_the_plans_graph(folder):
    with mock.patch.object(trace, "join_patterns", wraps=trace.join_patterns) as traces:
        done = convert(TinyResNet(), folder, size=16, high_precision=2, output="blocks")
    assert (list(done.export.outputs.values()), traces.call_count) == ([(1, 16, 4, 4)], 3)  # the plan and two exports


def test_an_export_that_leaves_the_plan_is_refused(tmp_path):
    model = Net(lambda m, x: m.a(x) if x.shape[-1] < 20 else m.b(m.a(x)), a=conv(3), b=conv())
    with pytest.raises(bw.BitwrightError, match="b: conv"):
        bw.export_nnie(calibrated(model, images()), images(1, 32), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("forward", "notice"),
    [
        (lambda m, x: m.b(m.a(x)) if x.shape[-1] < 20 else m.a(x), "skips b: conv"),
        (lambda m, x: m.b(F.adaptive_avg_pool2d(m.a(x), 1)), "rounds otherwise than training did"),
    ],
)
def test_an_export_that_rounds_otherwise_than_the_plan_says_so(tmp_path, forward, notice):
    model = calibrated(Net(forward, a=conv(3), b=conv(kernel=1)), images())
    with pytest.warns(bw.BitwrightWarning, match=notice):
        bw.export_nnie(model, images(1, 512), tmp_path)


def test_an_int8_file_that_is_wrong_on_a_later_image_is_refused(folder, tmp_path, monkeypatch):
    def wrong_after_the_first(session, inputs, real=Session.__call__):
        return [torch.cat([y[:1], y[1:] + 9]) for y in real(session, inputs)]

    monkeypatch.setattr(Session, "__call__", wrong_after_the_first)
    with pytest.raises(bw.BitwrightError, match="differs from the model's"):
        convert(TinyResNet(), folder, size=16, target="int8")
    assert not (tmp_path / "out/model.onnx").exists()
