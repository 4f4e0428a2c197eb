"""What `convert` does before and after fine-tuning: ranges for channels, equalization, stand-ins and 16-bit layers."""

import copy
import re
import shutil
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import bitwright as bw
from bitwright.graph.rescaled import Rescaled
from bitwright.graph.stand_in import StandInReLU
from bitwright.io.weights import load_weights
from bitwright.nnie import Preprocess
from bitwright.reporting import Report
from bitwright.tuning.equalization import survey
from bitwright.tuning.mixed_precision import fewest_modules
from bitwright.tuning.stand_ins import added_loss
from tests import writing
from tests.models import Net, assert_same_state, conv, photos, relative_error
from tests.nnie.opencv import run_in_opencv
from tests.tuning.test_equalization import edges, lopsided, with_means

DATA = Path(__file__).parent / "data"


@pytest.fixture
def folder(tmp_path):
    (found := tmp_path / "photos").mkdir()
    for index, photo in enumerate(photos(32).sigmoid()):
        Image.fromarray((255 * photo).byte().permute(1, 2, 0).numpy()).save(found / f"{index}.png")
    return found


def convert(model, folder, out="out", **options):
    return writing.convert(folder, folder.parent / out, model, **{"size": 16, "mean": 0.5, **options})


def uneven():
    torch.manual_seed(1)
    model = lopsided(nn.SiLU)
    with torch.no_grad():  # the outputs vary about zero, so that their errors show
        model[2].weight *= 30
        model[4].bias -= model(photos(8).sigmoid() - 0.5).mean((0, 2, 3))
    return model


def kinds(model):
    return [type(each) for each in model.modules()]


def run_files(done, x, target=bw.NNIE):
    return target().load_export(done.export, done.model, x.device)([x])[0]


@pytest.mark.parametrize("target", [bw.NNIE, bw.Int8])
@pytest.mark.filterwarnings("ignore:The export is not fine")
def test_equalization_lowers_the_files_error_and_keeps_the_float_function(target, folder, device):
    model, x = uneven(), Preprocess(0.5)((255 * photos(8).sigmoid()).round()).to(device)
    plain, done = (
        convert(model, folder, str(on), target=target.name, equalize=on, device=device) for on in (False, True)
    )
    expected = model.to(device)(x)
    with bw.float_mode(done.model):
        assert relative_error(done.model(x), expected) < 1e-5
    errors = [relative_error(run_files(each, x, target).to(device), expected) for each in (plain, done)]
    assert errors[1] < errors[0] / 2
    assert [Rescaled in kinds(each) for each in (model, plain.model, done.model)] == [False, False, True]
    assert "Equalized the channels" in str(done)
    assert "Equalized" not in str(plain)


def test_a_range_for_each_channel_is_the_default_and_keeps_the_outputs_names(folder):
    done = {per: convert(writing.tiny(), folder, str(per), per=per) for per in (None, "tensor")}
    assert [each.report.target for each in done.values()] == ["NNIE(bits=8, per='channel')", "NNIE(bits=8)"]
    assert ["Scale" in each.export.cfg.with_suffix(".prototxt").read_text() for each in done.values()] == [True, False]
    assert done[None].export.outputs == done["tensor"].export.outputs


@pytest.mark.parametrize("per", ["tensor", "channel"])
@pytest.mark.filterwarnings("ignore:The export is not fine")
def test_a_checkpoint_is_exported_as_it_was_trained(per, folder, tmp_path):
    model = bw.prepare(uneven(), photos(1), bw.NNIE(per=per), preprocess=Preprocess(0.5))
    bw.calibrate(model, [photos(8)])
    torch.save(model.state_dict(), tmp_path / "trained.pth")
    done = convert(uneven(), folder, weights=tmp_path / "trained.pth")
    assert (done.report.target, Rescaled in kinds(done.model)) == (repr(bw.NNIE(per=per)), False)


def with_relu6():
    """Only the second ReLU6 ever reaches its ceiling."""
    torch.manual_seed(2)
    model = nn.Sequential(conv(3, 64), nn.ReLU6(), conv(64, 64, groups=64), nn.ReLU6(), conv(64, kernel=1))
    model[2].weight.data *= 100
    return model.eval()


