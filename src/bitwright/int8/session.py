"""Run an exported file in onnxruntime."""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import onnx
import onnxruntime
import torch
from torch import Tensor

_INTEGER_LAYERS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat")
_FLOAT_LAYERS = ("MatMul", "FusedMatMul", "Conv", "FusedConv", "ConvTranspose", "Gemm", "FusedGemm")


class Session:
    """The onnxruntime session that the docs show, on the CPU. It takes and gives torch tensors."""

    def __init__(self, path: Path, precise: bool = True, fuses: bool = True) -> None:
        """Unless it is `precise`, it saturates on x86 CPUs without VNNI, as a default session does.

        Unless it `fuses`, it runs each op as it is written, which suits a file for another engine.
        """
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, torch.get_num_threads()
        self.is_signed = _has_signed_activations(path)
        entry = "session.qdqisint8allowed" if self.is_signed else "session.x64quantprecision"
        options.add_session_config_entry(entry, str(int(precise)))  # no kernel suits both
        options.add_session_config_entry("session.disable_quant_qdq", str(int(not fuses)))
        with tempfile.TemporaryDirectory() as folder:
            options.optimized_model_filepath = str(Path(folder) / "optimized.onnx")
            self.session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
            graph = onnx.load(options.optimized_model_filepath).graph
        stored = {each.name for each in graph.initializer}
        # A product of two activations is no layer.
        self.ops = Counter(
            node.op_type for node in graph.node if "MatMul" not in node.op_type or stored & set(node.input)
        )

    def layer_counts(self) -> tuple[int, int]:
        """Return how many convolutions and Linear layers run in integers, and how many in float."""
        return sum(self.ops[op] for op in _INTEGER_LAYERS), sum(self.ops[op] for op in _FLOAT_LAYERS)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        names = [each.name for each in self.session.get_inputs()]
        arrays = {name: x.detach().cpu().contiguous().numpy() for name, x in zip(names, inputs, strict=True)}
        return [torch.from_numpy(y) for y in self.session.run(None, arrays)]


def _has_signed_activations(path: Path) -> bool:
    graph = onnx.load(path, load_external_data=False).graph
    zero_points = {name for node in graph.node if node.op_type == "QuantizeLinear" for name in node.input[2:]}
    types = {each.data_type for each in graph.initializer if each.name in zero_points}
    return onnx.TensorProto.INT8 in types and onnx.TensorProto.UINT8 not in types
