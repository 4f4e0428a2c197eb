"""Write small ONNX files, and run files in runtimes that are not ours."""

import numpy as np
import pytest
import torch

import bitwright as bw
from bitwright.io.images import save_image
from tests import models


def written(folder, inputs, outputs, body, opset, constants="", **weights):
    """Write a graph in ONNX's text form. `weights` are the shapes of random tensors, which go in Constant nodes."""
    onnx = pytest.importorskip("onnx")
    header = f'<ir_version: 9, opset_import: ["": {opset}, "mine": 1]>'
    file = onnx.parser.parse_model(
        f"{header} net ({inputs}) => ({outputs}) {f'<{constants}>' * bool(constants)} {{{body}}}"
    )
    random = np.random.default_rng(0)
    for name, shape in weights.items():
        values = (random.normal(size=shape) / np.prod(shape[1:]) ** 0.5).astype(np.float32)
        file.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(values))
        )
    onnx.save(onnx.shape_inference.infer_shapes(file), path := folder / "float.onnx")
    return path


def in_onnxruntime(path, *inputs, **by_name):
    runtime = pytest.importorskip("onnxruntime")
    options = runtime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = runtime.InferenceSession(path, options)
    feed = dict(zip((each.name for each in session.get_inputs()), inputs, strict=False)) | by_name
    return [torch.from_numpy(y) for y in session.run(None, {name: x.contiguous().numpy() for name, x in feed.items()})]


def on_chip_and_host(export, *pixels):
    """Return the model's outputs from an NNIE export's files alone, in float."""
    simulator = bw.nnie.Simulator(export.cfg)
    made = simulator.run(*(simulator.from_pixels(x, n, quantized=False) for n, x in enumerate(pixels)), quantized=False)
    made = {name: made[name] for name in export.outputs}
    return list(made.values()) if export.host is None else in_onnxruntime(export.host, **made)


def photos(folder, count=24):
    """Write small images whose neighbouring pixels are alike."""
    folder.mkdir()
    for index, x in enumerate(models.photos(count, 32)):
        save_image((x * 60 + 128).clamp(0, 255).to(torch.uint8), folder / f"{index:02}.png")
    return folder
