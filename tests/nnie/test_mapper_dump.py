"""Against what HiSilicon's mapper itself computed for one network."""

import shutil

import pytest
import torch
from torch import nn

import bitwright as bw
from bitwright.formats.base import qparams_of
from bitwright.nnie.caffe import attach_blobs, read_prototxt
from bitwright.nnie.chip import Chip
from bitwright.nnie.config import read_config
from bitwright.nnie.dumps import Dumps, compare_dumps
from bitwright.nnie.fixed_point import to_fixed_point
from bitwright.nnie.parameters import rounded_weights
from bitwright.runtime.executors import Callbacks
from bitwright.runtime.prepared import runtime_of

CFG, MAXOUT, FORMAT = "sfd_simulator.cfg", "fire5_norm_mbox_conf_maxout", bw.GFPQ()
CONVOLUTIONS = ["conv7_1", "conv7_2", *(f"conv{n}_2_mbox_{head}" for n in (6, 7) for head in ("loc", "conf"))]


@pytest.fixture
def folder(outside_data):
    return outside_data("nnie_mapper_dump")


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "dump", copy_function=shutil.copyfile)


def network_in(folder):
    return read_prototxt(folder / read_config(folder / CFG).prototxt)


def by_simulator(network, layer, x, z):
    chip = Chip(network)
    chip.z[layer.name] = z
    return *rounded_weights(layer, FORMAT, z), chip.step(layer, [x], quantized=True)[0]


@torch.no_grad()
def by_training(network, layer, x, z):
    model = nn.Sequential(nn.Conv2d(x.shape[1], *(layer.params[k] for k in ("num_output", "kernel", "stride", "pad"))))
    for parameter, blob in zip(model.parameters(), layer.blobs, strict=True):
        parameter.copy_(blob.reshape(parameter.shape))
    bw.prepare(model, x, fuse=False)
    bw.calibrate(model, [torch.full_like(x, 2 ** ((int(z) + 127.5) / 16))])
    assert int(FORMAT.window(*runtime_of(model).observers.min_max[0])) == int(z)
    runtime, found = runtime_of(model), []
    with runtime.measuring(Callbacks(after=lambda *shown: found.append(shown[3])), runtime.eval_qparams()):
        model.eval()(x)
    return found[0].rounded, found[0].rounded_bias, model(x)


@pytest.mark.parametrize("compute", [by_simulator, by_training])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_is_the_mappers(folder, name, compute):
    network, dumps = network_in(folder), Dumps(folder)
    attach_blobs(network, {name: dumps.float_blobs(name)})
    layer = next(layer for layer in network.layers if layer.name == name)
    z = torch.tensor(dumps.input_z(name), dtype=torch.int32)
    x = FORMAT.decode(dumps.words(name, "input0").to(torch.uint8), z).reshape(dumps.input_shape(name))
    weight, bias, y = compute(network, layer, x, z)

    z_weight = qparams_of(FORMAT, layer.blobs[0])
    assert (FORMAT.encode(weight, z_weight).flatten() == dumps.words(name, "weight")).double().mean() >= 0.999
    steps = (bias.double() / 2 ** (int(z + z_weight) / 16)).round()
    assert (steps - dumps.words(name, "bias")).abs().max() <= 1
    y = y if "mbox" in name else y.relu()
    assert (to_fixed_point(y).flatten() - dumps.words(name, "output0")).abs().max() <= 1


def test_real_cfg_and_prototxt_parse(folder):
    (image,) = read_config(folder / CFG).inputs
    assert (image.image_type, image.norm_type, image.data_scale, image.order) == (1, 0, 0.0039062, "BGR")
    layers = {layer.name: layer for layer in network_in(folder).layers}
    assert layers["conv7_2"].params["num_output"] == 128  # a comment on that line says 256
    assert len(layers[MAXOUT].bottoms) == 3


def test_compare_finds_agreement(folder):
    findings = {each.layer: each for each in compare_dumps(folder / CFG, folder).findings}
    assert not [each for each in findings.values() if each.faults]
    for name in (*CONVOLUTIONS, "pool5", MAXOUT):
        assert findings[name].largest_error <= 1 / 4096


@pytest.mark.parametrize(
    ("files", "layer", "fault"),
    [
        ("conv7_1_blob0*", "conv7_1", "its weights differ"),
        ("conv7_2_blob1*", "conv7_2", "its bias differs"),
        ("pool5_output0*", "pool5", "its output differs"),
        (f"{MAXOUT}_input0*", MAXOUT, "its output differs"),
    ],
)
def test_compare_pinpoints_a_change(copied, files, layer, fault):
    (path,) = copied.glob(f"*/{files}")
    path.write_text("\n".join(reversed(path.read_text().split())))
    (finding,) = (each for each in compare_dumps(copied / CFG, copied).findings if each.faults)
    assert finding.layer == layer
    assert fault in finding.faults
