"""Compression among other things: wrappers, exporters, a machine with no build tools, and several ranks."""

import copy
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import actnn
import bitwright as bw
from tests.compress.test_rules import kinds, step
from tests.models import TinyResNet, assert_same_state, conv, images, relative_error
from tests.two_ranks import on_two_ranks

ROOT = Path(__file__).parents[2]


def flat(tensors):
    return torch.cat([each.flatten() for each in tensors])


def gan_losses(maker, critic, steps):
    """The critic's loss at each step of a WGAN with a gradient penalty."""
    torch.manual_seed(1)
    device, losses = next(maker.parameters()).device, []
    for_maker, for_critic = (torch.optim.Adam(each.parameters(), 5e-3) for each in (maker, critic))
    for _ in range(steps):
        real, fake = (torch.randn(8, 8, 16, 16) / 4 + 0.5).to(device), maker(torch.randn(8, 8, 8, 8).to(device))
        between = torch.lerp(real, fake.detach(), 0.5).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).mean((1, 2, 3)).sum(), between, create_graph=True)
        loss = critic(fake.detach()).mean() - critic(real).mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()
        losses.append(loss.item())
        for_critic.zero_grad()
        loss.backward()
        for_critic.step()
        for_maker.zero_grad()
        critic(fake).mean().neg().backward()
        for_maker.step()
    return losses


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm], ids=["hook", "new"])
def test_a_wrapped_gan_trains_as_the_plain_one(device, norm):
    def build():
        torch.manual_seed(0)
        maker = nn.Sequential(nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.ReLU(), conv(), nn.Tanh())
        return maker.to(device), nn.Sequential(norm(conv()), nn.LeakyReLU(0.2), norm(conv(8, 1))).to(device)

    plain, wrapped, noise = build(), [actnn.QModule(each) for each in build()], torch.randn(8, 8, 8, 8).to(device)
    torch.testing.assert_close(wrapped[1](wrapped[0](noise)), plain[1](plain[0](noise)))
    starts = [flat(each.parameters()).detach() for each in plain]
    for got, expected in zip(wrapped, plain, strict=True):  # the power iteration's vectors too
        torch.testing.assert_close(got.state_dict(), expected.state_dict())
    assert gan_losses(*wrapped, 12) == pytest.approx(gan_losses(*plain, 12), abs=0.1)
    for got, expected, start in zip(wrapped, plain, starts, strict=True):
        assert 1e-3 < relative_error(flat(got.parameters()) - start, flat(expected.parameters()) - start) < 0.3


@pytest.mark.parametrize("kernel", range(2, 18))
def test_max_pools_of_every_size_are_identical(device, kernel):
    x = torch.randn(4, 16, 41, 38).to(device)  # so that even the fewest positions are worth coding
    for ceil_mode, dilation in itertools.product((False, True), (1, 2)):
        pool = nn.MaxPool2d(kernel, 3, kernel // 2, dilation, return_indices=True, ceil_mode=ceil_mode)
        compressor, tolerance = bw.compress_activations(2), 0 if device == "cpu" else 1e-8  # CUDA adds in any order
        torch.testing.assert_close(step(pool, [x], compressor), step(pool, [x]), rtol=0, atol=tolerance)
        assert kinds(compressor) == {"positions", "shape only"}


class SelfCompressing(TinyResNet):
    def __init__(self):
        super().__init__()
        self.compressor = bw.compress_activations(2, chunk_bytes=1 << 14)  # chunks would show in a graph

    def forward(self, x):
        with self.compressor:
            return super().forward(x)


@pytest.fixture(params=["QModule", "block in forward"])
def twins(request):
    """A plain model, and one that compresses. Each has run a batch."""
    plain, x = TinyResNet(), images(8, 32)
    model = actnn.QModule(TinyResNet()) if request.param == "QModule" else SelfCompressing()
    model.load_state_dict(plain.state_dict())
    assert relative_error(flat(step(model, [x])[1]), flat(step(plain, [x])[1])) > 1e-3
    return plain, model


def test_the_state_dict_is_the_plain_models(twins, tmp_path):
    plain, model = twins
    torch.save(model.state_dict(), tmp_path / "state.pt")
    loaded = TinyResNet()
    loaded.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    assert_same_state(loaded.state_dict(), plain.state_dict())


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_torch_export_gives_the_plain_graph(twins, training):
    programs, x = [torch.export.export(each.train(training), (images(8, 32),)) for each in twins], images(8, 32)
    expected, got = ([node.target for node in each.graph.nodes if node.op == "call_function"] for each in programs)
    assert got == expected
    assert torch.equal(programs[1].module()(x), twins[0](x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])
def test_onnx_runs_as_the_plain_models(twins, dynamo, tmp_path):
    onnx, runtime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    if dynamo:
        pytest.importorskip("onnxscript")
    x, ops, outputs, path = images(8, 32), [], [], str(tmp_path / "model.onnx")
    for each in twins:
        torch.onnx.export(each.eval(), (images(8, 32),), path, input_names=["x"], dynamo=dynamo, external_data=False)
        ops.append([node.op_type for node in onnx.load(path).graph.node])
        session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs.append(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]))
    assert ops[1] == ops[0]
    assert torch.equal(outputs[1], outputs[0])
    torch.testing.assert_close(outputs[1], twins[0](x))


