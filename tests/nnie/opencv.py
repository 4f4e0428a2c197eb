"""Run an export in OpenCV's Caffe runtime, as a check that shares no code with the exporter."""

from pathlib import Path

import numpy as np
import pytest
import torch
from google.protobuf import text_format
from torch import Tensor

from bitwright.io.files import read_bytes, read_text
from bitwright.nnie.caffe import MAX_TEXT, MAX_WEIGHTS, message, read_prototxt
from bitwright.nnie.export import Export
from bitwright.nnie.layers import Network
from bitwright.nnie.simulator import Simulator


def run_in_opencv(export: Export, *inputs: Tensor, fuse: bool = True) -> list[Tensor]:
    """The float outputs, in the export's order. `inputs` are batches as the network takes them."""
    cv2 = pytest.importorskip("cv2")
    if (read := getattr(cv2.dnn, "readNetFromCaffe", None)) is None:
        pytest.skip("OpenCV 5 has no Caffe importer")
    prototxt = Path(export.cfg).with_suffix(".stock.prototxt")
    network, weights = read_prototxt(prototxt), read_bytes(export.cfg.with_suffix(".caffemodel"), MAX_WEIGHTS)
    net = read(np.frombuffer(_text(prototxt, network, export.cfg).encode(), np.uint8), np.frombuffer(weights, np.uint8))
    net.enableFusion(fuse)
    # OpenCV finds a tensor by the last layer that wrote it, and renames some layers after their result.
    known = net.getLayerNames()
    writers = {
        top: (layer.name if layer.name in known else layer.tops[0], index)
        for layer in network.layers
        for index, top in enumerate(layer.tops)
    }
    wanted = [writers[name] for name in export.outputs]
    rows = []
    for sample in zip(*inputs, strict=True):
        for name, x in zip(export.inputs, sample, strict=True):
            net.setInput(x[None].detach().cpu().float().contiguous().numpy(), name)
        made = net.forwardAndRetrieve([layer for layer, _ in wanted])
        rows.append([torch.tensor(tops[index]) for tops, (_, index) in zip(made, wanted, strict=True)])
    return [
        torch.cat(column).reshape(-1, *shape[1:])
        for column, shape in zip(zip(*rows, strict=True), export.outputs.values(), strict=True)
    ]


def _text(prototxt: Path, network: Network, cfg: Path) -> str:
    """The prototxt, steered around a fault: OpenCV's 3x3 depthwise kernel reads outside a map one pixel high or wide.

    Along such an axis the outer taps see only padding. So dilating them changes no value, and OpenCV takes other code.
    """
    text = read_text(prototxt, MAX_TEXT)
    suspects = {
        layer.name
        for layer in network.layers
        if layer.type == "Convolution"
        and layer.params["group"] == layer.params["num_output"]
        and (layer.params["kernel"], layer.params["dilation"]) == ((3, 3), (1, 1))
    }
    if not suspects:
        return text
    net = text_format.Parse(text, message("Net"))
    entries = {entry.name: entry.convolution_param for entry in net.layer if entry.name in suspects}
    shapes = [torch.empty(shape, device="meta") for shape in network.inputs.values()]
    for layer, (x, *_), _ in Simulator(cfg).chip.trace(shapes):
        if layer.name in suspects and 1 in x.shape[2:]:
            params, pad = entries[layer.name], layer.params["pad"]
            wider = [int(side == each == 1) for side, each in zip(x.shape[2:], pad, strict=True)]
            params.ClearField("pad")
            params.pad_h, params.pad_w = pad[0] + wider[0], pad[1] + wider[1]
            params.dilation[:] = [1 + each for each in wider]
    return text_format.MessageToString(net)
