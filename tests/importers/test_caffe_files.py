"""Caffe models and mapper cfgs as sources, against OpenCV."""

import re
import shutil
from dataclasses import replace

import pytest
import torch

import bitwright as bw
from bitwright.errors import ArgumentError, BitwrightWarning
from bitwright.importers.caffe import _fill
from bitwright.importers.operators import OPERATORS
from bitwright.importers.prototxt import read_prototxt
from bitwright.io.sources import open_source
from bitwright.nnie import caffe
from tests.importers.files import on_chip_and_host, photos
from tests.models import relative_error


def layer(kind, name, bottoms, fields="", tops=None):
    links = [f'bottom: "{each}"' for each in bottoms.split()] + [f'top: "{each}"' for each in (tops or name).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(links)} {fields} }}\n'


def conv(name, bottom, count=8, fields="kernel_size: 3 pad: 1", kind="Convolution"):
    return layer(kind, name, bottom, f"convolution_param {{ num_output: {count} {fields} }}")


def model_files(folder, layers):
    (prototxt := folder / "net.prototxt").write_text('input: "data" input_shape { dim: [1, 3, 16, 16] }\n' + layers)
    _fill(network := read_prototxt(prototxt))
    for each in (each for each in network.layers if "Conv" in each.type):
        each.blobs = [torch.randn_like(blob) * blob.mean() * 4 for blob in each.blobs]
    for each in network.layers:
        each.blobs = list(map(torch.atleast_1d, each.blobs))
    (weights := folder / "net.caffemodel").write_bytes(caffe.caffemodel(network))
    return prototxt, weights


def in_opencv(prototxt, weights, x, names):
    cv2 = pytest.importorskip("cv2")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        pytest.skip("OpenCV 5 has no Caffe importer")
    net = cv2.dnn.readNetFromCaffe(str(prototxt), str(weights))
    net.enableWinograd(False)
    net.setInput(x.contiguous().numpy())
    return [torch.from_numpy(y) for y in net.forward(list(names))]


