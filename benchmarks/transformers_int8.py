"""Int8 transformers beside onnxruntime's dynamic quantizer. Run: python -m benchmarks.transformers_int8 DATA

DATA holds photos/, with train/ and val/. The texts are Python's help, and film reviews that are made from templates.
"""

import argparse
import itertools
import logging
import random
import re
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
import transformers
from onnxruntime.quantization import quantize_dynamic

import bitwright as bw

from . import engines
from .accuracy import CASES, divergence
from .photos import evenly_spaced, find_photos, load_photos
from .timing import describe, interleaved_seconds, print_row

MODELS = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
    ),
    "dinov2": ("facebook/dinov2-small", transformers.AutoModel),
    "distilgpt2": ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
}
_BATCH, _TEXTS, _PHOTOS = 8, 256, 64


def texts():
    prose = re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))
    parts = ["film", "plot", "acting", "script", "ending", "music"]
    words = ["great", "awful", "dull", "charming", "clever", "slow", "moving", "silly", "flawed", "funny"]
    forms = [
        "The {0} is {1}, but the rest is {2}.",
        "A {1}, {2} {0}.",
        "I did not find the {0} {1}, only {2} at times.",
    ]
    reviews = [form.format(*each) for form in forms for each in itertools.product(parts, words, words)]
    rng = random.Random(0)
    found = rng.sample(sorted({each for each in prose if 20 < len(each) < 200}), _TEXTS) + rng.sample(reviews, _TEXTS)
    return rng.sample(found, len(found))


def batches_for(name, data):
    """Return padded batches to calibrate on, and others to score on."""
    if name == "dinov2":
        paths = (evenly_spaced(find_photos(data / "photos" / part), _PHOTOS) for part in ("train", "val"))
        pixels = (CASES["resnet18"].preprocess(load_photos(each, 224, 0.875)).contiguous() for each in paths)
        return [[{"pixel_values": x} for x in each.split(_BATCH)] for each in pixels]
    tokenizer, given = transformers.AutoTokenizer.from_pretrained(MODELS[name][0]), texts()
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    encode = partial(tokenizer, padding=True, return_tensors="pt", return_token_type_ids=False)
    found = [dict(encode(given[start : start + _BATCH])) for start in range(0, len(given), _BATCH)]
    return found[::2], found[1::2]


def session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or an idle one slows the other
    running = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda batch: torch.from_numpy(running.run(None, {key: x.numpy() for key, x in batch.items()})[0])


def figures(name, got, exact, batches):
    """Return the figure over tokens, and that over whole inputs."""
    if name == "distilbert":
        return "", f"KL {divergence(torch.cat(got), torch.cat(exact)):.4f}"
    masks = [each.get("attention_mask", torch.ones(y.shape[:2])).bool() for each, y in zip(batches, exact, strict=True)]
    a, b = (
        [row[kept] for y, mask in zip(ys, masks, strict=True) for row, kept in zip(y, mask, strict=True)]
        for ys in (got, exact)
    )
    if name == "distilgpt2":
        return f"KL {divergence(torch.cat(a), torch.cat(b)):.4f}", ""
    pooled = (torch.stack([row[0] if name == "dinov2" else row.mean(0) for row in rows]) for rows in (a, b))
    return (f"{F.cosine_similarity(*pair).mean():.4f}" for pair in ((torch.cat(a), torch.cat(b)), pooled))


def write_peer(model, example, folder):
    axes = {key: {0: "batch"} | ({} if x.is_floating_point() else {1: "length"}) for key, x in example.items()}
    options = {"input_names": list(example), "dynamic_shapes": axes, "external_data": False, "verbose": False}
    program = torch.onnx.export(model, (), kwargs=example, opset_version=18, **options)
    proto = program.model_proto
    proto.graph.ClearField("value_info")  # which the quantizer's own shape inference contradicts
    (folder / "float.onnx").write_bytes(proto.SerializeToString())
    quantize_dynamic(folder / "float.onnx", folder / "dynamic.onnx")


@torch.no_grad()
def measure(name, attention, data, folder):
    model = MODELS[name][1].from_pretrained(MODELS[name][0], attn_implementation=attention)
    model.config.use_cache = False
    train, val = batches_for(name, data)
    write_peer(model, train[0], folder)
    bw.prepare(model, train[0], bw.Int8())
    bw.calibrate(model, train)
    bw.export_onnx(model, train[0], folder / "bitwright.onnx")
    runs = {method: session(folder / f"{method}.onnx") for method in ("float", "dynamic", "bitwright")}
    outputs = {method: list(map(run, val)) for method, run in runs.items()}
    seconds = interleaved_seconds({key: partial(run, val[0]) for key, run in runs.items()}, torch.device("cpu"), 21, 2)
    for method in ("dynamic", "bitwright"):
        size = (folder / f"{method}.onnx").stat().st_size / 1e6
        found = figures(name, outputs[method], outputs["float"], val)
        print_row(name, attention, method, *found, f"{size:.1f}", f"{seconds['float'] / seconds[method]:.2f}")
    if name == "dinov2":
        bw.calibrate(bw.prepare(model, train[0], bw.Int8(engine="openvino")), train)
        path, x = bw.export_onnx(model, train[0], folder / "openvino.onnx").path, val[0]["pixel_values"]
        np.savez(folder / "io.npz", input=x, simulated=model(x)[0], float=outputs["float"][0])
        engines.check("dinov2 in OpenVINO", "openvino", sys.executable, path, folder / "io.npz")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--attention", nargs="+", choices=["sdpa", "eager"], default=["sdpa", "eager"])
    args = parser.parse_args()
    logging.disable(logging.WARNING)  # the peer's advice on every layer
    transformers.logging.disable_progress_bar()
    print(f"{describe(torch.device('cpu'))}, onnxruntime {onnxruntime.__version__}\n")
    print_row("Model", "Attention", "Method", "Tokens", "Whole inputs", "MB", "Speed-up", header=True)
    for name, attention in itertools.product(args.models, args.attention):
        with tempfile.TemporaryDirectory() as folder:
            measure(name, attention, args.data, Path(folder))


if __name__ == "__main__":
    main()
