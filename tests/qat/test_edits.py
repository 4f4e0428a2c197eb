"""A prepared model stays the user's: to share modules with, to inspect, to edit, to prepare again and to average."""

import copy
import functools
import inspect
import io
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import fuse_conv_bn_eval
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import bitwright as bw
from bitwright.runtime.prepared import runtime_of
from tests.models import NOISE, Net, TinyResNet, calibrated, conv, images, randomize_norms, relative_error, unit

SHARED = nn.SiLU()


class WithClassActivation(nn.Module):
    act = nn.SiLU()

    def __init__(self):
        super().__init__()
        self.a, self.b, self.activation = conv(3), conv(), self.act

    def forward(self, x: torch.Tensor, scale: float = 1.0) -> torch.Tensor:
        """Two layers."""
        return self.activation(self.b(self.activation(self.a(x)))) * scale


def with_global_activation():
    return nn.Sequential(conv(3), SHARED, conv(), SHARED)


def with_default_activation(act=nn.SiLU()):  # noqa: B008 (as users write it)
    return nn.Sequential(conv(3), act, conv(), act)


def named_ranges(model):
    observers = runtime_of(model).observers
    return dict(zip(observers.names, observers.amax().tolist(), strict=True))


@pytest.mark.parametrize("build", [WithClassActivation, with_global_activation, with_default_activation])
def test_models_that_share_an_activation_do_not_change_each_other(build, target):
    earlier, x = build(), images()
    expected = earlier(x)
    bw.calibrate(model := bw.prepare(build(), x), [x])
    rounded = model.eval()(x)
    later = build()
    later.load_state_dict(earlier.state_dict())
    assert torch.equal(earlier(x), expected)
    assert torch.equal(later(x), expected)
    bw.calibrate(bw.prepare(later, x), [x])
    assert NOISE < relative_error(later.eval()(x), expected) < 0.05
    assert torch.equal(model(x), rounded)


def test_a_model_built_later_around_the_same_activation_stays_float():
    act, x = nn.SiLU(), images()
    bw.calibrate(bw.prepare(nn.Sequential(conv(3), act, conv()), x), [x])
    later = nn.Sequential(conv(3), act, conv(), act)
    assert torch.equal(later(x), nn.functional.silu(later[2](nn.functional.silu(later[0](x)))))


def test_a_shared_backbone_rounds_only_in_the_prepared_model_and_keeps_one_set_of_weights():
    backbone, x = unit(3), images()
    teacher, student = (nn.Sequential(backbone, conv()).eval() for _ in range(2))
    expected, keys = teacher(x), list(teacher.state_dict())
    bw.calibrate(bw.prepare(student, x), [x])
    assert torch.equal(teacher(x), expected)
    assert list(teacher.state_dict()) == keys
    assert student[0][0].weight is teacher[0][0].weight
    assert NOISE < relative_error(student[0](x), teacher[0](x)) < 0.05


