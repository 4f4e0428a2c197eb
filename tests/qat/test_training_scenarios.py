"""Ordinary training loops, and the accidents that happen in them.

A model's first training forward runs no fused chains, so tests take at least two.
"""

import copy
import io
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import bitwright as bw
from tests.models import (
    NOISE,
    Block,
    Net,
    TinyResNet,
    assert_same_gradients,
    assert_same_state,
    calibrated,
    conv,
    gradients,
    images,
    loss_of,
    randomize_norms,
    ranges,
    relative_error,
    unit,
)

pytestmark = pytest.mark.usefixtures("target")
either_batchnorm = pytest.mark.parametrize("batchnorm", ["frozen", "live"])
# A tiny model is bound by the host, so whether so long a loop gets that hint depends only on the GPU's other users.
long_loop = pytest.mark.filterwarnings("ignore:The GPU is waiting for Python")
fused_or_not = pytest.mark.parametrize("fuse", [True, False])


def coarseness(target):
    """By how much the bounds on an error widen for 4-bit weights."""
    return 4 if target.weight_format.bits == 4 else 1


def backward(model, x, steps=2):
    for _ in range(steps):
        model.zero_grad()
        y = model(x)
        loss_of(y).backward()
    return y


def train(model, x, optimizer=None, steps=2):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.005)
    for _ in range(steps):
        backward(model, x, 1)
        optimizer.step()
    return model


def state(model):
    return copy.deepcopy(model.state_dict())


def has_finite_gradients(model):
    return all(grad.isfinite().all() for grad in gradients(model).values())


def error_to_float(model, x):
    with torch.no_grad(), bw.float_mode(model.eval()):
        expected = model(x)
    return relative_error(model(x), expected)


def test_micro_batches_add_up_to_the_full_batch_update(device):
    x, start = images(8, device=device), TinyResNet().to(device)
    whole, split = calibrated(start, x), calibrated(start, x)
    for model, parts in ((whole, 1), (split, 2)):
        bw.freeze(model)
        optimizer = torch.optim.SGD(model.double().parameters(), 1e-4)
        for _ in range(3):
            optimizer.zero_grad()
            for part in x.double().chunk(parts):
                (model(part).square().mean() / parts).backward()
            optimizer.step()
    for before, a, b in zip(start.parameters(), whole.parameters(), split.parameters(), strict=True):
        assert (a != before).any()
        assert relative_error(b - before, a - before) < 1e-4


def test_fused_gradients_accumulate(device):
    x = images(8, device=device)
    whole = calibrated(TinyResNet().to(device), x)
    bw.freeze(whole)
    backward(whole, x)
    split = copy.deepcopy(whole)
    for model, parts in ((whole, 1), (split, 2)):
        model.zero_grad()
        for part in x.chunk(parts):
            model(part).sum().backward()
    assert_same_gradients(split, whole, 1e-3)


@either_batchnorm
def test_validation_and_an_average_leave_the_state_alone(device, batchnorm):
    x = images(device=device)
    model = train(bw.prepare(TinyResNet().to(device), x, batchnorm=batchnorm), x)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(2):
        average.update_parameters(train(model, x))
    before = state(model), state(average)
    for each in (model, average):
        for grad in (True, False):
            with torch.set_grad_enabled(grad):
                each.eval()(100 * x)
    assert_same_state(model.state_dict(), before[0])
    assert_same_state(average.state_dict(), before[1])
    assert 0 < relative_error(ranges(average.module), ranges(model)) < 0.25


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@either_batchnorm
@pytest.mark.parametrize("distributed", [False, True])
def test_an_earlier_optimizer_or_wrapper_trains_every_parameter(request, distributed, batchnorm):
    model, x = TinyResNet(), images()
    if distributed:
        request.getfixturevalue("process_group")
        model = nn.parallel.DistributedDataParallel(model)
    optimizer, before = torch.optim.SGD(model.parameters(), 0.05), state(model)
    bw.fold_batchnorm(model, x)
    train(bw.prepare(model, x, batchnorm=batchnorm), x, optimizer, steps=4)
    assert not [name for name, each in model.named_parameters() if torch.equal(each, before[name])]
    assert NOISE < error_to_float(model, x) < 0.1


def directly(function, *args):
    return function(*args)


