"""Compression around `torch.compile`. Only the tests of memory and caches pay for Inductor's code generation."""

import itertools
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table
from torch.utils.checkpoint import checkpoint

import bitwright as bw
from tests.compress.test_chains import CHAINS, between_layers
from tests.models import Net, calibrated, relative_error


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
    torch.compiler.reset()


def traced(model, **options):
    """The graphs that Inductor would get, run as they are."""
    backend = aot_autograd(
        fw_compiler=lambda graph, _: make_boxed_func(graph.forward),
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
        keep_inference_input_mutations=True,
    )
    return torch.compile(model, backend=backend, **options)


def layer(activation=nn.ReLU, norm=nn.BatchNorm2d, inputs=8):
    return nn.Sequential(nn.Conv2d(inputs, 8, 3, padding=1, bias=False), norm(8), activation())


def convnet(*options, depth=2):
    return nn.Sequential(*(layer(*options) for _ in range(depth)), nn.Conv2d(8, 8, 1))


class Transformer(nn.Module):
    def __init__(self, fused=True):
        super().__init__()
        self.fused, self.norm, self.qkv = fused, nn.LayerNorm(32), nn.Linear(32, 96)
        self.rest = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, x):
        x = x.flatten(1, 2)
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v) if self.fused else (q @ k.mT / 4).softmax(-1) @ v
        return x + self.rest(mixed.transpose(1, 2).flatten(2))


def batch(device, count=4, size=32):
    return torch.randn(count, 8, size, size, device=device)


