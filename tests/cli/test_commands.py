import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import bitwright as bw
from bitwright.int8.session import Session
from bitwright.io.sources import open_source
from bitwright.io.weights import load_weights
from bitwright.reporting import Report
from tests.models import Net, TinyResNet, assert_same_state, calibrated, conv, images, relative_error, unit

ROOT = Path(__file__).parents[2]


@pytest.fixture
def photos(tmp_path):
    folder = tmp_path / "my 照片"
    folder.mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (20, 16, 16, 3), np.uint8)):
        Image.fromarray(pixels).save(folder / f"{index:02}.PNG")
    return folder


def pixels_of(photos):
    return torch.stack([torch.tensor(np.array(Image.open(path))) for path in sorted(photos.iterdir())]).movedim(3, 1)


def test_demo(run, tmp_path):
    pytest.importorskip("sklearn")
    code, text = run("demo", "--out", tmp_path)
    assert code == 0
    scores = [float(line.split()[-2].rstrip("%")) for line in text.splitlines() if "%" in line and ":" not in line]
    assert len(scores) == 4
    assert min(scores) > 95
    assert (tmp_path / "digits.caffemodel").exists()


def test_convert_then_simulate_gives_the_models_outputs(run, tmp_path, photos, device):
    model, out = TinyResNet().eval(), tmp_path / "out"
    save_file(model.state_dict(), tmp_path / "weights")
    given = ["--weights", tmp_path / "weights", "--size", 16, "--mean", "0.4,0.5,0.6", "--std", "0.2,0.3,0.4", "--bgr"]
    given += ["--steps", 0]
    code, text = run("convert", "tests.models:TinyResNet", "--images", photos, "--out", out, "--device", device, *given)
    assert (code, "Nothing stayed float" in text) == (0, True)
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.4]])[..., None, None]
    expected = model((pixels_of(photos).flip(1) / 255 - mean) / std)
    for flags, tolerance in [(["--float"], 1e-5), ([], 0.1)]:
        saved = tmp_path / "outputs.safetensors"
        assert (
            run("simulate", out / "model.cfg", "--images", photos, "--out", saved, "--device", device, *flags)[0] == 0
        )
        assert (load_file(saved)["fc"] - expected).abs().max() < tolerance
    assert torch.equal(load_file(saved)["fc"] * 4096, (load_file(saved)["fc"] * 4096).round())


def test_convert_fine_tunes_promotes_and_reports(run, tmp_path, photos, device):
    model, out = TinyResNet().eval(), tmp_path / "out"
    save_file(model.state_dict(), tmp_path / "weights")
    labels = model(pixels_of(photos) / 255).argmax(1)
    labels[:5] = (labels[:5] + 1) % 5
    (tmp_path / "labels.csv").write_text("".join(f"{n:02}.PNG;{label}\n" for n, label in enumerate(labels)))
    given = ["--weights", tmp_path / "weights", "--size", 16, "--labels", tmp_path / "labels.csv", "--device", device]
    given += ["--steps", 4, "--high-precision", 2]
    code, text = run("convert", "tests.models:TinyResNet", "--images", photos, "--out", out, *given)
    assert (code, "give the ranges of training." in text) == (0, True), text
    exact, calibrated, tuned = Report.load(out / "model.report.json").stages
    assert (exact.accuracy, tuned.sqnr > calibrated.sqnr) == (0.75, True)
    assert (
        (out / "model.prototxt").read_text().count('_hp"'),
        "[compile_mode] 2" in (out / "model.cfg").read_text(),
    ) == (2, True)
    assert ((out / "model.report.html").exists(), (out / "model.resume").exists()) == (True, False)


def viewing():
    return Net(lambda m, x: m.fc(m.b(m.a(x)).view(len(x), -1)), a=conv(3), b=unit(), fc=nn.Linear(8 * 16 * 16, 5))


@pytest.mark.parametrize("end", ["b", "b.0"])
def test_a_cut_network_is_tuned_for_where_it_ends(run, tmp_path, photos, end):
    given = ["--size", 16, "--steps", 2, "--output", end, "--images", photos, "--out", tmp_path]
    assert run("convert", f"{__name__}:viewing", *given)[0] == 0
    report = Report.load(tmp_path / "model.report.json")
    assert {each.site for each in report.sensitivity if each.weights} == {"a: conv", "b.0: conv"}
    assert report.stages[2].sqnr > report.stages[1].sqnr > 25


