import copy
import io
import json
import os
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import actnn
import bitwright as bw
from actnn import _compression
from tests.compress.test_rules import kinds, step
from tests.models import TinyResNet, assert_same_state, images, relative_error


@pytest.fixture(autouse=True)
def _default_config():
    yield
    actnn.set_optimization_level("L3")
    vars(actnn.config).update(vars(type(actnn.config)()))


def kept_as(module):
    found = _compression._compressors.get(module)
    return {(line.op, line.kept_as) for line in found[1].summary().lines} if found else set()


def test_a_script_for_actnn_trains(tmp_path):
    actnn.set_optimization_level("L3")
    x, labels = images(32, 16), torch.arange(32) % 5
    loader = actnn.DataLoader(torch.utils.data.TensorDataset(x, labels), batch_size=16, shuffle=True)
    actnn.QScheme.num_samples = len(loader.dataset.tensors[0])
    model = actnn.QModule(TinyResNet()).train()
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(12):
        for indices, (inputs, targets) in loader:
            actnn.QScheme.batch = indices
            assert torch.equal(x[indices], inputs)
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(inputs), targets))
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < losses[0] / 3
    actnn.exp_recorder.record("bytes", np.int64(actnn.compute_tensor_bytes([x, labels])))
    actnn.exp_recorder.record("third", 1 / 3, 2)
    actnn.exp_recorder.dump(tmp_path / "log")
    actnn.exp_recorder.clear()
    assert json.loads((tmp_path / "log").read_text()) == {"bytes": 32 * 768 * 4 + 32 * 8, "third": 0.33}


@pytest.mark.parametrize(
    ("level", "convolutions", "norms"),
    [
        ("L0", None, None),
        ("L1", "4 bits", "exact"),
        ("L2", "4 bits", "4 bits"),
        *[(level, "adaptive", "adaptive") for level in ("L3", "L3.1", "L4", "L5")],
        ("swap", "exact", "exact"),
    ],
)
def test_each_level_undoes_the_one_before(level, convolutions, norms):
    for each in ("L1", "swap", level):
        actnn.set_optimization_level(each)
    model = actnn.QModule(TinyResNet())
    step(model, [images(8, 32)])
    expected = {("Convolution", convolutions), ("NativeBatchNorm", norms)}
    assert expected <= kept_as(model.model) if norms else not kept_as(model.model)
    with pytest.raises(ValueError, match="L9"):
        actnn.set_optimization_level("L9")


def test_wrapping_keeps_weights_outputs_and_keys():
    plain, x = nn.Sequential(TinyResNet(), nn.Unflatten(1, (1, 1, 5)), nn.AvgPool2d((1, 2))), images(8, 32)
    model, other = actnn.QModule(copy.deepcopy(plain)), actnn.QModule(TinyResNet()).eval()
    assert torch.equal(model(x), plain(x))
    assert (bool(kept_as(model.model)), other(x).requires_grad, kept_as(other.model)) == (True, True, set())
    assert_same_state(model.state_dict(), plain.state_dict())
    parents = [nn.DataParallel(each) for each in (other, TinyResNet())]
    parents[0].load_state_dict(parents[1].state_dict())
    assert_same_state(parents[0].state_dict(), parents[1].state_dict())
    other.load_state_dict(plain[0].state_dict())


def test_converted_in_place_and_copied():
    model = TinyResNet()
    actnn.QModule.convert_layers(model)
    twin = copy.deepcopy(model)
    torch.save(twin, io.BytesIO())
    twin(images(8, 32)).sum().backward()
    replica = model._replicate_for_data_parallel()
    replica.fc = nn.Identity()
    assert replica(images()).shape == (4, 16)
    assert (bool(kept_as(twin)), model.fc.weight.grad) == (True, None)


@pytest.mark.filterwarnings("ignore:.*(deprecated|legacy|[Ee]xport)")
def test_a_wrapped_model_exports_as_the_plain_one():
    plain, x = TinyResNet(), images(8, 32)
    graphs = [torch.export.export(each, (x,)).graph for each in (plain, actnn.QModule(plain))]
    first, second = ([node.target for node in graph.nodes if node.op == "call_function"] for graph in graphs)
    assert first == second


