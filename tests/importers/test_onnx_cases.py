"""ONNX's own operator cases. Each is right or a clear refusal, with its settings as inputs and as constants."""

import warnings
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

import bitwright as bw
from bitwright.importers.operators import OPERATORS

onnx = pytest.importorskip("onnx")
# What vision models have, whether or not the table does.
VISION = {*OPERATORS, "Shape", "Size", "NonMaxSuppression", "NonZero", "RoiAlign", "DeformConv", "Col2Im"}
VISION |= {"CenterCropPad", "Shrink", "RMSNormalization"}
FLOATS, PLAIN = {"float32"}, {"float32", "int64", "int32", "bool"}


def vision_cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):  # they divide by zero on purpose
        cases = collect_testcases(None)
    for case in cases:
        inputs, outputs = case.data_sets[0]
        arrays = [np.asarray(x) if isinstance(x, np.generic) else x for x in (*inputs, *outputs)]
        types = {x.dtype.name if isinstance(x, np.ndarray) else "other" for x in arrays}
        nodes = case.model.graph.node
        if len(nodes) == 1 and nodes[0].op_type in VISION and inputs and types & FLOATS and types <= PLAIN:
            yield case.name, case.model, arrays[: len(inputs)], arrays[len(inputs) :]


def verdict(path, model, inputs, outputs, kept):
    """The inputs after the first `kept` become constants."""
    file = onnx.ModelProto()
    file.CopyFrom(model)
    for port, x in list(zip(model.graph.input, inputs, strict=True))[kept:]:
        file.graph.initializer.append(onnx.numpy_helper.from_array(x, port.name))
        file.graph.input.remove(port)
    onnx.save(file, path)

    def run():
        return bw.load(path)(*(torch.from_numpy(x.copy()) for x in inputs[:kept]))

    try:
        return "right" if is_right(run(), outputs) else "wrong"
    except bw.BitwrightError as error:
        if "not read right" not in str(error):
            return "refused"
    # The check also stops a file on which onnxruntime departs from the standard. It must not hide a fault of ours.
    with mock.patch("bitwright.importers.onnx.check_model", return_value=""):
        return "refused" if is_right(run(), outputs) else "wrong"


def is_right(got, outputs):
    for y, expected in zip(got if isinstance(got, tuple) else [got], outputs, strict=True):
        y = y.detach().numpy()
        if (y.shape, y.dtype) != (expected.shape, expected.dtype) or not np.allclose(y, expected, 1e-3, 1e-5, True):
            return False
    return True


def test_none_is_wrong_and_few_are_refused(tmp_path):
    cases = list(vision_cases())
    assert len(cases) > 500
    for kept in (1, 99):
        verdicts = {name: verdict(tmp_path / "case.onnx", *rest, kept) for name, *rest in cases}
        print(Counter(verdicts.values()))  # for the docs, with -s
        assert [name for name, each in verdicts.items() if each == "wrong"] == []
        assert Counter(verdicts.values())["right"] >= 0.9 * len(cases)
