"""Each rule against plain autograd. On a GPU this also checks the table against CUDA's node names."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical
from torch.nn.attention import SDPBackend, sdpa_kernel

import bitwright as bw
from bitwright.compress.rules import rules_without
from tests.models import Net, loss_of, relative_error


def step(function, inputs, compressor=None):
    """The output, and the gradients of the inputs and parameters."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    with compressor or torch.enable_grad():
        y = function(*[x * 1 for x in leaves])
    parameters = list(function.parameters()) if isinstance(function, nn.Module) else []
    wanted = leaves + [each for each in parameters if each.requires_grad]
    return y, [grad for grad in torch.autograd.grad(loss_of(y), wanted, allow_unused=True) if grad is not None]


def kinds(compressor):
    return {line.kept_as for line in compressor.summary().lines}


def assert_unbiased(function, inputs, bits=2, draws=48):
    """The mean of n draws must be about sqrt(n) times closer than one. Returns the errors of one draw."""
    compressor = bw.compress_activations(bits)
    y, exact = step(function, inputs)
    runs = [step(function, inputs, compressor) for _ in range(draws)]
    assert torch.equal(runs[0][0], y)
    assert "exact" not in kinds(compressor)
    errors = []
    for expected, *got in zip(exact, *(grads for _, grads in runs), strict=True):
        errors.append(sum(relative_error(each, expected) for each in got) / draws)
        assert relative_error(torch.stack(got).double().mean(0), expected) <= 2 * errors[-1] / draws**0.5 + 1e-5
    assert max(errors) > 1e-3
    return errors


def test_every_rule_names_a_node_of_this_torch():
    assert {name for name in rules_without(()) if not hasattr(torch._C._functions, name)} == {
        "ChunkedConvolutionBackward",
        "CrossEntropyBackward",
        "SyncBatchNormBackward",
    }


