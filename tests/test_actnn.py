import copy
import io
import json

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