def test_forward_looks_like_the_original():
    original = WithClassActivation()
    model = bw.prepare(copy.deepcopy(original), images())
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for each in (model, copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert inspect.signature(each.forward) == inspect.signature(original.forward)
        assert inspect.signature(each.a.forward) == inspect.signature(original.a.forward)
        assert inspect.getfullargspec(each.forward).args[-2:] == ["x", "scale"]
        assert (each.forward.__name__, each.forward.__doc__) == ("forward", "Two layers.")
        assert each.forward.__code__.co_varnames[:3] == ("self", "x", "scale")


@pytest.mark.filterwarnings("ignore:`torch.jit:DeprecationWarning", "ignore:`torch.jit:FutureWarning")
@pytest.mark.parametrize(
    "capture",
    [torch.jit.trace, lambda model, x: torch.jit.script(model), lambda model, x: torch.fx.symbolic_trace(model)],
)
def test_tracing_points_to_the_exporters(capture):
    model = calibrated(TinyResNet(), x := images()).eval()
    expected = model(x)
    with pytest.raises(bw.BitwrightError, match="export_nnie"):
        capture(model, x)
    assert torch.equal(model(x), expected)


def new_head(model):
    model.fc = nn.Linear(16, 7)


def merged_norm(model):
    model.stem[0], model.stem[1] = fuse_conv_bn_eval(model.stem[0].eval(), model.stem[1].eval()), nn.Identity()


def other_activation(model):
    model.blocks[1].first[2] = nn.SiLU()


def appended_layer(model):
    model.blocks.append(conv(16, 16))


def wrapped_layer(model):
    model.fc = Net(lambda m, x: m.base(x) + m.up(m.down(x)), base=model.fc, down=nn.Linear(16, 2), up=nn.Linear(2, 5))


def other_forward(model):
    model.blocks[0].forward = (lambda self, x: self.first(x)).__get__(model.blocks[0])


def removed_norm(model):
    model.blocks[0].second[1] = nn.Identity()


EDITS = {
    new_head: "'fc' was replaced",
    merged_norm: "'stem.0' was replaced",
    other_activation: "'blocks.1.first.2' was replaced",
    appended_layer: "'blocks.2' was added",
    wrapped_layer: "'fc' was replaced",
    other_forward: "forward of 'blocks.0' was replaced",
    removed_norm: "BatchNorm 'blocks.0.second.1' was removed",
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_named_and_prepare_runs_again(edit, target):
    original, x = TinyResNet(), images()
    model = calibrated(original, x)
    model(x)
    before = runtime_of(model).observers.amax()[0]
    edit(model)
    for call in (model.train(), copy.deepcopy(model).eval(), lambda x: bw.calibrate(model, [x])):
        with pytest.raises(bw.BitwrightError, match=rf"{EDITS[edit]}.*prepare\(\) again"):
            call(x)
    edit(original)
    original.load_state_dict(model.state_dict(), strict=False)
    bw.prepare(model, x)
    with bw.float_mode(model):
        assert torch.equal(model.eval()(x), original.eval()(x))
    assert torch.equal(runtime_of(model).observers.amax()[0], before)
    bw.calibrate(model, [x])
    assert torch.equal(model.eval()(x), calibrated(original, x).eval()(x))


def test_preparing_again_keeps_the_ranges_that_the_edit_does_not_reach(target):
    model = calibrated(TinyResNet(), x := images())
    bw.freeze(model)
    before = named_ranges(model)
    merged_norm(model)
    assert sorted(named_ranges(bw.prepare(model, x)).values()) == sorted(before.values())
    assert runtime_of(model).observers.frozen
    other_activation(model)
    after = named_ranges(bw.prepare(model, x))
    assert after["blocks/1/first/0:conv0:in0"] == before["blocks/1/first/0:conv0:in0"]
    assert after["blocks/1/second/0:conv0:in0"] == after["fc:linear0:in0"] == [0, 0]
    with bw.float_mode(model):
        expected = model.eval()(x)
    with pytest.warns(bw.BitwrightWarning, match="Some tensors have no range"):
        assert relative_error(model(x), expected) < 0.05
    assert relative_error(model.train()(x), expected) < 0.05
    assert all(map(any, named_ranges(model).values()))


def test_a_failed_second_prepare_changes_nothing():
    model = calibrated(TinyResNet(), x := images()).eval()
    expected = model(x)
    with pytest.raises(bw.BitwrightError, match="matches no module"):
        bw.prepare(model, x, overrides={"missing": None})
    assert torch.equal(model(x), expected)


def test_a_part_or_a_wrapper_of_a_prepared_model_is_refused():
    model = bw.prepare(TinyResNet(), x := images())
    with pytest.raises(bw.BitwrightError, match="a part of a model that is already prepared"):
        bw.prepare(model.stem, x)
    with pytest.raises(bw.BitwrightError, match="'0' is already prepared"):
        bw.prepare(nn.Sequential(model, nn.Linear(5, 2)), x)


def same_layer(model):
    twin = conv(3, bias=False)
    twin.load_state_dict(model[0][0].state_dict(), strict=False)
    model[0][0] = twin
    return model


def same_activation(model):
    model[0][2] = nn.ReLU(inplace=True)
    return model


def restored_forward(model):
    del model[0][0].forward
    return model


@pytest.mark.parametrize(
    "swap", [nn.SyncBatchNorm.convert_sync_batchnorm, same_layer, same_activation, restored_forward]
)
def test_an_equivalent_swap_just_works(swap, target):
    x = images()
    model = calibrated(randomize_norms(nn.Sequential(unit(3), unit(), conv())), x)
    twin, keys = copy.deepcopy(model), set(model.state_dict())
    model = swap(model)
    for _ in range(3):
        assert torch.equal(model.train()(x), twin.train()(x))
    assert torch.equal(model.eval()(x), twin.eval()(x))
    assert set(model.state_dict()) == keys


def test_a_layer_that_is_added_beside_the_others_is_named_when_it_runs():
    model = Net(lambda m, x: m.aux(m.a(x)) if hasattr(m, "aux") and m.training else m.a(x), a=conv(3))
    model = calibrated(model, x := images())
    model.aux = conv()
    model.eval()(x)
    with pytest.raises(bw.BitwrightError, match="'aux' was added"):
        model.train()(x)


def test_a_head_can_be_cut_off_for_features(target):
    original = TinyResNet().eval()
    model = calibrated(original, x := images())
    model.fc, original.fc = nn.Identity(), nn.Identity()
    assert NOISE < relative_error(model(x), original(x)) < 0.05


def test_the_untouched_parts_of_an_edited_model_still_run():
    model = calibrated(TinyResNet(), x := images()).eval()
    expected = model.stem(x)
    new_head(model)
    assert torch.equal(model.stem(x), expected)


def test_a_compiled_model_follows_a_swap_and_names_an_edit(request):
    request.addfinalizer(torch.compiler.reset)  # the compiler remembers which functions it had to run eagerly
    model = calibrated(TinyResNet(), x := images()).eval()
    expected = model(x)
    compiled = torch.compile(nn.SyncBatchNorm.convert_sync_batchnorm(model), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), expected)
    new_head(model)
    with warnings.catch_warnings(record=True, action="always"), pytest.raises(bw.BitwrightError, match="'fc' was"):
        torch.compile(model, backend="eager")(x)


def by_state_dict(model):
    average = copy.deepcopy(model)

    def update():
        for own, new in zip(average.state_dict().values(), model.state_dict().values(), strict=True):
            if own.is_floating_point():
                own.lerp_(new, 0.001)

    return average, update


def by_averaged_model(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999), use_buffers=True)
    average.update_parameters(model)
    return average.module, lambda: average.update_parameters(model)