@pytest.mark.parametrize("build", [uneven, with_relu6])
def test_the_converted_model_is_stored_and_exported_again(build, folder, tmp_path):
    done = convert(build(), folder, stand_ins=True, steps=2)
    torch.save(done.model.state_dict(), tmp_path / "state.pth")
    torch.save(done.model, tmp_path / "whole.pth")
    again = convert(build(), folder, "again", weights=tmp_path / "state.pth")
    assert {Rescaled, StandInReLU} & set(kinds(again.model))
    files = [each.export.cfg.with_suffix(".caffemodel").read_bytes() for each in (done, again)]
    assert files[0] == files[1]
    assert torch.equal(torch.load(tmp_path / "whole.pth", weights_only=False)(x := photos(2)), done.model(x))


def with_edges():
    torch.manual_seed(4)
    model = with_means(nn.ReLU6, edges(8))
    model.insert(1, nn.BatchNorm2d(8).eval())
    return model


def half_with_edges():
    return with_edges().half()


def test_a_constant_channel_is_exported_resumed_and_stored(folder, tmp_path, device, monkeypatch):
    monkeypatch.setattr(bw.NNIE, "max_extra_traffic", 1.0)
    interrupted(with_edges(), folder, steps=2, device=device)
    done, x = convert(with_edges(), folder, steps=2, device=device), photos(4).sigmoid().to(device) - 0.5
    assert (done.model[0].out_channels, done.model[3].weight.shape) == (9, (8, 9, 3, 3))
    assert relative_error(run_files(done, x).to(device), with_edges().to(device)(x)) < 0.05
    torch.save(done.model.state_dict(), tmp_path / "state.pth")
    again = convert(with_edges(), folder, "again", weights=tmp_path / "state.pth", device=device)
    assert len({each.export.cfg.with_suffix(".caffemodel").read_bytes() for each in (done, again)}) == 1


def test_opencv_runs_a_constant_channel_as_the_original_model(folder, monkeypatch):
    monkeypatch.setattr(bw.NNIE, "max_extra_traffic", 1.0)
    done, x = convert(with_edges(), folder, mean=0, scale=1 / 256), photos(4).sigmoid()
    assert done.model[0].out_channels == 9
    assert relative_error(run_in_opencv(done.export, x)[0], with_edges()(x)) < 1e-4


def test_a_constant_channel_without_an_activation_is_saved_for_two_readers(folder, monkeypatch):
    monkeypatch.setattr(bw.NNIE, "max_extra_traffic", 1.0)
    first = with_means(nn.Identity)[0]
    model = Net(lambda m, x: m.a(y := m.first(x)) + m.b(y), first=first, a=edges(1), b=edges(8))
    done = convert(model.eval(), folder, steps=1)
    assert (done.model.a.in_channels, done.model.b.in_channels) == (9, 9)


def test_a_constant_channel_goes_again_if_the_checkpoint_does_not_fit(tmp_path):
    model, state = with_edges(), load_file(DATA / "equalized/constant.safetensors")
    loaded = bw.load(f"{__name__}:with_edges", weights=DATA / "equalized/constant.safetensors")
    assert (loaded[3].in_channels, relative_error(loaded(x := photos(4) / 4), model(x)) < 0.02) == (9, True)
    save_file(state | {"6.bias": torch.zeros(3)}, tmp_path / "wrong.safetensors")
    with pytest.raises(bw.BitwrightError, match=r"6\.bias"):
        load_weights(model, tmp_path / "wrong.safetensors")
    assert_same_state(model.state_dict(), with_edges().state_dict())
    assert model[3].groups == 8


def test_a_checkpoint_with_a_constant_channel_fits_lazy_and_half_layers_and_spares_others():
    path, lazy, other = DATA / "equalized/constant.safetensors", with_edges(), with_edges()
    lazy[0], lazy[3] = nn.LazyConv2d(8, 3, padding=1), nn.LazyConv2d(8, 3, padding=1, groups=8)
    load_weights(lazy, path)
    assert torch.equal(lazy.eval()(x := photos(2)), bw.load(f"{__name__}:half_with_edges", weights=path)(x))
    other[1] = nn.BatchNorm2d(8, affine=False)
    with pytest.raises(bw.BitwrightError, match="does not fit"):
        load_weights(other, path)
    assert other(x).shape[1] == 64


