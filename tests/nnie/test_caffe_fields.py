"""Each field of a prototxt is honoured, harmless or refused, and the files around it are found."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import bitwright as bw
from bitwright.nnie import Simulator, caffe, caffe_fields
from bitwright.nnie.config import read_config
from bitwright.nnie.hardware import Hardware
from bitwright.nnie.layers import Layer, Network

CFG = "[prototxt_file] net.prototxt\n[caffemodel_file] net.caffemodel\n[image_list] list.txt\n[image_type] 1\n"
INPUT = 'input: "x" input_shape { dim: 1 dim: 3 dim: 7 dim: 7 }\n'


def layer(kind, fields="", name="y", bottoms="x", top=None):
    reads = " ".join(f'bottom: "{each}"' for each in bottoms)
    return f'layer {{ name: "{name}" type: "{kind}" {reads} top: "{top or name}" {fields} }}\n'


def conv(fields="kernel_size: 1", rest="", **options):
    return layer("Convolution", f"convolution_param {{ num_output: 2 {fields} }} {rest}", **options)


def pool(fields):
    return layer("Pooling", f"pooling_param {{ {fields} }}")


def eltwise(fields):
    return layer("Sigmoid", name="s") + layer("Eltwise", f"eltwise_param {{ {fields} }}", bottoms="xs")


def write(folder, text, **shapes):
    layers = [Layer("", {}, [torch.rand(shape) + 0.5 for shape in each], name) for name, each in shapes.items()]
    (folder / "net.caffemodel").write_bytes(caffe.caffemodel(Network("net", {}, layers)))
    (folder / "net.prototxt").write_text(INPUT + text)
    (folder / "net.cfg").write_text(CFG)
    return folder / "net.cfg"


def run(cfg, x):
    (y,) = Simulator(cfg).run(x, quantized=False).values()
    return y


@pytest.fixture
def x():
    return torch.randn(2, 3, 7, 7)


CONV = [(2, 3, 1, 1), (2,)]


def test_every_field_in_the_schema_has_a_meaning():
    messages = caffe.message("Layer").DESCRIPTOR.fields_by_name
    fields = dict(caffe_fields.PARAMETERS.values())
    assert {name for name in messages if name.endswith("_param")} == {*fields, "input_param", "transform_param"}
    for field, honoured in fields.items():
        known = {*honoured, *caffe_fields.HARMLESS, *caffe_fields.OLD_NAMES}
        known |= {name for owner, name in caffe_fields.RESTRICTED if owner == field}
        known |= caffe_fields.SPATIAL if field in ("convolution_param", "pooling_param") else set()
        kind = messages[field].message_type  # the rare layers share one, and are refused each other's fields
        assert set(honoured) <= set(kind.fields_by_name) if kind.name == "Rare" else set(kind.fields_by_name) <= known


@pytest.mark.parametrize(
    ("text", "blobs"),
    [
        (conv("kernel_size: 1 axis: 1 force_nd_im2col: false"), CONV),
        (pool("pool: AVE kernel_size: 2 stride: 2 ceil_mode: false"), []),
        (pool("pool: MAX kernel_size: 2 stride: 2 ceil_mode: true"), []),
        (layer("InnerProduct", "inner_product_param { num_output: 2 axis: 1 transpose: false }"), [(2, 147), (2,)]),
        (layer("InnerProduct", "inner_product_param { num_output: 2 axis: 2 }"), [(2, 49), (2,)]),
        (layer("Reshape", "reshape_param { shape { dim: -1 } axis: 2 }"), []),
        (layer("Reshape", "reshape_param { shape { dim: 21 } axis: 1 num_axes: 2 }"), []),
        (layer("Reshape", "reshape_param { shape { dim: 1 dim: -1 } axis: 0 num_axes: -1 }"), []),
        (layer("Scale", "scale_param { axis: 1 num_axes: 2 }"), [(3, 7)]),
        (layer("PReLU", "prelu_param { channel_shared: true }"), [(1,)]),
        (layer("BatchNorm", "batch_norm_param { use_global_stats: true }"), [(3,), (3,), (1,)]),
    ],
)
def test_a_field_means_what_it_does_in_opencv(tmp_path, x, text, blobs):
    if not hasattr((cv2 := pytest.importorskip("cv2")).dnn, "readNetFromCaffe"):
        pytest.skip("OpenCV 5 has no Caffe importer")
    cfg = write(tmp_path, text, y=blobs, unused=[(1,)])
    net, expected = cv2.dnn.readNetFromCaffe(str(cfg.with_suffix(".prototxt")), str(cfg.with_suffix(".caffemodel"))), []
    for each in x:
        net.setInput(each[None].numpy())
        expected.append(torch.tensor(net.forward()))
    torch.testing.assert_close(run(cfg, x), torch.cat(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (eltwise("operation: MAX coeff: -1 coeff: 2"), lambda x: torch.maximum(x, x.sigmoid())),
        (pool("kernel_size: 2 stride: 2 round_mode: CEIL"), torch.nn.MaxPool2d(2, ceil_mode=True)),
        (pool("kernel_size: 2 stride: 2 round_mode: FLOOR"), torch.nn.MaxPool2d(2)),
        (layer("Softmax", "softmax_param { axis: 0 }"), torch.ones_like),
    ],
)
def test_a_field_means_what_it_does_in_caffe(tmp_path, x, text, expected):
    torch.testing.assert_close(run(write(tmp_path, text), x), expected(x))


def test_a_transposed_inner_product(tmp_path, x):
    fields = "inner_product_param { num_output: 2 bias_term: false transpose: true }"
    cfg = write(tmp_path, layer("InnerProduct", fields), y=[(147, 2)])
    torch.testing.assert_close(run(cfg, x), x.flatten(1) @ caffe.read_caffemodel(tmp_path / "net.caffemodel")["y"][0])


def test_layers_share_the_blobs_that_they_name_alike(tmp_path, x):
    shared = 'param { name: "w" } param { name: "b" }'
    text = conv(rest=shared, name="a") + conv(rest=shared, name="b")
    text += layer("Eltwise", "eltwise_param { coeff: 1 coeff: -1 }", bottoms="ab")
    assert not run(write(tmp_path, text, a=CONV), x).any()
    assert not run(write(tmp_path, text, a=CONV, b=CONV), x).any()


@pytest.mark.parametrize(
    ("state", "rules", "kept"),
    [
        ("", "include { phase: TRAIN }", False),
        ("", "include { phase: TRAIN } include { phase: TEST }", True),
        ("", "exclude { phase: TEST }", False),
        ("", "exclude { phase: TRAIN }", True),
        ("", 'include { stage: "val" }', False),
        ('stage: "val"', 'include { stage: "val" }', True),
        ('stage: "val"', 'include { not_stage: "val" }', False),
        ("", "include { min_level: 1 }", False),
        ("level: 2", "include { min_level: 1 }", True),
        ("level: 2", "include { max_level: 1 }", False),
    ],
)
def test_rules_keep_or_drop_a_layer(tmp_path, x, state, rules, kept):
    text = f"state {{ {state} }}" + layer("TanH") + layer("ReLU", rules, "r", "y", "y")
    text += layer("SoftmaxWithLoss", "include { phase: TRAIN }", "loss", "yx")
    torch.testing.assert_close(run(write(tmp_path, text), x), x.tanh().relu() if kept else x.tanh())


@pytest.mark.parametrize(
    ("text", "blobs", "message"),
    [
        (layer("BatchNorm", "batch_norm_param { use_global_stats: false }"), [], "use_global_stats to False"),
        (layer("BatchNorm", "phase: TRAIN"), [], "does not train"),
        (layer("Dropout", "phase: TRAIN"), [], "does not train"),
        (layer("ReLU", "include { phase: TEST } exclude { phase: TRAIN }"), [], "both include and exclude"),
        (eltwise("operation: PROD coeff: 1 coeff: 2"), [], "only for a sum"),
        (eltwise("coeff: 1"), [], "one for each bottom"),
        (layer("Eltwise"), [], "has 1 bottoms"),
        (layer("Split", bottoms="xx"), [], "has 2 bottoms"),
        (layer("ReLU") + layer("TanH", name="z", top="y"), [], "two layers make 'y'"),
        (layer("Concat", "concat_param { axis: 1 concat_dim: 2 }"), [], "both axis and concat_dim"),
        (layer("Slice", 'top: "z"'), [], "2 equal pieces"),
        (layer("Bias", "bias_param { bias_term: true }"), [], "bias_term"),
        (pool("pool: STOCHASTIC kernel_size: 2"), [], "pool to STOCHASTIC"),
        (pool("global_pooling: true kernel_size: 2"), [], "can have no kernel"),
        (pool("kernel_size: 2 kernel_size: 3"), [], "kernel_size 2 times"),
        (pool("kernel_size: 2 pad: 2"), [], "not below its kernel"),
        (conv("kernel_size: 1 axis: 2"), CONV, "axis to 2"),
        (conv("kernel_size: 3 kernel_h: 1 kernel_w: 1"), CONV, "either kernel_size"),
        (conv("kernel_size: 1 stride_h: 2"), CONV, "both stride_h and stride_w"),
        (conv("kernel_size: [1, 3, 1]"), CONV, "kernel_size 3 times"),
        (conv("kernel_size: 1 group: 3").replace('"Convolution"', '"DepthwiseConv"'), CONV, "not its num_output"),
        (conv("kernel_size: 1 bias_term: false"), CONV, "takes 1 blobs, and the weights have 2"),
        (layer("ReLU"), [(3,)], "takes 0 blobs"),
        (conv(), [(3, 2, 1, 1), (2,)], r"shape \[2, 3, 1, 1\], and has \[3, 2, 1, 1\]"),
        (conv("kernel_h: 1 kernel_w: 3"), [(2, 3, 3, 1), (2,)], "needs a blob"),
        (conv(), [(2, 3, 1, 1), (1,)], r"needs a blob of shape \[2\]"),
        (layer("InnerProduct", "inner_product_param { num_output: 2 }"), [(147, 2), (2,)], "needs a blob"),
        (layer("Scale"), [(3, 7)], "needs a blob"),
        (layer("PReLU", "prelu_param { channel_shared: true }"), [(3,)], "needs a blob"),
        (layer("Normalize", "norm_param { channel_shared: false }"), [(1,)], "needs a blob"),
    ],
)
def test_what_caffe_or_the_chip_lacks_is_refused(tmp_path, text, blobs, message):
    with pytest.raises(bw.BitwrightError, match=message):
        Simulator(write(tmp_path, text, y=blobs))


def test_blobs_with_four_axes_as_in_old_files(tmp_path, x):
    text = layer("InnerProduct", "inner_product_param { num_output: 2 }")
    assert run(write(tmp_path, text, y=[(1, 1, 2, 147), (1, 1, 1, 2)]), x).shape == (2, 2)


def test_an_activation_does_not_merge_past_the_last_layer_that_wrote_its_tensor():
    kinds = [("Pooling", "x"), ("Scale", "y"), ("ReLU", "y")]
    layers = [Layer(kind, bottoms=[bottom], tops=["y"]) for kind, bottom in kinds]
    assert [unit.merged for unit in Hardware(Network("", {"x": (1, 1, 1, 1)}, layers)).units] == [[], [], []]


def test_no_key_of_a_cfg_is_passed_over(tmp_path):
    cfg = write(tmp_path, layer("ReLU"))
    for line in ["[sparse_rate] 0.5", "[data_scal] 1", "[gfpq_param_file] ranges.txt"]:
        cfg.write_text(CFG + line)
        with pytest.warns(bw.BitwrightWarning, match="is not simulated"):
            read_config(cfg)
    for line in ["[prototxt_file] other.prototxt", "[image_type] 0"]:
        cfg.write_text(CFG + line)
        with pytest.raises(bw.BitwrightError, match="too often"):
            read_config(cfg)


def test_paths_may_lead_from_the_working_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("models", "settings", "photos"):
        Path(name).mkdir()
    write(Path("models"), layer("ReLU"))
    Image.fromarray(np.full((7, 7, 3), 9, np.uint8)).save("photos/a.png")
    Path("models/list.txt").write_text("./photos/a.png\n")
    Path("settings/net.cfg").write_text(CFG.replace("] net", "] ./models/net").replace("] list", "] models/list"))
    ((x,),) = Simulator("settings/net.cfg").calibration_inputs()
    assert (x.unique().tolist(), "from the working folder" in capsys.readouterr().err) == ([9], True)
    Path("models/list.txt").write_text("photos/a.png 3\n")
    with pytest.raises(bw.BitwrightError, match=r"list\.txt lists 'photos/a\.png 3', which is missing"):
        list(Simulator("settings/net.cfg").calibration_inputs())
