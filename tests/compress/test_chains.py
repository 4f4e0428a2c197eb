"""The rule for cheap chains, against plain autograd."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.kernels.backends import forced_backend
from tests.compress.test_rules import kinds, step
from tests.models import Net, relative_error

ROWS, WIDTH = 512, 128
CODES = ROWS * WIDTH * 8.125 / 8  # the bytes of one tensor at 8 bits


def in_place_swish(x):
    gate = x * 1.702
    return x * gate.sigmoid_()


def rms(x):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def rotated(x):
    angles = torch.arange(float(x.numel() // 4), device=x.device).view(-1, WIDTH)
    first, second = x.view(4, -1, WIDTH).chunk(2, -1)
    return (x.view(4, -1, WIDTH) * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).view(x.shape)


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu with tanh": lambda x: F.gelu(x, approximate="tanh"),
    "GPT-2's": lambda x: 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0)))),
    "BLOOM's": lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
    "erf": lambda x: x * (1 + torch.special.erf(x / math.sqrt(2))) / 2,
    "CLIP's": lambda x: x * torch.sigmoid(1.702 * x),
    "swish in place": in_place_swish,
    "silu in place": lambda x: F.silu(x, inplace=True),
    "swish by exp": lambda x: x / (1 + torch.exp(-x)),
    "swish by a reciprocal": lambda x: x * (1 / (1 + (-x).exp())),
    "mish": lambda x: x * F.softplus(x).tanh(),
    "mish by log": lambda x: x * torch.log1p(x.exp()).tanh(),
    "elu by where": lambda x: torch.where(x > 0, x, x.exp() - 1),
    "squared relu": lambda x: F.relu(x) ** 2,
    "tanh": torch.tanh,
    "gelu and dropout": lambda x: F.dropout(F.gelu(x), 0.2),
    "rotary": rotated,
}
NORMS = {
    "Llama's": lambda x, w: w * rms(x),
    "Gemma's": lambda x, w: rms(x) * (1.0 + w),
    "by a product": lambda x, w: x / ((x * x).mean(-1, keepdim=True) + 1e-6).sqrt() * w,
    "by norm": lambda x, w: w * x / x.norm(dim=-1, keepdim=True),
    "by std": lambda x, w: w * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
    "by var": lambda x, w: (x - x.mean(-1, True)) * (x.var(-1, unbiased=False, keepdim=True) + 1e-5).rsqrt() * w,
    "rms_norm": lambda x, w: F.rms_norm(x, (WIDTH,), w.to(x.dtype)),
    "normalize": lambda x, w: F.normalize(x, dim=-1) * w,
    "layer_norm": lambda x, w: F.layer_norm(x, (WIDTH,), w.to(x.dtype)),
    "group_norm and silu": lambda x, w: F.silu(F.group_norm(x, 2), inplace=True) * w,
}
CHAINS = {name: lambda x, w, each=each: each(x) for name, each in ACTIVATIONS.items()} | NORMS


def between_layers(chain, device, widening=1):
    """The first layer is frozen, so that only the chain and the layer after it save anything."""
    first = nn.Linear(WIDTH, widening * WIDTH).requires_grad_(False)
    weight = nn.Parameter(torch.rand(WIDTH) + 0.5)
    return Net(lambda m, x: m.b(chain(m.a(x), m.w)), a=first, w=weight, b=nn.Linear(WIDTH, 8)).to(device)


def compare(model, compressor, device):
    """The worst relative error of a gradient. The forward must be exact."""
    x = (torch.randn(ROWS, WIDTH) * 2).to(device)
    (y, exact), (same, got) = step(model, [x]), step(model, [x], compressor)
    assert torch.equal(y, same)
    return max(map(relative_error, got, exact))


@pytest.mark.parametrize("half", [False, True], ids=["float32", "autocast"])
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_and_the_next_layer_keep_one_tensor(device, name, half):
    compressor = bw.compress_activations(8)
    with torch.autocast(device, torch.bfloat16, enabled=half, cache_enabled=False):
        assert 1e-4 < compare(between_layers(CHAINS[name], device), compressor, device) < 0.04
    tables = 2 * ROWS // 4 * WIDTH * 4 * (name == "rotary")
    assert CODES <= compressor.summary().after - tables < 1.25 * CODES, compressor.summary()


GATES = {
    "SwiGLU": lambda x, w: F.silu(x[:, :WIDTH]) * x[:, WIDTH:],
    "GEGLU, written out": lambda x, w: (halves := x.chunk(2, -1))[1] * ACTIVATIONS["GPT-2's"](halves[0]),
    "glu": lambda x, w: F.glu(x),
}


@pytest.mark.parametrize("name", GATES)
def test_a_gated_unit_keeps_its_two_halves(device, name):
    compressor = bw.compress_activations(8)
    assert 1e-4 < compare(between_layers(GATES[name], device, 2), compressor, device) < 0.03
    assert 2 * CODES <= compressor.summary().after < 2.2 * CODES


@pytest.mark.parametrize("name", [*CHAINS, *GATES])
def test_one_kernel_gives_what_the_ops_give(device, name):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton is interpreted only without a GPU")
    model = between_layers((CHAINS | GATES)[name], device, 2 if name in GATES else 1)
    x, found = torch.randn(32, WIDTH).to(device), []
    for backend in ("reference", "triton"):
        with forced_backend(backend):
            found.append(step(model, [x], bw.compress_activations(8, seed=0))[1])
    assert max(map(relative_error, *found)) < 2e-3  # a few codes may differ


def assigns_a_mask(x):
    x[::3] = -torch.inf
    return x.sigmoid()


SHARP = {
    "reciprocal": lambda x: 1 / x,
    "root": lambda x: (x * x + 1e-6).sqrt().sqrt(),
    "exp": lambda x: (x * 3).exp() * x,
    "steep sigmoid": lambda x: x * torch.sigmoid(50 * x),
    "sine": lambda x: torch.sin(30 * x),
    "a sine that the grid would miss": lambda x: torch.sin(100 * x),
    "steep behind a view": lambda x: (50 * x).view(-1).sigmoid().view(x.shape) * x,
    "added mask": lambda x: torch.sigmoid(x + x.flip(0) + -1e4 * torch.eye(ROWS, WIDTH, device=x.device)),
    "mask in a sum": lambda x: torch.sigmoid(x.masked_fill(x.detach().flip(0) > 2, -1e9) + x.flip(1)),
    "assigned mask": assigns_a_mask,
    "norm across rows": lambda x: x * x.square().mean(0, keepdim=True).rsqrt(),
    "softmax by hand": lambda x: (e := x.exp()) / e.sum(-1, keepdim=True),
    "masked": lambda x: torch.sigmoid(x.masked_fill(torch.eye(ROWS, WIDTH, device=x.device) > 0, -torch.inf)),
}


@pytest.mark.parametrize("name", SHARP)
def test_a_chain_that_noise_would_ruin_stays_exact_and_says_why(device, name):
    model, compressor = between_layers(lambda x, w: SHARP[name](x), device), bw.compress_activations(4)
    x = (torch.randn(ROWS, WIDTH) * 2).to(device)
    assert relative_error(step(model, [x], compressor)[1][0], step(model, [x])[1][0]) < 1e-4
    summary = compressor.summary()
    assert sum(line.after for line in summary.lines if line.kept_as == "exact") <= ROWS * WIDTH * 4
    assert summary.reasons
    assert all(f"{op} stays exact" in str(summary) for op in summary.reasons)


@pytest.mark.parametrize(
    "loss", [lambda d: d.pow(2).mean(), lambda d: (d * d).sum(), lambda d: F.softplus(d).tanh().sum()]
)
def test_a_loss_near_its_minimum_stays_exact(loss):
    layer, x = nn.Linear(WIDTH, WIDTH), torch.randn(ROWS, WIDTH, requires_grad=True)
    target, found = layer(x).detach() + 0.01 * torch.randn(ROWS, WIDTH), []
    for block in (torch.enable_grad(), compressor := bw.compress_activations(4)):
        with block:
            difference = layer(x) - target
            value = loss(difference)
        found += torch.autograd.grad(value, [x])
    assert torch.equal(*found)
    assert "as in a loss" in str(compressor.summary())


def test_a_chain_that_leaves_the_block_is_kept_once():
    compressor, x = bw.compress_activations(8), torch.randn(ROWS, WIDTH)
    got, exact = (step(ACTIVATIONS["GPT-2's"], [x], each)[1][0] for each in (compressor, None))
    assert 1e-4 < relative_error(got, exact) < 0.02
    assert compressor.summary().after < 1.1 * CODES


@pytest.mark.parametrize("family", ["activation", "layer_norm"])
def test_exact_switches_a_chain_off(family):
    chain = CHAINS["GPT-2's" if family == "activation" else "Llama's"]
    model, compressor, x = (
        between_layers(chain, "cpu"),
        bw.compress_activations(4, exact=[family]),
        torch.randn(ROWS, WIDTH),
    )
    assert torch.equal(step(model, [x], compressor)[1][0], step(model, [x])[1][0])
    assert f'exact= names "{family}"' in str(compressor.summary())


def changes_a_buffer(m, x):
    y = m.b(F.gelu(m.a(x) - m.shift))
    m.shift += 1
    return y


def writes_behind_autograds_back(m, x):
    y = F.gelu(m.a(x)) * 1
    y.data.mul_(-1)
    return m.b(y)


def changes_a_buffer_unseen(m, x):
    y = F.gelu(m.a(x) - m.shift)
    m.shift.data.add_(2)
    return m.b(y)


def changes_the_input_unseen(m, x):
    h = m.a(x)
    y = h.tanh()
    h[0].data.zero_()
    h.data.zero_()
    return m.b(y)


def adds_to_an_input_that_is_kept_exact(m, x):
    h = m.a(x)
    h += F.pad(m.b(h.exp() * h.sigmoid()), (0, WIDTH - 8))
    return h


def maps_over_rows(m, x):
    return m.b(torch.vmap(lambda z: z * 2)(F.gelu(m.a(x)).view(2, -1, WIDTH)))


def changes_the_input(m, x):
    h = m.a(x)
    y = (h * 2).tanh()
    h.zero_()
    return m.b(y)


def changes_a_part(m, x):
    y = F.gelu(m.a(x)) * 2
    y[:, ::2] *= -1
    y[:8].relu_()
    return m.b(y)


def frees_a_weight(m, x):
    """As FSDP does, between a module's forward and its backward."""
    y, storage = F.layer_norm(m.a(x), (WIDTH,), m.w), m.w.untyped_storage()
    values = storage.clone()
    storage.resize_(0)
    y.register_hook(lambda _: (storage.resize_(values.nbytes()).copy_(values), None)[1])
    return m.b(y)


