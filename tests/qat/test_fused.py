"""The fused, code-keeping path against the reference path, which is plain autograd."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from benchmarks.detectors import yolov5s_style, yolov8n_style
from bitwright.errors import PlanError
from bitwright.graph.inputs import tensors_in
from bitwright.runtime import fused
from bitwright.runtime.prepared import runtime_of
from tests.models import (
    NOISE,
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
    relative_error,
    settle_norms,
    unit,
)

pytestmark = pytest.mark.usefixtures("target")


def with_activation(make):
    def forward(m, x):
        x = m.a(x)
        return m.last(m.act(m.bn(m.b(x)) + x)), m.tail(m.alone(F.max_pool2d(x, 2)))

    parts = {"a": unit(3, 8, make), "b": conv(), "bn": nn.BatchNorm2d(8), "act": make(), "alone": make()}
    return lambda: Net(forward, **parts, last=conv(8, 3, 1), tail=unit(8, 5, make))


def residual_into_input(m, x):
    x = m.a(x)
    x += m.b(x)
    x.relu_()
    return m.c(x)


def dropped_path(m, x):
    x = m.a(x)
    y = m.b(x)
    if m.training:
        y = y * torch.arange(len(y), device=y.device).reshape(-1, 1, 1, 1).to(y.dtype)
    return m.c(F.relu(y + x))


def gated(m, x):
    x = m.a(x)
    x = x * m.gate(F.adaptive_avg_pool2d(x, 1))
    return m.up(torch.cat([x, F.avg_pool2d(x, 3, 1, 1)], 1))


def tokens(m, x):
    x = F.relu(m.a(x.flatten(2).transpose(1, 2)))
    return m.c(m.b(x) + x)


MODELS = {
    "resnet": TinyResNet,
    "relu": with_activation(nn.ReLU),
    "relu6": with_activation(lambda: nn.Hardtanh(0.0, 1.5, inplace=True)),
    "leaky": with_activation(lambda: nn.LeakyReLU(0.1, inplace=True)),
    "silu": with_activation(nn.SiLU),
    "hardswish": with_activation(lambda: nn.Hardswish(inplace=True)),
    "residual_into_input": lambda: Net(residual_into_input, a=conv(3), b=unit(activation=nn.Identity), c=conv()),
    "dropped_path": lambda: Net(dropped_path, a=unit(3), b=unit(activation=nn.Identity), c=conv()),
    "gated": lambda: Net(
        gated, a=unit(3), gate=nn.Sequential(conv(8, 8, 1), nn.Hardsigmoid()), up=nn.ConvTranspose2d(16, 4, 2, 2)
    ),
    "tokens": lambda: Net(tokens, a=nn.Linear(3, 12), b=nn.Linear(12, 12), c=nn.Linear(12, 2, bias=False)),
    "pointwise": lambda: nn.Sequential(unit(3), unit(8, 16, kernel=1), unit(16, 16, groups=16), unit(16, 8, kernel=1)),
    "shared_input": lambda: Net(
        lambda m, x: m.c(m.b(y := m.a(x)) + F.silu(y) + F.relu6(y)), a=conv(3), b=conv(), c=conv()
    ),
}


def node_names(outputs):
    found, waiting = set(), [y.grad_fn for y in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [each for each, _ in node.next_functions]
    return {node.name() for node in found}


def step_both(model, x, dtype=torch.float32, **options):
    pair = [calibrated(model, x, fuse=fuse, **options).train() for fuse in (True, False)]
    for step in range(2):  # the first is a warm-up, with no chains
        results = []
        for each in pair:
            each.zero_grad()
            given = (x * (0.8 + step / 2)).requires_grad_()  # first inside the ranges, then past them
            with torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32):
                outputs = each(given)
            (loss_of(outputs) * 64).backward()
            results.append((tensors_in(outputs), given.grad))
        (fused, fused_grad), (plain, plain_grad) = results
        assert ["ChainBackward" in node_names(each) for each in (fused, plain)] == [True, False]
        for got, expected in zip(fused, plain, strict=True):
            torch.testing.assert_close(got, expected, rtol=3e-7, atol=0)  # torch's SiLU varies in its last bit
        tolerance = 2e-4 if dtype == torch.float32 else 4e-2
        assert (fused_grad - plain_grad).norm() <= tolerance * plain_grad.norm()
        assert_same_gradients(*pair, tolerance)
        # A table measures every code between its input's extremes, whether or not it occurred.
        torch.testing.assert_close(*(ranges(each).abs().amax(1) for each in pair), rtol=1e-3, atol=0)
        runtime_of(pair[0]).observers.min_max.copy_(ranges(pair[1]))
    with torch.no_grad(), torch.autocast(x.device.type, dtype, enabled=dtype != torch.float32), bw.float_mode(pair[1]):
        assert max(map(relative_error, fused, tensors_in(pair[1](given)))) > NOISE


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("dtype", "layout"),
    [(torch.float32, torch.contiguous_format), (torch.bfloat16, torch.channels_last)],
    ids=["fp32", "bf16"],
)
def test_fused_equals_reference(request, backend_device, target, name, dtype, layout):
    is_interpreted = request.node.callspec.params["backend_device"] == "triton" and backend_device == "cpu"
    is_its_turn = list(MODELS).index(name) % 4 == 2 * (dtype == torch.float32) + (target == bw.Int8())
    is_its_turn &= dtype == torch.float32 or name not in ("gated", "silu")  # the slowest, and like hardswish
    if is_interpreted and not is_its_turn and not request.config.getoption("thorough"):
        pytest.skip("Triton's interpreter is slow, so without --thorough each model has one target and type")
    model = randomize_norms(MODELS[name]()).to(backend_device, memory_format=layout)
    step_both(model, images(3, 12, backend_device).contiguous(memory_format=layout), dtype)


@pytest.mark.parametrize("name", ["resnet", "silu"])
@pytest.mark.parametrize("setting", ["plain", "live", "mixed"])
@pytest.mark.parametrize(
    ("dtype", "layout"), [(torch.float32, torch.channels_last), (torch.float16, torch.contiguous_format)]
)
def test_other_settings(device, target, name, setting, dtype, layout):
    other = bw.NNIE(16) if target == bw.NNIE() else bw.Int8("tensor", reduce_range=True)
    overrides = {"blocks.0" if name == "resnet" else "*a*": other}
    options = {"plain": {}, "live": {"batchnorm": "live"}, "mixed": {"overrides": overrides}}[setting]
    model = randomize_norms(MODELS[name]()).to(device, memory_format=layout)
    if name == "silu" and "batchnorm" in options:
        model.b.bias.requires_grad_(False)  # a live BatchNorm cancels it, so its gradient is only noise
    step_both(model, images(3, 14, device).contiguous(memory_format=layout), dtype, **options)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("resnet50", marks=pytest.mark.thorough),
        "mobilenet_v2",
        "mobilenet_v3_small",
        "shufflenet_v2_x0_5",
        "yolov5s",
        "yolov8n",
    ],
)
def test_real_networks(device, name):
    import torchvision

    detectors = {"yolov5s": lambda: yolov5s_style(8, 3), "yolov8n": lambda: yolov8n_style(8, 3)}
    model = detectors[name]() if name in detectors else torchvision.models.get_model(name, num_classes=10)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    x = images(2, 64, device).contiguous(memory_format=torch.channels_last)
    step_both(settle_norms(model.to(device, memory_format=torch.channels_last), images(8, 64, device)), x)


@pytest.mark.parametrize("frozen", ["weight", "bias", "stem"])
def test_frozen_parameters(device, frozen):
    model = TinyResNet().to(device)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name)
    step_both(model, images(device=device))


@pytest.mark.parametrize("as_tokens", [False, True])
def test_a_concatenation_with_a_parameter(device, target, as_tokens):
    def forward(m, x):
        y = torch.cat([m.learned.expand(len(x), -1, -1, -1), m.a(x), m.b(x)], 1)
        return m.rows(y.flatten(2)).mean(1) if as_tokens else m.c(y)

    model = Net(forward, a=unit(3), b=conv(3), c=conv(17), rows=nn.Linear(256, 2))
    model.learned = nn.Parameter(torch.rand(1, 1, 16, 16))
    step_both(model.to(device), images(device=device))


def saved_bytes(model, x):
    model(x)
    storages = {}

    def note(tensor):
        if len(tensor) == len(x) if tensor.dim() == 4 else tensor.dtype == torch.uint8:
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        kept = model(x)
    assert kept.requires_grad
    return sum(storages.values())


@pytest.mark.parametrize("activation", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
def test_one_byte_an_activation(device, target, activation):
    model = nn.Sequential(unit(3, 8, activation), unit(8, 8, activation), nn.MaxPool2d(2), conv()).to(device)
    x = images(5, 16, device)
    image, full, pooled = 5 * 3 * 16 * 16, 5 * 8 * 16 * 16, 5 * 8 * 8 * 8
    expected = image + 2 * full + 2 * pooled  # the pool's places and result
    if target == bw.Int8():  # two bits say where values were clipped. The last ReLU's codes are then not needed
        expected += (2 * full + 2 * pooled) // 4 - full * (activation in (nn.ReLU, nn.ReLU6))
    elif activation is nn.ReLU6:  # no code is spare for its ceiling, so it has such bits too
        expected += 2 * full // 4 - full
    assert saved_bytes(calibrated(model, x).train(), x) == expected


@pytest.mark.parametrize("first_step", [True, False])
def test_unfused_readers_keep_no_floats(first_step):
    """Transposed convolution, pooling and a product save through the store."""
    seen = []

    def forward(m, x):
        x = m.a(x)
        return m.up(x), F.avg_pool2d(x, 2), x * x

    model, x = bw.prepare(Net(forward, a=conv(3), up=nn.ConvTranspose2d(8, 2, 2)), images(7)), images(7)
    if not first_step:
        bw.calibrate(model, x)

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.avg_pool2d.default:
                seen.append(torch.multiprocessing.reductions.StorageWeakRef(args[0].untyped_storage()))
            return function(*args, **(kwargs or {}))

    with Watch():
        loss = loss_of(model(x))
    assert [each.expired() for each in seen] == [True]
    loss.backward()


def test_a_forward_without_backward_leaks_nothing():
    model, x = calibrated(TinyResNet(), images()).train(), images()
    gc.disable()
    try:
        y = model(x)
        codes = weakref.ref(y.grad_fn.saved_tensors[2])
        del y
        assert codes() is None
    finally:
        gc.enable()


def test_retained_graph_gives_the_same_gradient_twice(device):
    model = calibrated(TinyResNet().to(device), images(device=device)).train()
    loss = loss_of(model(images(device=device)))
    first, second = (torch.autograd.grad(loss, model.stem[0].weight, retain_graph=True)[0] for _ in range(2))
    torch.testing.assert_close(first, second)


def test_second_derivatives_need_the_reference_path():
    def penalty(fuse):
        model, x = calibrated(TinyResNet(), images(), fuse=fuse), images().requires_grad_()
        torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum().backward()
        return model.stem[0].weight.grad

    assert penalty(False).any()
    with pytest.raises(PlanError, match="fuse=False"):
        penalty(True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_step_never_waits_for_the_gpu(name):
    x = images(device="cuda")
    model = calibrated(MODELS[name]().cuda(), x).train()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    try:
        for mode in ("default", "default", "error"):  # the first steps copy the ladder's table over
            torch.cuda.set_sync_debug_mode(mode)
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(model(x))
            loss.backward()
            optimizer.step()
            bw.fake_quantize(x, bw.GFPQ())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_a_hook_on_a_shared_tensor_sees_its_whole_gradient():
    found, model, x = [], Net(lambda m, x: m.b(m.a(x)), a=unit(3), b=Block()), images()
    for fuse in (True, False):
        prepared = calibrated(model, x, fuse=fuse)
        prepared.eval().a.register_forward_hook(lambda module, inputs, y: found.append(y))
        loss = loss_of(prepared(x))
        found[-1] = torch.autograd.grad(loss, found[-1])[0]
    torch.testing.assert_close(*found)


class Shrinking(nn.Conv2d):
    def forward(self, x):
        self.weight.data = self.weight.data * 0.7
        return super().forward(x)


def shrink_weight(module, inputs):
    module.weight.data.mul_(0.7)


CHANGES = {
    "subclass": lambda model: None,
    "hook": lambda model: model[1][0].register_forward_pre_hook(shrink_weight),
    "eps": lambda model: setattr(model[1][1], "eps", 0.1),
}


@pytest.mark.parametrize("change", CHANGES)
def test_nothing_is_stale_after_a_change(change):
    model, x, outputs = randomize_norms(nn.Sequential(unit(3), unit(), Shrinking(8, 4, 1))), images(), []
    for fuse in (True, False):
        prepared = calibrated(model, x, fuse=fuse).eval()
        CHANGES[change](prepared)
        with torch.inference_mode():
            outputs.append(prepared(x))
    assert torch.equal(*outputs)


def test_changed_activation_bounds_are_followed(target):
    x = images()
    model = calibrated(nn.Sequential(unit(3, 8, nn.ReLU6), conv()), x)
    reference = calibrated(nn.Sequential(unit(3, 8, nn.ReLU6), conv()), x, fuse=False)
    reference.load_state_dict(model.state_dict())
    model[0][2].max_val = reference[0][2].max_val = 1.0
    assert torch.equal(model(x), reference(x))


@pytest.mark.parametrize("activation", [nn.Hardswish, nn.SiLU])
def test_fused_ranges_differ_only_by_the_dip_of_an_activation(activation, target):
    x = 5 * images(2, 3)
    fused, plain = (
        calibrated(model, x, fuse=fuse)
        for model in [nn.Sequential(conv(3, 4), activation(), conv(4, 4))]
        for fuse in (True, False)
    )
    row, gaps = runtime_of(fused).observers.names.index("2:conv0:in0"), []
    for step in range(6):
        x = 5 * 1.6**step * images(2, 3)
        fused.load_state_dict(plain.state_dict())
        assert torch.equal(fused(x), plain(x))
        gap = ranges(plain) - ranges(fused)
        gaps.append(float(gap[row, 0]))
        gap[row, 0] = 0
        assert not gap.any()
    assert 0 <= min(gaps) <= max(gaps) <= 0.39
    assert any(gaps)


def test_biases_are_aligned_after_a_layer_of_odd_width(monkeypatch):
    model, x = nn.Sequential(nn.Conv2d(3, 5, 1), nn.Conv2d(5, 8, 1), nn.Conv2d(8, 2, 1)), torch.randn(2, 3, 4, 4)
    bw.calibrate(bw.prepare(model, x), [x])
    addresses, run = [], fused.epilogue_into
    monkeypatch.setattr(fused, "epilogue_into", lambda *args: addresses.append(args[5]) or run(*args))
    model.eval()(x)
    assert [each.data_ptr() % 16 for each in addresses if each is not None] == [0, 0, 0]


def test_a_pool_that_torch_refuses_is_refused():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(3, 1, 1), nn.Conv2d(4, 4, 1)), torch.randn(2, 3, 8, 8)
    bw.calibrate(bw.prepare(model, x), [x])
    model[1].padding = 4
    with pytest.raises(RuntimeError, match="pad should be at most half"):
        model(x)
