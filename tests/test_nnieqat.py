import copy
import importlib
import io
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
import nnieqat
import quant_impl
from nnieqat import merge_freeze_bn, quant_dequant_weight, register_quantization_hook, unquant_weight
from nnieqat.quantize import QuantAndDeQuantGPU
from tests.kernels.test_gfpq import CASES, VECTORS
from tests.models import (
    Net,
    TinyResNet,
    assert_same_gradients,
    assert_same_state,
    conv,
    images,
    norms_of,
    randomize_norms,
    relative_error,
)

STORED = Path(__file__).parent / "data/nnieqat"  # written by nnieqat itself, over the vendor's library


def stored_architecture():
    def forward(m, x):
        return m.fc(m.block(m.relu1(m.bn1(m.conv1(x)))).mean((2, 3)))

    block = nn.Sequential(conv(stride=2), nn.BatchNorm2d(8), nn.ReLU())
    return Net(
        forward, conv1=conv(3, bias=False), bn1=nn.BatchNorm2d(8), relu1=nn.ReLU(), block=block, fc=nn.Linear(8, 4)
    )


def test_the_documented_loop_trains_and_saves(device):
    model = nn.DataParallel(TinyResNet().to(device), [0] if device == "cuda" else None)
    parameters, x, labels = list(model.parameters()), images(20, device=device), (torch.arange(20) % 5).to(device)
    optimizer, losses = torch.optim.Adam(parameters, 3e-3), []
    register_quantization_hook(model)
    for _ in range(3):
        model.train()
        model = merge_freeze_bn(model)
        for _ in range(20):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(model(x), labels))
            losses[-1].backward()
            model.apply(unquant_weight)
            optimizer.step()
    assert losses[-1] < losses[0] / 2
    gains = {norm.weight for norm in norms_of(model)}
    assert all(a is b and (a in gains or a.grad.any()) for a, b in zip(parameters, model.parameters(), strict=True))
    assert all((gain == 1).all() and gain.grad is not None for gain in gains)

    masters, expected, file = copy.deepcopy(model.state_dict()), model.eval()(x), io.BytesIO()
    model.apply(quant_dequant_weight).apply(quant_dequant_weight)
    assert torch.equal(model.module.fc.weight, quant_impl.fake_quantize(masters["module.fc.weight"], 8))
    assert torch.equal(model(x), expected)
    torch.save(model.module.state_dict(), file)
    model.apply(unquant_weight)
    model(100 * x)
    assert_same_state(model.state_dict(), masters)
    file.seek(0)
    fresh = register_quantization_hook(TinyResNet().to(device)).eval()
    fresh.load_state_dict(torch.load(file))
    assert torch.equal(fresh(x), expected)


@pytest.mark.parametrize("merged", ["before", "after", "never"])
@pytest.mark.parametrize("name", ["plain", "quant_dequant"])
def test_its_checkpoints_give_the_recorded_outputs(name, merged):
    model, recorded = register_quantization_hook(stored_architecture()), torch.load(STORED / "io.pt")
    if merged == "before":
        merge_freeze_bn(model)
    model.load_state_dict(torch.load(STORED / f"{name}.pth"))
    if merged == "after":
        merge_freeze_bn(model)
    torch.testing.assert_close(model.eval()(recorded["input"]), recorded[f"{name}_output"])


def test_from_a_checkpoint_to_the_mapper(tmp_path):
    model, recorded = stored_architecture().eval(), torch.load(STORED / "io.pt")
    nnieqat.load_checkpoint(model, torch.load(STORED / "quant_dequant.pth"))
    export = bw.export_nnie(model, recorded["input"], tmp_path)
    (got,) = bw.nnie.Simulator(export.cfg).run(recorded["input"], quantized=False).values()
    torch.testing.assert_close(got, recorded["plain_output_no_hooks"])


def test_vendor_vectors_and_modes(device):
    for case in (each for each in CASES if each.startswith("init")):
        x, y = (torch.tensor(VECTORS[f"{case}/{name}"]).to(device) for name in "xy")
        assert (QuantAndDeQuantGPU(bit_width=int(case.split("/")[1]))(x) is x, torch.equal(x, y)) == (True, True)
    handle = QuantAndDeQuantGPU()
    steps = [(0, 4.0, [4.0, 0]), (1, 1.0, [1.0, 0]), (2, 16.0, [4.0, 0]), (1, 16.0, [16.0, 0]), (0, 0.5, [0.5, 2**-8])]
    for mode, peak, expected in steps:
        assert handle((torch.tensor([peak, 2**-8]).to(device),), mode)[0].tolist() == expected
    with pytest.raises(bw.BitwrightError, match="mode 0 first"):
        QuantAndDeQuantGPU()(x, 2)
    nnieqat.test()


