import contextlib
import copy
import itertools
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import bitwright as bw
from bitwright.graph.inputs import CallForm, tensors_in
from bitwright.tuning import distillation
from bitwright.tuning.data import TuningData
from bitwright.tuning.run import DEFAULT_STEPS
from tests.models import (
    Net,
    TinyResNet,
    assert_same_state,
    calibrated,
    conv,
    photos,
    relative_error,
    settle_norms,
    unit,
)
from tests.two_ranks import on_two_ranks


def tune(model, batches, steps=4, **options):
    return bw.finetune(model, batches, steps=steps, progress=False, **options)


def state_of(model):
    return copy.deepcopy(model.state_dict())


class CoarseWeights(bw.NNIE):
    """In so small a network, 8-bit activations are most of the error, and no weights can change that."""

    weight_format = bw.GFPQ(8)


WIDE = {"target": CoarseWeights(16)}


@pytest.fixture
def pair():
    """A float model and a prepared copy."""
    exact = settle_norms(TinyResNet(), photos(64))
    return exact, bw.prepare(copy.deepcopy(exact), photos(1), **WIDE)


def test_it_lowers_the_error_on_unseen_inputs_and_the_files_have_the_gain(pair, device, tmp_path):
    exact, model = (each.to(device) for each in pair)
    data, unseen = photos(160), photos(256).to(device)
    before = relative_error(calibrated(exact, data.to(device), **WIDE)(unseen), exact(unseen))
    model.train()
    result = tune(model, DataLoader(TensorDataset(data, torch.zeros(160)), 16, shuffle=True), steps=12)
    assert all(module.training for module in model.modules())
    assert all(each.grad is None and each.requires_grad for each in model.parameters())
    assert (result.steps, result.error < result.calibrated_error) == (12, True)
    export = bw.export_nnie(model, unseen[:1], tmp_path, calibration=result.calibration)
    assert export.range_gaps == {}
    simulator = bw.nnie.Simulator(export.cfg)
    for layer in simulator.chip.network.layers:
        layer.blobs[:1] = [bw.fake_quantize(weight, bw.GFPQ(8)) for weight in layer.blobs[:1]]
    for got in (model.eval()(unseen), simulator.run(unseen)["fc"]):
        assert relative_error(got, exact(unseen)) < 0.7 * before


def select(y):
    return [each[each > 0.1].sort().values for each in y.sigmoid_()]


HEADS = {
    "map": lambda m, y: m.a(y),
    "nested": lambda m, y: {"boxes": (m.a(y) * 1000, None), "scores": [m.b(y).softmax(1)], "count": 3},
    "selection": lambda m, y: select(m.a(y)),
    "numpy": lambda m, y: torch.from_numpy(m.a(y).detach().numpy()),
}


@pytest.mark.parametrize("head", HEADS)
def test_any_output_structure(head):
    model = Net(lambda m, x: HEADS[head](m, m.body(x)), body=unit(3, 16, nn.SiLU), a=conv(16, 4), b=conv(16, 3))
    result = tune(bw.prepare(model, photos(1)), photos(48))
    assert result.error < 0.9 * result.calibrated_error


def test_several_inputs_of_changing_size_with_a_plain_argument():
    model = Net(lambda m, x, y, gain: m.b(m.a(x) + y * gain), a=conv(3), b=conv())
    batches = [(photos(6, size), torch.randn(6, 8, size, size), 0.5) for size in (8, 12) * 3]
    result = tune(bw.prepare(model, batches[0]), batches)
    assert result.error < result.calibrated_error


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_types(dtype):
    model = nn.Sequential(unit(3, 16), conv(16, 4)).to(dtype)
    result = tune(bw.prepare(model, photos(1).to(dtype)), photos(48).to(dtype))
    assert result.error < result.calibrated_error


