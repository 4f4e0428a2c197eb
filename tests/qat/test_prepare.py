"""What `prepare` and its companions promise."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import bitwright as bw
from bitwright.errors import ArgumentError, PlanError
from bitwright.kernels.backends import forced_backend
from tests.models import (
    NOISE,
    Net,
    TinyResNet,
    assert_same_gradients,
    assert_same_state,
    calibrated,
    conv,
    images,
    loss_of,
    randomize_norms,
    ranges,
    relative_error,
    unit,
)

STATE_V1 = Path(__file__).parents[1] / "data" / "state_v1.safetensors"
fused_or_not = pytest.mark.parametrize("fuse", [True, False])


def rounded(x, bits=8):
    return bw.fake_quantize(x, bw.GFPQ(bits))


def assert_trains_as(model, original, x, by_hand):
    bw.freeze(model)
    loss_of(expected := by_hand()).backward()
    for _ in range(2):
        model.zero_grad()
        loss_of(got := model(x)).backward()
        assert relative_error(got, expected) < 1e-5
        assert_same_gradients(model, original)


@fused_or_not
def test_quantizers_stand_where_a_hand_written_model_has_them(device, fuse):
    def forward(m, x):
        y = m.a(x).relu()
        return m.c(F.avg_pool2d((m.b(y) + y).relu(), 2).flatten(1))

    m = Net(forward, a=conv(3, bias=False), b=conv(bias=False), c=nn.Linear(32, 5, bias=False)).to(device)
    x, bounds = images(4, 4, device), []

    def written_out(activation, weight):
        y = activation(F.conv2d(activation(x), weight(m.a.weight), padding=1).relu())
        z = activation((activation(F.conv2d(y, weight(m.b.weight), padding=1)) + y).relu())
        return F.linear(activation(F.avg_pool2d(z, 2).flatten(1)), weight(m.c.weight))

    written_out(lambda y: bounds.append(y.detach().aminmax()) or y, lambda w: w)
    model = calibrated(m, x, fuse=fuse)
    assert len(ranges(model)) == len(bounds)
    assert_trains_as(
        model, m, x, lambda: written_out(lambda y: bw.fake_quantize(y, bw.GFPQ(), tuple(bounds.pop(0))), rounded)
    )


@fused_or_not
@pytest.mark.parametrize(
    ("kind", "options", "shape"),
    [
        (nn.Conv1d, {"kernel_size": 3, "stride": 2}, (2, 4, 9)),
        (nn.Conv2d, {"kernel_size": (1, 3)}, (2, 4, 6, 6)),
        (nn.Conv2d, {"kernel_size": 3}, (4, 6, 6)),
        (nn.Conv2d, {"kernel_size": 3, "groups": 2}, (2, 4, 6, 6)),
        (nn.Conv2d, {"kernel_size": 3, "groups": 4}, (2, 4, 6, 6)),
        (nn.Conv2d, {"kernel_size": 3, "dilation": 2}, (2, 4, 6, 6)),
        (nn.Conv3d, {"kernel_size": 3}, (2, 4, 4, 4, 4)),
        (nn.ConvTranspose1d, {"kernel_size": 3}, (2, 4, 6)),
        (nn.ConvTranspose2d, {"kernel_size": 3, "stride": 2, "output_padding": 1, "groups": 2}, (2, 4, 5, 5)),
        (nn.Linear, {}, (4,)),
        (nn.Linear, {}, (3, 4)),
        (nn.Linear, {}, (2, 3, 4)),
    ],
)
def test_each_layer_rounds_its_input_and_weight(device, kind, options, shape, fuse):
    layer, x = kind(4, 8, bias=False, **options).to(device), torch.randn(shape).to(device)
    model = calibrated(layer, x, fuse=fuse)

    def by_groups():  # which lie along the first axis, also in a transposed convolution
        weight = torch.cat([rounded(each) for each in layer.weight.chunk(options.get("groups", 1))])
        return torch.func.functional_call(layer, {"weight": weight}, rounded(x))

    assert_trains_as(model, layer, x, by_groups)


def formats(model):
    return {row.site: row.format for row in bw.report(model).rows if row.weights}


def test_an_override_gives_sixteen_bits_or_float():
    x, m = images(), nn.Sequential(conv(3, bias=False), conv(bias=False))
    model = calibrated(m, x, overrides={"0": bw.NNIE(16), "1": None})
    assert formats(model) == {"0: conv": "GFPQ-16"}
    assert_trains_as(model, m, x, lambda: m[1](F.conv2d(rounded(x, 16), rounded(m[0].weight, 16), padding=1)))


def test_the_first_matching_override_wins_and_covers_children():
    model = bw.prepare(TinyResNet(), images(), overrides={"blocks.0.first": bw.NNIE(16), "blocks.*": None})
    assert formats(model) == {"stem.0: conv": "GFPQ-8", "blocks.0.first.0: conv": "GFPQ-16", "fc: linear": "GFPQ-8"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"overrides": {"head*": None}}, "matches no module"),
        ({"overrides": {"*": None}}, "Nothing to quantize"),
        ({"overrides": {"fc": 16}}, "not a target"),
        ({"overrides": ["fc"]}, "overrides must"),
        ({"target": bw.NNIE}, "not a target"),
        ({"batchnorm": "on"}, "batchnorm must"),
        ({"example_inputs": torch.ones(1, 5, 8, 8)}, "failed on the example inputs"),
        ({"example_inputs": (1, 3, 8, 8)}, "must be a tensor"),
    ],
)
def test_a_refusal_leaves_the_model_unchanged(options, message):
    model, x = TinyResNet(), images()
    twin = copy.deepcopy(model)
    with pytest.raises(ArgumentError, match=message):
        bw.prepare(model, **{"example_inputs": x, **options})
    assert_same_state(model.state_dict(), twin.state_dict())
    assert not any("forward" in vars(module) for module in model.modules())
    assert torch.equal(model(x), twin(x))


def test_a_sequential_root_keeps_its_length_keys_and_parameters():
    model = nn.Sequential(*unit(3))
    keys, parameters = set(model.state_dict()), list(model.parameters())
    assert bw.prepare(model, images()) is model
    assert len(model) == 3
    assert keys < set(model.state_dict())
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@pytest.mark.parametrize(
    "batches",
    [
        lambda x: x,
        lambda x: iter(x.split(1)),
        lambda x: [(part, "label") for part in x.split(2)],
        lambda x: DataLoader(TensorDataset(x, torch.arange(4)), 3),
    ],
    ids=["tensor", "iterator", "pairs", "loader"],
)
def test_calibration_takes_batches_in_any_form(batches):
    original, x = TinyResNet(), images()
    model = calibrated(original, 10 * x)
    bw.calibrate(model, batches(x))
    torch.testing.assert_close(model.state_dict(), calibrated(original, x).state_dict())
    assert model.training


def test_calibration_with_several_inputs():
    a, b = images(), 3 * images()
    model = bw.prepare(Net(lambda m, a, b: (m.a(a), m.b(b)), a=conv(3), b=conv(3)), (a, b))
    for batch in [(a, b), (a, b, "label"), ((a, b), "label")]:
        bw.calibrate(model, [(9 * a, 9 * b)])
        bw.calibrate(model, [batch])
        assert ranges(model).tolist() == [[x.min(), x.max()] for x in (a, b)]


@pytest.mark.parametrize("batches", [[], [torch.zeros(1, 3, 8, 8)], [torch.ones(1, 3, 8, 8), torch.ones(1, 5, 8, 8)]])
def test_a_failed_calibration_keeps_the_ranges(batches):
    model = calibrated(TinyResNet(), images())
    before = ranges(model)
    with pytest.raises((ArgumentError, RuntimeError), match=r"all zero|channels"):
        bw.calibrate(model, batches)
    assert torch.equal(ranges(model), before)


def test_a_blank_first_input_does_not_hide_the_others():
    state, x = torch.zeros(4, 3, 16, 16), images()
    model = bw.prepare(Net(lambda m, state, x: m.a(state) + m.b(x), a=conv(3, bias=False), b=conv(3)), (state, x))
    bw.calibrate(model, [(state, x)])
    bw.freeze(model)
    with bw.float_mode(model):
        expected = model(state, x)
    assert NOISE < relative_error(model(state, x), expected) < 0.05


def test_freezing_needs_a_prepared_model_with_ranges():
    model = TinyResNet()
    with pytest.raises(ArgumentError, match="not prepared"):
        bw.freeze(model)
    with pytest.raises(ArgumentError, match="no ranges"):
        bw.freeze(bw.prepare(model, images()))
    bw.calibrate(model, images())
    bw.freeze(model)
    before = ranges(model)
    model.train()(5 * images())
    assert torch.equal(ranges(model), before)


def test_the_report_names_the_back_end_and_what_stayed_float():
    x = images()
    model = Net(lambda m, x: m.b(m.a(x)).exp(), a=unit(3), b=conv(), unused=conv())
    model = calibrated(model, x, overrides={"b": None})
    before = copy.deepcopy(model.state_dict())
    with forced_backend("reference"):
        report = bw.report(model, [2 * x])
    assert {place for place, _ in report.floats} == {"b: conv", "(model): exp", "unused"}
    assert all(text in str(report) for text in ("reference kernels", "Stayed float", "GFPQ-8 with a.1"))
    assert 0.9 < report.output_cosines[0] < 1
    assert_same_state(model.state_dict(), before)


@pytest.mark.parametrize(("calls", "message"), [(3, "more conv calls"), (1, "1 of the 2 conv calls")])
def test_another_number_of_calls_is_refused(calls, message):
    def forward(m, x):
        for _ in range(m.calls):
            x = m.body(x)
        return m.head(x)

    x = images()
    model = calibrated(Net(forward, body=conv(3, 3), head=conv(3), calls=2), x)
    before, model.calls = ranges(model), calls
    with pytest.raises(PlanError, match=f"'body' makes {message}"):
        model(2 * x)
    assert torch.equal(ranges(model), before)


def test_a_layer_that_the_example_did_not_reach_is_refused_in_eval():
    model = calibrated(Net(lambda m, x: (m.a if len(x) == 4 else m.b)(x), a=conv(3), b=conv(3)), images())
    with pytest.raises(PlanError, match="'b' runs a conv"):
        model.eval()(images(2))


@fused_or_not
@pytest.mark.parametrize("use", ["read", "keyword", "assigned", "returned", "stored"])
def test_a_training_only_reader_of_a_folded_tensor_is_refused(use, fuse):
    def forward(m, x):
        z = m.b(m.norm(y := m.a(x)))
        if m.training and use == "stored":
            m.kept = y
        elif m.training and use == "assigned":
            torch.empty(y.shape)[:] = y
        elif m.training:
            return z, y if use == "returned" else y.sum() if use == "read" else torch.sum(input=y)
        return z

    model = calibrated(Net(forward, a=conv(3), norm=nn.BatchNorm2d(8), b=conv()), images(), fuse=fuse)
    with pytest.raises(PlanError, match="a: conv had one reader"):
        model(images())


def test_a_training_only_reader_of_a_fused_tensor_is_refused():
    def forward(m, x):
        z = m.b((y := m.a(x)).relu())
        return (z, y.sum()) if m.training else z

    model = calibrated(Net(forward, a=conv(3), b=conv()), images())
    with pytest.raises(PlanError, match="a: conv had one reader"):
        [model(images()) for _ in range(2)]


@pytest.mark.parametrize("place", ["0.1", "0.2", "0", "1"])
def test_forward_hooks_see_finished_values_with_gradients(place):
    x, original, seen = images(), randomize_norms(nn.Sequential(unit(3), conv())).eval(), []
    model = calibrated(original, x).train()
    for each in (original, model):
        each.get_submodule(place).register_forward_hook(lambda module, args, y: seen.append(y))
    original(x)
    for _ in range(2):
        model(x)
        assert NOISE < relative_error(seen[-1], seen[0]) < 0.05
        assert torch.autograd.grad(seen[-1].sum(), model[0][0].weight)[0].any()


def test_a_checkpoint_of_format_one_keeps_loading():
    """The file stands for users' checkpoints, so it must never be written anew."""
    stored = load_file(STATE_V1)
    x, expected = stored.pop("example.input"), stored.pop("example.output")
    model = bw.prepare(TinyResNet(), x)
    model.load_state_dict(stored)
    assert bw.report(model).frozen
    assert relative_error(model.eval()(x), expected) < 1e-4


def test_a_checkpoint_of_a_later_format_or_another_plan_is_refused():
    stored = calibrated(TinyResNet(), images()).state_dict()
    with pytest.raises(RuntimeError, match=r"overrides are {}, and the model's are {'fc': None}"):
        bw.prepare(TinyResNet(), images(), overrides={"fc": None}).load_state_dict(stored)
    with pytest.raises(RuntimeError, match="Upgrade bitwright"):
        bw.prepare(TinyResNet(), images()).load_state_dict({**stored, "bitwright.version": torch.tensor(99)})


def test_a_bare_pair_is_not_taken_for_two_batches():
    model = bw.prepare(TinyResNet(), images())
    with pytest.raises(bw.BitwrightError, match="input and its labels"):
        bw.calibrate(model, (images(), torch.arange(4)))
