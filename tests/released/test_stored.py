"""What users stored with the release opens whole. `record.py` made the files."""

import copy
import io
import json
import pkgutil
import shutil
import warnings
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.cli import main
from tests.models import Net, assert_same_state, calibrated, relative_error
from tests.released.models import CASES, PREPROCESS, OtherLayers, Transformer, frozen_norms, training_step

FOLDER = Path(__file__).parents[1] / "data/released"
EXPECTED = torch.load(FOLDER / "expected.pth")
EXAMPLES = PREPROCESS(EXPECTED["pixels"])
X = EXAMPLES[:8]


def unpickled(name):
    return torch.load(FOLDER / f"{name}.pickle", weights_only=False)


def saved_again(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_state_dict(name, suffix="pth"):
    build, options = CASES[name]
    model = bw.prepare(build(), X[:2], **options)
    model.load_state_dict(torch.load(FOLDER / f"{name}.{suffix}"))
    return model


OPENERS = {
    "state_dict": from_state_dict,
    "pickle": unpickled,
    "pickle, copied": lambda name: copy.deepcopy(unpickled(name)),
    "pickle, saved again": lambda name: saved_again(unpickled(name)),
    "state_dict, then pickled": lambda name: saved_again(from_state_dict(name)),
}


@pytest.mark.parametrize("way", OPENERS)
@pytest.mark.parametrize("name", CASES)
def test_a_prepared_model_gives_the_same_outputs_and_trains_alike(name, way):
    model, expected = OPENERS[way](name), EXPECTED[name]
    if (name, "state_dict" in way) == ("nnie_frozen", True):  # its image was rounded twice, and the chip rounds it once
        assert (
            0
            < relative_error(model.eval()(X), expected["float"])
            < 1.2 * relative_error(expected["eval"], expected["float"])
        )
        assert bw.report(model).rows == bw.report(unpickled(name)).rows
        return
    # Another CPU may round a few values the other way. That is far less than all of rounding does.
    tolerance = relative_error(expected["float"], expected["eval"]) / 5
    assert relative_error(model.eval()(X), expected["eval"]) < tolerance
    with bw.float_mode(model):
        torch.testing.assert_close(model(X), expected["float"])
    y, gradient = training_step(model, X)
    assert relative_error(y, expected["train"]) < tolerance
    assert relative_error(gradient, expected["gradient"]) < 0.02


@pytest.mark.parametrize("name", ["nnie", "int8_learned"])
def test_version_2(name):
    """These files are `from_state_dict(name)` and its state_dict, as bitwright 0.2 saves them."""
    loaded = from_state_dict(name, "untuned.pth")
    loaded.load_state_dict(torch.load(FOLDER.parent / f"version2/{name}.pth"))
    for model in (loaded, torch.load(FOLDER.parent / f"version2/{name}.pickle", weights_only=False)):
        assert torch.equal(model.eval()(X), from_state_dict(name).eval()(X))


@pytest.mark.parametrize("name", CASES)
def test_a_pickle_keeps_its_state_and_its_report(name):
    model, stored = unpickled(name), torch.load(FOLDER / f"{name}.pth")
    kept = [key for key in stored if not key.endswith("bitwright.version")]
    assert_same_state({key: model.state_dict()[key] for key in kept}, {key: stored[key] for key in kept})
    then, now = bw.reporting.Report.load(FOLDER / f"{name}.json"), bw.report(model)
    assert (now.target, now.frozen, now.rows, now.floats) == (then.target, then.frozen, then.rows, then.floats)
    assert [each.name for each in bw.report(model, X[:4]).stages] == [each.name for each in then.stages]


def test_a_pickle_exports_as_its_state_dict_does(tmp_path):
    for way in ("pickle", "state_dict"):
        with pytest.warns(bw.BitwrightWarning, match="Prepare the model again") if way == "pickle" else nullcontext():
            bw.export_nnie(OPENERS[way]("nnie"), X[:1], tmp_path / way)
        bw.export_onnx(OPENERS[way]("int8_learned"), X, tmp_path / way / "model.onnx")
    for file in ("model.prototxt", "model.caffemodel", "model.cfg", "model.onnx"):
        assert (tmp_path / "pickle" / file).read_bytes() == (tmp_path / "state_dict" / file).read_bytes()


@pytest.mark.parametrize("name", ["uncalibrated", "graph_module", "folded", "nnieqat", "actnn"])
def test_other_whole_models(name):
    for model in (unpickled(name), saved_again(unpickled(name)), copy.deepcopy(unpickled(name))):
        assert relative_error(training_step(model, X)[0], EXPECTED[name]["train"]) < 2e-3


def test_a_model_whose_frozen_norms_now_fold(target):
    stored = unpickled(f"frozen_norms_{target.name}")
    with bw.float_mode(stored["model"]):
        exact = stored["model"](X)
    rounding = relative_error(stored["eval"], exact)
    assert relative_error(stored["model"](X), stored["eval"]) < rounding / 5
    model = bw.prepare(frozen_norms(), X).eval()
    model.load_state_dict(stored["state_dict"])
    for each in (model, saved_again(model)):
        if target == bw.Int8():
            assert torch.equal(each(X), stored["model"](X))
        else:  # the chip rounds nothing inside such a norm
            assert 0 < relative_error(each(X), exact) < rounding
    bw.calibrate(bw.prepare(model, X), EXAMPLES)
    assert len(bw.report(model).rows) < len(bw.report(stored["model"]).rows)
    assert 0 < relative_error(model(X), exact) < 1.5 * rounding


def test_a_transformer_computes_as_it_was_trained_until_it_is_prepared_again(tmp_path):
    stored = unpickled("transformer")
    ids, loaded, resumed = stored["ids"], Transformer().eval(), Transformer().eval()
    bw.prepare(loaded, ids, bw.Int8()).load_state_dict(stored["state_dict"])
    resumed.load_state_dict(stored["untuned"])
    checkpoint = shutil.copy(FOLDER / "transformer.resume", tmp_path)
    bw.finetune(bw.prepare(resumed, ids, bw.Int8()), ids, steps=2, checkpoint=checkpoint, progress=False)
    for model in (stored["model"], saved_again(stored["model"]), loaded, saved_again(loaded), resumed):
        torch.testing.assert_close(model(ids), stored["eval"])
    assert bw.export_onnx(loaded, ids, tmp_path / "model.onnx").integer_layers == 3
    bw.calibrate(bw.prepare(loaded, ids, bw.Int8()), ids)
    assert bw.export_onnx(loaded, ids, tmp_path / "model.onnx").integer_layers == 8


def addmm_then_linear(m, x):
    return F.linear(torch.addmm(m.bias, x, m.weight), m.weight)


def test_a_composite_call_shifts_no_stored_name(target):
    """The keys are those that version 0.1 wrote for this model."""
    parts = {"weight": nn.Parameter(torch.randn(4, 4)), "bias": nn.Parameter(torch.randn(4))}
    names = [":linear0:in0", ":linear0:out"][: 1 + (target == bw.Int8())]
    stored = {f"bitwright.{name}": torch.tensor([-9.0, 9.0]) for name in names}
    stored |= {"bitwright.version": torch.tensor(1), "bitwright.frozen": torch.tensor(0), **parts}
    model, x = Net(addmm_then_linear, **parts), torch.randn(3, 4) / 4
    expected = model(x)
    bw.prepare(model, x).eval().load_state_dict(stored)
    assert 0 < relative_error(model(x).clamp(-8, 8), expected.clamp(-8, 8)) < 0.1


def test_an_embedding_that_was_trained_in_float_stays_so_when_it_is_saved_again():
    ids, original = torch.randint(9, (4, 3)), nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 2))
    stored = calibrated(original, ids, target=bw.Int8()).state_dict()
    stored = {key: x for key, x in stored.items() if not key.endswith(("settings", "filled"))}  # as in version 1
    for _ in range(2):
        model = bw.prepare(copy.deepcopy(original), ids, bw.Int8())
        model.load_state_dict(stored)
        assert torch.equal(model[0](ids), original[0](ids))
        stored = model.state_dict()