EXACT = {
    "relu": F.relu,
    "relu in place": torch.relu_,
    "leaky": lambda x: F.leaky_relu(x, 0.1),
    "leaky in place": lambda x: F.leaky_relu_(x, 0.1),
    "relu6": F.relu6,
    "threshold": lambda x: F.threshold(x, -0.5, 3.0),
    "hardsigmoid": F.hardsigmoid,
    "where": lambda x: torch.where(x > 1, x, 0.0),
    "average": lambda x: F.avg_pool2d(x, 3, 2, 1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, 5),
    "reflect": lambda x: F.pad(x, (1, 1, 0, 0), "reflect"),  # CUDA adds in any order, so no more than two
    "slice": lambda x: x[:, 1:].relu(),
    **{f"dropout {p}": lambda x, p=p: F.dropout(x, p).relu() for p in (0.0, 0.3, 0.999, 1.0)},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_masks_are_exact_and_take_one_bit(device, name, dtype):
    x = (torch.randn(4, 8, 16, 16) * 8).round().div(2)  # many values lie on a bound
    x = x.to(device, dtype, memory_format=torch.channels_last)
    compressor = bw.compress_activations(None)
    torch.testing.assert_close(step(EXACT[name], [x], compressor), step(EXACT[name], [x]), rtol=0, atol=0)
    lines = compressor.summary().lines
    assert lines
    assert all(line.after <= line.tensors * x.numel() / 8 for line in lines)


POOLS = {
    "2": nn.MaxPool2d(2),
    "ceil": nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "dilated": nn.MaxPool2d((3, 2), (1, 2), (1, 0), dilation=2, return_indices=True),
    "17": nn.MaxPool2d(17, 1, 8),
    "3-d": nn.Sequential(nn.Unflatten(1, (2, 4)), nn.MaxPool3d(2, 1, 1)),
    "1-d": nn.Sequential(nn.Flatten(2), nn.MaxPool1d(5, 2)),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("name", POOLS)
def test_max_pools(device, name, layout):
    x, compressor = torch.randn(4, 8, 27, 30).to(device, memory_format=layout), bw.compress_activations(2)
    torch.testing.assert_close(step(POOLS[name], [x], compressor), step(POOLS[name], [x]))
    assert kinds(compressor) == {"positions", "shape only"}


LINEAR = {
    "conv1d": (lambda: nn.Conv1d(100, 4, 3, stride=2, groups=2), (10, 100, 2000)),
    "deconv": (lambda: nn.ConvTranspose2d(8, 6, 3, 2), (4, 8, 16, 16)),
    "conv3d": (lambda: nn.Conv3d(8, 6, 2), (2, 8, 7, 7, 7)),
    **{
        f"linear {len(shape)}-d": (lambda n=shape[-1]: nn.Linear(n, 6), shape)
        for shape in [(5000,), (80, 64), (5, 16, 64), (2, 5, 8, 64)]
    },
}


@pytest.mark.parametrize("name", LINEAR)
def test_layers_give_exact_input_gradients_and_unbiased_weight_gradients(device, name):
    layer, x = LINEAR[name][0]().to(device), torch.randn(LINEAR[name][1]).to(device)
    for given in (x, x.mT.contiguous().mT) if "linear" in name and x.dim() > 1 else (x,):
        for_input, _, for_bias = assert_unbiased(layer, [given], draws=16)
        assert max(for_input, for_bias) < 1e-5


@pytest.mark.parametrize(
    "function", [nn.GELU(), nn.GELU("tanh"), nn.SiLU(inplace=True), nn.Mish(), nn.Hardswish()], ids=str
)
def test_derivatives(device, function):
    x = (torch.randn(8192) * 2).to(device)
    x[:64] = -30
    assert assert_unbiased(function, [x])[0] < 0.5
    assert step(function, [x], bw.compress_activations(2))[1][0][:64].abs().max() < 1e-12


def test_products(device):
    inputs = [torch.randn(4, 32, 32).to(device) for _ in range(2)]
    assert_unbiased(torch.bmm, inputs)
    assert_unbiased(lambda a, b: F.leaky_relu(a) * F.leaky_relu(b), inputs)


LOSSES = {
    "log of softmax": lambda z: (z.softmax(1) + 1e-8).log(),
    "cross entropy": lambda z: F.binary_cross_entropy(z.softmax(1), (z > 0).float()),
    "log of a mixture": lambda z: (z.view(-1, 16).softmax(1) @ torch.eye(16)).log(),
    "masked entropy": lambda z: Categorical(logits=z.masked_fill(z < -1, -torch.inf)).entropy(),
    "divergence": lambda z: F.kl_div(z.log_softmax(1), z.flip(0).softmax(1), reduction="sum"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_losses_stay_exact(name):
    z = 3 * torch.randn(4, 10, 16, 16)
    torch.testing.assert_close(step(LOSSES[name], [z], bw.compress_activations(2)), step(LOSSES[name], [z]))


def test_attention_that_is_written_out_and_a_weight_on_the_left():
    class Block(nn.TransformerEncoderLayer):
        def forward(self, x):
            return super().forward(self.norm1.weight * x)

    block, x, compressor = Block(64, 4, 128, batch_first=True), torch.randn(4, 32, 64), bw.compress_activations(8)
    got, exact = step(block, [x], compressor)[1], step(block, [x])[1]
    assert 1e-4 < max(map(relative_error, got, exact)) < 0.03
    assert "exact" not in kinds(compressor)


def test_second_derivatives_of_smooth_activations_warn():
    x = torch.randn(8192, requires_grad=True)
    with bw.compress_activations(8):
        y = F.gelu(x).sum()
    with pytest.warns(bw.BitwrightWarning, match="Second derivatives"):
        torch.autograd.grad(y, x, create_graph=True)


NORMS = {
    "batch": lambda: nn.BatchNorm2d(16),
    "frozen": lambda: nn.BatchNorm2d(16, momentum=1.0),
    "group": lambda: nn.GroupNorm(16, 16),
    "layer": lambda: nn.LayerNorm((7, 7)),
}


@pytest.mark.parametrize("name", NORMS)
def test_norm_inputs_are_standardized(device, name):
    norm = NORMS[name]().to(device)
    x = ((torch.randn(16, 16, 7, 7) + 3) * torch.logspace(-1, 2, 16)[:, None, None]).to(device)
    norm(x)
    norm.train(name != "frozen")
    for given in (x, x.contiguous(memory_format=torch.channels_last))[: 2 if "Batch" in str(norm) else 1]:
        got, exact = step(norm, [given], bw.compress_activations(4))[1], step(norm, [given])[1]
        assert 1e-3 < max(map(relative_error, got, exact)) < 0.25


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
@pytest.mark.parametrize("masked", [False, True])
def test_attention(device, backend, masked):
    if device == "cpu" and backend not in ("FLASH_ATTENTION", "MATH"):
        pytest.skip("only for CUDA")
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    inputs = [torch.randn(2, 64, 4, 64).to(device, dtype).transpose(1, 2) for _ in range(3)]
    causal = masked and backend == "FLASH_ATTENTION" and device == "cuda"
    mask = (torch.rand(64, 64) < 0.7).to(device) if masked and not causal else None

    def attend(*inputs):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(*inputs, mask, is_causal=causal, scale=0.2)

    y, exact = step(attend, inputs)
    for bits, limit in [(8, 0.04), (4, 0.35)]:
        compressor = bw.compress_activations(bits)
        same, got = step(attend, inputs, compressor)
        assert torch.equal(same, y)
        assert 1e-3 < max(map(relative_error, got, exact)) < limit
    assert ("computed again" in kinds(compressor)) == (backend != "MATH")


def test_weights_stay_exact_when_frozen_cast_or_computed(device):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(128, 128))
    model = nn.Sequential(nn.Linear(128, 128).requires_grad_(False), normed, nn.Linear(128, 128)).to(device)
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        x = torch.randn(64, 128).to(device)
        got, exact = step(model, [x], bw.compress_activations(1))[1], step(model, [x])[1]
    assert torch.equal(got[0], exact[0])
    assert relative_error(got[-2], exact[-2]) > 0.1  # the last weight's, since its input was compressed


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("bias", [False, True])
def test_the_first_norms_input_is_made_again_from_the_image(device, layout, bias):
    layers = nn.Sequential(nn.Conv2d(3, 8, 5, 2, 1, bias=bias), nn.BatchNorm2d(8)).to(device, memory_format=layout)
    image, compressor = torch.randn(4, 3, 32, 32).to(device), bw.compress_activations(2)
    model = Net(lambda m: m.layers(image), layers=layers)
    error = relative_error(step(model, [], compressor)[1][-2], step(model, [])[1][-2])
    assert ("computed again" in kinds(compressor), error < 0.03) == (not bias, not bias)


@pytest.mark.parametrize("between", ["nothing", "a change in place", "an activation", "exact"])
def test_a_norms_input_is_made_again_from_a_narrower_one(device, between):
    def widened(m, x):
        y = m.conv(x)
        return m.norm(y.mul_(2) if between == "a change in place" else y.tanh() if between == "an activation" else y)

    model = Net(widened, conv=nn.Conv2d(8, 32, 1, bias=False), norm=nn.BatchNorm2d(32)).to(device)
    compressor = bw.compress_activations(2, exact=["batch_norm"] * (between == "exact"))
    x = torch.randn(4, 8, 16, 16).to(device)
    error = max(map(relative_error, step(model, [x], compressor)[1], step(model, [x])[1]))
    expected = {"8 bits", "computed again"} if between == "nothing" else {"2 bits"}
    assert (kinds(compressor) - {"exact"}, error < 0.02) == (expected, between == "nothing")
    step(model.conv, [x], compressor)  # with nothing after it
    assert kinds(compressor) == {"2 bits"}


def test_a_value_that_the_channels_sample_missed_does_no_harm(device):
    layer, x = nn.Linear(64, 32).to(device), torch.randn(4096, 64).to(device)
    for quiet in (slice(48, None), slice(None)):
        x[:, quiet], x[1, 50] = 0, 1
        compressor = bw.compress_activations(8)
        assert relative_error(step(layer, [x], compressor)[1][1], step(layer, [x])[1][1]) < 0.02
        assert kinds(compressor) == {"8 bits"}


def test_a_gate_does_not_meet_its_own_noise():
    model = Net(lambda m, x: (h := F.leaky_relu(x)) * m.fc(h), fc=nn.Linear(16, 16))
    x, compressor = torch.randn(4096, 16), bw.compress_activations(2)

    def gradient(context):
        with context:
            return torch.autograd.grad(model(x.requires_grad_()).sum(), model.fc.weight)[0].diagonal().mean().item()

    assert gradient(compressor) == pytest.approx(gradient(torch.enable_grad()), rel=0.05)
    assert {("Mul", "2 bits"), ("Addmm", "2 bits")} <= {line[:2] for line in compressor.summary().lines}
