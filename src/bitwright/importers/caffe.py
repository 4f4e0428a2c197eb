"""Read a Caffe model, or a mapper's cfg, as a torch model, and check that by running the files."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import ArgumentError, BitwrightWarning
from ..graph.signature import Signature, signature_of
from ..io.files import read_bytes, read_text
from ..io.sources import Request, Source, model_source, refuse_classes
from ..nnie import caffe
from ..nnie.chip import Chip
from ..nnie.config import TENSOR, YUV420SP, InputConfig, locate_from_cfg, read_config
from ..nnie.layers import Layer, Network, blob_shapes, checked_run
from ..nnie.simulator import read_mean
from ..preprocess import Preprocess
from .building import build_model
from .caffe_layers import Translator
from .checking import Tensors, check_model, free_batch, has_nan, probes
from .joining import join_operations
from .prototxt import read_prototxt


@model_source(".prototxt")
def from_prototxt(request: Request) -> Source:
    if request.pretrained:
        raise ArgumentError(f"{request.name} holds no weights. Give its caffemodel with --weights.")
    return _source(request, Path(request.name), request.caffemodel)[0]


@model_source(".cfg")
def from_cfg(request: Request) -> Source:
    """The cfg's preprocessing, widths and YUV input become `convert`'s defaults."""
    config, folder = read_config(path := Path(request.name)), Path(request.name).parent
    named = locate_from_cfg(config.caffemodel, folder) if request.pretrained else request.caffemodel
    source, network = _source(request, locate_from_cfg(config.prototxt, folder), named)
    if len(config.inputs) != len(network.inputs):
        raise ArgumentError(f"{path} needs one [image_list] for each of the inputs {', '.join(network.inputs)}.")
    pairs = zip(config.inputs, network.inputs.values(), strict=True)
    steps = [_preprocess(spec, shape, folder) for spec, shape in pairs if spec.image_type != TENSOR]
    if len(set(steps)) > 1:
        raise ArgumentError(
            f"{path} preprocesses its images in several ways. Give the prototxt, and --mean and --scale."
        )
    source.preprocess = next(iter(steps), None)
    source.bits = 16 if config.compile_mode == 1 else None
    source.yuv = any(spec.image_type == YUV420SP for spec in config.inputs)
    if config.compile_mode == 2 and (signature := signature_of(source.model)) is not None:
        marked = [layer.name.replace(".", "/") for layer in network.layers if layer.name.endswith("_hp")]
        # A Scale that is now a part of its BatchNorm has no module, and rounds nothing.
        source.wide = [name for each in marked if hasattr(source.model, name := signature.joined.get(each, each))]
    source.files += [locate_from_cfg(spec.mean_file, folder) for spec in config.inputs if spec.has_mean]
    return source


def _preprocess(spec: InputConfig, shape: tuple[int, ...], folder: Path) -> Preprocess:
    scale, mean = spec.data_scale if spec.norm_type >= 3 else 1.0, torch.zeros(1, 1)
    if spec.has_mean:
        mean = read_mean(path := locate_from_cfg(spec.mean_file, folder), spec, shape).reshape(shape[1], -1).double()
        if (spread := float((mean - mean.mean(1, keepdim=True)).abs().max())) > 1e-3:
            message = f"The mean image {path} is taken as one mean a channel, from which it strays by {spread:.3g}."
            warnings.warn(message, BitwrightWarning, stacklevel=1)
    return Preprocess((mean.mean(1) * scale).tolist(), scale=scale, order="RGB" if spec.order == "RGB" else "BGR")


def _source(request: Request, prototxt: Path, caffemodel: Path | None) -> tuple[Source, Network]:
    """Without a caffemodel the weights are random, until the user's checkpoint replaces them."""
    refuse_classes(request.classes)
    network = read_prototxt(prototxt)
    images = [name for name, shape in network.inputs.items() if len(shape) == 4 and shape[1] in (1, 3)]
    if request.size is not None:
        network.inputs |= {name: (*network.inputs[name][:2], *request.size) for name in images[:1]}
    if caffemodel is None:
        _fill(network)
    else:
        caffe.load_caffemodel(network, caffemodel)
    if guessed := [layer.name for layer in network.layers if layer.type == "PassThrough"]:
        message = f"{guessed[0]!r} is a PassThrough, whose order of channels is known only from one porter's converter."
        warnings.warn(f"{message} Check the outputs on real images.", BitwrightWarning, stacklevel=1)
    program = Translator(network).program
    program.keep(request.outputs)
    join_operations(program)
    model = build_model(program, Signature(is_caffe=True))
    source = Source(model, files=[prototxt, *filter(None, [caffemodel])])
    if images:
        source.channels, height, width = network.inputs[images[0]][1:]
        source.size = height, width
    feeds = list(islice(probes(program.inputs, None), 2))
    if not feeds:
        raise ArgumentError(f"An input of {prototxt} is too large. Check its shape.")
    for feed in feeds:
        if not has_nan(own := _run(network, feed)):
            break
    by_opencv = None if caffemodel is None else _run_in_opencv(network, prototxt, caffemodel, feed)
    source.check = check_model(model, prototxt, "our Caffe simulator", feed, own)
    if by_opencv is None:
        source.check += " OpenCV 4 is missing, or cannot run this network."
    else:
        source.check = check_model(model, prototxt, "OpenCV", feed, by_opencv)
    source.any_batch = free_batch(model, feed)
    return source, network