SEGMENTS = {
    "module": lambda m, x, run: m.b(run(m.a, m.stem(x))),
    "closure": lambda m, x, run: m.b(run(lambda y: F.relu6(m.a(F.silu(y)) + y), m.stem(x))),
    "functional ops alone": lambda m, x, run: m.b(run(lambda y: F.silu(y) + y, m.a(m.stem(x))) + m.stem(x)),
    "shared module": lambda m, x, run: m.b(run(m.a, 3 * run(m.a, m.stem(x)))),
    "ends before the norm": lambda m, x, run: m.b(m.a.first[1](run(m.a.first[0], m.stem(x))).relu()),
    "starts at the norm": lambda m, x, run: m.b(run(m.a.first[1], m.a.first[0](m.stem(x))).relu()),
    "nested": lambda m, x, run: run(lambda y: m.b(run(m.a, y)), m.stem(x)),
    "input read outside": lambda m, x, run: m.b(run(m.a, y := m.stem(x)) + y),
}


def assert_same_training(got, expected, run_got, run_expected):
    for step in range(3):
        x, input_gradients = images(2, 8) * (1 + step), []
        for model, run in ((got, run_got), (expected, run_expected)):
            model.zero_grad()
            loss_of(run(leaf := x.clone().requires_grad_())).backward()
            input_gradients.append(leaf.grad)
        torch.testing.assert_close(ranges(got), ranges(expected), rtol=1e-4, atol=1e-6)
        assert_same_gradients(got, expected, 1e-3)
        assert relative_error(*input_gradients) < 1e-3


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("has_ranges", [False, True])
class TestCheckpointing:
    @staticmethod
    def ready(model, has_ranges, **options):
        x = torch.linspace(-2, 2, 384).sin().reshape(2, 3, 8, 8)
        return calibrated(model, x, **options) if has_ranges else bw.prepare(copy.deepcopy(model), x, **options)

    @pytest.mark.parametrize("segment", SEGMENTS)
    def test_segment(self, segment, has_ranges, reentrant):
        model = randomize_norms(Net(None, stem=unit(3), a=Block(), b=unit()))
        pair = []
        for run in (partial(checkpoint, use_reentrant=reentrant), directly):
            model.function = partial(SEGMENTS[segment], run=run)
            pair.append(self.ready(model, has_ranges))
        assert_same_training(*pair, *pair)

    @either_batchnorm
    def test_whole_model(self, batchnorm, has_ranges, reentrant):
        model = TinyResNet()
        got, expected = (self.ready(model, has_ranges, batchnorm=batchnorm) for _ in range(2))
        assert_same_training(got, expected, partial(checkpoint, got, use_reentrant=reentrant), expected)

    @either_batchnorm
    @pytest.mark.parametrize("inside", [True, False])
    def test_sequential(self, inside, batchnorm, has_ranges, reentrant):
        ready = partial(self.ready, has_ranges=has_ranges, batchnorm=batchnorm)
        layers = randomize_norms(nn.Sequential(*unit(3), *unit(activation=nn.SiLU), Block(), conv()))
        run = partial(checkpoint_sequential, segments=2, use_reentrant=reentrant)
        if inside:
            got = ready(Net(lambda m, x: run(m.layers, input=x), layers=layers))
            expected = ready(Net(lambda m, x: m.layers(x), layers=layers))
            assert_same_training(got, expected, got, expected)
        else:
            got, expected = ready(layers), ready(layers)
            assert_same_training(got, expected, lambda x: run(got, input=x), expected)


@either_batchnorm
@fused_or_not
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float16, True), (torch.bfloat16, True), (torch.float16, False), (torch.float64, False)],
)
def test_types_are_those_of_the_float_model(target, device, dtype, autocast, fuse, batchnorm):
    x, original = images(device=device), TinyResNet().to(device).train(batchnorm == "live")
    model = bw.prepare(copy.deepcopy(original), x, fuse=fuse, batchnorm=batchnorm).train()
    if not autocast:
        x, original, model = x.to(dtype), original.to(dtype), model.to(dtype)
    for _ in range(3):
        with torch.autocast(device, dtype if autocast else None, autocast):
            got, expected = model(x), original(x)
        loss_of(got).backward()
        assert got.dtype == expected.dtype
        assert relative_error(got, expected) < 0.15 * coarseness(target)
    assert ranges(model).dtype == torch.float32
    assert has_finite_gradients(model)
    assert error_to_float(model.float(), x.float()) > NOISE


@fused_or_not
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_value_reaches_the_output_and_leaves_no_trace(device, bad, steps_before, fuse):
    x = images(device=device)
    model = train(bw.prepare(TinyResNet().to(device), x, fuse=fuse), x, steps=steps_before)
    spoiled = x.clone()
    spoiled[0, 0, 5, 5] = bad
    y = model(spoiled)
    F.cross_entropy(y, torch.arange(4, device=device)).backward()
    assert not y.isfinite().all()
    assert not has_finite_gradients(model)
    assert ranges(model).isfinite().all()
    backward(model, x)
    assert has_finite_gradients(model)
    assert NOISE < error_to_float(model, x) < 0.1


