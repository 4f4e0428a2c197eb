import copy
import gc
import itertools
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitwright as bw
from bitwright.compress import allocation, sensitivity
from bitwright.compress.allocation import allocate
from bitwright.torch_internals import unintercepted
from tests.compress.test_rules import kinds, step
from tests.models import Net, TinyResNet, assert_same_gradients, calibrated, conv, images, loss_of, relative_error, unit


def worst(got, exact):
    return max(map(relative_error, got, exact))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_the_forward_is_exact_and_the_gradients_close(device, dtype):
    model, x = TinyResNet().to(device, memory_format=torch.channels_last), images(8, 32, device)
    compressor = bw.compress_activations(8)
    with torch.autocast(device, dtype, enabled=dtype is not None, cache_enabled=False):
        (y, exact), (same, got) = step(model, [x]), step(model, [x], compressor)
    assert (torch.equal(y, same), 0 < worst(got, exact) < 0.08, "exact" in kinds(compressor)) == (True, True, False)
    assert "times less" in str(compressor.summary())


def test_floats_are_freed_and_codes_too_without_a_backward(device):
    first, second, compressor = conv(3).to(device), conv().to(device), bw.compress_activations(2)
    gc.disable()
    try:
        with compressor:
            y = first(images(4, 32, device)).relu()
            floats, out = weakref.ref(y.untyped_storage()), second(y)
            del y
            assert floats() is None
        form = weakref.ref(out.grad_fn._raw_saved_input.data.form)
        del out
        assert form() is None
    finally:
        gc.enable()


def test_a_gated_unit_shrinks_six_times_and_readers_share(device):
    def gated(m, x):
        a, b = m.fc(x).chunk(2, 1)
        return a * F.gelu(b)

    compressor, x = bw.compress_activations(4), torch.randn(256, 64).to(device)
    step(Net(gated, fc=nn.Linear(64, 512)).to(device), [x], compressor)
    assert compressor.summary().after * 6 < 3 * 256 * 256 * 4
    parts = {name: nn.Linear(64, 8) for name in "qkv"}
    step(Net(lambda m, x: [m.q(x), m.k(x.view(4, 64, 64)), m.v(x)], **parts).to(device), [x], compressor)
    assert compressor.summary().lines == [("Addmm", "4 bits", 3, 256 * 64 * 4, 64 * (128 + 4))]


def test_changes_in_place_and_a_second_backward(device):
    layer, x = nn.Linear(64, 8).to(device), torch.randn(128, 64).to(device).requires_grad_()
    (exact,) = torch.autograd.grad(loss_of(layer(x)), layer.weight)
    with bw.compress_activations(8):
        given = x * 1
        loss, unknown = loss_of(layer(given)), x.exp()
        given.zero_()
        unknown.zero_()
    once, twice = (torch.autograd.grad(loss, layer.weight, retain_graph=True)[0] for _ in range(2))
    assert (torch.equal(once, twice), 1e-4 < relative_error(once, exact) < 0.02) == (True, True)
    with pytest.raises(RuntimeError, match="inplace"):
        unknown.sum().backward()


def test_a_gan_with_a_gradient_penalty_trains(device):
    norm = nn.utils.spectral_norm
    maker = nn.Sequential(nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.ReLU(), conv(8, 8), nn.Tanh()).to(device)
    critic = nn.Sequential(norm(conv()), nn.LeakyReLU(0.2), norm(conv(8, 1))).to(device).eval()
    noise, results = torch.randn(8, 8, 8, 8).to(device), []
    for context in (torch.enable_grad(), bw.compress_activations(8)):
        with context:
            fake = maker(noise)
            score = critic(fake).mean()
            (slope,) = torch.autograd.grad(score, fake, create_graph=True)
            loss = score + (slope.flatten(1).norm(dim=1) - 1).square().mean()
            results.append((loss, torch.autograd.grad(loss, [*maker.parameters(), *critic.parameters()])))
    assert torch.equal(results[0][0], results[1][0])
    assert 1e-4 < worst(results[1][1], results[0][1]) < 0.05


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_dropout_are_undisturbed(device, reentrant):
    parts = {"a": unit(3), "b": nn.Sequential(conv(), nn.Dropout(), nn.ReLU()), "c": conv()}
    plain = Net(lambda m, x: m.c(checkpoint(m.b, m.a(x), use_reentrant=reentrant)), **parts).to(device)
    model, x, compressor = copy.deepcopy(plain), images(4, 32, device), bw.compress_activations(8)
    for each, context in [(plain, torch.enable_grad()), (model, compressor)]:
        torch.manual_seed(1)
        with context:
            loss_of(each(x)).backward()
    assert_same_gradients(model, plain, 0.03)
    assert "8 bits" in kinds(compressor)