@pytest.mark.filterwarnings("ignore:The export is not fine")
def test_a_model_that_cannot_take_a_constant_channel_is_equalized_without(folder, monkeypatch):
    monkeypatch.setattr(bw.NNIE, "max_extra_traffic", 1.0)

    def forward(m, x):
        return m.rest(m.first(x).view(-1, 8, 16, 16) if m.first[0].out_channels != 8 else m.first(x))

    plain, tail = with_edges(), nn.Sequential(conv(64), nn.ReLU(), conv(kernel=1))
    tail[0].weight.data[:4] *= 300
    tail[2].weight.data[:, :4] /= 300
    with torch.inference_mode():
        done = convert(Net(forward, first=plain[:3], rest=plain[3:] + tail).eval(), folder, steps=1)
    assert ("Equalized" in str(done), done.model.first[0].out_channels) == (True, 8)


def test_stand_ins_are_offered_with_both_prices_and_then_trained_in(folder):
    plain = convert(with_relu6(), folder, size=64)
    saving = re.search(r"--stand-ins .* for 1 activation. That saves about (\S+) of .* adds \d+%", str(plain))
    done = convert(with_relu6(), folder, "cheap", size=64, stand_ins=True, steps=2)
    assert (type(done.model[1]), type(done.model[3]) is StandInReLU, StandInReLU in kinds(plain.model)) == (
        StandInReLU,
        False,
        False,
    )
    assert plain.report.cost.latency_ms - done.report.cost.latency_ms == pytest.approx(float(saving[1]), abs=0.05)
    assert re.search(r"A ReLU stands in for 1 activation.*\n.*latency from", str(done))


@pytest.mark.parametrize("activation", [nn.ReLU6(inplace=True), nn.Hardswish(), Net(lambda m, x: x * x.sigmoid())])
def test_the_error_of_stand_ins_is_measured(activation):
    model, x = with_relu6(), photos(8)
    model[3] = copy.deepcopy(activation)
    expected, replaced = model(x), nn.Sequential(*model[:3], nn.ReLU(), model[4])(x)
    bw.calibrate(bw.prepare(model, x), [x])
    share = (relative_error(replaced, expected) / relative_error(model(x), expected)) ** 2
    assert added_loss(model, ["3"], [(x,)]) == pytest.approx(share, rel=1e-3)


def test_the_teacher_keeps_the_activation_that_a_relu_stands_in_for():
    model, x = with_relu6(), photos(16)
    expected = model(x)
    model[3] = StandInReLU(nn.functional.relu6)
    before = relative_error(model(x), expected)
    bw.finetune(bw.prepare(model, x[:1]), x, steps=30, progress=False)
    assert relative_error(model(x), expected) < 0.95 * before