def test_tied_computed_transposed_and_frozen_weights():
    normed = nn.utils.parametrizations.weight_norm(conv())
    parts = {"a": conv(3), "b": conv(), "c": conv(), "d": normed, "e": nn.ConvTranspose2d(8, 4, 2, 2), "f": conv(4, 4)}
    model = Net(lambda m, x: m.f(m.e(m.d(m.c(m.b(m.a(x)))))), **parts)
    model.c.weight = model.b.weight
    before = state_of(model.f.requires_grad_(False))
    result = tune(bw.prepare(model, photos(1)), photos(48))
    assert (result.error < result.calibrated_error, model.c.weight is model.b.weight) == (True, True)
    assert_same_state(model.f.state_dict(), before)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_in_eval_mode(reentrant):
    parts = {"a": unit(3, 8, nn.Identity), "b": nn.Sequential(nn.ReLU(), conv()), "c": conv()}
    model = bw.prepare(Net(lambda m, x: m.c(checkpoint(m.b, m.a(x), use_reentrant=reentrant)), **parts), photos(1))
    with pytest.warns(bw.BitwrightWarning, match="No gradient") if reentrant else contextlib.nullcontext():
        assert tune(model, photos(48)).steps == (0 if reentrant else 4)


def test_the_error_does_not_depend_on_the_batch_size():
    model, data = nn.Sequential(conv(3), nn.Flatten(), nn.Linear(8 * 16 * 16, 1)), photos(48)
    single, whole = (tune(bw.prepare(copy.deepcopy(model), data), data.split(size), steps=0) for size in (1, 48))
    assert single.error == pytest.approx(whole.error, rel=0.05)


def one_rank(rank, folder):
    torch.manual_seed(rank)  # other weights and other data
    model = bw.prepare(TinyResNet(), photos(1), **WIDE)
    ends = []
    real = distillation.Distillation.step
    distillation.Distillation.step = lambda self, *rest: (real(self, *rest), ends.append(self.values.clone()))[0]
    result = tune(model, photos(24 + 16 * rank))
    return model.state_dict(), ends[-1], result.error, result.calibration


def test_two_ranks_stay_equal(tmp_path):
    torch.testing.assert_close(*on_two_ranks(one_rank, tmp_path), rtol=0, atol=0)


def test_training_that_does_harm_is_thrown_away(pair, monkeypatch):
    data, (exact, model) = photos(48), pair
    monkeypatch.setattr(distillation, "WEIGHT_RATE", 10.0)
    monkeypatch.setattr("bitwright.tuning.gptq.round_layer", lambda layer, hessian: layer.weight.mul_(2))
    result = tune(model, data)
    assert result.error == result.calibrated_error
    assert_same_state({key: model.state_dict()[key] for key in exact.state_dict()}, exact.state_dict())


@pytest.mark.parametrize("count", [1, 20, 80])
def test_no_steps_only_calibrates(pair, count):
    exact, model = pair
    result = tune(model.requires_grad_(False), photos(count), steps=0)
    assert sum(len(x) for (x,) in result.calibration) >= min(count, 20)
    expected = bw.prepare(exact, photos(1), **WIDE)
    bw.calibrate(expected, result.calibration)
    assert_same_state(model.state_dict(), expected.state_dict())


def test_a_second_call_learns_from_the_original_until_the_weights_change(pair):
    data, model = photos(48), pair[1]
    first, second = tune(model, data), tune(model, data)
    assert second.calibrated_error == pytest.approx(first.calibrated_error, rel=0.2)
    assert second.error < 0.7 * second.calibrated_error
    assert [stage.name for stage in bw.report(model, data[:2]).stages] == ["Float", "Calibrated", "Fine-tuned"]
    with torch.no_grad():
        model.fc.bias += 1
    assert [stage.name for stage in bw.report(model, data[:2]).stages] == ["Float", "Quantized"]


def fail_at(monkeypatch, step, error):
    real = distillation.Distillation.step

    def failing(self, inputs, number, done):
        if number == step:
            monkeypatch.undo()
            raise error
        seen.append(number)
        return real(self, inputs, number, done)

    seen = []
    monkeypatch.setattr(distillation.Distillation, "step", failing)
    return seen