GATE = layer("Pooling", "p", "a", "pooling_param { pool: AVE global_pooling: true }")
GATE += layer("InnerProduct", "g", "p", "inner_product_param { num_output: 8 }") + layer("Sigmoid", "s", "g", tops="g")
# Each reads `a` and makes `b`. With it: whether OpenCV has it, and whether NNIE can run it.
LAYERS = {
    "lrn": (layer("LRN", "b", "a", "lrn_param { local_size: 3 alpha: 0.5 }"), True, True),
    "lrn_by_default": (layer("LRN", "b", "a"), False, True),
    "lrn_with_k": (layer("LRN", "b", "a", "lrn_param { k: 2 }"), False, True),
    "lrn_within": (
        layer("LRN", "b", "a", "lrn_param { local_size: 3 alpha: 0.5 norm_region: WITHIN_CHANNEL }"),
        True,
        True,
    ),
    "depthwise": (conv("b", "a", kind="ConvolutionDepthwise"), None, True),
    "nnie_depthwise": (conv("b", "a", kind="DepthwiseConv"), False, True),
    "deconvolution": (conv("b", "a", 8, "kernel_size: 4 stride: 2 pad: 1 group: 2", "Deconvolution"), True, True),
    "upsample": (layer("Upsample", "b", "a", "upsample_param { scale: 2 }"), False, True),
    "interp": (layer("Interp", "b", "a", "interp_param { height: 20 width: 9 }"), True, True),
    "normalize": (
        layer("Normalize", "b", "a", "norm_param { across_spatial: false channel_shared: false }"),
        True,
        True,
    ),
    "norms": (
        layer("BatchNorm", "b", "a") + layer("Scale", "s", "b", "scale_param { bias_term: true }", "b"),
        True,
        True,
    ),
    "prelu": (layer("PReLU", "b", "a"), True, True),
    "relu6": (layer("ReLU6", "b", "a"), True, True),
    "power": (layer("Power", "b", "a", "power_param { power: 2 scale: 0.5 shift: 1 }"), True, True),
    "average": (layer("Pooling", "b", "a", "pooling_param { pool: AVE kernel_size: 3 stride: 2 pad: 1 }"), True, True),
    "difference": (
        conv("c", "a") + layer("Eltwise", "b", "a c a", "eltwise_param { coeff: [1, -1, 0.5] }"),
        True,
        True,
    ),
    "gate": (GATE + layer("Scale", "b", "a g", "scale_param { axis: 0 }"), True, True),
    "axpy": (GATE + layer("Axpy", "b", "g a a"), None, True),
    "slice": (
        layer("Slice", "s", "a", "slice_param { slice_point: 3 }", "l r") + layer("Concat", "b", "r l"),
        True,
        True,
    ),
    "crop": (conv("c", "a", 8, "kernel_size: 5") + layer("Crop", "b", "a c", "crop_param { offset: 1 }"), True, True),
    "shuffle": (layer("ShuffleChannel", "b", "a", "shuffle_channel_param { group: 2 }"), True, True),
    "reorg": (layer("Reorg", "b", "a", "reorg_param { stride: 2 }"), True, True),
    "tile": (layer("Tile", "b", "a", "tile_param { axis: 1 tiles: 2 }"), None, True),
    "absolute": (layer("AbsVal", "b", "a"), True, True),
    "crelu": (layer("CReLU", "b", "a"), False, True),
    "elu": (layer("ELU", "b", "a"), True, False),
    "bnll": (layer("BNLL", "b", "a"), True, False),
    "exp": (layer("Exp", "e", "a", "exp_param { base: 2 scale: 0.5 }") + layer("Log", "b", "e"), None, False),
    "mvn": (layer("MVN", "b", "a"), False, False),
    "relu6_by_thresholds": (
        layer("ReLU", "r", "a")
        + layer("Threshold", "t", "r", "threshold_param { threshold: 6 }")
        + layer("Power", "under", "t", "power_param { scale: -1 shift: 1 }")
        + layer("Eltwise", "kept", "r under", "eltwise_param { operation: PROD }")
        + layer("Power", "six", "t", "power_param { scale: 6 }")
        + layer("Eltwise", "b", "kept six"),
        False,
        True,
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_each_layer(name, tmp_path):
    text, is_in_opencv, exports = LAYERS[name]
    prototxt, weights = model_files(tmp_path, conv("a", "data") + text + conv("out", "b", 4))
    source, x = open_source(prototxt, weights, None, None), torch.randn(1, 3, 16, 16)
    assert source.any_batch
    if is_in_opencv:
        assert relative_error(source.model(x), in_opencv(prototxt, weights, x, ["out"])[0]) < 1e-5
    assert is_in_opencv is None or ("against OpenCV" in source.check) == is_in_opencv
    if exports:
        export = bw.export_nnie(source.model, x, tmp_path / "out")
        assert ([*export.inputs, *export.outputs], export.float_error < 1e-5) == (["data", "out"], True)


SMALL = conv("stem/conv", "data") + layer("BatchNorm", "bn", "stem/conv", tops="stem/conv")
SMALL += layer("ReLU", "relu", "stem/conv", tops="stem/conv") + conv("middle_report", "stem/conv")
SMALL += conv("a_name_that_is_over_thirty_one_characters", "middle_report", 4)


def test_it_fine_tunes_and_keeps_its_blobs_names(tmp_path, run):
    prototxt, weights = model_files(tmp_path, SMALL)
    command = ["convert", prototxt, "--weights", weights, "--images", photos(tmp_path / "photos"), "--out"]
    code, text = run(*command, tmp_path / "out", "--steps", 2)
    assert (code, "Checked against" in text, "2 steps took" in text) == (0, True, True)
    network = caffe.read_prototxt(tmp_path / "out/model.prototxt")
    assert network.outputs() == ["middle_report", "a_name_that_is_over_thirty_one_characters"]
    assert network.layers[0].tops == ["stem/conv"]
    assert run(*command, tmp_path / "cut", "--steps", 0, "--output", "stem/conv")[0] == 0
    assert caffe.read_prototxt(tmp_path / "cut/model.prototxt").layers[-1].type == "ReLU"
    assert "Give its caffemodel with --weights" in run(*command[:2], *command[4:], tmp_path / "none")[1]


def test_a_checkpoint_of_the_loaded_model_goes_with_its_prototxt(tmp_path):
    prototxt, weights = model_files(tmp_path, SMALL)
    model, x = bw.load(prototxt, weights=weights), torch.randn(2, 3, 16, 16)
    torch.save(model.state_dict(), tmp_path / "last.pth")
    torch.testing.assert_close(bw.load(prototxt, weights=tmp_path / "last.pth")(x), model(x))


def test_a_cfg_brings_its_preprocessing_and_widths(tmp_path):
    model_files(tmp_path, SMALL.replace('name: "middle_report"', 'name: "middle_hp"'))
    (tmp_path / "mean.txt").write_text("100\n110\n120\n")
    settings = "[image_list] list.txt\n[image_type] 3\n[norm_type] 5\n[mean_file] mean.txt\n[data_scale] 0.03125\n"
    cfg = tmp_path / "net.cfg"
    cfg.write_text(f"[prototxt_file] net.prototxt\n[caffemodel_file] net.caffemodel\n[compile_mode] 2\n{settings}")
    export = bw.convert(cfg, photos(tmp_path / "photos"), tmp_path / "out", steps=0, progress=False).export
    assert all(each in export.cfg.read_text() for each in ("[compile_mode] 2", "[image_type] 3", "[RGB_order] BGR"))
    pixels, original = torch.randint(256, (1, 3, 16, 16)), bw.nnie.Simulator(cfg)
    expected = original.run(original.from_pixels(pixels, quantized=False), quantized=False)
    torch.testing.assert_close(on_chip_and_host(export, pixels), list(expected.values()), rtol=1e-4, atol=1e-4)
    with pytest.raises(ArgumentError, match=r"net\.\w+ is in the way"):
        bw.convert(cfg, tmp_path / "photos", tmp_path, name="net", steps=0)


def test_post_processing_of_unknown_types_is_left_out_aloud(tmp_path):
    tail = layer("PriorBox", "priors", "a data", "prior_box_param { min_size: 3 }  # }\n")
    tail += layer("DetectionOutput", "found", "out priors", "detection_output_param { nms_param { top_k: 5 } }")
    with pytest.warns(BitwrightWarning, match="ends before .* PriorBox, DetectionOutput"):
        model = bw.load(
            (files := model_files(tmp_path, conv("a", "data") + conv("out", "a") + tail))[0], weights=files[1]
        )
    assert model(torch.zeros(1, 3, 16, 16)).shape == (1, 8, 16, 16)
    files[0].write_text(files[0].read_text() + conv("late", "found"))
    with pytest.raises(ArgumentError, match=r"priors \(PriorBox\)"):
        bw.load(files[0], weights=files[1])


def test_a_wrong_translation_is_found_and_named(tmp_path, monkeypatch):
    monkeypatch.setitem(OPERATORS, "Abs", replace(OPERATORS["Abs"], function=lambda x: x.relu()))
    prototxt, weights = model_files(tmp_path, conv("a", "data") + LAYERS["absolute"][0] + conv("out", "b"))
    with pytest.raises(ArgumentError, match=r"the node 'b' \(AbsVal\) is off by"):
        bw.load(prototxt, weights=weights)


PUBLIC = {
    "mnet": ("wk/mnet/mnet.prototxt", "wk/mnet/mnet.caffemodel"),
    "enet": ("wk/enet/bn_conv_merged_model.prototxt", "wk/enet/bn_conv_merged_weights.caffemodel"),
    "ultraface": ("models/ultraface_rfb.prototxt", "models/ultraface_rfb.caffemodel"),
}


@pytest.mark.parametrize("name", ["mnet", "ultraface", pytest.param("enet", marks=pytest.mark.thorough)])
def test_public_models_match_their_files_in_opencv(name, tmp_path, outside_data, recwarn):
    prototxt, weights = map(outside_data, PUBLIC[name])
    (folder := tmp_path / "photos").mkdir()
    shutil.copy(photo := sorted(outside_data("coco128/train").glob("*.jpg"))[0], folder)
    export = bw.convert(prototxt, folder, tmp_path / "out", weights=weights, scale=1, steps=0, progress=False).export
    pixels, network = bw.nnie.Simulator(export.cfg).pixels_of(photo), caffe.read_prototxt(prototxt)
    writers = {top: each.name for each in network.layers for top in each.tops}
    expected = in_opencv(prototxt, weights, pixels.float(), map(writers.get, network.outputs()))
    assert export.host is not None or list(export.outputs) == network.outputs()
    for ours, theirs in zip(on_chip_and_host(export, pixels), expected, strict=True):
        assert (ours - theirs).abs().max() < 1e-4 * max(theirs.abs().max(), 1)


def test_the_old_syntax(tmp_path):
    new = conv("layers", "data") + layer("ReLU", "r", "layers") + layer("Dropout", "d", "r")
    prototxt, weights = model_files(
        tmp_path, new + layer("InnerProduct", "out", "d", "inner_product_param { num_output: 2 }")
    )
    expected = bw.load(prototxt, weights=weights)(x := torch.randn(1, 3, 16, 16))
    old = re.sub(r'type: "(\w+)"', lambda kind: f"type: {kind[1].upper()} blobs_lr: 1e-1", prototxt.read_text())
    prototxt.write_text(old.replace("layer {", "layers {").replace("INNERP", "INNER_P"))
    model = bw.load(prototxt, weights=weights)
    assert (torch.equal(model(x), expected), type(model.r)) == (True, torch.nn.ReLU)