WITHOUT_BUILD_TOOLS = """
import contextlib, shutil, sys
sys.modules["triton"] = None  # its import now fails
assert not any(map(shutil.which, ["cc", "gcc", "g++", "clang", "nvcc"]))

import torch, actnn, bitwright as bw
from tests.models import calibrated, images, unit

def network():
    layers = unit(3), torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.Linear(512, 4)
    return torch.nn.Sequential(*layers).to(sys.argv[1])

torch.manual_seed(0)
x, labels = images(16, 16, sys.argv[1]), torch.arange(16, device=sys.argv[1]) % 4
compressor, nothing = bw.compress_activations(2), contextlib.nullcontext()
ways = [(network(), compressor), (actnn.QModule(network()), nothing), (calibrated(network(), x), nothing)]
for model, context in ways:
    optimizer, losses = torch.optim.Adam(model.train().parameters(), 3e-3), []
    for _ in range(15):
        with context:
            y = model(x)
        losses.append(torch.nn.functional.cross_entropy(y, labels))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 3, losses
assert compressor.summary().before > 5 * compressor.summary().after, compressor.summary()
"""


def test_training_needs_no_compiler_and_no_triton(device, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("CC", "CXX", "TRITON_INTERPRET")}
    command, environment["PATH"] = [sys.executable, "-c", WITHOUT_BUILD_TOOLS, device], str(tmp_path)
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_a_forward_with_no_backward_leaves_adaptive_bits_working():
    model, x = nn.Sequential(conv(3), nn.ReLU(), conv()), images(8, 32)
    compressor, exact = bw.compress_activations(4, adaptive=True), flat(step(model, [x])[1])
    for _ in range(3):
        with compressor:
            model(x)
        assert 1e-4 < relative_error(flat(step(model, [x], compressor)[1]), exact) < 0.1
        assert compressor.summary().before > 4 * compressor.summary().after


RANK_SETTINGS = {"fixed": {"bits": 4}, "adaptive": {"bits": 4, "adaptive": True}, "seeded": {"bits": 4, "seed": 1}}


def shared_task():
    """A model with no BatchNorm, whose statistics would differ by rank, and a batch for two ranks."""
    torch.manual_seed(0)
    return nn.Sequential(conv(), nn.ReLU(), conv(), nn.GELU(), conv()), *torch.randn(2, 8, 8, 16, 16)


def weight_gradient(model, context, x, target):
    model.zero_grad()
    with context:
        y = model(x)
    F.mse_loss(y, target).backward()
    return flat(each.grad for each in model.parameters())


def one_rank(rank, folder):
    (plain, x, target), results = shared_task(), {}
    model, share = nn.parallel.DistributedDataParallel(copy.deepcopy(plain)), (x.chunk(2)[rank], target.chunk(2)[rank])
    for name, settings in RANK_SETTINGS.items():
        compressor = bw.compress_activations(**settings)
        results[name] = {
            "alone": weight_gradient(plain, compressor, x, target),  # the same data on both, so only noise can differ
            "reduced": [weight_gradient(model, compressor, *share) for _ in range(3)],
        }
    return results


def test_two_ranks_share_a_close_gradient_and_not_their_noise(tmp_path):
    ranks = on_two_ranks(one_rank, tmp_path)
    model, x, target = shared_task()
    exact = weight_gradient(model, torch.enable_grad(), x, target)
    for name in RANK_SETTINGS:
        first, second = (each[name] for each in ranks)
        torch.testing.assert_close(first["reduced"], second["reduced"], rtol=0, atol=0)
        errors = [relative_error(each, exact) for each in first["reduced"]]
        assert 1e-3 < min(errors) <= max(errors) < 0.05, name
        assert abs(F.cosine_similarity(first["alone"] - exact, second["alone"] - exact, 0)) < 0.3, name


def checks_sharded(rank, folder):
    model, x, target = shared_task()
    for layer in (model[0], model):
        fully_shard(layer, mesh=init_device_mesh("cpu", (2,)))
    return bw.compress_activations(8).check(model, lambda: F.mse_loss(model(x), target)).cosine


@pytest.mark.thorough
def test_a_check_sees_whole_gradients_under_fsdp(tmp_path):
    assert all(0.999 < cosine < 1 for cosine in on_two_ranks(checks_sharded, tmp_path))