@pytest.mark.parametrize("batchnorm", ["frozen", "live"])
def test_with_a_prepared_model(device, batchnorm):
    x = images(8, 32, device)
    plain, compressor = calibrated(TinyResNet().to(device), x, batchnorm=batchnorm).train(), bw.compress_activations(8)
    model = copy.deepcopy(plain)
    for _ in range(2):
        (y, exact), (same, got) = step(plain, [x]), step(model, [x], compressor)
        assert (torch.equal(y, same), worst(got, exact) <= (1e-5 if batchnorm == "frozen" else 0.05)) == (True, True)
    assert ("8 bits" in kinds(compressor)) == (batchnorm == "live")


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_convolution_in_chunks(device, layout):
    model = nn.Sequential(conv(3, 7), nn.ReLU(), conv(7, 5, stride=2)).to(device, memory_format=layout)
    x, compressor = images(7, 15, device), bw.compress_activations(8, chunk_bytes=13000)
    (y, exact), (same, got) = step(model, [x]), step(model, [x], compressor)
    assert (torch.equal(y, same), relative_error(got[0], exact[0]) < 1e-5, worst(got, exact) < 0.02) == (True,) * 3
    assert ("ChunkedConvolution", "8 bits") in [line[:2] for line in compressor.summary().lines]


@pytest.mark.parametrize("seed", range(3))
def test_allocation_is_the_best_whole_one(seed):
    torch.manual_seed(seed)
    costs, budget = torch.randn(4).mul(3).exp().double(), 7 + 4 * seed
    choices = torch.tensor([each for each in itertools.product(range(1, 9), repeat=4) if sum(each) == budget])
    best = choices[(costs / (2**choices - 1) ** 2).sum(1).argmin()]
    assert allocate(costs, torch.ones(4), budget).tolist() == best.tolist()
    sizes = torch.tensor([1.0, 7, 3, 20])
    assert float(allocate(costs, sizes, 1.5 * 31) @ sizes.double()) == pytest.approx(1.5 * 31)


def test_fewer_bits_well_spent_beat_more(device):
    parts = {"a": conv(), "b": conv()}
    model = Net(lambda m, x, y: [m.a(x) * 100, m.b(y)], **parts).to(device)
    scales = torch.tensor([30.0] + [1] * 7).reshape(-1, 1, 1, 1)
    inputs, adaptive = [(torch.randn(8, 8, 16, 16) * scales).to(device) for _ in range(2)], bw.compress_activations(1.5)
    exact = step(model, inputs)[1][2]
    for _ in range(4):
        got = step(model, inputs, adaptive)[1][2]
        got.cpu()  # lets the costs arrive
    assert relative_error(got, exact) < 0.5 * relative_error(
        step(model, inputs, bw.compress_activations(2))[1][2], exact
    )
    assert adaptive.summary().before / adaptive.summary().after == pytest.approx(32 / 1.625, rel=0.05)


def test_copies_and_bad_arguments():
    for twin in (copy.deepcopy(bw.compress_activations(3)), pickle.loads(pickle.dumps(bw.compress_activations(3)))):
        step(conv(), [torch.randn(4, 8, 16, 16)], twin)
        assert kinds(twin) == {"3 bits"}
    for options in (
        {"bits": 0},
        {"bits": 9},
        {"bits": "4"},
        {"bits": 1.5, "adaptive": False},
        {"chunk_bytes": 0},
        {"exact": ["Batchnorm"]},
    ):
        with pytest.raises(bw.BitwrightError, match=next(iter(options))):
            bw.compress_activations(**options)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"bits": 2}, {"bits": 1.5}, {"bits": 4, "offload": True}], ids=str)
def test_a_step_never_waits_for_the_gpu(options):
    model = nn.Sequential(unit(3, 16, nn.GELU), TinyResNet().pool, unit(16, 16)).cuda()
    x, compressor = images(16, 64, "cuda"), bw.compress_activations(**options)
    try:
        for number in range(4):
            torch.cuda.set_sync_debug_mode("error" if number else "default")
            with compressor:
                loss = model(x).square().mean()
            loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [None, 8])
def test_offloading(bits, monkeypatch):
    monkeypatch.setattr("bitwright.compress.offload._BYTES_IN_FLIGHT", 1 << 20)
    model, x = nn.Sequential(unit(3, 32), *[unit(32, 32) for _ in range(6)]).cuda(), images(16, 64, "cuda")
    exact, held = step(model, [x])[1], []
    for offload in (False, True):
        before = torch.cuda.memory_allocated()
        with bw.compress_activations(bits, offload=offload):
            loss = loss_of(model(x))
        held.append(torch.cuda.memory_allocated() - before)
        assert worst(torch.autograd.grad(loss, list(model.parameters())), exact[1:]) < (0.05 if bits else 1e-3)
    assert held[1] < held[0] / 10


CHANGING_BATCHES = """
import random, torch, bitwright as bw
from torch import nn
compressor = bw.compress_activations(2, defragment=True)
model = nn.Sequential(*[each for _ in range(6) for each in (nn.Conv2d(32, 32, 1), nn.ReLU())]).cuda()
for size in random.Random(0).sample(range(32, 128), 16):
    with compressor:
        loss = model(torch.randn(size, 32, 96, 96, device="cuda")).mean()
    loss.backward()
print(torch.cuda.max_memory_reserved() / torch.cuda.max_memory_allocated())
"""