def test_images_in_the_output_are_not_replaced(run, tmp_path, photos):
    folder = photos.rename(tmp_path / "model.calibration")
    code, text = run("convert", "tests.models:TinyResNet", "--size", 16, "--images", folder, "--out", tmp_path)
    assert (code, "another --out" in text) == (2, True)


def test_a_late_failure_keeps_the_training(run, tmp_path, photos):
    (tmp_path / "val/0").mkdir(parents=True)
    (tmp_path / "val/0/broken.png").write_text("no")
    given = ["--size", 16, "--steps", 2, "--labels", tmp_path / "val", "--images", photos, "--out", tmp_path / "out"]
    code, text = run("convert", "tests.models:TinyResNet", *given)
    assert (code, "broken.png" in text, [each.name for each in (tmp_path / "out").iterdir()]) == (
        2,
        True,
        ["model.resume"],
    )


# A group that outlives the command has threads that now and then abort the process as it exits.
ENDS_ITS_GROUP = """
import weakref, torch.distributed as dist
from bitwright.cli import main
groups, destroy = [], dist.destroy_process_group
dist.destroy_process_group = lambda: (groups.append(weakref.ref(dist.group.WORLD)), destroy())
try:
    main()
finally:
    assert [group() for group in groups] == [None]
"""


def test_convert_under_torchrun(tmp_path, photos):
    save_file(TinyResNet().state_dict(), tmp_path / "weights")  # the ranks' own generators are not seeded
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    (tmp_path / "command.py").write_text(ENDS_ITS_GROUP)
    command += [tmp_path / "command.py", "convert", "tests.models:TinyResNet", "--size=16", "--steps=4", "--device=cpu"]
    command += ["--weights", tmp_path / "weights"]
    done = subprocess.run(
        [*command, "--images", photos, "--out", tmp_path], capture_output=True, text=True, timeout=240, cwd=ROOT
    )
    assert (done.returncode, done.stdout.count("give the ranges of training.")) == (0, 1), done.stderr
    _, calibrated, tuned = Report.load(tmp_path / "model.report.json").stages
    assert tuned.sqnr > calibrated.sqnr


def test_convert_tells_the_cost_and_the_doubtful_forms_and_takes_yuv(run, photos, tmp_path):
    command = ["convert", "tests.models:TinyResNet", "--size", 16, "--images", photos, "--steps", 0, "--yuv"]
    code, text = run(*command, "--out", tmp_path / "out")
    report, page = Report.load(tmp_path / "out/model.report.json"), (tmp_path / "out/model.report.html").read_text()
    assert (code, "[image_type] 3" in (tmp_path / "out/model.cfg").read_text()) == (0, True)
    assert report.cost.hardware_layers == bw.nnie.Simulator(tmp_path / "out/model.cfg").cost.hardware_layers
    for shown in (text, page):
        assert ("A rough estimate of the latency" in shown, "YUV420SP input" in shown) == (True, True)
    assert "--yuv does not apply to Int8" in run(*command, "--out", tmp_path / "int8", "--target", "int8")[1]


@pytest.mark.thorough
def test_onnx_input_against_onnxruntime(run, tmp_path, outside_data):
    pytest.importorskip("onnxruntime")
    runtime = pytest.importorskip("onnxruntime")
    path, folder = outside_data("weights/FastestDet.onnx"), tmp_path / "photos"
    folder.mkdir()
    for photo in sorted(outside_data("coco128/train").glob("*.jpg"))[:3]:
        shutil.copyfile(photo, folder / photo.name)
    assert open_source(path, None, None, None).any_batch
    code, text = run("convert", path, "--bgr", "--images", folder, "--out", tmp_path / "out", "--steps", 0)
    assert (code, "The network ends after Conv_253" in text) == (0, True)
    simulator, session = bw.nnie.Simulator(tmp_path / "out/model.cfg"), runtime.InferenceSession(path)
    x = simulator.load(photo)
    (expected,) = session.run(None, {session.get_inputs()[0].name: x.numpy() * 256 / 255})  # the cfg has 1/256
    presence, boxes, classes = simulator.run(x, quantized=False).values()
    got = torch.cat([presence.sigmoid(), boxes, classes.softmax(1)], 1)
    torch.testing.assert_close(got, torch.tensor(expected), rtol=0, atol=1e-3)