@pytest.mark.parametrize(
    "forward",
    [
        changes_a_buffer,
        changes_a_buffer_unseen,
        changes_the_input_unseen,
        adds_to_an_input_that_is_kept_exact,
        maps_over_rows,
        writes_behind_autograds_back,
        changes_the_input,
        changes_a_part,
        frees_a_weight,
    ],
)
def test_what_changes_after_it_was_read_is_not_read_again(forward):
    model, found, x = between_layers(None, "cpu"), [], torch.randn(ROWS, WIDTH)
    for compressor in (None, bw.compress_activations(8)):
        twin = Net(forward, a=model.a, b=model.b, w=model.w)
        twin.register_buffer("shift", torch.zeros(WIDTH))
        found.append(step(twin, [x], compressor)[1])
    assert max(map(relative_error, *found)) < 0.02


def test_a_second_backward_finds_nothing_restored(device):
    model, x = between_layers(CHAINS["GPT-2's"], device), torch.randn(ROWS, WIDTH).to(device).requires_grad_()
    with bw.compress_activations(4):
        y = model(x)
    value = y.grad_fn._raw_saved_mat1.data.form.value
    for _ in range(2):
        y.sum().backward(retain_graph=True)
        stack = [value]
        for each in stack:
            assert each.cache is None
            stack += getattr(each, "operands", [])
        assert len(stack) > 9