@long_loop
@pytest.mark.parametrize("steps_before", [0, 2])
def test_ranges_recover_from_an_outlier(device, steps_before):
    x = images(device=device)
    model = train(bw.prepare(TinyResNet().to(device), x), x, steps=steps_before)
    usual = copy.deepcopy(model)
    backward(usual, x, 1)
    backward(model, 1e6 * x, 1)
    for _ in range(20 if steps_before else 130):  # as the very first batch, it sets every range
        model(x)
    assert (ranges(model).abs().amax(1) < 1.5 * ranges(usual).abs().amax(1)).all()
    assert NOISE < error_to_float(model, x) < 0.1


@long_loop
@either_batchnorm
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("count", [0, 4], ids=["empty", "zeros"])
def test_batches_without_data_leave_usable_ranges(device, count, steps_before, batchnorm):
    x = images(device=device)
    model = train(bw.prepare(TinyResNet().to(device), x, batchnorm=batchnorm), x, steps=steps_before)
    for _ in range(2):
        y = model(torch.zeros_like(x[:count]))
        y.sum().backward()
        assert y.shape == (count, 5)
        assert y.isfinite().all()
        assert has_finite_gradients(model)
    backward(model, x, 1 if batchnorm == "frozen" else 40)
    learned = ranges(model).abs().amax(1)
    bw.calibrate(model, x)
    assert (learned / ranges(model).abs().amax(1)).log2().abs().max() < 0.6


@fused_or_not
def test_a_zeroed_channel_or_layer_still_learns(device, fuse):
    x, model = images(device=device), nn.Sequential(conv(3), conv(bias=False), conv()).to(device)
    model[0].weight.data[0] = 0
    model[1].weight.data.zero_()
    model = train(calibrated(model, x, fuse=fuse), x, steps=6)
    assert model[0].weight[0].any()
    assert ranges(model).any(1).all()
    assert 1e-5 < error_to_float(model, x) < 0.15  # the last bias is still most of the output


@fused_or_not
@pytest.mark.parametrize("view", ["chunk", "channels_last", "transposed"])
def test_strided_input_acts_as_its_contiguous_copy(device, view, fuse):
    x = torch.randn(2, 6, 8, 8, device=device).chunk(2, 1)[1]
    x = {"chunk": x, "channels_last": x.contiguous(memory_format=torch.channels_last), "transposed": x.mT}[view]
    original = randomize_norms(nn.Sequential(unit(3), Block(), conv())).to(device)
    got, expected = calibrated(original, x, fuse=fuse), calibrated(original, x, fuse=fuse)
    plain = x.contiguous().requires_grad_()
    y = backward(got, x.requires_grad_())
    assert relative_error(y, backward(expected, plain)) < 1e-3
    assert_same_gradients(got, expected, 1e-3)
    assert relative_error(x.grad, plain.grad) < 1e-3
    assert y.stride() == original(x).stride()
    assert torch.equal(x, plain)


@fused_or_not
def test_a_strided_weight_acts_as_its_contiguous_copy(device, fuse):
    x = torch.randn(2, 3, 4, 4, 4, device=device)
    original = randomize_norms(nn.Sequential(nn.Conv3d(3, 4, 3), nn.BatchNorm3d(4))).to(device)
    expected = calibrated(original, x, fuse=fuse)
    original[0].weight.data = original[0].weight.data.transpose(0, 4).contiguous().transpose(0, 4)
    got = calibrated(original, x, fuse=fuse)
    assert relative_error(backward(got, x), backward(expected, x)) < 1e-5
    assert_same_gradients(got, expected)
    assert got[0].weight.stride() == original[0].weight.stride()


@either_batchnorm
@pytest.mark.parametrize("frozen", [False, True])
def test_a_checkpoint_loads_strictly_into_a_model_that_never_ran(device, frozen, batchnorm):
    x, file = images(), io.BytesIO()
    trained = train(bw.prepare(TinyResNet().to(device), x.to(device), batchnorm=batchnorm), x.to(device))
    if frozen:
        bw.freeze(trained)
    torch.save(trained.state_dict(), file)
    fresh = bw.prepare(TinyResNet(), images(1, 8), batchnorm=batchnorm)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert torch.equal(fresh.eval()(x), trained.cpu().eval()(x))
    before = state(fresh)
    backward(fresh.train(), 2 * x)
    assert all(torch.equal(each, before[key]) for key, each in fresh.state_dict().items()) == frozen


