"""All that differs between training for NNIE, for int8 and in float."""

from pathlib import Path

from safetensors.torch import save_file
from torch import nn

import bitwright as bw


def add_arguments(parser, name):
    parser.add_argument("--target", choices=["nnie", "int8", "float"], default="nnie", help="the arithmetic")
    parser.add_argument("--out", type=Path, default=Path("out") / name, help="files go to OUT/TARGET")


def prepare(model, example, target, preprocess, batchnorm="frozen"):
    if target == "nnie":  # the chip does the preprocessing, which changes how the first layer is quantized
        bw.prepare(model, example, bw.NNIE(), batchnorm=batchnorm, preprocess=preprocess)
    elif target == "int8":
        bw.prepare(model, example, bw.Int8(), batchnorm=batchnorm)
    elif batchnorm == "frozen":
        _freeze_float_batchnorm(model)


def calibrate(model, batches, target):
    """Recalibrate. The observers' min and max lag the weights in training, so do this before any score that counts."""
    if target != "float":
        bw.calibrate(model, batches)


def freeze(model, batches, target):
    if target == "float":
        _freeze_float_batchnorm(model)
    else:
        bw.calibrate(model, batches)
        bw.freeze(model)


def export(model, batches, target, folder):
    """Write the weights and the target's files. `batches` are the calibration inputs."""
    # safetensors does not take channels-last.
    save_file({key: x.contiguous() for key, x in model.state_dict().items()}, folder / "model.safetensors")
    if target == "nnie":
        bw.export_nnie(model, batches[0][:1], folder, calibration=batches)
    elif target == "int8":
        bw.export_onnx(model, batches[0][:8], folder / "model.onnx")
    print(f"Wrote {folder}")


def _freeze_float_batchnorm(model):
    """Freeze the statistics with a hook, so that it outlasts `.train()` as a prepared model's freeze does."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.register_forward_pre_hook(_switch_to_eval)


def _switch_to_eval(module, _inputs):
    module.training = False
