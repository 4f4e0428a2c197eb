"""Against the files that HiSilicon's mapper compiled from public models."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

import bitwright as bw
from bitwright.nnie import caffe, read_wk
from bitwright.nnie.compare import compare_wk
from bitwright.nnie.cost import cost_of
from bitwright.nnie.dumps import Dumps
from bitwright.nnie.hardware import Hardware
from bitwright.nnie.parameters import factor_and_shift
from bitwright.nnie.wk.comparison import compare
from bitwright.nnie.wk.matching import Matching
from tests.models import relative_error

MNET = "wk/mnet/mnet.prototxt", "wk/mnet/mnet.caffemodel"
SFD = "nnie_mapper_dump/mark_prototxt/deploy_sq_org8_sfd2_nnie_mark_nnie_20190812094151.prototxt", None
BUILDS = {  # the Caffe files, the compile_mode and the compiled file
    "enet": (
        "wk/enet/bn_conv_merged_model.prototxt",
        "wk/enet/bn_conv_merged_weights.caffemodel",
        1,
        "wk/enet/ENet_cityscapes.wk",
    ),
    "mnet": (*MNET, 1, "wk/mnet/mnet_640_inst.wk"),
    "folded mnet": (*MNET, 0, "wk/mnet/mnet_mergebn_640L_inst.wk"),
    "sfd": (*SFD, 0, "wk/sfd/sfd_simulator_inst.wk"),
    "sfd, simulator": (*SFD, 0, "wk/sfd/sfd_simulator_func.wk"),
}


def folded(network):
    """Fold each BatchNorm and Scale, as the authors of the 8-bit file did."""
    layers = []
    for unit in Hardware(network).units:
        layer = unit.layer
        if unit.norms:
            factor, shift = factor_and_shift(unit.norms)
            bias = (layer.blobs[1] if len(layer.blobs) > 1 else 0) * factor + shift
            blobs = [(layer.blobs[0] * factor.reshape(-1, 1, 1, 1)).float(), bias.float()]
            layer = replace(layer, blobs=blobs, tops=unit.norms[-1].tops)
        layers += [layer, *filter(None, [unit.activation])]
    return replace(network, layers=layers)


@pytest.fixture
def load(outside_data):
    def loaded(name):
        prototxt, caffemodel, mode, wk = BUILDS[name]
        network = caffe.read_prototxt(outside_data(prototxt))
        if caffemodel is not None:
            caffe.load_caffemodel(network, outside_data(caffemodel))
        return Hardware(folded(network) if "folded" in name else network, mode), read_wk(outside_data(wk))

    return loaded


def faults(hardware, compiled):
    return {each.layer: each.faults for each in compare(hardware, compiled, "", {}).findings if each.faults}


@pytest.mark.parametrize(("name", "channels"), [("enet", 4486), ("mnet", 3560), ("folded mnet", 3557)])
def test_our_arithmetic_gives_the_files_numbers(name, channels, load):
    comparison = compare(*load(name), "", {})
    assert comparison.first_fault is None
    equal, compared = (sum((getattr(x, key) for x in comparison.findings), Counter()) for key in ("equal", "compared"))
    assert {figure: count for figure, count in compared.items() if figure != "weight z"} == dict.fromkeys(
        ["codes", "biases", "multipliers", "shifts"], channels
    )
    assert all(equal[figure] >= 0.998 * count > 0 for figure, count in compared.items())


@pytest.mark.parametrize("name", BUILDS)
def test_the_simulator_rounds_just_what_the_file_stores_as_codes(name, load):
    hardware, compiled = load(name)
    matching = Matching(hardware, compiled)
    made = [unit.outputs[0] for unit in hardware.units if unit.layer.type not in ("Concat", "Slice")]
    buffers = [*hardware.inputs.values(), *made]
    assert [each.bits for each in buffers] == [matching.writers[each].bits for each in buffers]
    assert len({each.bits for each in buffers}) == 2


@pytest.mark.parametrize("name", ["enet", "mnet", "folded mnet", "sfd"])
def test_the_cost_report_counts_the_files_layers(name, load):
    hardware, compiled = load(name)
    assert cost_of(hardware).hardware_layers == len(compiled.layers)


@pytest.mark.parametrize("name", ["sfd", "sfd, simulator"])
def test_the_sfd_files_agree_with_the_dumps(name, load, outside_data):
    (hardware, compiled), dumps = load(name), Dumps(folder := outside_data("nnie_mapper_dump"))
    matching, with_codes = Matching(hardware, compiled), 0
    for unit in (each for each in hardware.units if each.layer.type == "Convolution"):
        (layer,), name_ = matching.of(unit), unit.layer.name
        assert layer.input_z == (8 * dumps.input_z(name_)[0],)
        assert f"id: {layer.id} " in dumps.boxes[name_.replace("/", "_")]
        if (codes := dumps.words(name_, "weight")) is not None:
            for ours, theirs in zip(layer.weights.codes, codes.reshape(layer.shape[0], -1), strict=True):
                assert sorted(ours[ours != 0x80].tolist()) == sorted(theirs[theirs != 0x80].tolist())
            assert layer.weights.biases.tolist() == dumps.words(name_, "bias").tolist()
            with_codes += 1
    assert with_codes == 6
    comparison = compare_wk(folder / "sfd_simulator.cfg", outside_data(BUILDS[name][3]))
    assert (comparison.first_fault, sum(bool(each.compared) for each in comparison.findings)) == (None, 6)


def test_both_kinds_of_build_hold_the_same_numbers(load):
    chip, simulator = ([x for x in load(name)[1].layers if x.weights] for name in ("sfd", "sfd, simulator"))
    assert len(chip) == 43
    for a, b in zip(chip, simulator, strict=True):
        assert (a.id, a.shape, a.z, a.input_z, a.weights.z) == (b.id, b.shape, b.z, b.input_z, b.weights.z)
        assert torch.equal(a.weights.biases, b.weights.biases)
        assert torch.equal(*(x[x != 0x80].sort().values for x in (a.weights.codes, b.weights.codes)))


def one_weight(blobs):
    flat = blobs[0].view(-1)
    flat[flat.abs().argsort()[len(flat) // 4]] *= 1.1


CHANGES = {
    "one weight": ("mobilenet0_conv24", one_weight, "its weights differ"),
    "one weight of a group": ("mobilenet0_conv23", one_weight, "its weights differ"),
    "all weights": ("rf_c2_aggr", lambda blobs: blobs[0].mul_(2), "its weights' range is 0.5 times the caffemodel's"),
    "a bias": ("face_rpn_bbox_pred_stride8", lambda blobs: blobs[1][3:4].add_(0.01), "its bias differs"),
}


@pytest.mark.parametrize("name", ["mnet", "folded mnet"])
@pytest.mark.parametrize("change", CHANGES)
def test_compare_pinpoints_a_changed_layer(name, change, load):
    (hardware, compiled), (place, edit, fault) = load(name), CHANGES[change]
    edit(next(layer for layer in hardware.network.layers if layer.name == place).blobs)
    assert faults(hardware, compiled) == {place: [fault]}


def test_compare_pinpoints_a_changed_norm_and_swapped_layers(load):
    hardware, compiled = load("mnet")
    layers = {layer.name: layer for layer in hardware.network.layers}
    layers["mobilenet0_batchnorm8_scale"].blobs[0][2] *= 1.01
    assert faults(hardware, compiled) == {"mobilenet0_conv8": ["its multipliers differ", "its shifts differ"]}
    hardware, compiled = load("enet")
    a, b = (layer for layer in hardware.network.layers if layer.name in ("conv1_1_1", "conv1_2_1"))
    a.blobs, b.blobs = b.blobs, a.blobs
    assert "conv1_2_1" in faults(hardware, compiled)


def test_compare_finds_another_activation_or_pooling(load):
    hardware, compiled = load("mnet")
    next(layer for layer in hardware.network.layers if layer.name == "mobilenet0_relu8").type = "Sigmoid"
    assert faults(hardware, compiled) == {"mobilenet0_conv8": ["its activation is ReLU, and the prototxt's is Sigmoid"]}
    hardware, compiled = load("enet")
    next(layer for layer in hardware.network.layers if layer.name == "pool1_0_4").params["pool"] = "AVE"
    assert faults(hardware, compiled) == {"(network)": ["the file has layers that the prototxt lacks: 1 Pooling"]}
    hardware, compiled = load("enet")
    next(layer for layer in hardware.network.layers if layer.name == "pool0_1").params["kernel"] = (3, 3)
    assert faults(hardware, compiled) == {"pool0_1": ["its kernel spans 2x2, not 3x3"]}


@pytest.fixture
def mnet_cfg(outside_data, tmp_path):
    photos = sorted(outside_data("coco128/train").glob("*.jpg"))[:2]
    (tmp_path / "list.txt").write_text("\n".join(map(str, photos)))
    (cfg := tmp_path / "mnet.cfg").write_text(
        f"[prototxt_file] {outside_data(MNET[0])}\n[caffemodel_file] {outside_data(MNET[1])}\n[compile_mode] 1\n"
        "[image_list] list.txt\n[image_type] 1\n[RGB_order] RGB\n"
    )
    return cfg


def test_the_commands(mnet_cfg, outside_data, run):
    wide, narrow = (outside_data(BUILDS[name][3]) for name in ("mnet", "folded mnet"))
    code, text = run("compare", mnet_cfg, wide)
    assert (code, "No layer differs" in text, "A gap is" in text) == (0, True, True)
    code, text = run("compare", mnet_cfg, narrow)
    assert (code, "is mobilenet0_conv0: " in text, "have 8 bits, and the cfg asks for 16" in text) == (1, True, True)
    mnet_cfg.write_text(mnet_cfg.read_text() + "[norm_type] 3\n[data_scale] 0.5\n")
    assert "is data: its data_scale is 1.0, not 0.5" in run("compare", mnet_cfg, wide)[1]
    code, text = run("inspect", narrow)
    assert (code, "1435 layers" in text, len(text.splitlines()) < 300) == (0, True, True)


def test_simulate_takes_the_files_ranges(mnet_cfg, outside_data):
    photo = (mnet_cfg.parent / "list.txt").read_text().split()[0]
    (mnet_cfg.parent / "list.txt").unlink()
    simulator = bw.nnie.Simulator(mnet_cfg, ranges=outside_data(BUILDS["mnet"][3]))
    assert [simulator.chip.z[f"mobilenet0_conv{n}"].item() for n in range(3)] == [-384, -1106, -1122]
    on_chip, exact = (simulator.run(simulator.load(photo), quantized=each) for each in (True, False))
    assert all(0 < relative_error(on_chip[name], y) < 0.1 for name, y in exact.items())
    with pytest.raises(bw.BitwrightError, match="shows no range for the layer"):
        bw.nnie.Simulator(mnet_cfg, ranges=outside_data(BUILDS["enet"][3]))


def test_a_file_with_inner_products(outside_data):
    compiled = read_wk(outside_data("wk/mnist/inst_mnist_cycle.wk"))
    assert (compiled.inputs, compiled.outputs) == ([("data", (1, 28, 28))], [("prob", (1, 1, 10))])
    assert [(x.type, x.weights is not None) for x in compiled.layers[3:7]] == [
        ("Convolution", True),
        ("Pooling", False),
        *[("InnerProduct", False)] * 2,
    ]
    assert int((compiled.layers[3].weights.codes & 0x7F).max()) == 127