@pytest.mark.parametrize("assign", [False, True])
def test_a_float_checkpoint_loads_into_a_prepared_model(assign):
    x, source = images(), TinyResNet()
    model = train(bw.prepare(TinyResNet(), x), x)
    model.load_state_dict(state(source), assign=assign)
    bw.calibrate(model, x)
    assert torch.equal(model.eval()(x), calibrated(source, x).eval()(x))


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"]
)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
def test_a_copy_trains_by_itself(device, clone, activation):
    x = images(device=device)
    model = nn.Sequential(unit(3, activation=activation), nn.Upsample(scale_factor=2), Block(), nn.AvgPool2d(2), conv())
    model = train(bw.prepare(model.to(device), x), x, steps=3)
    before, twin = state(model), clone(model)
    train(twin, 2 * x)
    assert_same_state(model.state_dict(), before)
    torch.testing.assert_close(train(model, 2 * x).state_dict(), twin.state_dict())


def test_each_call_of_one_module_has_its_own_range():
    model = Net(lambda m, a, b: (m.a(m.relu(a)), m.b(m.relu(b))), relu=nn.ReLU(), a=conv(3), b=conv(3))
    large, small = (torch.rand(2, 3, 8, 8) * scale for scale in (100, 0.1))
    bw.prepare(model, (large, small))
    for _ in range(3):
        model(large, small)
    highs = {row.site: row.high for row in bw.report(model).rows}
    assert highs["a: conv"] == pytest.approx(100, rel=0.05)
    assert highs["b: conv"] == pytest.approx(0.1, rel=0.05)


def test_functional_and_in_place_ops_are_not_missed(target):
    def forward(m, x):
        y = F.relu6(m.b(F.relu(m.a(x))))
        z = F.silu(m.c(y))
        z += y
        z.add_(y)
        return m.d(torch.cat([y, z], 1))

    x = images()
    model = bw.prepare(Net(forward, a=conv(3), b=conv(), c=conv(), d=conv(16)), x)
    backward(model, x, 3)
    report = bw.report(model)
    assert not report.floats
    assert all(row.high > 0 for row in report.rows)
    expected = {f"{name}: conv" for name in "abcd"} | {"(model): silu"}
    expected |= set() if target == bw.NNIE() else {"d: conv, output"}
    expected |= {f"(model): {op}, input {index}" for op in ("add", "add #2", "cat") for index in (0, 1)}
    assert expected == {row.site for row in report.rows}
    assert NOISE < error_to_float(model, x) < 0.1 * coarseness(target)


def test_tied_weights_stay_tied_and_get_both_gradients(device):
    x = torch.randn(2, 8, 6, 6, device=device)
    original = randomize_norms(nn.Sequential(unit(), unit())).to(device)
    original[1][0].weight.data.copy_(original[0][0].weight)
    apart = calibrated(original, x)
    original[1][0].weight = original[0][0].weight
    tied = calibrated(original, x)
    assert torch.equal(backward(tied, x), backward(apart, x))
    assert tied[0][0].weight is tied[1][0].weight
    torch.testing.assert_close(tied[0][0].weight.grad, apart[0][0].weight.grad + apart[1][0].weight.grad)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@fused_or_not
@pytest.mark.parametrize(
    "wrap",
    [nn.utils.weight_norm, nn.utils.spectral_norm, parametrizations.weight_norm, parametrizations.spectral_norm],
    ids=lambda wrap: wrap.__module__.split(".")[-1] + "." + wrap.__name__,
)
def test_the_effective_weight_is_quantized_and_computed_once(target, wrap, fuse):
    x, models = images(), []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(nn.Sequential(wrap(conv(3, bias=False))))
    model, original = models
    bw.calibrate(bw.prepare(model, x, fuse=fuse), 2 * x)  # so that nothing clips
    bw.freeze(model)
    got, rounded = backward(model, x, 3), bw.fake_quantize(x, target.activation_format, tuple(ranges(model)[0]))
    backward(original, rounded, 3)
    assert_same_gradients(model, original)
    assert_same_state({key: model.state_dict()[key] for key in original.state_dict()}, original.state_dict())
    expected = F.conv2d(rounded, bw.fake_quantize(original.eval()[0].weight, target.weight_format), padding=1)
    if target != bw.NNIE():  # the others round a layer's result too
        expected = bw.fake_quantize(expected, target.activation_format, tuple(ranges(model)[1]))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("first", ["prepare", "calibrate", "eval", "train", "move", "load"])
