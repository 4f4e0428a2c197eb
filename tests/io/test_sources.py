"""A source gives the user's own model, however it is typed, and a library's own preprocessing."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import bitwright as bw
from bitwright.io import libraries
from bitwright.io.checkpoints import Checkpoint
from bitwright.io.images import Framing
from bitwright.io.sources import open_source

BUILD = "import torch\ndef build():\n    return torch.nn.Linear(2, WIDTH)\n"
PROJECT = {
    "net.py": f"WIDTH = 7\n{BUILD}class Zoo:\n    small = classmethod(lambda cls: build())",
    "sizes.py": "WIDTH = 7",
    "near.py": f"from .sizes import WIDTH\n{BUILD}",
    "script.py": "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--width', default=7)\n"
    f"WIDTH = parser.parse_args().width\n{BUILD}",
    "pkg/__init__.py": "from .net import build",
    "pkg/widths.py": "WIDTH = 7",
    "pkg/net.py": f"from .widths import WIDTH\n{BUILD}",
    "pkg/deep/up.py": f"from ..widths import WIDTH\n{BUILD}",
    "pkg/whole.py": f"from pkg.widths import WIDTH\n{BUILD}",
    "plain/rooted.py": f"from sizes import WIDTH\n{BUILD}",
    "json/__init__.py": "WIDTH = 7",
    "json/net.py": f"from . import WIDTH\n{BUILD}",
    "v1.2/widths.py": "WIDTH = 7",
    "v1.2/net.py": f"from .widths import WIDTH\n{BUILD}",
    "exits.py": "import sys\nsys.exit(0)",
    "asks.py": "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('data')\nparser.parse_args()",
    "typo.py": "def build(:",
    "needs.py": "import a_missing_library",
    "fails.py": "def build():\n    return len(7)\ndef pair():\n    return 1, 2",
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", ["bitwright", "convert", "--out", "out"])
    for name, text in PROJECT.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    before = set(sys.modules)
    yield
    for name in [name for name in sys.modules.keys() - before if str(tmp_path) in repr(vars(sys.modules[name]))]:
        del sys.modules[name]


@pytest.mark.parametrize(
    "source",
    [
        *("./net:build", "net:Zoo.small", "net:build()", "near.py:build", "near:build", "script:build"),
        *("pkg/net:build", "pkg\\net.py:build", "./pkg:build", "pkg.net:build", "pkg/deep/up.py:build"),
        *("pkg/whole.py:build", "plain/rooted.py:build", "json/net.py:build", "v1.2/net.py:build"),
    ],
)
def test_a_factory_as_it_is_typed(project, source):
    assert bw.load(source).out_features == 7
    assert (sys.argv[1], sys.modules["json"]) == ("convert", json)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("exits:build", r"exits with 0 at .*exits\.py, line 2"),
        ("asks.py:build", r"asks\.py, line 4.*__main__"),
        ("typo.py:build", r"SyntaxError.*typo\.py, line 1"),
        ("needs:build", r"needs\.py, line 1: No module named 'a_missing_library'"),
        ("fails:build", r"TypeError at .*fails\.py, line 2"),
        ("fails:pair", "gives a tuple"),
        ("net:Zoo.large", "nothing named 'Zoo.large'"),
        ("./gone:build", r"gone\.py is missing"),
    ],
)
def test_a_fault_in_the_users_file_is_located(project, source, message):
    with pytest.raises(bw.BitwrightError, match=message):
        bw.load(source)


def assert_same_pixels(loaded, transform, tmp_path):
    _, size, _, preprocess, crop = loaded
    for shape in [(301, 457), (90, 61), size]:
        image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
        image.save(tmp_path / "photo.bmp")
        ours = preprocess(Framing(3, *size, crop).load(tmp_path / "photo.bmp")[None])[0]
        torch.testing.assert_close(ours, transform(image), rtol=0, atol=1e-5)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(
    ("size", "share", "interpolation"),
    [((32, 32), 0.95, "bicubic"), ((24, 40), 0.875, "bilinear"), ((33, 33), 1.15, "nearest")],
)
def test_timms_own_pixels_from_a_local_folder(tmp_path, mode, size, share, interpolation):
    timm = pytest.importorskip("timm")
    data = {"input_size": [3, *size], "crop_pct": share, "crop_mode": mode, "interpolation": interpolation}
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": data}))
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "model.safetensors")
    source = open_source(f"timm:local-dir:{tmp_path}", None, None, None)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(source.model))
    assert_same_pixels((None, source.size, None, source.preprocess, source.crop), transform, tmp_path)


def without_values(load, name, state, file="last.pth", classes=None):
    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(libraries, "Preprocess", on_the_cpu)
        return load(name, classes, Checkpoint(Path(file), {"": state}))


def on_the_cpu(*arguments):
    with torch.device("cpu"):
        return bw.nnie.Preprocess(*arguments)


@pytest.mark.parametrize(
    ("name", "published"),
    [("resnet50", "IMAGENET1K_V1"), ("resnet50", "IMAGENET1K_V2"), ("efficientnet_b0", "DEFAULT")],
)
def test_torchvisions_own_pixels(tmp_path, name, published):
    weights = pytest.importorskip("torchvision").models.get_model_weights(name)[published]
    loaded = without_values(libraries.from_torchvision, name, {}, weights.url.rpartition("/")[2])
    assert_same_pixels(loaded, weights.transforms(), tmp_path)


def settings(model):
    layers = [(name, type(each), each.extra_repr()) for name, each in model.named_modules()]
    return layers, [getattr(model, name, None) for name in ("transform_input", "image_size")]


@pytest.mark.parametrize(
    ("name", "published"),
    [
        *((name, "DEFAULT") for name in ("googlenet", "inception_v3", "deeplabv3_mobilenet_v3_large")),
        *((name, "DEFAULT") for name in ("retinanet_resnet50_fpn", "fasterrcnn_mobilenet_v3_large_fpn")),
        ("vit_b_16", "IMAGENET1K_SWAG_E2E_V1"),
    ],
)
def test_weights_get_the_network_that_torchvision_builds_for_its_own(monkeypatch, name, published):
    models = pytest.importorskip("torchvision").models
    monkeypatch.setattr(models.WeightsEnum, "get_state_dict", lambda *_, **__: {})
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
    with torch.device("meta"):
        theirs = models.get_model(name, weights=published)
    assert settings(without_values(libraries.from_torchvision, name, theirs.state_dict())[0]) == settings(theirs)


def test_an_auxiliary_head_may_keep_its_old_classes():
    pytest.importorskip("torchvision")
    state = {"aux_classifier.4.weight": torch.ones(21, 10, 1, 1)}
    model = without_values(libraries.from_torchvision, "deeplabv3_mobilenet_v3_large", state, classes=2)[0]
    assert (model.classifier[4].out_channels, model.aux_classifier[4].out_channels) == (2, 21)


def test_timms_fbnet_keeps_the_eps_of_its_pretrained_weights():
    pytest.importorskip("timm")
    assert without_values(libraries.from_timm, "fbnetc_100", {})[0].bn1.eps == 1e-3


def test_mnasnet_gets_the_version_that_it_insists_on(tmp_path):
    trained = pytest.importorskip("torchvision").models.mnasnet0_5(num_classes=2)
    save_file(trained.state_dict(), tmp_path / "weights")
    model = bw.load("torchvision:mnasnet0_5", weights=tmp_path / "weights", classes=2)
    assert torch.equal(model.classifier[1].weight, trained.classifier[1].weight)