def test_compare_names_the_first_wrong_layer(run, tmp_path, outside_data):
    folder = shutil.copytree(outside_data("nnie_mapper_dump"), tmp_path / "dump", copy_function=shutil.copyfile)
    assert run("compare", folder / "sfd_simulator.cfg")[0] == 0
    weights = folder / "mapper_param/conv7_2_blob0_weight.float"
    weights.write_text("\n".join(reversed(weights.read_text().split())))
    code, text = run("compare", folder / "sfd_simulator.cfg")
    assert (code, "goes wrong is conv7_2:" in text) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resnet18"], "names no model"),
        (["torchvision:nope"], "has no model"),
        (["nowhere:make"], "Cannot import"),
        (["elsewhere/random.py:random"], "is missing"),
        (["tests.models:nothing"], "has nothing named"),
        (["tests.models:Net"], "takes no arguments"),
        (["tests.models:TinyResNet", "--size", "16", "--mean", "123.7"], "scale=1"),
        (["missing.onnx"], "missing"),
        (["tests.models:TinyResNet"], "--size"),
        (["tests.models:TinyResNet", "--size", "big"], "--size is 'big'"),
        (["tests.models:TinyResNet", "--size", "16", "--std", "0"], "above 0"),
        (["tests.models:TinyResNet", "--size", "16", "--bits", "4"], "bits=8"),
        (["tests.models:TinyResNet", "--size", "16", "--grey"], "--grey for one"),
        (["tests.models:TinyResNet", "--size", "16", "--labels", "missing.csv"], "missing"),
        (["tests.models:TinyResNet", "--bits", "16", "--high-precision", "1"], "every layer"),
        (["tests.models:TinyResNet", "--size", "16", "--output", "block"], "'blocks'"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(run, tmp_path, photos, arguments, message):
    if arguments[0].endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    code, text = run("convert", *arguments, "--images", photos, "--out", tmp_path / "out")
    assert (code, message in text, (tmp_path / "out").exists()) == (2, True, False), text


def prefixed(state, prefix):
    return {prefix + key: x for key, x in state.items()}


CHECKPOINTS = {
    "bare": lambda state: state,
    "wrapped": lambda state: prefixed(state, "_orig_mod.module."),
    "nested": lambda state: {"epoch": 3, "args": argparse.Namespace(lr=1), "run": {"net": prefixed(state, "module.")}},
    "averaged": lambda state: {"n_averaged": torch.tensor(7), **prefixed(state, "module.")},
    "with_ema": lambda state: {"ema": {key: x * 0 for key, x in state.items()}, "state_dict": state},
}


@pytest.mark.parametrize("form", CHECKPOINTS)
def test_weights_as_people_save_them(tmp_path, form):
    trained, model = TinyResNet(), TinyResNet()
    torch.save(CHECKPOINTS[form](calibrated(trained, images()).state_dict()), tmp_path / "last.pth")
    assert "settings" in load_weights(model, tmp_path / "last.pth")
    assert_same_state(model.state_dict(), trained.state_dict())


def test_bad_weights_are_refused_and_run_nothing(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model, path = TinyResNet(), tmp_path / "weights.pt"
    before, other = {key: x.clone() for key, x in model.state_dict().items()}, TinyResNet().state_dict()
    for content, message in [
        (Trap(), "could run code"),
        ({**other, "fc.bias": torch.zeros(7)}, r"fc.bias is \[7\]"),
        ({"student": other, "teacher": before}, "several models"),
        ([1, 2], "no state_dict"),
    ]:
        torch.save(content, path)
        with pytest.raises(bw.BitwrightError, match=message):
            load_weights(model, path)
    path.write_bytes(path.read_bytes()[:50])
    with pytest.raises(bw.BitwrightError, match="Cannot read"):
        load_weights(model, path)
    assert not (tmp_path / "ran").exists()
    assert_same_state(model.state_dict(), before)


def test_convert_to_int8(run, tmp_path, photos, device):
    model, out = TinyResNet().eval(), tmp_path / "out"
    save_file(model.state_dict(), tmp_path / "weights")
    command = ["convert", "tests.models:TinyResNet", "--images", photos, "--out", out, "--size", 16]
    for flags in (["--target", "int4"], ["--per", "group"], ["--target", "int8", "--bits", 16]):
        code, text = run(*command, *flags)
        assert (code, flags[-2] in text, out.exists()) == (2, True, False)
    given = ["--weights", tmp_path / "weights", "--steps", 2, "--device", device]
    code, text = run(*command, *given, "--target", "int8", "--per", "group")
    assert (code, "7 weighted layers in integers and 0 in float" in text) == (0, True)
    assert sorted(each.name for each in out.iterdir()) == ["model.onnx", "model.report.html", "model.report.json"]
    x = pixels_of(photos) / 255
    assert 1e-4 < (Session(out / "model.onnx")([x])[0] - model(x)).abs().max() < 0.05


def small():
    return nn.Sequential(conv(3), nn.ReLU(), conv())


def test_int8_keeps_the_ranges_that_the_weights_trained_with(run, tmp_path, photos):
    x = pixels_of(photos) / 255
    model = calibrated(small(), x / 2, target=bw.Int8(), ranges="learned").eval()  # no method would choose these
    save_file(model.state_dict(), weights := tmp_path / "weights")
    command = ["convert", f"{__name__}:small", "--images", photos, "--out", tmp_path, "--size", 16, "--target", "int8"]
    command += ["--weights", tmp_path / "weights", "--steps", 0]
    assert run(*command)[0] == 0
    assert relative_error(Session(tmp_path / "model.onnx")([x])[0], model(x)) < 1e-3
    assert "Warning: The export is not fine" in run(*command, "--scale", 1)[1]
    save_file(calibrated(small(), x).state_dict(), tmp_path / "weights")
    code, text = run(*command)
    assert (code, "trained for NNIE" in text) == (2, True)
    save_file({key: x for key, x in calibrated(small(), x).state_dict().items() if "settings" not in key}, weights)
    code, text = run(*command)  # as version 1, which cannot say so
    assert (code, "for another target" in text, "did not record its target" in text) == (0, True, True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_onnx_file_of_any_size_keeps_its_batch_and_is_not_replaced(run, tmp_path, photos):
    pytest.importorskip("onnxruntime")
    path, axes = tmp_path / "model.onnx", {"x": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(small(), (images(1),), path, dynamo=False, opset_version=13, input_names=["x"], dynamic_axes=axes)
    command = ["convert", path, "--images", photos, "--out", tmp_path, "--size", 16, "--target", "int8", "--steps", 0]
    before, (code, text) = path.read_bytes(), run(*command)
    assert (code, "another --out" in text, path.read_bytes()) == (2, True, before)
    assert run(*command, "--name", "other")[0] == 0
    assert len(Session(tmp_path / "other.onnx")([images(3)])[0]) == 3
    assert "already quantized" in run("convert", tmp_path / "other.onnx", *command[2:])[1]


def test_a_tensor_that_is_zero_on_noise_does_not_stop_the_dry_run(photos, tmp_path):
    model = nn.Sequential(conv(3, 1, 1), nn.AdaptiveAvgPool2d(1), nn.ReLU(), conv(1, 2, 1))
    model[0].weight.data.fill_(-1)
    model[0].bias.data.fill_(2.0)  # above the sum of the photos' channels, and below that sum with noise added
    assert bw.convert(model, photos, tmp_path, size=8, target="int8", steps=0).export.path.exists()


def one_at_a_time():
    return Net(lambda m, x: m.a(x.view(1, 3, 16, 16)), a=conv(3))


def test_a_model_with_a_fixed_batch_converts_to_int8(run, tmp_path, photos):
    given = ["--images", photos, "--out", tmp_path, "--size", 16, "--target", "int8", "--steps", 0, "--batch", 1]
    code, text = run("convert", f"{__name__}:one_at_a_time", *given)
    assert (code, "one image at a time" in text) == (0, True), text


def test_a_file_is_not_taken_for_a_module_of_its_name(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "random.py").write_text("import torch\nrandom = torch.nn.Linear(2, 7)")
    assert bw.load(f"{tmp_path / 'random.py'}:random").out_features == 7
    assert hasattr(sys.modules["random"], "shuffle")


def test_the_scale_as_help_shows_it(run, tmp_path, photos):
    given = ["--size", 8, "--steps", 0, "--scale", "1/255", "--images", photos, "--out", tmp_path]
    code, text = run("convert", f"{__name__}:small", *given)
    assert (code, str(bw.nnie.Preprocess()) in text) == (0, True)