def interrupted(model, folder, **options):
    with mock.patch.object(Report, "save", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        convert(model, folder, **options)


def test_a_resumed_run_makes_the_same_choices_on_other_images(folder):
    options = {"high_precision": 1, "stand_ins": True}
    interrupted(uneven(), folder, steps=3, **options)
    for path in list(folder.iterdir())[:8]:
        path.unlink()
    with pytest.raises(bw.BitwrightError, match="other weights or settings"):
        convert(uneven(), folder, steps=1, equalize=False, **options)
    with mock.patch("bitwright.conversion_tuning.survey", side_effect=AssertionError):
        assert "3 steps took" in str(convert(uneven(), folder, steps=1, **options))


def test_an_older_resume_file_goes_on_after_a_second_stop(folder, tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(DATA / "released/convert_nnie.resume", tmp_path / "out/model.resume")
    options = {"weights": DATA / "released/convert.pth", "size": 8, "std": "0.2,0.3,0.4", "mean": None, "output": "2"}
    interrupted("tests.released.models:plain", folder, steps=4, **options)
    assert "4 steps took" in str(convert("tests.released.models:plain", folder, steps=1, **options))


def test_the_stored_resume_file_and_checkpoint_of_an_equalized_model(folder, tmp_path):
    (tmp_path / "out").mkdir()
    shutil.copy(DATA / "equalized/model.resume", tmp_path / "out")
    done = convert(uneven(), folder, weights=DATA / "equalized/float.safetensors", steps=1)
    assert "3 steps took" in str(done)
    trained = bw.load(f"{__name__}:uneven", weights=DATA / "equalized/converted.safetensors")
    original = bw.load(f"{__name__}:uneven", weights=DATA / "equalized/float.safetensors")
    assert relative_error(trained(x := photos(4) / 4), original(x)) < 0.05


def delicate():
    """The third layer takes a small difference of large values. The others are harmless."""
    torch.manual_seed(3)
    model = nn.Sequential(conv(3), conv(kernel=1), conv(groups=8), conv(kernel=1), nn.Flatten()).eval()
    with torch.no_grad():
        model[1].bias.fill_(3.0)
        model[2].weight -= model[2].weight.mean((2, 3), keepdim=True)
    model[2].padding = (0, 0)
    return model


@pytest.mark.parametrize("steps", [0, pytest.param(2, marks=pytest.mark.thorough)])
def test_an_accepted_loss_gets_the_fewest_wide_layers(steps, folder):
    options = {"task": "other", "equalize": False, "steps": steps}
    plain = convert(delicate(), folder, **options).report.evaluation.loss
    done = convert(delicate(), folder, max_loss=plain / 3, **options)
    assert (done.report.verdict.fine, done.report.evaluation.loss < plain / 3) == (True, True)
    assert re.search(rf"16 bits for: {'.*' if steps else ''}2.*\n.*latency from", str(done))
    assert "16 bits" not in str(convert(delicate(), folder, max_loss=2 * plain, **options))


def test_a_loss_that_is_out_of_reach_is_not_fine(folder):
    with pytest.warns(bw.BitwrightWarning, match="over the limit"):
        done = convert(delicate(), folder, task="other", max_loss=1e-9)
    assert ("16 bits already" in str(done), "--high-precision" in str(done)) == (True, False)
    assert {row.format for row in done.report.rows} == {"GFPQ-16"}


@pytest.mark.parametrize("needed", range(1, 12))
def test_the_search_finds_the_fewest(needed):
    benefits = {frozenset([f"{rank:02}"]): 1 / (1 + rank) for rank in range(11)}
    assert fewest_modules(benefits, lambda paths: len(paths) >= needed) == [f"{rank:02}" for rank in range(needed)]


@pytest.mark.parametrize(
    "options",
    [{"max_loss": each} for each in (0, -1, "1%", float("nan"), True, 5)] + [{"max_loss": 1, "high_precision": 1}],
)
def test_a_bad_limit_is_refused(options, folder):
    with pytest.raises(bw.BitwrightError, match="--max-loss"):
        convert(writing.tiny(), folder, **options)


def sharing(*widths):
    """Blocks with one activation between them, as Ultralytics has."""
    act = nn.SiLU()
    blocks = [nn.Sequential(conv(a, b), act) for a, b in pairwise(widths)]
    with torch.no_grad():
        blocks[0][0].weight[:4] *= 300
        blocks[1][0].weight[:, :4] /= 300
    return nn.Sequential(*blocks, conv(widths[-1], 2)).eval()


@pytest.mark.filterwarnings("ignore:The export is not fine", "ignore:The network ends")
def test_equalization_renames_no_output(folder):
    plain, done = (convert(sharing(3, 8, 8, 8), folder, str(on), output="2", equalize=on) for on in (False, True))
    assert done.export.outputs == plain.export.outputs
    assert Rescaled in kinds(convert(sharing(3, 8, 8, 8), folder).model)


def test_a_model_that_was_equalized_for_nnie_converts_to_int8(folder):
    model = nn.Sequential(conv(3), Rescaled("relu6", 2.0 ** torch.arange(8), torch.ones(8)), conv()).eval()
    assert convert(model, folder, target="int8", task="other").report.evaluation.loss < 0.1


def test_single_images_are_surveyed_as_many_as_batches(folder):
    with mock.patch("bitwright.conversion_tuning.survey", wraps=survey) as seen:
        convert(writing.tiny(), folder, batch=1)
    assert [len(x) for (x,) in seen.call_args.args[1]] == [1] * 16


@pytest.mark.filterwarnings("ignore:The network ends", "ignore:Of the model's outputs")
def test_outputs_with_the_batch_elsewhere_or_nowhere_are_scored(folder):
    model = Net(lambda m, x: (m.a(x).mean(2).permute(2, 0, 1).cumsum(0), torch.ones(1, 5, 4)), a=conv(3))
    assert convert(model, folder).report.evaluation.loss < 0.05