LAYERS = [
    ("Conv1d", (8, 4, 3, 1, 0, 1, 1, True, "zeros"), (8, 8, 100)),
    ("Conv2d", (8, 4, 3, 1, 1, 1, 2, False, "reflect"), (8, 8, 10, 10)),
    ("ConvTranspose3d", (8, 4, 2, 2, 0, 0, 1, True, 1, "zeros"), (8, 8, 4, 4, 4)),
    ("BatchNorm2d", (8, 1e-3, 0.1, True, True), (8, 8, 10, 10)),
    ("SyncBatchNorm", (8, 1e-3, 0.1, True, True, None), (8, 8, 100)),
    ("Linear", (64, 4, True), (100, 64)),
]


@pytest.mark.parametrize(("name", "arguments", "shape"), LAYERS, ids=[each[0] for each in LAYERS])
def test_layers_take_a_group(name, arguments, shape):
    plain, x = getattr(nn, name)(*arguments), torch.randn(shape)
    y, exact = step(plain, [x])
    errors = []
    for layer in (getattr(actnn, f"Q{name}")(*arguments), getattr(actnn, f"Q{name}")(*arguments, 1)):
        layer.load_state_dict(plain.state_dict())
        same, got = step(actnn.QModule(layer), [x])
        assert torch.equal(same, y)
        errors.append(relative_error(got[1], exact[1]))
    assert errors[1] < errors[0] / 10


def test_layers_without_weights_are_exact():
    x = torch.randn(8, 8, 16, 16)
    for name, arguments in [("ReLU", ()), ("Dropout", (0.3,)), ("MaxPool2d", (3, 2)), ("AvgPool2d", (2,))]:
        layer = getattr(actnn.layers, f"Q{name}")(*arguments)
        torch.testing.assert_close(step(layer, [x]), step(getattr(nn, name)(*arguments), [x]), rtol=0, atol=0)
        assert kinds(_compression._compressors[layer][1]) <= {"mask", "positions", "shape only"}


def test_an_option_without_effect_warns_once(monkeypatch):
    monkeypatch.setattr(_compression, "_warned", set())
    actnn.config.stochastic, layer = False, actnn.QReLU()
    with pytest.warns(bw.BitwrightWarning, match="stochastic"):
        layer(images())
    layer(images())  # a second warning would be an error here


class Samples(torch.utils.data.Dataset):
    offset = 0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor(index + self.offset)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(4))


def set_offset(worker):
    actnn.dataloader.get_worker_info().dataset.offset = 10


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loaders_indices_are_a_list_and_its_dataset_is_the_scripts(workers):
    dataset, options = Samples(), {"persistent_workers": True, "worker_init_fn": set_offset} if workers else {}
    loader = actnn.dataloader.DataLoader(dataset, 4, shuffle=True, num_workers=workers, **options)
    for indices, batch in [*loader, *loader]:
        assert (type(indices), indices.copy()) == (list, (batch - 10 * workers).tolist())
    assert (loader.dataset, loader.collate_fn, len(loader)) == (dataset, actnn.dataloader.default_collate, 2)


def test_the_loader_takes_single_samples_and_streams():
    assert list(actnn.DataLoader(Samples(), batch_size=None))[2] == (2, 2)
    assert [(indices, x.tolist()) for indices, x in actnn.DataLoader(Stream(), 2)][1] == ([None, None], [2, 3])


def unlike_layers():
    """Their inputs differ in range, and so in the bits that they need."""
    layers = nn.Sequential(nn.Linear(256, 256), actnn.QLinear(256, 256), nn.BatchNorm1d(256), nn.Linear(256, 256))
    layers[0].weight.data *= 100
    return actnn.QModule(layers), layers, torch.randn(32, 256)


