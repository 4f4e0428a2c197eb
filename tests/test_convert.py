"""`convert` and `load` from Python. `cli/test_commands.py` covers the same pipeline through its flags."""

import copy
import inspect
import re
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import typer
from PIL import Image
from torch import nn

import bitwright as bw
from bitwright import cli, conversion
from bitwright.graph import trace
from bitwright.int8.session import Session
from bitwright.io import memory
from bitwright.io.images import Framing
from bitwright.nnie import Preprocess
from bitwright.tuning.layout import choose_layout
from tests.models import Net, TinyResNet, assert_same_state, calibrated, conv, images, photos
from tests.writing import tiny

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
    assert set(inspect.signature(bw.convert).parameters) == flags | {"progress", "evaluate"}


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
        ({"scale": "1/0"}, "--scale is '1/0'"),
        ({"scale": [1]}, "--scale"),
        ({"mean": "1/2/3"}, "--mean"),
        ({"steps": -1}, "--steps"),
        ({"batch": 0}, "--batch"),
        ({"target": "tpu"}, "nnie or int8"),
        ({"per": "group"}, "--per"),
        ({"reduce_range": True}, "only for --target int8"),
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
        done = convert(TinyResNet(), folder, size=16, high_precision=2, output="blocks", equalize=False)
    assert (list(done.export.outputs.values()), traces.call_count) == (
        [(1, 16, 4, 4)],
        4,
    )  # the plan, two exports, the host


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


@pytest.mark.parametrize(
    "options",
    [
        {"scale": "1/127.5", "mean": "1/2, 2 / 4,.5", "std": "1/4"},
        {"scale": Fraction(2, 255), "mean": ["1/2", 0.5, Fraction(1, 2)], "std": np.float32(0.25)},
    ],
)
def test_numbers_may_be_fractions(folder, options):
    assert str(Preprocess([0.5] * 3, 0.25, scale=2 / 255)) in str(convert(tiny(), folder, size=8, **options))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"size": 9999}, "the limit is 33,554,432 pixels"),
        ({"size": "100000x100000", "target": "int8"}, "the limit is 33,554,432 pixels"),
        ({"size": "16x5000"}, "sides must be 8 to 4096"),
        ({"size": 4}, "sides must be 8 to 4096"),
        ({"size": 4096}, r"A batch of 24 .* 13.5 GiB .* has 8.0. Give a smaller --batch"),
    ],
)
def test_a_size_that_cannot_work_is_refused_before_an_image_is_loaded(folder, tmp_path, monkeypatch, options, named):
    monkeypatch.setattr(memory, "memory_of", lambda device: 8 * 2**30)
    monkeypatch.delattr(Framing, "load")
    with pytest.raises(bw.BitwrightError, match=named):
        convert(tiny(), folder, **options)
    assert not (tmp_path / "out").exists()


def test_a_model_that_a_container_cannot_hold_is_refused_before_it_runs_a_batch(folder, tmp_path, monkeypatch):
    (tmp_path / "memory.max").write_text(f"{2**20}\n")
    monkeypatch.setattr(memory, "_CONTAINER_LIMIT", tmp_path / "memory.max")
    monkeypatch.delattr(conversion, "calibrate")
    with pytest.raises(bw.BitwrightError, match="the model needs at least"):
        convert(nn.Conv2d(3, 512, 1), folder, size=16)


def out_of_gpu_memory():
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize("from_batch", [1, 3])
@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60), lambda: bytes(2**60), out_of_gpu_memory])
def test_running_out_of_memory_is_named_as_that(folder, from_batch, allocate):
    model = Net(lambda m, x: m.a(x) if len(x) < from_batch else allocate(), a=conv(3))
    with pytest.raises(bw.BitwrightError, match=re.escape("ran out of memory. Give a smaller --batch or --size.")):
        convert(model, folder, size=8)


@pytest.mark.parametrize(
    ("second", "is_safe"),
    [
        (lambda: nn.Conv2d(4, 8, 1, stride=2), False),
        (lambda: nn.Conv2d(7, 8, 1, stride=(1, 3)), False),
        (lambda: nn.Conv2d(12, 8, 1, stride=2), False),  # with AVX-512's wider vectors
        (lambda: nn.Conv2d(16, 8, 1, stride=2), True),
        (lambda: nn.Conv2d(4, 8, 1), True),
        (lambda: nn.Conv2d(4, 8, 3, stride=2), True),
    ],
)
@pytest.mark.parametrize("functional", [False, True])
def test_channels_last_is_chosen_only_where_its_backward_works(second, is_safe, functional):
    def forward(m, x):
        return F.conv2d(m.a(x), weight=m.b.weight, stride=m.b.stride) if functional else m.b(m.a(x))

    model = Net(forward, a=conv(3, second().in_channels), b=second()).to(memory_format=torch.channels_last)
    choose_layout(model, images())
    assert model(images()).is_contiguous() != is_safe


@pytest.mark.parametrize(("outputs", "kernel", "is_safe"), [(3, 1, False), (12, 1, False), (16, 1, True), (3, 2, True)])
def test_a_transposed_convolution_gets_channels_last_only_where_its_backward_works(outputs, kernel, is_safe):
    model = nn.Sequential(conv(3, 16), nn.ConvTranspose2d(16, outputs, kernel, stride=2, output_padding=1))
    choose_layout(model, images())
    assert model(images()).is_contiguous() != is_safe


def test_a_narrow_strided_pointwise_layer_never_gets_channels_last(folder):
    def forward(m, x):
        y = m.a(x).relu()
        assert y.is_contiguous() or not y.requires_grad  # or on AVX2 the process would die
        return m.b(y)

    model = Net(forward, a=conv(3, 4), b=nn.Conv2d(4, 8, 1, stride=2))
    assert convert(model, folder, size=32, steps=2).report.stages[-1].sqnr > 20