@pytest.mark.parametrize("averaging", [by_state_dict, by_averaged_model])
def test_an_average_that_began_before_the_ranges_has_the_right_ones(averaging, target):
    original, x = nn.Sequential(conv(3), nn.ReLU(), conv()), images()
    model = bw.prepare(copy.deepcopy(original), x)
    average, update = averaging(model)
    for _ in range(100):
        model(x)
        update()
    loaded = bw.prepare(copy.deepcopy(original), x)
    loaded.load_state_dict(average.state_dict())
    bw.freeze(frozen := copy.deepcopy(average))
    (trained := copy.deepcopy(average)).train()(x)
    for each in (average, loaded, frozen, trained):
        assert NOISE < relative_error(each.eval()(x), original(x)) < 0.03


def test_a_shared_module_that_is_called_through_a_list_is_not_copied():
    backbone, x = randomize_norms(nn.Sequential(unit(3))).eval(), images()
    model = Net(lambda m, x: m.head(m.stages[0](x)), first=backbone[0], head=conv(), stages=[backbone[0]]).eval()
    expected = model(x)
    with pytest.warns(bw.BitwrightWarning, match="'first' also belongs to another model"):
        bw.prepare(model.train(), x)
    bw.calibrate(model, [x])
    assert NOISE < relative_error(model.eval()(x), expected) < 0.05


@pytest.mark.parametrize("shows", [functools.wraps, lambda inner: lambda outer: outer])
def test_preparing_again_keeps_a_wrapper_of_the_forward(shows):
    model = calibrated(TinyResNet(), x := images()).eval()
    expected, inner = -model(x), model.forward
    model.forward = shows(inner)(lambda x: -inner(x))
    bw.calibrate(bw.prepare(model, x), [x])
    assert relative_error(model(x), expected) < 0.02
    with bw.float_mode(model):
        assert NOISE < relative_error(model(x), expected) < 0.05


@pytest.mark.parametrize("change", [(2, nn.Hardtanh(-3, 3)), (1, nn.BatchNorm2d(8))])
def test_other_bounds_or_a_new_norm_drop_the_ranges_after_them(change):
    model = calibrated(
        nn.Sequential(conv(3), nn.Identity(), nn.Hardtanh(-0.1, 0.1), conv()), x := images(), target=bw.Int8()
    )
    model[change[0]] = copy.deepcopy(change[1])
    assert named_ranges(bw.prepare(model, x, bw.Int8()))["3:conv0:in0"] == [0, 0]


def test_live_statistics_end_a_freeze():
    bw.freeze(model := calibrated(TinyResNet(), x := images()))
    before = model.stem[1].running_mean.clone()
    bw.prepare(model, x, batchnorm="live").train()(x)
    assert not torch.equal(model.stem[1].running_mean, before)


def test_dropout_can_be_taken_out():
    model = calibrated(nn.Sequential(conv(3), nn.Dropout(), conv()), x := images())
    expected, model[1] = model.eval()(x), nn.Identity()
    assert torch.equal(model.train()(x), expected)


def test_a_copied_module_whose_mode_matters_is_named():
    base = nn.Sequential(conv(3), nn.Dropout())
    with pytest.warns(bw.BitwrightWarning, match="'1' also belongs to another model, so this one now holds a copy"):
        bw.prepare(nn.Sequential(*base, conv()), images())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda m: setattr(m, "extra", nn.Tanh()), "'extra' was added"),
        (lambda m: setattr(m.a[2], "__class__", nn.SiLU), "class of 'a.2' was changed"),
        (lambda m: setattr(m.a[1], "running_var", None), "lost its statistics"),
    ],
)
def test_an_edit_inside_a_module_is_named(edit, message):
    model = Net(lambda m, x: m.b(m.extra(m.a(x)) if m.extra else m.a(x)), a=unit(3), b=conv(), extra=None)
    model = calibrated(model, x := images())
    edit(model)
    with pytest.raises(bw.BitwrightError, match=message):
        model(x)


def test_another_padding_mode_and_an_added_loss_are_followed():
    original = Net(lambda m, x: m.loss(m.a(x)) if m.loss else m.a(x), a=conv(3), loss=None)
    model = calibrated(original, x := images() + 1)
    for each in (model, original):
        each.a.padding_mode, each.loss = "reflect", nn.Softplus()
    assert NOISE < relative_error(model(x), original(x)) < 0.03


def test_function_transforms_are_refused():
    model = calibrated(conv(3), x := images())
    with pytest.raises(bw.BitwrightError, match="vmap cannot transform rounding"):
        torch.vmap(model)(x[:, None])
