"""What `convert` gives a model: letterboxed images, and several inputs."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import bitwright as bw
from bitwright.errors import ArgumentError
from tests.importers.files import in_onnxruntime, photos, written
from tests.models import conv

STEREO = """
    a = Conv(left, w)
    b = Conv(right, v)
    gap = Sub(a, b)
    raw = Conv(gap, u)
    factors = Reshape(scale, shape)
    y = Div(raw, factors)
"""


@pytest.fixture
def stereo(tmp_path):
    inputs = "float[1, 3, 16, 16] left, float[1, 1, 16, 16] right, float[1, 2] scale"
    weights = {"w": (4, 3, 3, 3), "v": (4, 1, 3, 3), "u": (2, 4, 1, 1)}
    path = written(tmp_path, inputs, "y", STEREO, 13, "int64[4] shape = {1, 2, 1, 1}", **weights)
    return ["convert", path, "--images", photos(tmp_path / "left"), "--out", tmp_path / "out", "--steps", 2]


def test_several_inputs_to_nnie(stereo, run, tmp_path):
    code, text = run(*stereo, "--input", f"right={photos(tmp_path / 'right')}", "--input", "scale=2,4")
    assert (code, "Input right: 1 x 16 x 16" in text) == (0, True)
    assert list(bw.nnie.Simulator(tmp_path / "out/model.cfg").input_shapes.values()) == [(1, 3, 16, 16), (1, 1, 16, 16)]
    assert json.loads((tmp_path / "out/model.manifest.json").read_text())["host"]["inputs"][-1] == "scale"


def test_several_inputs_to_int8(stereo, run, tmp_path):
    np.save(tmp_path / "scales.npy", np.random.default_rng(0).uniform(1, 2, (len(list(stereo[3].iterdir())), 2)))
    code, text = run(*stereo, "--input", f"scale={tmp_path / 'scales.npy'}", "--target", "int8", "--keep-names")
    assert (code, "from the next image of --images" in text) == (0, True)
    inputs = {"left": torch.rand(3, 3, 16, 16), "right": torch.rand(3, 1, 16, 16), "scale": torch.ones(3, 2)}
    assert in_onnxruntime(tmp_path / "out/model.onnx", **inputs)[0].shape == (3, 2, 14, 14)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([], "'scale', of shape [1, 2], is no image"),
        (["scales=1"], "the model's inputs are left, right, scale"),
        (["scale"], "Write NAME=VALUE"),
        (["scale=1,2,3"], "Give numbers that fill it"),
        (["scale=missing.npy"], "missing.npy is missing"),
    ],
)
def test_a_wrong_input_is_explained(given, cause, stereo, run):
    code, text = run(*stereo, *(each for value in given for each in ("--input", value)))
    assert (code, cause in text) == (2, True), text


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower, self.head = conv(3), conv()

    def forward(self, template, search, verbose=False):
        return self.head(self.tower(template) * self.tower(search))


def test_a_forward_of_two_images(tmp_path):
    options = {"size": 16, "steps": 1, "progress": False}
    done = bw.convert(
        Pair(), first := photos(tmp_path / "a"), tmp_path / "out", input={"search": photos(tmp_path / "b")}, **options
    )
    assert len(done.export.inputs) == 2
    next((tmp_path / "b").iterdir()).unlink()
    with pytest.raises(ArgumentError, match="paired in sorted order"):
        bw.convert(Pair(), first, tmp_path / "out", input={"search": tmp_path / "b"}, **options)


def test_letterbox_keeps_the_shape_on_grey(tmp_path, recwarn):
    (folder := tmp_path / "photos").mkdir()
    Image.new("RGB", (64, 32), (255, 0, 0)).save(folder / "wide.png")
    bw.convert(conv(3), folder, tmp_path / "out", size=16, letterbox=True, steps=0, progress=False)
    column = np.asarray(Image.open(tmp_path / "out/model.calibration/00.png"))[:, 0].tolist()
    assert column == [[114] * 3] * 4 + [[255, 0, 0]] * 8 + [[114] * 3] * 4


def test_an_optional_argument_gets_nothing_unasked(tmp_path):
    class Masked(Pair):
        def forward(self, x, mask=None, gain=None):
            return self.tower(x)

    with pytest.raises(ArgumentError, match="skips 'mask'"):
        bw.convert(Masked(), photos(tmp_path / "photos"), tmp_path / "out", size=16, input="gain=2")


def test_a_scalar_input(target, tmp_path, recwarn):
    body = "a = Conv(x, w) y = Max(a, floor)"
    path = written(tmp_path, "float[1, 3, 16, 16] x, float floor", "y", body, 13, w=(4, 3, 3, 3))
    export = bw.convert(
        path, photos(tmp_path / "photos"), tmp_path / "out", input="floor=9", steps=2, target=target
    ).export
    file, x = (
        (export.path, torch.rand(1, 3, 16, 16)) if hasattr(export, "path") else (export.host, torch.rand(1, 4, 14, 14))
    )
    assert in_onnxruntime(file, x, torch.tensor(7.0))[0].unique().tolist() == [7]
