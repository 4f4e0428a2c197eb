"""Runs an export in OpenCV's Caffe runtime, as a check that shares no code with the exporter."""

from pathlib import Path

import torch
from torch import Tensor

from ..errors import BitwrightError
from .caffe.read import read_prototxt
from .export import Export


def run_in_opencv(export: Export, *inputs: Tensor) -> list[Tensor]:
    """The float outputs, in the export's order. `inputs` are batches as the network takes them."""
    try:
        import cv2

        read = cv2.dnn.readNetFromCaffe
    except (ImportError, AttributeError) as error:
        raise BitwrightError('This needs OpenCV 4. Run: pip install "opencv-python-headless<5"') from error
    prototxt = Path(export.cfg).with_suffix(".stock.prototxt")
    net = read(str(prototxt), str(export.cfg.with_suffix(".caffemodel")))
    # OpenCV finds a tensor by the last layer that wrote it.
    writers = {
        top: (layer.name, index) for layer in read_prototxt(prototxt).layers for index, top in enumerate(layer.tops)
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
