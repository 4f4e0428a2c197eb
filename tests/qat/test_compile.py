"""`torch.compile` and CUDA graphs give eager's results."""

import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import bitwright as bw
from bitwright.kernels import weights
from tests.models import (
    Block,
    Net,
    TinyResNet,
    assert_same_gradients,
    calibrated,
    conv,
    images,
    loss_of,
    randomize_norms,
    ranges,
    unit,
)
from tests.nnie.test_lowering import CASES, around
from tests.qat.test_fused import MODELS


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def assert_trains_like_eager(model, x, steps=2, **options):
    eager, compiled = copy.deepcopy(model), torch.compile(model, **options)
    for step in range(steps):
        results = []
        for each in (compiled, eager):
            each.zero_grad()
            y = each(x * (1 + step / 4))
            loss_of(y).backward()
            results.append(y)
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
        assert_same_gradients(model, eager, 1e-3)
        torch.testing.assert_close(ranges(model), ranges(eager))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param("resnet", bw.NNIE(), marks=pytest.mark.thorough),
        pytest.param("silu", bw.NNIE(), marks=pytest.mark.thorough),
        pytest.param("resnet", bw.Int8(), marks=pytest.mark.thorough),
    ],
    ids=str,
)
def test_inductor(device, name, target):
    x = images(device=device).contiguous(memory_format=torch.channels_last)
    assert_trains_like_eager(
        calibrated(randomize_norms(MODELS[name]()).to(device), x, target=target).train(), x, fullgraph=True
    )


@pytest.mark.parametrize(
    "name",
    [
        "silu",
        "residual_into_input",
        "dropped_path",
        "tokens",
        *(pytest.param(each, marks=pytest.mark.thorough) for each in ("relu6", "leaky", "gated")),
    ],
)
def test_one_graph(name):
    model = calibrated(randomize_norms(MODELS[name]()), images()).train()
    assert_trains_like_eager(model, images(), fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize(
    "options",
    [{"batchnorm": "live"}, {"fuse": False}, {"target": bw.NNIE(16)}, {"target": bw.Int8(), "ranges": "learned"}],
    ids=str,
)
def test_other_settings(options):
    layers = unit(3), torch.nn.MaxPool2d(2), Block(), torch.nn.Flatten(), torch.nn.Linear(512, 3)
    model = calibrated(randomize_norms(torch.nn.Sequential(*layers)), images(), **options).train()
    assert_trains_like_eager(model, images(), fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("name", ["relu6", "gated"])
def test_one_graph_in_int8(name):
    model = calibrated(randomize_norms(MODELS[name]()), images(), target=bw.Int8("group"), ranges="average").train()
    assert_trains_like_eager(model, images(), fullgraph=True, backend="aot_eager")


def test_every_spelling_is_seen_when_traced():
    def forward(m, x):
        x = F.hardswish(m.a(x), True)
        x = F.pad(1 - F.hardsigmoid(x), (1, 1, 1, 1))
        F.leaky_relu(x, 0.2, True)
        x = x.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2)
        x *= F.sigmoid(x.mean((2, 3), keepdim=True))
        a, b = F.interpolate(x, scale_factor=2).split(4, 1)
        return m.b(F.lp_pool2d(torch.cat([2 * a - b, -b[:, :2] / 3], 1), 2, 2))

    model = calibrated(Net(forward, a=conv(3), b=conv(6)), images()).train()
    assert not bw.report(model).floats
    assert_trains_like_eager(model, images(), steps=1, fullgraph=True, backend="aot_eager")


HOST_WEIGHTS = {"avg_pool-padding_not_counted", "adaptive_avg_pool-uneven"} | {
    f"resize-{name}" for name in ("nearest_uneven", "bilinear", "bilinear_odd", "aligned", "smaller", "bicubic")
}


@pytest.mark.thorough
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("op", "target"),
    [pytest.param(case.values[1], bw.Int8(), id=f"int8-{case.id}") for case in CASES]
    + [pytest.param(case.values[1], bw.NNIE(), id=f"nnie-{case.id}") for case in CASES if case.id not in HOST_WEIGHTS],
)
def test_every_op_compiles(op, target):
    x = 6 * torch.randn(2, 3, 12, 10)
    model = calibrated(around(op, x), x, target=target).train()
    if isinstance(model.op, torch.nn.Dropout):
        model.op.p = 0.0  # compiled code draws other masks
    assert_trains_like_eager(model, x, steps=1, fullgraph=True, backend="aot_eager")


def test_without_calibration():
    model = bw.prepare(randomize_norms(torch.nn.Sequential(unit(3), conv())), images())
    assert_trains_like_eager(model, images(), fullgraph=True, backend="aot_eager")


def test_a_model_with_a_graph_break():
    def forward(m, x):
        x = m.a(x)
        return m.b(x if float(x.detach().sum()) else -x)

    model = calibrated(randomize_norms(Net(forward, a=unit(3), b=unit())), images()).train()
    with pytest.warns(bw.BitwrightWarning, match="runs eagerly"):
        assert_trains_like_eager(model, images(), backend="aot_eager")


def test_a_compiled_part_of_an_eager_model():
    model, x = calibrated(TinyResNet(), images()).eval(), images()
    expected = model(x)
    model.blocks[0].compile(backend="aot_eager")
    with pytest.warns(bw.BitwrightWarning, match="runs eagerly"):
        assert torch.equal(model(x), expected)


def test_changing_batch_size():
    model = calibrated(torch.nn.Sequential(unit(3), Block()), images()).eval()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for count in (2, 3, 5):
        x = images(count)
        torch.testing.assert_close(compiled(x), model(x))


@pytest.mark.gpu
def test_compiled_with_cuda_graphs(target):
    from torch._dynamo.utils import counters

    from bitwright.kernels.gpu.gfpq import octave_on

    octave_on.cache_clear()  # the compiled step must be able to be the first that rounds
    x = images(device="cuda")
    counters.clear()
    assert_trains_like_eager(
        calibrated(TinyResNet().cuda(), x).train(), x, steps=4, fullgraph=True, mode="reduce-overhead"
    )
    assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["resnet", "silu"])
def test_a_step_captured_by_hand(name, target):
    x = images(device="cuda")
    model = calibrated(randomize_norms(MODELS[name]()).cuda(), x).train()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            loss_of(model(x)).backward()
    torch.cuda.synchronize()
    model.zero_grad()
    eager = copy.deepcopy(model)
    with torch.cuda.graph(graph):
        y = model(x)
        loss_of(y).backward()
    for _ in range(2):
        x.copy_(images(device="cuda") * 1.2)
        graph.replay()
        eager.zero_grad()
        expected = eager(x)
        loss_of(expected).backward()
        torch.testing.assert_close(y, expected)
        assert_same_gradients(model, eager, 1e-3)
        torch.testing.assert_close(ranges(model), ranges(eager))


def test_the_compiler_is_told_the_true_shapes_of_the_rounded_weights(target):
    model = calibrated(MODELS["resnet"](), images()).train()
    with mock.patch.object(weights, "fold_and_round", wraps=weights.fold_and_round) as seen:
        model(images())
    real, fake = (each(*seen.call_args.args) for each in (weights.fold_and_round, weights._fake))
    assert [(x.shape, x.dtype) for x in fake] == [(x.shape, x.dtype) for x in real]