def _fill(network: Network) -> None:
    tensors = {name: torch.empty(shape, device="meta") for name, shape in network.inputs.items()}
    generator = torch.Generator().manual_seed(0)
    for layer in network.layers:
        inputs = [tensors.get(name, torch.empty(0)) for name in layer.bottoms]
        shapes = islice(cycle(blob_shapes(layer, inputs)), caffe.blobs_needed(layer))  # a bias is shaped as its scale
        layer.blobs = [(torch.rand(shape, generator=generator) + 0.5) / math.prod(shape[1:]) for shape in shapes]
        tensors.update(zip(layer.tops, checked_run(layer, inputs), strict=True))


@torch.no_grad()
def _run(network: Network, feed: Tensors) -> Tensors:
    """Return each blob as it is in the end."""
    steps = Chip(network).trace([torch.from_numpy(x) for x in feed.values()])
    blobs = {top: y.float().numpy() for layer, _, made in steps for top, y in zip(layer.tops, made, strict=True)}
    return {name: x for name, x in blobs.items() if name not in feed}


def _run_in_opencv(network: Network, prototxt: Path, caffemodel: Path, feed: Tensors) -> Tensors | None:
    """Return the same from OpenCV, or None if that is missing, lacks a layer or is known to compute one otherwise."""
    try:
        import cv2
    except ImportError:
        return None
    shapes = [torch.empty(shape, device="meta") for shape in network.inputs.values()]
    steps = list(Chip(network).trace(shapes))
    if not hasattr(cv2.dnn, "readNetFromCaffe") or any(_misleads_opencv(layer, given[0]) for layer, given, _ in steps):
        return None
    layers = {layer.name for layer in network.layers}
    last = {top: (layer, y) for layer, _, made in steps for top, y in zip(layer.tops, made, strict=True)}
    wanted = {
        top: each for top, each in last.items() if len(each[0].tops) == 1 and each[0].name in layers and top not in feed
    }
    files = read_text(prototxt, caffe.MAX_TEXT).encode(), read_bytes(caffemodel, caffe.MAX_WEIGHTS)
    try:
        with _quiet(cv2):
            net = cv2.dnn.readNetFromCaffe(*(np.frombuffer(each, np.uint8) for each in files))
            net.enableFusion(False)
            net.enableWinograd(False)
            for name, x in feed.items():
                net.setInput(x, name)
            results = net.forward([layer.name for layer, _ in wanted.values()])
    except cv2.error:
        return None
    pairs = zip(wanted.items(), results, strict=True)
    return {top: x.reshape(y.shape) if x.size == y.numel() else x for (top, (_, y)), x in pairs}


def _misleads_opencv(layer: Layer, x: torch.Tensor) -> bool:
    """Return whether OpenCV passes over one of a layer's fields, has another default, or reads past a thin map."""
    p = layer.params
    if layer.type == "LRN":
        return bool(p["k"] != 1 or p["alpha"] == 1)
    is_thin = p.get("group", 1) > 1 and p.get("kernel") == (3, 3) and 1 in x.shape[2:]
    is_passed_over = p.get("round_mode") == "FLOOR" or p.get("transpose") or any(p.get("shared_as", ()))
    return bool(is_thin or is_passed_over or layer.name.endswith("_hp") or layer.type in ("Swish", "MVN", "Reduction"))


@contextmanager
def _quiet(cv2: Any) -> Iterator[None]:
    """OpenCV logs each error that it raises."""
    level = cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    try:
        yield
    finally:
        cv2.utils.logging.setLogLevel(level)
