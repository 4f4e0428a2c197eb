"""Every call that takes inputs takes them by keyword too."""

import copy
from collections import UserDict

import onnx
import pytest
import torch
from torch import nn

import bitwright as bw
from tests.models import calibrated, conv, photos, ranges, unit


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.fc = unit(3), conv(3), nn.Linear(8, 4)

    def forward(self, pixel_values, depth=None, labels=None):
        y = self.a(pixel_values) if depth is None else self.a(pixel_values) + self.b(depth)
        logits = self.fc(y.mean((2, 3)))
        return logits if labels is None else nn.functional.cross_entropy(logits, labels)


@pytest.mark.parametrize("mapping", [dict, UserDict])
def test_keywords_give_what_positions_give(mapping, target):
    original, x, depth = Classifier().eval(), photos(8), photos(8)
    batch = mapping(depth=depth, labels=torch.arange(8) % 4, pixel_values=x, file_names=list("abcdefgh"))
    model = bw.prepare(copy.deepcopy(original), mapping(depth=depth, pixel_values=x))
    by_position = calibrated(original, (x, depth))
    for each, batches in [(model, [batch]), (model, batch), (by_position, [batch])]:
        bw.calibrate(each, batches)
        assert torch.equal(ranges(each), ranges(calibrated(original, (x, depth))))
    assert torch.equal(model(depth=depth, pixel_values=x), by_position(x, depth))
    assert str(bw.report(model, [batch])) == str(bw.report(by_position, [(x, depth, batch["labels"])]))


def test_tuning_folding_and_exports_take_keywords(target, tmp_path):
    original, batch = Classifier().eval(), {"pixel_values": photos(24)}
    assert isinstance(bw.fold_batchnorm(original, batch).a[1], nn.Identity)
    model = calibrated(original, batch)
    bw.finetune(model, [batch], steps=2, progress=False)
    if isinstance(target, bw.NNIE):
        assert bw.export_nnie(model, batch, tmp_path, calibration=[batch]).float_error < 1e-5
    else:
        assert bw.export_onnx(model, batch, tmp_path / "model.onnx").error < 0.01
        assert [each.name for each in onnx.load(tmp_path / "model.onnx").graph.input] == ["pixel_values"]


def test_a_model_that_takes_one_dict_still_gets_it_whole():
    class Whole(Classifier):
        def forward(self, batch):
            return super().forward(batch["image"])

    batch = {"image": photos(4)}
    assert ranges(calibrated(Whole(), batch)).any()


def test_a_batch_with_other_keys_says_so():
    model = bw.prepare(Classifier(), {"pixel_values": photos(2)})
    with pytest.raises(bw.BitwrightError, match=r"keys \['image'\], and the model takes \['pixel_values'\]"):
        bw.calibrate(model, [{"image": photos(2)}])


def test_the_chips_preprocessing_finds_an_image_that_comes_by_keyword():
    class Pooled(Classifier):
        def forward(self, pixel_values):
            return super().forward(nn.functional.max_pool2d(pixel_values, 2))

    x, preprocess = photos(4), bw.nnie.Preprocess(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4))
    model = calibrated(Pooled(), x, preprocess=preprocess).eval()
    assert torch.equal(model(pixel_values=x), model(x))


def test_other_keys_go_only_to_a_forward_that_takes_any():
    class Open(Classifier):
        def forward(self, pixel_values, **others):
            return super().forward(pixel_values * others.get("gain", 1))

    batch = {"pixel_values": (x := photos(4)), "gain": torch.tensor(10.0)}
    bw.calibrate(model := bw.prepare(Open(), {"pixel_values": x}), [batch])
    assert 10 * x.max() in ranges(model)
    assert ranges(calibrated(Classifier(), batch))[0, 1] == x.max()