def test_schemes_show_the_allocation_and_steer_it():
    model, layers, x = unlike_layers()
    schemes = [layer.scheme for layer in layers]
    assert [scheme.bits for scheme in schemes] == [2] * 4
    assert (actnn.QScheme.layers[-1], actnn.qbnscheme.QBNScheme.layers[-1]) == (schemes[3], schemes[2])
    model(x).square().sum().backward()
    actnn.QScheme.allocate_perlayer()
    actnn.QBNScheme.allocate_perlayer()
    bits = [scheme.bits for scheme in schemes]
    assert (sum(bits), len(set(bits)) > 1, schemes[0].scales > 0) == (pytest.approx(8), True, True)

    sizes = []
    for schemes[0].bits in (1, 1, 8):
        model(x)
        sizes.append(_compression._compressors[layers][1].summary().after)
    assert (sizes[2] - sizes[1], schemes[0].bits) == (7 * x.numel() // 8, 8)
    actnn.QScheme.allocate_perlayer()
    assert schemes[0].bits == bits[0]
    with pytest.raises(bw.BitwrightError, match="1 to 8"):
        schemes[0].bits = 32


def test_without_perlayer_bits_move_only_when_asked():
    actnn.config.perlayer = False
    model, layers, x = unlike_layers()
    for _ in range(3):
        model(x).square().sum().backward()
    assert {layer.scheme.bits for layer in layers} == {2}
    actnn.QScheme.allocate_perlayer()
    assert {layer.scheme.bits for layer in layers} != {2}


def test_use_gradient_gives_the_bits_to_the_samples_that_matter(monkeypatch):
    x, weights, errors = torch.randn(16, 512), torch.tensor([100.0] * 2 + [1.0] * 14)[:, None], []
    monkeypatch.setattr(actnn.QScheme, "num_samples", 20)
    monkeypatch.setattr(actnn.QScheme, "batch", list(range(4, 20)))
    for actnn.config.use_gradient in (False, True):
        layer = actnn.QLinear(512, 4)
        for _ in range(2):
            layer.zero_grad()
            (layer(x) * weights).sum().backward()
        errors.append(relative_error(layer.weight.grad[0], (x * weights).sum(0)))
    assert errors[1] < errors[0] / 4
    assert layer.scheme.scales[3:7].tolist() == [0, 30000, 30000, 3]
    actnn.QScheme.batch = None
    with pytest.warns(bw.BitwrightWarning, match="QScheme.batch"):
        layer(x)


def test_a_scheme_follows_copies_and_keeps_no_model_alive():
    layer, file = actnn.QConv2d(3, 4, 3), io.BytesIO()
    layer.scheme.bits = 5
    torch.save(layer, file)
    for twin in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert (twin.scheme.layer, twin.scheme.bits) == (twin, 5)
    alive = weakref.ref(layer)
    del layer
    actnn.set_optimization_level("L2")
    assert (alive(), actnn.QConv2d(3, 4, 3).scheme) == (None, None)


def test_ops_compress_for_a_scripts_own_layers(device):
    x, scheme = images(8, 32, device).transpose(2, 3), actnn.QScheme(None)
    errors = []
    for scheme.bits, actnn.config.swap in ((2, False), (8, True)):
        restored = actnn.ops.dequantize_activation(actnn.ops.quantize_activation(x, scheme), x.shape)
        weight = nn.Parameter(torch.ones(4, 32, device=device))
        actnn.ops.linear.apply(x, weight, None, scheme).sum().backward()
        errors.append([relative_error(restored, x), relative_error(weight.grad[0], x.sum((0, 1, 2)))])
    assert all(0 < fine < coarse / 30 for coarse, fine in zip(*errors, strict=True))


def test_memory_helpers(device, monkeypatch):
    x = images(device=device)
    copied = actnn.utils.swap_to_cpu(x)
    assert (torch.equal(x.cpu(), copied), copied is x, copied.is_pinned()) == (True, False, x.is_cuda)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    actnn.utils.empty_cache(None)
    actnn.utils.empty_cache(1.0)
    try:
        actnn.utils.disable_cache_allocator()
        assert os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1"
        before, kept = actnn.get_memory_usage(), [x.clone()]
        assert actnn.get_memory_usage() <= before  # torch counts only what it caches
    finally:
        actnn.utils.enable_cache_allocator()
    before = actnn.get_memory_usage()
    kept.append(x.clone())
    assert (actnn.get_memory_usage() > before, "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ) == (x.is_cuda, False)
