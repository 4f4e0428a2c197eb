"""Convert pretrained models for an engine, and take the files through it. Run: make openvino|rknn|qnn DATA=folder

DATA is as for `benchmarks.accuracy`. It exits with 1 if a file fails.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch

import bitwright as bw

from . import in_engine
from .accuracy import CASES
from .photos import evenly_spaced, find_photos, load_photos
from .timing import print_row

MODELS = ["resnet18", "efficientnet-lite0", "yolox-nano"]
_IMAGES = 16
_WITHOUT_VNNI = {"ONEDNN_MAX_CPU_ISA": "AVX2"}


@torch.no_grad()
def convert(name, engine, data, folder):
    """Write the file, and the results of the simulation and of the float model on a few images of val/."""
    case = CASES[name]
    model = str(data / case.model) if case.model.endswith(".onnx") else case.model
    options = {"weights": case.weights and data / "weights" / case.weights, "size": case.size, **case.input_options()}
    done = bw.convert(
        model, data / case.images / "train", folder, engine=engine, steps=0, device="cpu", progress=False, **options
    )
    paths = evenly_spaced(find_photos(data / case.images / "val"), _IMAGES)
    x = case.preprocess(load_photos(paths, case.size)).contiguous()
    exact = bw.load(model, weights=options["weights"])(x)
    np.savez(folder / "io.npz", input=x, simulated=done.model(x), float=exact)
    return done.export.path, folder / "io.npz"


def passes(found):
    is_whole = not found.get("float_layers") and not found.get("other_ops") and found.get("htp_graphs", 1) == 1
    return is_whole and found.get("engine_to_simulation", 0) < found.get("float_to_simulation", 1)


def check(name, engine, python, *files):
    """Print a row for each run in the engine, and return how many failed."""
    command, failures = [python, in_engine.__file__, engine, *files], 0
    for variables in [{}, _WITHOUT_VNNI] if engine == "openvino" else [{}]:
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables, check=False)
        found = done.stderr[-2000:] if done.returncode else json.loads(done.stdout.splitlines()[-1])
        failures += not (is_fine := not done.returncode and passes(found))
        print_row(name + ", without VNNI" * bool(variables), "yes" if is_fine else "no", found)
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["openvino", "rknn", "qnn"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--python", default=sys.executable, help="of the environment that has the engine")
    parser.add_argument("--models", nargs="+", choices=list(CASES), default=MODELS)
    args = parser.parse_args()
    print_row("Model", "Passes", "Findings", header=True)
    failures = 0
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            failures += check(name, args.engine, args.python, *convert(name, args.engine, args.data, Path(folder)))
    sys.exit(int(failures > 0))


if __name__ == "__main__":
    main()