def test_a_model_whose_ops_have_other_layers_now_keeps_its_ranges_and_its_outputs_names(tmp_path):
    stored, model = torch.load(FOLDER / "other_layers.pth"), bw.prepare(OtherLayers(), X).eval()
    names = list(stored["state_dict"])
    model.load_state_dict(stored["state_dict"])
    assert list(stored["state_dict"]) == names
    loaded = [max(-row.low, row.high) for row in bw.report(model).rows]
    bw.calibrate(model, EXAMPLES)
    assert loaded == pytest.approx([max(-row.low, row.high) for row in bw.report(model).rows], rel=1e-5)
    for each in (model, bw.prepare(model, X)):
        assert list(bw.export_nnie(each, X[:1], tmp_path).outputs.items()) == list(stored["outputs"].items())


def test_a_pickle_that_rounds_as_the_release_did_says_so_until_it_is_prepared_again(capsys):
    model = unpickled("nnie").eval()
    model(X)
    assert "call prepare() on it again" in capsys.readouterr().err
    bw.prepare(model, X[:2], **CASES["nnie"][1])
    assert [row.site for row in bw.report(model).rows] == [row.site for row in bw.report(from_state_dict("nnie")).rows]
    unpickled("graph_module")(X)
    assert not capsys.readouterr().err


