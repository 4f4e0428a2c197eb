"""Take an export through its engine, and print the findings as JSON. Run: python in_engine.py ENGINE FILE.onnx [IO.npz]

It needs only NumPy and the engine, so it runs in the engine's own environment. IO.npz holds a batch as `input`, and
the first output for that as `simulated` and in `float`.
"""

import json
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np


def openvino(path, x):
    sys.modules["openvino_telemetry"] = None  # or importing OpenVINO reports home
    import openvino as ov

    compiled = ov.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    ops = [op.get_rt_info() for op in compiled.get_runtime_model().get_ordered_ops()]
    layers = [op for op in ops if op["layerType"].astype(str) in ("Convolution", "Deconvolution", "FullyConnected")]
    integers = sum(op["runtimePrecision"].astype(str) in ("u8", "i8") for op in layers)
    kernels = sorted({op["primitiveType"].astype(str) for op in layers})
    found = {"integer_layers": integers, "float_layers": len(layers) - integers, "kernels": kernels}
    return found, None if x is None else np.concatenate([compiled(row[None])[0] for row in x])


def rknn(path, x):
    from rknn.api import RKNN

    toolkit = RKNN()
    toolkit.config(target_platform="rk3588", optimization_level=2)  # as it advises for a file with scales
    steps = {
        "load": lambda: toolkit.load_onnx(path),
        "build": lambda: toolkit.build(do_quantization=False),  # the file has its own scales
        "export": lambda: toolkit.export_rknn("model.rknn"),
        "simulate": toolkit.init_runtime,
    }
    for name, step in steps.items():
        if step():
            raise SystemExit(f"rknn-toolkit2 failed to {name} the model.")
    rows = [toolkit.inference([row[None]], data_format="nchw")[0] for row in (() if x is None else x)]
    return {"size": round(Path("model.rknn").stat().st_size / Path(path).stat().st_size, 2)}, np.concatenate(
        rows
    ) if rows else None


def qnn(path, x):
    """Compile for a Snapdragon 8 Gen 3's HTP. With the CPU ruled out, any op that is left over is an error."""
    import onnx
    import onnxruntime
    import onnxruntime_qnn as plugin

    onnxruntime.disable_telemetry_events()
    onnxruntime.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    options = onnxruntime.SessionOptions()
    entries = {"session.disable_cpu_ep_fallback": "1", "ep.context_enable": "1", "ep.context_file_path": "htp.onnx"}
    for key, value in entries.items():
        options.add_session_config_entry(key, value)
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == plugin.get_ep_name()]
    settings = {"backend_path": plugin.get_qnn_htp_path(), "soc_model": "57", "offload_graph_io_quantization": "0"}
    options.add_provider_for_devices(devices, settings)
    onnxruntime.InferenceSession(path, options)
    ops = Counter(node.op_type for node in onnx.load("htp.onnx").graph.node)
    return {"htp_graphs": ops.pop("EPContext", 0), "other_ops": ops.total()}, None


def distance(a, b):
    return round(float(np.linalg.norm(a.reshape(b.shape) - b) / np.linalg.norm(b)), 5)


def main():
    engine, path, *given = sys.argv[1:]
    path, known = str(Path(path).resolve()), dict(np.load(given[0])) if given else {}
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)  # the toolkits write where they are
        found, y = {"openvino": openvino, "rknn": rknn, "qnn": qnn}[engine](path, known.get("input"))
    if y is not None:
        found |= {"engine_to_simulation": distance(y, known["simulated"])}
        found |= {"float_to_simulation": distance(known["float"], known["simulated"])}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