def test_quantizers_stand_where_nnieqat_puts_them():
    plain, x = nn.Sequential(conv(3), nn.ELU(), nn.Sigmoid(), conv()), images()
    model = register_quantization_hook(register_quantization_hook(copy.deepcopy(plain)), quant_data=True)
    y = rounded(F.elu(F.conv2d(rounded(x), rounded(plain[0].weight), plain[0].bias, padding=1)))
    assert torch.equal(model(x), F.conv2d(rounded(y.sigmoid()), rounded(plain[3].weight), plain[3].bias, padding=1))
    peak = float(model[1].activation_max_value)
    model(x / 10)
    assert float(model[1].activation_max_value) == peak == pytest.approx(y.max().item(), rel=0.05)


def test_ctrl_c_and_copies_keep_the_master():
    model = register_quantization_hook(conv(3))
    master = model.weight

    def interrupt(*_):
        raise KeyboardInterrupt

    with model.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(images())
    model(images()).sum().backward()
    torch.save(copy.deepcopy(model), io.BytesIO())
    assert (model.weight is master, master.grad is not None) == (True, True)


def test_folding_follows_data_flow_and_waits_for_inputs_that_it_cannot_guess():
    def forward(m, x, y):
        return m.late(m.b(m.c(y)).relu()) + m.first(m.a(x))

    norms = {"first": nn.BatchNorm2d(8, affine=False), "late": nn.BatchNorm2d(8)}
    model = randomize_norms(Net(forward, a=conv(3, bias=False), b=conv(), c=conv(3), **norms)).eval()
    inputs, weight = (images(), images()), model.a.weight.clone()
    expected = model(*inputs)
    merge_freeze_bn(model.train())
    with pytest.warns(bw.BitwrightWarning, match="late: it does not directly follow"):
        assert relative_error(model(*inputs), expected) < 1e-6
    assert relative_error(merge_freeze_bn(model.train())(*inputs), expected) < 1e-6
    assert (relative_error(model.a.weight, weight) > 0.1, model.a.bias) == (True, None)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_traced_or_exported_graph_is_the_float_model():
    plain, x, other = TinyResNet().eval(), images(), images()
    model = merge_freeze_bn(register_quantization_hook(copy.deepcopy(plain)))
    for graph in (torch.jit.trace(model, x, check_trace=False), torch.export.export(model, (x,)).module()):
        torch.testing.assert_close(graph(other), plain(other))


def test_training_goes_on_after_the_weights_were_rounded_for_saving():
    model = register_quantization_hook(nn.Sequential(conv(3)))
    before, optimizer = model[0].weight.detach().clone(), torch.optim.SGD(model.parameters(), 0.1)
    model.apply(quant_dequant_weight)(images()).sum().backward()
    optimizer.step()
    torch.testing.assert_close(model.apply(unquant_weight)[0].weight, before - 0.1 * model[0].weight.grad)


def test_replicas_round_and_send_their_gradients_home(monkeypatch):
    """What DataParallel does on two devices, with copies in place of its broadcast."""
    module = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(module, "_get_device_index", lambda device, optional=True: device)
    monkeypatch.setattr(
        module,
        "_broadcast_coalesced_reshape",
        lambda xs, devices, detach=False: [[x.clone() for x in xs] for _ in devices],
    )
    model, x = merge_freeze_bn(register_quantization_hook(TinyResNet(), quant_data=True)), images()
    twin, outputs = copy.deepcopy(model), [replica(x) for replica in module.replicate(model, [0, 1])]
    (sum(outputs) / 2).sum().backward()
    (expected := twin(x)).sum().backward()
    assert all(torch.equal(y, expected) for y in outputs)
    assert_same_gradients(model, twin)


def test_a_hooked_model_is_neither_prepared_nor_exported(tmp_path):
    model, x = register_quantization_hook(TinyResNet()), images()
    for call in (lambda: bw.prepare(model, x), lambda: bw.export_nnie(model, x, tmp_path)):
        with pytest.raises(bw.BitwrightError, match="load_checkpoint"):
            call()
    with pytest.raises(bw.BitwrightError, match="already"):
        register_quantization_hook(nn.DataParallel(bw.prepare(TinyResNet(), x)))


def test_weight_origin_is_the_master():
    model = register_quantization_hook(nn.Sequential(conv(3)))
    layer, optimizer = model[0], torch.optim.SGD(model.parameters(), 0.1)
    assert torch.equal(layer.weight_origin, layer.weight)
    model(images()).sum().backward()
    optimizer.step()
    master = model.double()[0].weight.detach().clone()
    model.apply(quant_dequant_weight)
    assert (torch.equal(layer.weight_origin, master), torch.equal(layer.weight, master)) == (True, False)
    twin = copy.deepcopy(model.apply(unquant_weight))
    assert (twin[0].weight_origin is twin[0].weight, len(list(twin.parameters()))) == (True, 2)