def test_settings_that_were_saved_beside_a_model():
    stored = unpickled("settings")
    assert (stored["preprocess"], type(stored["compressor"])) == (PREPROCESS, bw.compress_activations)


@pytest.mark.parametrize("name", CASES)
def test_finetune_goes_on_from_a_resume_file(name, tmp_path):
    path = shutil.copy(FOLDER / f"{name}.resume", tmp_path)
    tuned = bw.finetune(from_state_dict(name, "untuned.pth"), EXAMPLES, steps=1, checkpoint=path, progress=False)
    assert tuned.steps == 2  # those in the file


def test_finetune_goes_on_from_a_resume_file_whose_frozen_norms_now_fold(target, tmp_path):
    path = shutil.copy(FOLDER / f"frozen_norms_{target.name}.resume", tmp_path)
    model = frozen_norms()
    model.load_state_dict(unpickled(f"frozen_norms_{target.name}")["state_dict"], strict=False)
    bw.calibrate(bw.prepare(model, X, target).eval(), EXAMPLES)
    state, before = copy.deepcopy(model.state_dict()), model(X)
    with pytest.raises(bw.BitwrightError, match="at least 2"):
        bw.finetune(model, EXAMPLES[:1], steps=1, checkpoint=path, progress=False)
    assert_same_state(model.state_dict(), state)
    assert torch.equal(model(X), before)
    assert bw.finetune(model, EXAMPLES, steps=1, checkpoint=path, progress=False).steps == 2  # those in the file


@pytest.mark.parametrize(("target", "flags"), [("nnie", ["--output", "2"]), ("int8", [])])
def test_convert_goes_on_from_a_resume_file(target, flags, tmp_path, capsys):
    shutil.copy(FOLDER / f"convert_{target}.resume", tmp_path / "model.resume")
    command = ["convert", "tests.released.models:plain", "--weights", FOLDER / "convert.pth", "--out", tmp_path]
    command += ["--images", FOLDER / "images", "--target", target, "--size", 8, "--steps", 1, "--std", "0.2,0.3,0.4"]
    with pytest.raises(SystemExit, match="0"):
        main([*map(str, command), *flags, "--device", "cpu"])
    assert "3 steps took" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["pooling.adaptive", "pooling.reduction"])
def test_the_lowerings_that_no_fixture_names_stay_too(name):
    assert callable(pkgutil.resolve_name(f"bitwright.nnie.lowering.{name}"))


@pytest.mark.parametrize("target", ["nnie", "int8"])
def test_an_onnx_models_resume_file_goes_on(target, tmp_path):
    pytest.importorskip("onnxscript")
    shutil.copy(FOLDER / f"imported_{target}.resume", tmp_path / "model.resume")
    with warnings.catch_warnings(action="ignore", category=bw.BitwrightWarning):  # of the softmax, which the host runs
        done = bw.convert(FOLDER / "imported.onnx", FOLDER / "images", tmp_path, target=target, steps=1, progress=False)
    assert "3 steps took" in str(done)


def test_a_retrained_onnx_model_inherits_no_progress(tmp_path, recwarn):
    pytest.importorskip("onnxscript")
    shutil.copy(FOLDER / "imported_int8.resume", tmp_path / "model.resume")
    model = bw.load(FOLDER / "imported.onnx")
    for x in model.parameters():
        x.data *= 1 + torch.randn_like(x) / 8
    assert "1 steps took" in str(bw.convert(model, FOLDER / "images", tmp_path, steps=1, progress=False))


def test_an_onnx_model_refuses_another_models_resume_file(tmp_path):
    pytest.importorskip("onnxscript")
    shutil.copy(FOLDER / "imported_nnie.resume", tmp_path / "model.resume")
    model = bw.load(FOLDER / "imported.onnx")
    model.get_submodule("boxes/Conv").reset_parameters()
    with pytest.raises(bw.BitwrightError, match="other weights or settings"):
        bw.convert(model, FOLDER / "images", tmp_path, steps=1, progress=False)


@pytest.mark.parametrize("flags", ["", "--output act/Mul"])
def test_an_onnx_models_export_has_the_names_that_it_had(flags, tmp_path, run):
    pytest.importorskip("onnxscript")
    command = ["convert", FOLDER / "imported.onnx", "--images", FOLDER / "images", "--out", tmp_path, "--steps", 0]
    assert run(*command, *flags.split())[0] == 0
    simulator = bw.nnie.Simulator(tmp_path / "model.cfg")
    names = [*simulator.input_shapes, *simulator.run(torch.zeros(1, 3, 8, 8))]
    assert names == json.loads((FOLDER / "imported.json").read_text())[flags]
