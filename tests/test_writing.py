"""One rule for writing: nothing replaces a file that bitwright did not write, or that the call was given to read."""

import os
import resource
import shutil
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import bitwright as bw
from bitwright import conversion, demo
from bitwright.cli import main
from bitwright.io.ownership import append_record
from bitwright.nnie import Preprocess, caffe
from tests.models import Net, assert_same_state, calibrated
from tests.writing import contents, convert, export, save_photos, tiny

RELEASED = Path(__file__).parent / "data/released/export"  # by convert, export_nnie and simulate of the release
BARE = {"model.cfg", "model.prototxt", "model.stock.prototxt", "model.caffemodel", "model.manifest.json", "model.io.h"}
X = torch.rand(8, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def photos(tmp_path):
    return save_photos(tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


@pytest.fixture(params=["now", "released"])
def earlier(request, tmp_path):
    """A copy of a folder with an export named model, which has calibration images."""
    source = RELEASED if request.param == "released" else export(tmp_path / "first", 21).cfg.parent
    return shutil.copytree(source, tmp_path / "copy")


@contextmanager
def refused(folder, match):
    before = contents(folder), set(folder.rglob("*"))
    with pytest.raises(bw.BitwrightError, match=match):
        yield
    assert (contents(folder), set(folder.rglob("*"))) == before


def simulate(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["simulate", "--device=cpu", *map(str, arguments)])
    return stop.value.code


def test_photos_in_the_calibration_folder_are_kept(photos, out):
    mine = contents(save_photos(out / "model.calibration", 3, "holiday{}.jpg"))
    convert(photos, out)
    export(out)
    assert contents(out / "model.calibration") == mine


@pytest.mark.parametrize(
    "name",
    [
        *sorted(BARE),
        *("model.mean.txt", "model.calibration.txt", "model.calibration", "model.calibration/07.png"),
        *("model.report.html", "model.report.json", "model.resume", "model.onnx"),
    ],
)
def test_convert_refuses_a_users_file_before_the_long_work(photos, out, name, monkeypatch):
    (out / name).parent.mkdir(exist_ok=True)
    (out / name).write_text("104\n117\n123\n")
    monkeypatch.delattr(conversion, "install")
    with refused(out, f"{name} is in the way.*Move it away, or choose another --out"):
        convert(photos, out, steps=2, target="int8" if name.endswith(".onnx") else "nnie")


def test_the_demo_refuses_before_it_trains(out, monkeypatch):
    (out / "digits.cfg").write_text("mine")
    monkeypatch.delattr(demo, "_digits")
    with refused(out, "digits.cfg is in the way"):
        demo.run_demo(out)


def test_real_files_of_the_same_kinds_are_the_users(out):
    onnx = pytest.importorskip("onnx")
    weights = caffe.message("Weights").FromString((RELEASED / "model.caffemodel").read_bytes())
    weights.layer[0].MergeFromString(b"\x1a\x04data")  # a bottom, as Caffe saves it
    (out / "model.caffemodel").write_bytes(weights.SerializeToString())
    with refused(out, "model.caffemodel is in"):
        export(out)
    onnx.save(onnx.helper.make_model(onnx.GraphProto(name="mine"), producer_name="pytorch"), out / "model.onnx")
    with refused(out, "not an export"):
        bw.export_onnx(calibrated(tiny(), X, target=bw.Int8()), X, out / "model.onnx")
    save_file({"weight": X}, out / "last.safetensors", {"format": "pt"})
    with refused(out, "not a checkpoint"):
        bw.finetune(bw.prepare(tiny(), X), X, steps=1, checkpoint=out / "last.safetensors")
    for name, text in {"index.html": "<!doctype html>\n<title>bitwright</title>", "a.json": '{"version": 2}'}.items():
        (out / name).write_text(text)
        with refused(out, "not a report"):
            bw.report(bw.prepare(tiny(), X)).save(out / name)


@pytest.mark.parametrize("name", ["model.cfg", "model.prototxt", "model.caffemodel", "model.calibration/01.png"])
def test_a_file_of_an_earlier_export_that_the_user_replaced_is_theirs(earlier, name):
    (earlier / name).write_bytes(b"# mine\n" + (earlier / name).read_bytes())
    with refused(earlier, f"{name} is in the way"):
        export(earlier, 20)


def test_links_are_neither_replaced_nor_followed(earlier, tmp_path):
    for name in ("model.calibration", "model.prototxt"):
        (earlier / name).symlink_to((earlier / name).rename(tmp_path / name))
        with refused(tmp_path, f"{name} is in the way. It is a link|nor is {name}"):
            export(earlier, 20)
        (earlier / name).unlink()
        (tmp_path / name).rename(earlier / name)


def test_an_earlier_export_goes_as_a_whole_and_nothing_else_does(earlier, out):
    cfg = earlier / "model.cfg"
    cfg.write_text(cfg.read_text().replace("[log_level] 0", "[log_level] 3"))  # as the docs ask
    save_photos(earlier / "model.calibration", 1, "mine.png")
    others = {
        name: data
        for name, data in contents(earlier).items()
        if not name.startswith("model.") or "report" in name or "mine" in name
    }
    for options in ({"count": 20}, {"count": 20, "preprocess": None}, {"preprocess": None}):
        shutil.rmtree(out)
        export(out, seed=1, **options)
        export(earlier, seed=1, **options)
        assert contents(earlier) == others | contents(out)
    assert set(contents(out)) == BARE


def test_the_files_of_a_second_input_go_too(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    model = Net(lambda m, x, y: m.a(x) + m.b(y), a=nn.Conv2d(3, 2, 1), b=nn.Conv2d(3, 2, 1))
    x = torch.rand(20, 3, 8, 8)
    for _ in ("released", "now"):
        export(folder, name="two", preprocess=None)
        assert {each.name.replace("two", "model") for each in folder.glob("two*")} == BARE
        bw.export_nnie(model, (x, x), folder, name="two", preprocess=[Preprocess(), None], calibration=[(x, x)])


def test_every_kind_of_file_that_the_release_wrote_is_replaced(photos, tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    convert(photos, folder)
    assert bw.Int8().exported_files(folder, "int8") == {"int8.onnx"}
    assert simulate(folder / "model.cfg", "--out", folder / "outputs.safetensors") == 0
    old, new = contents(RELEASED), contents(folder)
    assert {name for name in old if old[name] == new[name] and name.startswith(("model", "out"))} <= {
        "model.cfg",
        "model.mean.txt",
    }


def test_an_export_without_weights_or_a_record_is_ours(out):
    bw.export_nnie(nn.MaxPool2d(2), X, out)
    (out / "model.stock.prototxt").unlink()
    export(out)
    assert b"Convolution" in (out / "model.caffemodel").read_bytes()


def test_a_list_that_the_user_wrote_stays_even_if_it_looks_like_ours(out):
    export(out)
    save_photos(out / "model.calibration", 2, "{:02}.png")
    (out / "model.calibration.txt").write_text("./model.calibration/00.png\n./model.calibration/01.png\n")
    before = contents(out)
    export(out)
    assert contents(out) == before
    with refused(out, "model.calibration.txt is in the way.*nor is model.calibration/00.png"):
        export(out, 20)


def test_a_record_speaks_only_for_its_own_export(out, tmp_path):
    export(out, 20)
    shutil.copy(out / "model.stock.prototxt", out / "best.stock.prototxt")
    with refused(out, "best.stock.prototxt is in"):
        export(out, name="best")
    (tmp_path / "outside").write_text("mine")
    append_record(out, "model.stock.prototxt", [*BARE, "model.mean.txt", "../outside", str(tmp_path / "outside")])
    export(out)
    assert (tmp_path / "outside").exists()


def test_a_file_that_arrives_during_the_work_is_kept(out):
    def batches():
        (out / "model.cfg").write_text("mine")
        yield torch.rand(20, 3, 8, 8)

    with pytest.raises(bw.BitwrightError, match="is in the way"):
        export(out, calibration=batches())
    assert contents(out) == {"model.cfg": b"mine"}


def test_empty_placeholders_and_our_own_files_are_replaced(out):
    model = calibrated(tiny(), X, target=bw.Int8())
    calls = {
        "a.onnx": lambda path: bw.export_onnx(model, X, path, dynamic_batch=False),
        "a.html": bw.report(model).save,
        "a.json": bw.report(model).save,
        "a.resume": lambda path: bw.finetune(bw.prepare(tiny(), X), X, steps=1, checkpoint=path, progress=False),
    }
    for name, call in calls.items():
        (out / name).touch()
        call(out / name)
        call(out / name)
    assert {name for name, data in contents(out).items() if data} == set(calls)


def test_simulate_replaces_only_its_own_output(out, capsys):
    cfg = export(out, 20).cfg
    save_file({"weight": X}, out / "weights.safetensors")
    before = contents(out)
    for name in ("weights.safetensors", "model.cfg", "model.caffemodel", "model.calibration/00.png"):
        assert (simulate(cfg, "--out", out / name), f"{name} is in the way" in capsys.readouterr().err) == (2, True)
    assert contents(out) == before
    assert [simulate(cfg, "--out", out / "outputs") for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_our_own_image_is_not_replaced_when_it_is_an_input(earlier, photos, tmp_path, link):
    link(earlier / "model.calibration/00.png", photos / "linked.png")
    classifier = tiny().append(nn.AdaptiveAvgPool2d(1))
    for call in (
        lambda: convert(photos, earlier),
        lambda: convert(save_photos(tmp_path / "photos2"), earlier, classifier, labels=tmp_path / "labels.csv"),
        lambda: export(earlier, calibration=photos),
        lambda: export(earlier, calibration=photos.iterdir()),
    ):
        (tmp_path / "labels.csv").write_text("photos/linked.png,0\nphotos/0.png,1\n")
        with refused(earlier, "linked.png is an input"):
            call()


def test_the_calibration_folder_cannot_be_its_own_source(earlier):
    with refused(earlier, "lie where the result goes"):
        export(earlier, calibration=earlier / "model.calibration")
    shutil.rmtree(earlier / "two.0.calibration", ignore_errors=True)  # which leaves no other images
    with refused(earlier, "lie where the result goes"):
        convert(earlier, earlier)


def test_an_output_folder_among_the_images_is_not_read_back(photos):
    for call in (lambda: convert(photos, photos / "out"), lambda: export(photos / "out", calibration=photos)):
        call()
        first = contents(photos)
        call()
        assert contents(photos) == first


@dataclass(frozen=True)
class Listing(bw.Int8):
    """Writes files that nothing could tell from a user's."""

    suffix: str = "txt"

    def export(self, model, example, folder, name, calibration, any_batch):
        (folder / f"{name}.{self.suffix}").write_text(str(len(calibration)))

    def describe_export(self, export, device):
        return ""


def test_another_target_keeps_the_rule_through_a_hidden_record(photos, out):
    (out / "model.bin").write_text("mine")
    convert(photos, out, target=Listing())
    convert(photos, out, target=Listing(suffix="csv"))
    assert {each.name for each in out.glob("model*") if "report" not in each.name} == {"model.bin", "model.csv"}
    with refused(out, "model.bin is in the way"):
        convert(photos, out, target=Listing(suffix="bin"))


@contextmanager
def full_disk(size):
    """Make the system fail each write past this size, in Python, C or Rust."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("kind", ["images", "onnx", "report", "resume", "convert"])
def test_a_full_disk_is_named_and_loses_nothing(photos, out, kind):
    model = calibrated(tiny(), X, target=bw.Int8())
    call = {
        "images": lambda: export(out, 20),
        "onnx": lambda: bw.export_onnx(model, X, out / "a.onnx", dynamic_batch=False),
        "report": lambda: bw.report(model).save(out / "a.html"),
        "resume": lambda: bw.finetune(model, X, steps=1, checkpoint=out / "a.resume", progress=False),
        "convert": lambda: convert(photos, out),
    }[kind]
    call()
    before = {key: x.clone() for key, x in model.state_dict().items()}
    with refused(out, f"Cannot write to {out}: File too large. Free some space"), full_disk(100):
        call()
    assert_same_state(model.state_dict(), before)


def test_a_tilde_is_the_home_folder(photos, tmp_path, out, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(out)
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "home_net.py").write_text("from tests.writing import tiny")
    save_file(tiny().state_dict(), tmp_path / "weights")
    done = convert("~/photos", "~/a", "~/home_net.py:tiny", weights="~/weights")
    done.report.save("~/r.json")
    assert bw.reporting.Report.load("~/r.json") == done.report
    export("~/b", calibration="~/photos")
    bw.finetune(done.model, X, steps=1, checkpoint="~/c", progress=False)
    assert simulate("~/b/model.cfg", "--images=~/photos/0.png", "--out=~/d") == 0
    assert ([(tmp_path / each).exists() for each in "abcd"], contents(out)) == ([True] * 4, {})
