"""Int8 exports beside onnxruntime's static quantizer, all run in onnxruntime. Run: python -m benchmarks.int8 DATA

DATA is as for `benchmarks.accuracy`. Each method gets the photos of train/ without labels, and is scored on val/.
"""

import argparse
import contextlib
import csv
import io
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from onnxruntime import quantization as peer

import bitwright as bw

from .accuracy import CASES, divergence
from .photos import find_photos, load_photos
from .timing import default_device, describe, interleaved_seconds, print_row

MODELS = ["resnet18", "efficientnet-lite0"]
PEERS = {f"onnxruntime, {name}": getattr(peer.CalibrationMethod, name) for name in ("MinMax", "Percentile", "Entropy")}
OURS = {"bitwright, calibrated": {"steps": 0}, "bitwright, fine-tuned": {}}
OURS |= {"4 bits, nearest": {"weight_bits": 4, "steps": 0, "equalize": False}, "4 bits": {"weight_bits": 4}}
_BATCH = 10


class Photos(peer.CalibrationDataReader):
    """Serve the batches in chunks, since the histogram methods keep all of a chunk's activations in memory."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def set_range(self, start_index, end_index):
        self.left = iter(self.batches[start_index:end_index])

    def get_next(self):
        return next(({"input": batch.contiguous().numpy()} for batch in self.left), None)


def by_onnxruntime(float_path, path, batches, method):
    options = {"per_channel": True, "activation_type": peer.QuantType.QUInt8, "calibrate_method": method}
    peer.quantize_static(float_path, path, Photos(batches), extra_options={"CalibStridedMinMax": 2}, **options)


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or an idle one slows the other
    running = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(running.run(None, {"input": x.contiguous().numpy()})[0])


def measure(name, methods, data, device, folder):
    case, step = CASES[name], CASES[name].preprocess
    weights = case.weights and data / "weights" / case.weights
    model, float_path = bw.load(case.model, weights=weights), folder / "float.onnx"
    train = step(load_photos(find_photos(data / "photos" / "train"), case.size, case.crop)).split(_BATCH)
    val = step(load_photos(find_photos(data / "photos" / "val"), case.size)).split(_BATCH)
    options = {"input_names": ["input"], "dynamic_shapes": [{0: "batch"}], "external_data": False, "verbose": False}
    torch.onnx.export(model, (val[0].contiguous(),), float_path, opset_version=18, **options)
    in_float = session(float_path)
    exact = torch.cat([in_float(batch) for batch in val])
    with (data / "photos" / "val.csv").open() as table:
        labels = torch.tensor([int(row["label"]) for row in sorted(csv.DictReader(table), key=lambda row: row["file"])])
    print_row(name, "float", f"{(exact.argmax(1) == labels).float().mean():.1%}", "", "", "", "")
    for method in methods:
        path = folder / "model.onnx"
        if method in PEERS:
            with contextlib.redirect_stdout(io.StringIO()):
                by_onnxruntime(float_path, path, train, PEERS[method])
        else:
            options = {"weights": weights, "device": device, "progress": False, **case.input_options(), **OURS[method]}
            path = bw.convert(case.model, data / "photos" / "train", folder, target="int8", **options).export.path
        run = session(path)
        logits = torch.cat([run(batch) for batch in val])
        calls = {"float": partial(in_float, val[0][:1]), "int8": partial(run, val[0][:1])}
        seconds = interleaved_seconds(calls, torch.device("cpu"), rounds=7, calls=10)
        print_row(
            name,
            method,
            f"{(logits.argmax(1) == labels).float().mean():.1%}",
            f"{divergence(logits, exact):.4f}",
            f"{(logits.argmax(1) == exact.argmax(1)).float().mean():.1%}",
            f"{path.stat().st_size / float_path.stat().st_size:.2f}",
            f"{seconds['float'] / seconds['int8']:.1f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--methods", nargs="+", choices=[*PEERS, *OURS], default=[*PEERS, *OURS])
    parser.add_argument("--device", type=torch.device, default=default_device(), help="for fine-tuning")
    args = parser.parse_args()
    print(f"{describe(torch.device('cpu'))}, onnxruntime {onnxruntime.__version__}\n")
    print_row("Model", "Method", "Top-1", "KL from float", "Same top class", "Size", "Speed-up at batch 1", header=True)
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, args.methods, args.data, args.device, Path(folder))


if __name__ == "__main__":
    main()
