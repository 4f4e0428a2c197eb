"""Runs an exported file in onnxruntime."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

INTEGER_LAYERS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat")
FLOAT_LAYERS = ("Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm")


class Runtime:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.x64quantprecision", "1")  # so that CPUs without VNNI do not saturate
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder) / "optimized.onnx")
            self.session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
            self.ops = Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        names = [each.name for each in self.session.get_inputs()]
        arrays = {name: x.detach().cpu().contiguous().numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(y) for y in self.session.run(None, arrays)]