OPS = [
    *ACTIVATIONS.values(),
    *(lambda x, each=each: each(x, x.new_ones(WIDTH)) for each in NORMS.values()),
    lambda x: x.T.contiguous().T,
    lambda x: x.flip(0) + x,
    lambda x: x.double().float(),
    lambda x: x[:, :1].expand_as(x) * x,
    lambda x: x[:, ::2].repeat_interleave(2, 1),
    lambda x: F.leaky_relu_((x * 2).view(-1), 0.1).view(x.shape),
    lambda x: (x + 1).mul_(x),
    lambda x: x * x.detach().sign(),
    lambda x: 2 - x,
]


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_give_near_gradients(seed):
    ops = random.Random(seed).choices(OPS, k=4)

    def chain(x, w):
        for op in ops:
            x = op(x.contiguous() * 1)
        return x

    assert compare(between_layers(chain, "cpu"), bw.compress_activations(8), "cpu") < 0.08


@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.SiLU, nn.Hardswish])
@pytest.mark.parametrize("bits", [2, 4])
def test_an_op_in_place_on_a_view_saves_as_little_as_out_of_place(device, activation, bits):
    x, sizes, grads = torch.randn(2, 8, 8, 16, 16).to(device), [], []
    model = nn.Sequential(nn.InstanceNorm3d(8, affine=True), nn.Identity(), nn.Conv3d(8, 4, 3)).to(device)
    for in_place in (False, True):
        model[1], compressor = activation(inplace=in_place), bw.compress_activations(bits, seed=0)
        grads.append(step(model, [x], compressor)[1])
        assert "exact" not in kinds(compressor)
        sizes.append(compressor.summary().after)
    assert sizes[1] == sizes[0]
    assert max(map(relative_error, *grads)) < 1e-3