@pytest.mark.gpu
def test_reserved_memory_stays_bounded_as_the_batch_changes():
    done = subprocess.run([sys.executable, "-c", CHANGING_BATCHES], capture_output=True, text=True, check=True)
    assert float(done.stdout) < 1.6


def test_a_whole_loop_in_one_block_learns_and_holds_nothing_back():
    layers, alive, inputs = [conv() for _ in range(5)], [], []
    compressor = bw.compress_activations(1.5)

    def segment(layer, x):
        alive.append(sum(each() is not None for each in inputs))
        y = x + 1
        inputs.append(weakref.ref(y.untyped_storage()))
        return layer(y)

    with compressor:
        for _ in range(3):
            x = torch.randn(4, 8, 16, 16, requires_grad=True)
            for layer in layers:
                x = checkpoint(segment, layer, x, use_reentrant=True)
            loss_of(layers[0](x)).backward()
    assert (max(alive), len(compressor._allocator.measured), len(compressor._allocator.widths)) == (0, 1, 1)


def test_a_seed_repeats_the_noise():
    layer, x = conv(), torch.randn(4, 8, 16, 16)
    first, second, third, fourth = (
        step(layer, [x], bw.compress_activations(2, seed=seed))[1][1] for seed in (1, 1, None, None)
    )
    assert (torch.equal(first, second), torch.equal(third, fourth)) == (True, False)


def test_an_unseen_product_is_not_taken_for_the_dropout_after_it():
    x, factors = torch.randn(2, 8192)

    def function(x):
        with unintercepted():  # as inside a prepared model
            y = x * factors
        return F.dropout(y)

    compressor = bw.compress_activations(2)
    torch.testing.assert_close(step(function, [x], compressor), step(function, [x]))
    assert kinds(compressor) == {"exact", "mask"}


def test_a_step_of_two_blocks_shares_one_budget_and_norms_never_fall_short():
    first, second, compressor = unit(), unit(), bw.compress_activations(2.5)
    for _ in range(2):
        with compressor:
            y = first(torch.randn(4, 8, 16, 16))
        with compressor:
            y = second(y)
        loss_of(y).backward()
    widths = compressor._allocator.widths
    assert (len(widths), sum(widths.values())) == (4, pytest.approx(10))
    assert min(width for (_, name), width in widths.items() if "Norm" in name) >= 3


def test_the_measured_noise_is_what_the_gradient_gets(device):
    """Also through later layers, which scale it."""
    first, norm = nn.Linear(64, 64), nn.LayerNorm(64)
    model = Net(lambda m, x: m.norm(m.first(x)) * 5, first=first, norm=norm).to(device)
    x, compressor = torch.randn(1024, 64).to(device), bw.compress_activations(3, adaptive=True)
    exact = step(model, [x])[1][1:]
    for _ in range(3):
        step(model, [x], compressor)[1][0].cpu()  # the second sends the measurement, and the third gets it
    errors = []
    for spared in ("layer_norm", "matmul"):
        got = step(model, [x], bw.compress_activations(3, exact=[spared]))[1][1:]
        errors.append(sum(float((a - b).square().sum()) for a, b in zip(got, exact, strict=True)))
    costs = list(compressor._allocator.costs.values())
    assert costs[0] / costs[1] == pytest.approx(errors[0] / errors[1], rel=0.5)


def test_a_deep_residual_network_gets_its_bits_evenly():
    """A norm's two paths cancel in part. Counted apart, each layer would seem to matter more than the last."""

    def forward(m, x):
        for layer in m.layers:
            x = x + layer(x * x.square().mean(-1, keepdim=True).rsqrt()) * 0.1
        return x.square()

    model = Net(forward, layers=nn.ModuleList(nn.Linear(64, 64) for _ in range(24)))
    x, compressor = torch.randn(256, 64), bw.compress_activations(4, adaptive=True)
    for _ in range(2):
        step(model, [x], compressor)
    costs = list(compressor._allocator.costs.values())
    assert (len(costs), max(costs) / min(costs) < 4) == (24, True)


def test_only_a_step_now_and_then_measures_or_reads_twice(monkeypatch):
    model, x, runs = nn.Sequential(conv(), nn.ReLU(), conv()), torch.randn(8, 8, 16, 16), []
    samples = sensitivity._samples
    monkeypatch.setattr(sensitivity, "_samples", lambda *args: (runs.append(1), samples(*args))[1])
    monkeypatch.setattr(allocation, "_INTERVAL", 3)
    compressor, measured = bw.compress_activations(4, adaptive=True), []
    for _ in range(6):
        runs.clear()
        step(model, [x], compressor)
        measured.append(bool(runs))
    assert measured == [True, False, False, False, True, False]
    assert all(each.sample_gain is None for each in compressor._allocator.tensors if each.bits % 1 == 0)
    with bw.compress_activations(1.5):  # made for one step, and so with no use for a measurement
        y = model(x)
    y.sum().backward()
    assert not runs
