"""`bitwright convert`: a float model and a folder of images in, the mapper's files out."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import torch
import typer

from ..errors import ArgumentError
from ..images import Framing, evenly, find_images
from ..nnie import Preprocess, Simulator
from ..nnie.export import export_nnie
from ..nnie.handoff import CALIBRATION_SIZES
from ..nnie.target import NNIE
from ..qat.calibration import calibrate
from ..reporting.figures import report
from ..workflow import prepare
from .console import Device, choose_device, progress
from .models import Source, load_model
from .simulate import print_similarity

_BATCH = 8
_OWN = "the model's own"


def convert(
    model: Annotated[
        str, typer.Argument(help="timm:NAME, torchvision:NAME, module:factory, FILE.py:factory or FILE.onnx.")
    ],
    images: Annotated[Path, typer.Option(help="A folder of images like those that the chip will see.")],
    out: Annotated[Path, typer.Option(help="The folder for the mapper's files.")],
    weights: Annotated[Path | None, typer.Option(help="A safetensors file or a torch checkpoint.")] = None,
    classes: Annotated[int | None, typer.Option(min=1, help="How many classes --weights has.")] = None,
    name: Annotated[str, typer.Option(help="The stem of the files' names.")] = "model",
    size: Annotated[str | None, typer.Option(help="224, or height and width as 360x640.", show_default=_OWN)] = None,
    grey: Annotated[bool, typer.Option("--grey", help="The model takes one channel.")] = False,
    mean: Annotated[str | None, typer.Option(help="One number, or three with commas.", show_default=_OWN)] = None,
    std: Annotated[str | None, typer.Option(help="As --mean.", show_default=_OWN)] = None,
    scale: Annotated[float, typer.Option(help="input = (pixel * scale - mean) / std.", show_default="1/255")] = 1 / 255,
    bgr: Annotated[bool, typer.Option("--bgr", help="The model takes BGR. So do --mean and --std.")] = False,
    bits: Annotated[int, typer.Option(help="Of the activations: 8 or 16.")] = 8,
    output: Annotated[list[str] | None, typer.Option(help="End the network at this module. May be repeated.")] = None,
    device: Device = None,
) -> None:
    """Calibrate a float model for NNIE, write the mapper's files, and verify them."""
    where, target = choose_device(device), NNIE(bits)
    paths = evenly(find_images(images), CALIBRATION_SIZES[-1])
    source = load_model(model, weights, classes)
    source = replace(source, size=_size(size) if size else source.size, channels=1 if grey else source.channels)
    preprocess = Preprocess(
        source.preprocess.mean if mean is None else _numbers("--mean", mean),
        source.preprocess.std if std is None else _numbers("--std", std),
        scale=scale,
        order="BGR" if bgr else "RGB",
    )
    framing = _framing(source)
    print(f"Input: {framing.channels} x {framing.height} x {framing.width}, {preprocess}")
    pixels = torch.stack([framing.load(path) for path in progress(paths, "Loading")])
    batches = preprocess(pixels).split(_BATCH if source.batches else 1)
    example = batches[0][:1].to(where)

    network = prepare(source.model.to(where), example, target, preprocess=preprocess)
    calibrate(network, progress(batches, "Calibrating"))
    export = export_nnie(network, example, out, name=name, preprocess=preprocess, calibration=batches, outputs=output)
    print(report(network), end="\n\n")
    print(f"In float, the files match the model to a relative {export.float_error:.1e}.")
    simulator = Simulator(export.cfg)
    print_similarity(simulator, list(simulator.calibration_inputs())[:_BATCH], where)
    print(f"\nWrote {export.cfg}. Run the mapper in that folder: nnie_mapper {export.cfg.name}")


def _framing(source: Source) -> Framing:
    if source.size is None:
        raise ArgumentError("The model does not state its input size. Give it with --size.")
    return Framing(source.channels, *source.size, crop=source.crop)


def _size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d{1,4})(?:\s*[xX,]\s*(\d{1,4}))?", text.strip())
    if not match or not all(int(side) for side in match.groups(match[1])):
        raise ArgumentError(f"--size is {text!r}. Give one number, or height and width as 360x640.")
    return int(match[1]), int(match[2] or match[1])


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(each) for each in text.strip("()[] ").replace(",", " ").split()]
    except ValueError as error:
        raise ArgumentError(f"{flag} is {text!r}. Give one number, or three with commas between.") from error