def test_training_can_follow_inference_mode(device, first):
    x, model = images(device=device), nn.Sequential(unit(3, activation=nn.SiLU), Block(), conv()).to(device)
    with torch.inference_mode(first == "prepare"):
        bw.prepare(model, x)
    with torch.inference_mode():
        if first in ("calibrate", "eval"):
            bw.calibrate(model, x)
        if first in ("eval", "train"):
            model.train(first == "train")(x)
        if first == "move":
            model.to(device)
        if first == "load":
            model.load_state_dict(model.state_dict())
    backward(model.train(), x, 3)
    assert has_finite_gradients(model)


def test_preparing_twice_changes_nothing():
    x = images()
    model = calibrated(TinyResNet(), x).eval()
    expected = model(x)
    assert torch.equal(bw.prepare(model, x)(x), expected)


@pytest.mark.parametrize("place", ["stem.1", "blocks.0.second.0", "fc"])
@pytest.mark.parametrize("during", ["training", "calibration", "float mode"])
def test_an_interrupt_leaves_nothing_switched_on(during, place):
    def interrupt(*_):
        raise KeyboardInterrupt

    def in_float(x):
        with bw.float_mode(model):
            model(x)

    x = images()
    model = train(calibrated(TinyResNet(), x), x)
    twin = copy.deepcopy(model)
    run = {"training": model, "calibration": partial(bw.calibrate, model), "float mode": in_float}[during]
    with model.get_submodule(place).register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        run(5 * x)
    assert not torch.overrides.has_torch_function((x,))
    assert torch.is_grad_enabled()
    assert all(module.training for module in model.modules())
    assert_same_state(train(model, x).state_dict(), train(twin, x).state_dict())


def test_without_ranges_eval_warns_and_training_takes_them_from_the_batch(device):
    x = images(device=device)
    model = bw.prepare(TinyResNet().to(device), x)
    with pytest.warns(bw.BitwrightWarning, match="no ranges yet"):
        assert NOISE < error_to_float(model, x) < 0.1
    assert not ranges(model).any()
    model.train()(x)
    assert ranges(model)[0].tolist() == [x.min(), x.max()]
    assert NOISE < error_to_float(model, x) < 0.1


@pytest.mark.parametrize("last", [torch.sigmoid, partial(F.avg_pool2d, kernel_size=2)], ids=["sigmoid", "pool"])
def test_an_op_that_only_eval_runs_works_without_calibration(target, last):
    x, model = images(), Net(lambda m, x: m.body(x) if m.training else last(m.body(x)), body=conv(3))
    backward(bw.prepare(model, x), x)
    assert NOISE / (1 + (target.activation_format.bits > 8)) < error_to_float(model, x) < 0.1


def test_parts_that_are_called_alone_each_take_their_first_ranges():
    x = images()
    whole = bw.prepare(randomize_norms(nn.Sequential(unit(3), unit(), conv())), x)
    parts = copy.deepcopy(whole)
    assert torch.equal(parts[2](parts[1](parts[0](x))), whole(x))
    assert torch.equal(ranges(parts), ranges(whole))


def test_a_compiled_model_takes_its_first_ranges_too():
    x = images(2, 4)
    eager = bw.prepare(nn.Sequential(unit(3), conv()), x, batchnorm="live")
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    torch.testing.assert_close(backward(compiled, x), backward(eager, x))
    torch.testing.assert_close(ranges(model), ranges(eager))


@fused_or_not
def test_dropout_neither_clips_nor_widens_a_range(target, device, fuse):
    x = 8 * torch.randn(64, 8, device=device)
    original = nn.Sequential(nn.Linear(8, 32), nn.ReLU6(), nn.Dropout(), nn.Flatten(), nn.Linear(32, 4)).to(device)
    model = calibrated(original, 2 * x, fuse=fuse)
    for _ in range(3):
        outputs = []
        for each in (model, original):
            torch.manual_seed(1)
            outputs.append(each(x))
    assert NOISE < relative_error(*outputs) < 0.05 * coarseness(target)
    assert next(row.high for row in bw.report(model).rows if row.site == "4: linear") == pytest.approx(6, rel=0.03)


def test_a_state_dict_can_be_written_into_and_saved_as_safetensors(device, tmp_path):
    x = images(device=device)
    model, fresh = calibrated(TinyResNet().to(device), x), bw.prepare(TinyResNet().to(device), x)
    before = ranges(model)
    for key, value in model.state_dict().items():  # as many averages do
        value *= 2 if ":" in key else 1
    safetensors.torch.save_model(model, tmp_path / "model.safetensors")
    safetensors.torch.load_model(fresh, tmp_path / "model.safetensors")
    assert torch.equal(ranges(fresh), 2 * before)