def test_ctrl_c_keeps_the_best_state_and_a_new_process_goes_on(pair, tmp_path, monkeypatch):
    (exact, model), data, path = pair, photos(64), tmp_path / "run" / "state"
    spare = copy.deepcopy(exact)
    fail_at(monkeypatch, 6, KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        tune(model, data, steps=8, checkpoint=path)
    assert relative_error(model(data), exact(data)) < relative_error(calibrated(exact, data, **WIDE)(data), exact(data))
    with pytest.raises(bw.BitwrightError, match="other weights"):
        tune(bw.prepare(TinyResNet(), data), data, checkpoint=path)
    seen = fail_at(monkeypatch, None, None)
    result = tune(bw.prepare(exact, data, **WIDE), data, steps=8, checkpoint=path)
    assert (seen, result.error < 0.5 * result.calibrated_error) == ([6, 7, 8], True)
    assert (tune(bw.prepare(spare, data, **WIDE), data, steps=9, checkpoint=path).steps, seen) == (9, [6, 7, 8, 9])


def test_an_error_leaves_the_model_as_it_was(pair, monkeypatch):
    model = pair[1]
    before = state_of(model)
    fail_at(monkeypatch, 3, OSError("disk"))
    with pytest.raises(OSError, match="disk"):
        tune(model, photos(48))
    assert_same_state(model.state_dict(), before)
    with pytest.warns(bw.BitwrightWarning, match="no ranges"):
        model(photos(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batches": []}, "empty"),
        ({"batches": torch.rand(9, 3, 16, 16).numpy()}, "no tensor"),
        ({"batches": torch.ones(9, 3, 16, 16)}, "at least 2"),
        ({"batches": "photos/"}, "must be tensors"),
        ({"batches": [torch.rand(4, 5, 16, 16)]}, "failed on a batch"),
        ({"batches": torch.rand(9, 3, 16, 16).index_fill(3, torch.tensor(0), torch.nan)}, "NaN"),
        ({"steps": -1}, "steps must"),
        ({"steps": 2.5}, "steps must"),
        ({"checkpoint": __file__}, "not a checkpoint"),
    ],
)
def test_bad_input(pair, arguments, message):
    before = state_of(pair[1])
    with pytest.raises(bw.BitwrightError, match=message):
        tune(pair[1], **{"batches": photos(16), **arguments})
    assert_same_state(pair[1].state_dict(), before)


def test_the_default_on_a_cpu_ends_by_the_clock_and_says_so(pair, monkeypatch, capsys):
    monkeypatch.setattr("time.monotonic", itertools.count(step=8.0).__next__)
    monkeypatch.setattr("bitwright.tuning.data._MAX_READING_SECONDS", 1e9)
    result = bw.finetune(pair[1], photos(32))
    assert 0 < result.steps < DEFAULT_STEPS / 4
    assert "On a CPU" in capsys.readouterr().err


@pytest.mark.parametrize("again", [True, False], ids=["loader", "generator"])
def test_data_past_the_limit_is_streamed_and_no_held_out_example_is_trained_on(monkeypatch, again):
    monkeypatch.setattr("bitwright.tuning.data.MAX_EXAMPLES", 32)
    values = torch.arange(200.0).repeat(2)[:, None]  # each one twice
    loader = DataLoader(values, 7, shuffle=True)
    found = TuningData(loader if again else iter(loader), CallForm(1), 0)
    held = {float(x) for (x,) in found.held_out}
    seen = {
        x
        for (batch,) in itertools.islice(found.training_batches(5, "cpu", True), 200)
        for x in batch.flatten().tolist()
    }
    assert (len(found.pool) < 32, len(held), len(seen) > 120, seen & held) == (True, 3, True, set())


def test_a_graph_module_can_be_copied_once_prepared():
    model = torch.fx.symbolic_trace(TinyResNet().eval())
    x = photos(4)
    model = calibrated(model, x)
    twin = copy.deepcopy(model)
    assert_same_state(twin.state_dict(), model.state_dict())
    assert torch.equal(*tensors_in([twin(x), model(x)]))
    with bw.float_mode(twin):
        assert not torch.equal(twin(x), model(x))


def test_a_stored_checkpoint_of_version_1_goes_on(tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 3)), torch.arange(160.0).reshape(40, 4) % 7 - 3
    for each in model.parameters():
        each.data = (torch.arange(each.numel()).reshape(each.shape) * 37 % 101 - 50) / 64
    path = shutil.copy(Path(__file__).parents[1] / "data/finetune_v1.resume", tmp_path)
    tuned = bw.finetune(bw.prepare(model, x), x, steps=2, checkpoint=path, progress=False)
    assert tuned.steps == 3  # those in the file
