"""Published architectures, unmodified and with random weights."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import bitwright as bw
from benchmarks import detectors
from bitwright.graph.inputs import tensors_in
from tests.models import NOISE, gradients, images, loss_of, norms_of, randomize_norms, ranges, relative_error


def vision(name, **options):
    return pytest.importorskip("torchvision").models.get_model(name, **{"num_classes": 5, **options})


def timm(name, **options):
    return pytest.importorskip("timm").create_model(name, num_classes=5, **options)


MODELS = {
    "resnet18": partial(vision, "resnet18"),
    "mobilenet_v2": partial(vision, "mobilenet_v2", width_mult=0.25),
    "shufflenet": partial(vision, "shufflenet_v2_x0_5"),
    "squeezenet": partial(vision, "squeezenet1_1"),
    "mnasnet": partial(vision, "mnasnet0_5"),
    "googlenet": partial(vision, "googlenet", aux_logits=True, init_weights=False),
    "lraspp": partial(vision, "lraspp_mobilenet_v3_large", weights_backbone=None),
    "ssdlite": partial(vision, "ssdlite320_mobilenet_v3_large", weights_backbone=None),
    "efficientnet": partial(timm, "test_efficientnet", drop_path_rate=0.3),
    "same_padding": partial(timm, "tf_mobilenetv3_small_minimal_100"),
    "group_norm": partial(timm, "test_efficientnet_gn"),
    "byobnet": partial(timm, "test_byobnet", drop_path_rate=0.3),
    "resnet_d": partial(timm, "test_resnet", drop_path_rate=0.3),
    "nfnet": partial(timm, "test_nfnet"),
    "convnext": partial(timm, "test_convnext", drop_path_rate=0.3),
    # At its native size it skips resizing its position embedding, which is another path and so another plan.
    "vit": partial(timm, "test_vit", img_size=48, dynamic_img_size=True, drop_path_rate=0.3),
    "ghostnet": partial(timm, "ghostnet_050"),
    "densenet": partial(timm, "densenet121", growth_rate=4, block_config=(2, 2), memory_efficient=True),
    "yolov5": partial(detectors.yolov5s_style, 4, 2),
    "yolov8": partial(detectors.yolov8n_style, 4, 2),
}


def build(name):
    model = randomize_norms(MODELS[name]())
    if name == "ssdlite":
        model.transform.fixed_size = (64, 64)
    return model


def run(name, model, x):
    torch.manual_seed(1)
    if name == "ssdlite" and model.training:
        target = {"boxes": torch.tensor([[2.0, 2.0, 20.0, 24.0]]), "labels": torch.tensor([1])}
        return model(x, [target] * len(x))
    return model(x)


def parameters_reached(model):
    return {name for name, grad in gradients(model).items() if grad is not None}


@pytest.mark.parametrize("name", MODELS)
def test_model_keeps_its_float_self_and_trains(name):
    original = build(name)
    model = bw.prepare(copy.deepcopy(original), images(1, 32), batchnorm="live")
    x = images(3, 64)

    for training in (False, True):
        with bw.float_mode(model), torch.no_grad():
            got = tensors_in(run(name, model.train(training), x))
        with torch.set_grad_enabled(training):
            expected = tensors_in(run(name, original.train(training), x))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
    loss_of(expected).backward()

    # Without ranges, then with live statistics, then frozen and fused.
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    for step in range(3):
        if step == 2:
            bw.freeze(model)
        optimizer.zero_grad()
        outputs = tensors_in(run(name, model, x))
        assert [y.shape for y in outputs] == [y.shape for y in expected]
        assert step or max(map(relative_error, outputs, expected)) > NOISE
        loss_of(outputs).backward()
        assert parameters_reached(model) == parameters_reached(original)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
        optimizer.step()

    assert ranges(model).isfinite().all()
    assert len(norms_of(model)) == len(norms_of(original))
    with torch.no_grad():
        assert all(y.isfinite().all() for y in tensors_in(run(name, model.eval(), x)))
