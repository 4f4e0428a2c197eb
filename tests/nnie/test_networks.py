"""The networks that people ship export unmodified, and the files compute what the model does."""

import shutil
from functools import partial

import pytest
import timm
import torch
from torch import nn
from torchvision import models

import bitwright as bw
from benchmarks.detectors import yolov5s_style, yolov8n_style
from tests.models import conv, images, settle_norms, unit
from tests.nnie.agreement import check_export, results_of


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom, self.pool = unit(3, 8), unit(8, 16), unit(16, 32), nn.MaxPool2d(2)
        self.learned_up, self.mix_middle = nn.ConvTranspose2d(32, 16, 2, 2), unit(32, 16)
        self.fixed_up = nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True)
        self.mix_top, self.classes = unit(24, 8), conv(8, 4, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(self.pool(top))
        middle = self.mix_middle(torch.cat([middle, self.learned_up(self.bottom(self.pool(middle)))], 1))
        return self.classes(self.mix_top(torch.cat([top, self.fixed_up(middle)], 1)))


def vgg():
    with torch.device("meta"):  # its own classifier has 120 million weights
        model = models.vgg11_bn()
    model.features = models.vgg.make_layers(models.vgg.cfgs["A"], batch_norm=True)
    model.classifier = nn.Sequential(nn.Linear(512 * 7 * 7, 32), nn.ReLU(True), nn.Dropout(), nn.Linear(32, 100))
    return model


NETWORKS = {
    **{
        name: partial(models.get_model, name, num_classes=100)
        for name in (
            "resnet18",
            "resnet50",
            "resnext50_32x4d",
            "squeezenet1_1",
            "mobilenet_v2",
            "mobilenet_v3_small",
            "mobilenet_v3_large",
            "shufflenet_v2_x1_0",
            "efficientnet_b0",
            "regnet_y_400mf",
            "densenet121",
        )
    },
    "efficientnet_lite0": partial(timm.create_model, "tf_efficientnet_lite0", num_classes=100),
    "googlenet": partial(models.googlenet, num_classes=100, init_weights=False),
    "vgg": vgg,
    "unet": UNet,
    "lraspp": partial(models.segmentation.lraspp_mobilenet_v3_large, weights_backbone=None),
}


@pytest.fixture
def folder(tmp_path):
    """Pytest keeps temporary folders, and these are large."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def settled(model):
    return settle_norms(model, images(8, 64))


LARGER_TWINS = ("resnet50", "resnext50_32x4d", "mobilenet_v3_large")  # a smaller network has the same ops


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (name in LARGER_TWINS)) for name in NETWORKS]
)
def test_network(name, folder):
    check_export(settled(NETWORKS[name]()), (images(2, 64),), folder)


def test_yolov5_ends_before_decoding(folder):
    ends = results_of(*(f"head.predict.{level}" for level in range(3)))
    with pytest.warns(bw.BitwrightWarning, match=r"ends after head\.predict\.0: conv; head\.predict\.1: conv"):
        export = check_export(settled(yolov5s_style()), (images(2, 64),), folder, ends=ends)
    assert len(export.outputs) == 3


def test_yolov8_heads(folder):
    heads = [f"head.{branch}.{level}" for level in range(3) for branch in ("sides", "scores")]
    model = settled(yolov8n_style())
    with pytest.warns(bw.BitwrightWarning, match="ends after head"):
        bw.export_nnie(model, images(1, 64), folder)
    check_export(model, (images(2, 64),), folder, ends=results_of(*heads), outputs=heads)


def test_ssdlite_heads(folder):
    model = models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=5)
    model.transform.fixed_size = (64, 64)
    heads = [f"head.{kind}_head.module_list.{level}" for kind in ("regression", "classification") for level in range(6)]
    settle_norms(model, torch.rand(8, 3, 64, 64))
    with pytest.warns(bw.BitwrightWarning, match=r"starts at backbone\.features\.0\.0\.0: conv"):
        export = check_export(
            model, (torch.rand(2, 3, 64, 64),), folder, ends=results_of(*heads), outputs=heads, host=lambda x: 2 * x - 1
        )
    assert all(name.startswith(("hea_reg", "hea_cla")) for name in export.outputs)