def rounded(x, peak=None):
    return bw.fake_quantize(x.detach(), bw.GFPQ(), None if peak is None else (peak, peak))


def _quantizing_weight(layer, inputs):
    layer.weight_origin.copy_(layer.weight.detach())
    layer.weight.data = rounded(layer.weight)


def _quantizing_data(layer, inputs):
    inputs[0].data = rounded(inputs[0])


def _quantizing_activation(layer, inputs, y):
    layer.activation_max_value = layer.activation_max_value.maximum(y.detach().abs().max())
    y.data = rounded(y, layer.activation_max_value)


def as_nnieqat_leaves_it(data=False):
    """A model with stand-ins for its hooks, and a BatchNorm that it has merged. Its eps is tiny, so that it runs."""
    norm = nn.BatchNorm2d(8, eps=1e-30, momentum=0).requires_grad_(False)
    norm.track_running_stats = False
    model = nn.Sequential(nn.Sequential(conv(3)), norm, nn.ReLU(True), conv(), nn.PReLU(), conv()).eval()
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.PReLU):
            layer.register_buffer("weight_origin", layer.weight.detach().clone())
            for hook in [_quantizing_data] * data + [_quantizing_weight]:
                layer.register_forward_pre_hook(hook)
        if isinstance(layer, nn.ReLU | nn.PReLU):
            layer.register_buffer("activation_max_value", torch.tensor(0.0))
            layer.register_forward_hook(_quantizing_activation)
    return model


def through_a_pickle(model):
    stand_in, file, model = types.ModuleType("nnieqat.quantize"), io.BytesIO(), copy.deepcopy(model)
    model[1].eps = 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, stand_in.__name__, stand_in)
        for hook in (_quantizing_weight, _quantizing_data, _quantizing_activation):
            patch.setattr(hook, "__module__", stand_in.__name__)
            setattr(stand_in, hook.__name__, hook)
        torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def restore(layer):
    if hasattr(layer, "weight_origin"):
        layer.weight.data.copy_(layer.weight_origin)


@pytest.mark.parametrize("data", [False, True])
@pytest.mark.parametrize("again", [None, merge_freeze_bn, register_quantization_hook])
def test_a_model_that_nnieqat_pickled_trains_on_as_it_would(again, data, device):
    theirs, x = as_nnieqat_leaves_it(data).to(device), images(device=device)
    ours = through_a_pickle(theirs).train()
    ours = again(ours) if again else ours
    for size in (1, 2, 0.5):
        outputs = []
        for model, undo in ((theirs, restore), (ours, unquant_weight)):
            outputs.append(model(size * x))
            model.zero_grad()
            outputs[-1].square().mean().backward()
            torch.optim.SGD(model.apply(undo).parameters(), 0.1).step()
        assert relative_error(*outputs) < (1e-2 if device == "cuda" else 1e-7)  # cuDNN's backward need not repeat
    if device == "cpu":
        assert_same_state(ours.state_dict(), theirs.state_dict())


def test_a_model_that_was_pickled_with_rounded_weights_keeps_its_masters():
    theirs, x = as_nnieqat_leaves_it(), images()
    masters, expected = [each.detach().clone() for each in theirs.parameters()], theirs(x)
    model = through_a_pickle(theirs)
    with torch.inference_mode():
        assert all(torch.equal(model(x), expected) for _ in range(2))
    assert torch.equal(copy.deepcopy(model.apply(quant_dequant_weight))(x), expected)
    assert all(map(torch.equal, model.apply(unquant_weight).parameters(), masters))


def test_a_model_that_nnieqat_pickled_before_merging_can_be_merged():
    theirs, x = as_nnieqat_leaves_it(), images()
    model = through_a_pickle(theirs)
    model[1] = randomize_norms(nn.BatchNorm2d(8))
    expected, factors = model.eval()(x), model[1].weight / (model[1].running_var + 1e-5).sqrt()
    assert relative_error(merge_freeze_bn(model)(x), expected) < 0.1
    torch.testing.assert_close(model[0][0].weight_origin, theirs[0][0].weight * factors.view(-1, 1, 1, 1))


def test_a_model_that_nnieqat_pickled_is_not_prepared():
    with pytest.raises(bw.BitwrightError, match="load_checkpoint"):
        bw.prepare(through_a_pickle(as_nnieqat_leaves_it()), images())