def test_a_3d_u_net_with_activations_in_place_saves_eight_times_less(device):
    def stage(inputs, outputs, stride=1):
        sizes = [(inputs, outputs, 3, stride, 1), (outputs, outputs, 3, 1, 1)]
        units = [
            (nn.Conv3d(*each), nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU(inplace=True)) for each in sizes
        ]
        return nn.Sequential(*units[0], *units[1])

    def forward(m, x):
        middle = m.down(top := m.first(x))
        middle = m.up(torch.cat([m.grow(m.bottom(middle)), middle], 1))
        return m.head(m.last(torch.cat([m.grow_again(middle), top], 1)))

    stages = {"first": stage(1, 8), "down": stage(8, 16, 2), "bottom": stage(16, 32, 2), "up": stage(32, 16)}
    growing = {"grow": nn.ConvTranspose3d(32, 16, 2, 2), "grow_again": nn.ConvTranspose3d(16, 8, 2, 2)}
    model = Net(forward, **stages, **growing, last=stage(16, 8), head=nn.Conv3d(8, 3, 1)).to(device)
    x = torch.randn(1, 1, 32, 32, 32).to(device)
    found = bw.compress_activations().check(model, lambda: model(x)[:, :, ::2].square().mean())
    assert (found.saving > 8, found.cosine > 0.99) == (True, True), found


@pytest.mark.parametrize("width", [16, 32, 192])
def test_a_norms_quiet_rows_get_none_of_their_neighbours_noise(device, width):
    model = Net(lambda m, x: m.fc(rms(x)), fc=nn.Linear(width, 8)).to(device)
    x = (torch.randn(512, width) * torch.tensor([0.01, 10]).repeat(256)[:, None]).to(device)
    assert max(map(relative_error, step(model, [x], bw.compress_activations(4))[1], step(model, [x])[1])) < 0.15


@pytest.mark.parametrize("padding", [0, -1e4])
def test_rows_of_padding_do_not_drown_the_rest(device, padding):
    """A norm sends a row of zeros a huge gradient, and a loss sends a sentinel none."""
    x, keep = torch.randn(256, 192).to(device), (torch.arange(256) % 8 > 0)[:, None].to(device)

    def forward(m, x):
        y = m.b(F.gelu(m.a(x.masked_fill(~keep, padding))))
        return y * keep if padding else F.normalize(y)

    model = Net(forward, a=nn.Linear(192, 192, bias=False), b=nn.Linear(192, 192, bias=False)).to(device)
    assert max(map(relative_error, step(model, [x], bw.compress_activations(4))[1], step(model, [x])[1])) < 0.15


def test_an_instance_norms_running_statistics_move_once():
    models = [nn.Sequential(nn.InstanceNorm1d(8, track_running_stats=True), nn.Conv1d(8, 8, 1)) for _ in range(2)]
    x = torch.randn(4, 8, 256) + 1
    for model, compressor in zip(models, (None, bw.compress_activations()), strict=True):
        step(model, [x], compressor)
    assert torch.equal(models[0][0].running_mean, models[1][0].running_mean)
