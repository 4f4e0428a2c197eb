"""What export_nnie writes, and what it refuses."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import bitwright as bw
from bitwright.errors import ArgumentError, ExportError
from bitwright.io.images import save_image
from bitwright.nnie import Preprocess, Simulator
from bitwright.nnie.caffe import read_prototxt
from bitwright.nnie.config import read_config
from bitwright.nnie.preprocess import split_scale
from tests.models import Net, TinyResNet, conv, images, relative_error
from tests.nnie.agreement import check_export, results_of
from tests.nnie.opencv import run_in_opencv

MEAN, STD = (0.485, 0.456, 0.406), (0.2, 0.3, 0.45)


def pixels(count=20, channels=3):
    return torch.randint(0, 256, (count, channels, 16, 16), dtype=torch.uint8)


def layers_of(export):
    return read_prototxt(export.cfg.with_suffix(".prototxt")).layers


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def pools_first():
    return nn.Sequential(nn.AvgPool2d(2), conv(3))


@pytest.mark.parametrize("build", [TinyResNet, pools_first])
@pytest.mark.parametrize("order", ["RGB", "BGR"])
def test_unequal_std_goes_through_cfg_mean_file_and_list(build, order, tmp_path):
    step, model, photos = Preprocess(MEAN, STD, order=order), build().eval(), pixels()
    for index, photo in enumerate(photos):
        save_image(photo, tmp_path / f"照片 {index:02}.png")
    export = bw.export_nnie(model, step(photos), tmp_path / "out", preprocess=step, calibration=tmp_path)

    (config,) = read_config(export.cfg).inputs
    assert (config.image_type, config.norm_type, config.order) == (1, 5, order)
    mean = torch.tensor([float(line) for line in (export.cfg.parent / config.mean_file).read_text().split()])
    as_mapper = ((photos.flip(1) if order == "BGR" else photos) - mean.reshape(3, 1, 1)) * config.data_scale
    assert relative_error(run_in_opencv(export, as_mapper)[0], model(step(photos))) < 1e-4
    torch.testing.assert_close(torch.cat([x for (x,) in Simulator(export.cfg).calibration_inputs()]), as_mapper)


@pytest.mark.parametrize("build", [TinyResNet, pools_first])
def test_training_rounds_the_image_as_the_chip_gets_it(build, tmp_path):
    step = Preprocess(MEAN, STD)
    gain = torch.tensor(split_scale(step)[1]).reshape(3, 1, 1)
    x = step(pixels(2) + torch.rand(1, 3, 16, 16))  # so that no value at the edge of a level comes many times
    check_export(build(), (x,), tmp_path, host=lambda x: x / gain, preprocess=step)


def test_preprocess_unknown_to_training_warns(tmp_path):
    model = bw.prepare(TinyResNet(), images())
    with pytest.warns(bw.BitwrightWarning, match="rounded otherwise"):
        bw.export_nnie(model, images(), tmp_path, preprocess=Preprocess(MEAN, STD))


@pytest.mark.parametrize(
    ("options", "mode", "marked"),
    [
        ({}, 0, []),
        ({"target": bw.NNIE(16)}, 1, []),
        ({"overrides": {"stem": bw.NNIE(16), "fc": bw.NNIE(16)}}, 2, ["stem_0_hp", "fc_hp"]),
    ],
)
def test_widths(options, mode, marked, tmp_path):
    export = check_export(TinyResNet(), (images(),), tmp_path, **options)
    assert read_config(export.cfg).compile_mode == mode
    assert [layer.name for layer in layers_of(export) if layer.name.endswith("_hp")] == marked


def two_way():
    def forward(m, image, extra):
        hidden = m.a(image).relu()
        return {"sum": m.c(hidden + m.b(extra)), "hidden": hidden}

    return Net(forward, a=conv(3), b=conv(5), c=conv())


def test_several_inputs_and_outputs(tmp_path):
    export = check_export(two_way(), (images(), torch.randn(4, 5, 16, 16)), tmp_path)
    assert list(export.inputs.values()) == [(1, 3, 16, 16), (1, 5, 16, 16)]
    assert list(export.outputs) == ["c", "a_report"]


def test_each_input_has_its_own_calibration_list(tmp_path):
    step, model = Preprocess(0.5, 0.5, scale=1 / 256), two_way()
    inputs = (step(pixels()), torch.randn(20, 5, 16, 16))
    export = bw.export_nnie(model, inputs, tmp_path, preprocess=[step, None], calibration=[inputs])
    simulator = Simulator(export.cfg)
    listed = [torch.cat(column) for column in zip(*simulator.calibration_inputs(), strict=True)]
    torch.testing.assert_close(listed, list(inputs))
    assert 1e-3 < relative_error(simulator.run(*inputs)["c"], model(*inputs)["sum"]) < 0.05


def test_outputs_cut_at_modules(tmp_path):
    paths = ["blocks.0", "stem"]
    export = check_export(TinyResNet(), (images(),), tmp_path, ends=results_of(*paths), outputs=paths)
    assert len(export.outputs) == 2
    assert not [layer for layer in layers_of(export) if layer.name.startswith(("blocks_1", "fc"))]


def test_misspelt_output_gets_a_hint(tmp_path):
    with pytest.raises(ArgumentError, match="Did you mean 'stem'"):
        bw.export_nnie(TinyResNet(), images(), tmp_path, outputs="stm")


def test_all_problems_come_at_once(tmp_path):
    body = nn.Sequential(conv(3), nn.ELU(), conv(), nn.MaxPool2d(2, dilation=2), conv(8, 2052, 1))
    model = Net(lambda m, x: m.wide(m.body(x)), body=body, wide=conv(2052, 2052, groups=2052))
    body[2].weight.data[0] = torch.nan
    with pytest.raises(ExportError) as caught:
        bw.export_nnie(model, images(), tmp_path / "new" / "out")
    for problem in (r"body\.1: elu", r"body\.2: .*NaN", r"body\.3: .*dilation=1", r"wide: .*2052 groups.*2048"):
        assert re.search(problem, str(caught.value))
    assert not contents(tmp_path)


@pytest.mark.parametrize("exists", [False, True])
def test_a_late_error_leaves_the_folder_as_it_was(exists, tmp_path):
    step, folder = Preprocess(0.5, 0.5), tmp_path / "new" / "out"
    good = step(pixels())
    if exists:
        bw.export_nnie(TinyResNet(), good, folder, preprocess=step, calibration=good)
    before = contents(tmp_path)
    with pytest.raises(ArgumentError, match="not 0 to 255"):
        bw.export_nnie(TinyResNet(), good, folder, preprocess=step, calibration=[good.flip(0), 9 * good])
    assert contents(tmp_path) == before


def test_files_that_differ_from_the_model_are_not_written(tmp_path):
    def forward(m, x):
        y = m.a(x)
        y.detach().numpy()[:] *= 2
        return m.b(y)

    with pytest.raises(ExportError, match="differs from the model"):
        bw.export_nnie(Net(forward, a=conv(3), b=conv()), images(), tmp_path)
    assert not contents(tmp_path)


def test_host_work_is_named_by_where_the_network_starts_and_ends(tmp_path):
    model = Net(lambda m, x: m.a(x.sin()).exp(), a=conv(3))
    with pytest.warns(bw.BitwrightWarning) as caught:
        bw.export_nnie(model, images(), tmp_path)
    assert [str(each.message).split(".")[0] for each in caught] == [
        "The network starts at a: conv",
        "The network ends after a: conv",
    ]


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("head.classification_head.module_list.0.1", "hea_cla_hea_mod_list_0_1"),
        ("features.denseblock3.denselayer24.conv1", "feat_dens3_dense24_conv1"),
        ("branch.hp", "branchhp"),
        ("x.report", "xreport"),
        (".".join("abcdefghijklmnopqrstuvwxyz"), "a_p_q_r_s_t_u_v_w_x_y_z"),
        ("7" * 40, "7" * 24),
        ("卷积", "conv"),
    ],
)
def test_names_are_legal_and_recognizable(path, name, tmp_path):
    layer = inner = conv(3, 3)
    for part in reversed(path.split(".")):
        inner = nn.ModuleDict({part: inner})
    model = Net(lambda m, x: layer(F.relu6(layer(layer(x)))), **inner)
    names = [each.name for each in layers_of(bw.export_nnie(model, images(), tmp_path))]
    assert names[0] == name
    assert all(re.fullmatch(r"\w{1,24}", each, re.ASCII) for each in names)


def test_empty_outputs_are_refused(tmp_path):
    with pytest.raises(ArgumentError, match="outputs= is empty"):
        bw.export_nnie(TinyResNet(), images(), tmp_path, outputs=[])