def step(model, x, compressor=None, dtype=None):
    """The result, and all gradients as one vector."""
    with torch.autocast(x.device.type, dtype, enabled=dtype is not None), compressor or nullcontext():
        y = model(x)
    loss = (y * torch.arange(y.numel(), device=y.device).view(y.shape).sin()).sum() + y.float().square().sum()
    return y.detach(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


def error(model, plain, x, compressor=None, dtype=None):
    return relative_error(step(model, x, compressor, dtype)[1], step(plain, x, dtype=dtype)[1])


def lines(compressor):
    return {(line.op, line.kept_as) for line in compressor.summary().lines}


def shrinkage(compressor):
    return compressor.summary().before / compressor.summary().after


def peak(run, device):
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        start = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - start
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        run()
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


MODELS = {
    "relu": (convnet, {"convolution", "batch_norm"}),
    "relu6": (lambda: convnet(nn.ReLU6), {"convolution", "batch_norm"}),
    "silu": (lambda: convnet(nn.SiLU, lambda n: nn.GroupNorm(2, n)), {"convolution", "layer_norm", "activation"}),
    "attention": (Transformer, {"matmul", "attention", "activation"}),
    "softmax": (lambda: Transformer(fused=False), {"matmul", "activation"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_forward_is_exact_and_the_gradients_close(device, name):
    make, families = MODELS[name]
    model, x, compressor = make().to(device), batch(device), bw.compress_activations(8)
    got, exact = step(traced(model, fullgraph=True), x, compressor), step(model, x)
    assert relative_error(got[0], exact[0]) < 1e-5
    assert 1e-5 < relative_error(got[1], exact[1]) < 0.01
    assert {(family, "8 bits") for family in families} <= lines(compressor)
    assert shrinkage(compressor) > 1.4


def test_the_noise_is_new_in_each_step_and_averages_out(device):
    model, x = convnet(nn.ReLU6, nn.Identity).to(device), batch(device)
    compiled, exact = traced(model), step(model, x)[1]
    draws = torch.stack([step(compiled, x, bw.compress_activations(1))[1] for _ in range(36)])
    assert relative_error(draws.mean(0), exact) < 0.3 * relative_error(draws[0], exact)
    assert counters["stats"]["unique_graphs"] == 1
    first, second = (step(compiled, x, bw.compress_activations(1, seed=3))[1] for _ in range(2))
    assert relative_error(first, second) < 1e-5


@pytest.mark.parametrize("options", [{"bits": None}, {"bits": 1, "exact": ["convolution", "batch_norm"]}], ids=str)
def test_what_is_asked_to_be_exact_is(device, options):
    model = nn.Sequential(layer(), nn.AvgPool2d(2), layer(nn.Identity)).to(device)
    assert error(traced(model), model, batch(device), bw.compress_activations(**options)) < 1e-4


def test_masks_take_a_bit_and_are_exact(device):
    model = Net(lambda net, x: F.dropout(net.a(x).relu(), 0.3), a=nn.Conv2d(8, 8, 1)).to(device)
    compiled, x, compressor, results = traced(model), batch(device), bw.compress_activations(None), []
    for each in (compressor, None):
        torch.manual_seed(0)
        results.append(step(compiled, x, each)[1])
    assert relative_error(*results) < 1e-5
    assert ("mask", "mask") in lines(compressor)


def test_a_tensor_with_an_unknown_reader_gets_no_codes(device):
    model = Net(lambda net, x: net.b(y := net.a(x)) + y.sin(), a=nn.Conv2d(8, 8, 1), b=nn.Conv2d(8, 8, 1)).to(device)
    compressor = bw.compress_activations(1)
    assert error(traced(model), model, batch(device), compressor) < 1e-4
    assert shrinkage(compressor) == 1


def test_weights_stay_exact_under_autocast(device):
    model = nn.Sequential(nn.Linear(32, 128), nn.Linear(128, 128)).to(device)
    x, compressor, found = batch(device).requires_grad_(), bw.compress_activations(1), []
    for run, block in ((traced(model), compressor), (model, nullcontext())):
        with torch.autocast(device, torch.bfloat16), block:
            y = run(x)
        found += torch.autograd.grad(y.float().square().sum(), x)
    assert relative_error(*found) < 0.01
    assert ("matmul", "1 bits") in lines(compressor)


def test_autocast_and_channels_last(device):
    model, compressor = convnet().to(device, memory_format=torch.channels_last), bw.compress_activations(4)
    x = batch(device).contiguous(memory_format=torch.channels_last)
    assert error(traced(model), model, x, compressor, torch.bfloat16) < 0.1
    assert shrinkage(compressor) > 2.5


def test_dynamic_shapes_share_a_graph(device):
    model, compressor = convnet(depth=1).to(device), bw.compress_activations(8)
    compiled, before = traced(model, dynamic=True), []
    for count in (3, 6):
        assert 1e-5 < error(compiled, model, batch(device, count, 21), compressor) < 0.01
        before.append(compressor.summary().before)
    assert before[1] == 2 * before[0]
    assert counters["stats"]["unique_graphs"] == 1


def test_eager_code_between_graphs_is_compressed_too(device):
    eagerly = torch.compiler.disable(lambda module, x: module(x))
    model = Net(lambda net, x: net.c(eagerly(net.b, net.a(x))), a=layer(), b=layer(), c=layer()).to(device)
    compressor = bw.compress_activations(8)
    assert 1e-5 < error(traced(model), model, batch(device), compressor) < 0.01
    assert {("Convolution", "8 bits"), ("convolution", "8 bits")} <= lines(compressor)


def test_a_block_inside_the_compiled_function(device):
    inner, compressor = Net(lambda net, x: net.a(x), a=convnet()).to(device), bw.compress_activations(8)

    def forward(net, x):
        with compressor:
            return net.inner(x)

    compiled, x = traced(Net(forward, inner=inner)), batch(device)
    for _ in range(2):
        assert 1e-5 < error(compiled, inner, x) < 0.01
        assert ("convolution", "8 bits") in lines(compressor)
    assert error(traced(inner), inner, x) < 1e-4


def test_checkpoints_inside_the_graph(device):
    model = Net(
        lambda net, x: net.b(checkpoint(net.a, x, use_reentrant=False)), a=layer(nn.GELU, nn.Identity), b=convnet()
    ).to(device)
    assert 1e-5 < error(traced(model), model, batch(device), bw.compress_activations(8)) < 0.01


def test_a_prepared_model(device):
    x = batch(device)
    model = calibrated(convnet().to(device), x)
    compiled = traced(model)
    compressor = bw.compress_activations(2)
    assert error(compiled, compiled, x, compressor) < 1e-5  # it keeps its own lossless bytes
    assert compressor.summary().before > 0


@pytest.mark.parametrize(
    ("options", "mode", "cause"),
    [({"bits": 1.5}, None, "adaptive"), ({"offload": True}, None, "offload"), ({}, "reduce-overhead", "CUDA graphs")],
)
def test_refusals_leave_nothing_on(device, options, mode, cause):
    model = nn.Conv2d(8, 8, 1).to(device)
    with pytest.raises(bw.BitwrightError, match=cause), bw.compress_activations(**options):
        torch.compile(model, mode=mode)(batch(device))
    assert error(traced(model), model, batch(device)) < 1e-4


@pytest.mark.thorough
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "block by block"])
def test_inductor_lowers_the_peak(device, whole):
    plain, x, compressor = convnet(depth=8)[:-1].to(device), batch(device, 32), bw.compress_activations(4)
    model = torch.compile(plain) if whole else nn.Sequential(*map(torch.compile, plain))
    assert error(model, plain, x, compressor) < 0.2
    assert error(model, plain, x) < 0.01  # a ReLU's input may round to the other side of 0
    peaks = [peak(lambda each=each: step(model, x, each), device) for each in (compressor, None)]
    assert peaks[0] < 0.65 * peaks[1]


def test_inductors_caches_keep_settings_apart(device):
    model, x = nn.Sequential(nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1, bias=False)).to(device), batch(device)
    errors = []
    for compressor in (None, bw.compress_activations(2), bw.compress_activations(6), None):
        torch.compiler.reset()
        errors.append(error(torch.compile(model), model, x, compressor))
    assert max(errors[0], errors[3]) < 1e-5 < errors[2] < errors[1] / 8


@pytest.mark.parametrize("name", ["GPT-2's", "CLIP's", "Llama's", "steep"])
def test_a_chain_keeps_codes_of_its_input(device, name):
    chain = CHAINS.get(name, lambda x, w: x * torch.sigmoid(50 * x))
    model, x = between_layers(chain, device), torch.randn(512, 128).to(device).requires_grad_()
    compressor, found = bw.compress_activations(8), []
    for run, block in ((traced(model), compressor), (model, nullcontext())):
        with block:
            y = run(x)
        found += torch.autograd.grad(y.square().sum(), x)
    if name == "steep":
        assert relative_error(*found) < 1e-4
    else:
        assert 1e-4 < relative_error(*found) < 0.03
        assert compressor.summary().after < 2.1 * x.numel()  # the next layer has codes of its own


def test_a_loss_keeps_no_logits(device):
    labels = torch.randint(1000, (256,)).to(device)
    model = Net(lambda net, x: F.cross_entropy(net.b(net.a(x)), labels), a=nn.Linear(32, 32), b=nn.Linear(32, 1000))
    model, x, compressor = model.to(device), torch.randn(256, 32).to(device), bw.compress_activations(8)
    assert error(traced(model), model, x, compressor) < 0.01
    assert ("loss", "computed again") in lines(compressor)
