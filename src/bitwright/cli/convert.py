"""`bitwright convert`: a float model and a folder of images in, the files for a chip out."""

import copy
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch import Tensor, nn

from .. import ranks
from ..capture.record import record, tensors_in
from ..errors import ArgumentError, BitwrightWarning
from ..files import check_writable, staged
from ..images import find_images
from ..int8.target import Int8
from ..nnie.target import NNIE
from ..progress import remark
from ..qat.batches import example_count
from ..qat.planner import mark_ends
from ..qat.ranges import RANGES
from ..qat.simulation import required_simulation
from ..reporting import Report
from ..reporting.measure import DETAILED_EXAMPLES, measured_report
from ..reporting.outputs import gives_classes
from ..reporting.terminal import as_text
from ..tuning.finetune import finetune
from ..workflow import freeze, prepare
from .deliveries import MapperFiles, OnnxFile
from .devices import Device, joined_job
from .folders import ImageBatches
from .input_flags import framing_of, preprocess_of, size_of
from .labels import read_labels
from .models import load_model
from .promotion import promotions

_OWN = "the model's own"
_FEW_EXAMPLES, _POOR_SQNR = 20, 6.0  # at 6 dB, the error is half the size of the outputs


def convert(
    model: Annotated[
        str, typer.Argument(help="timm:NAME, torchvision:NAME, module:factory, FILE.py:factory or FILE.onnx.")
    ],
    images: Annotated[Path, typer.Option(help="A folder of images like those that the chip will see.")],
    out: Annotated[Path, typer.Option(help="The folder to write in.")],
    weights: Annotated[Path | None, typer.Option(help="A safetensors file or a torch checkpoint.")] = None,
    classes: Annotated[int | None, typer.Option(min=1, help="How many classes --weights has.")] = None,
    name: Annotated[str, typer.Option(help="The stem of the files' names.")] = "model",
    size: Annotated[str | None, typer.Option(help="224, or height and width as 360x640.", show_default=_OWN)] = None,
    grey: Annotated[bool, typer.Option("--grey", help="The model takes one channel.")] = False,
    mean: Annotated[str | None, typer.Option(help="One number, or three with commas.", show_default=_OWN)] = None,
    std: Annotated[str | None, typer.Option(help="As --mean.", show_default=_OWN)] = None,
    scale: Annotated[float, typer.Option(help="input = (pixel * scale - mean) / std.", show_default="1/255")] = 1 / 255,
    bgr: Annotated[bool, typer.Option("--bgr", help="The model takes BGR. So do --mean and --std.")] = False,
    bits: Annotated[int, typer.Option(help="Of NNIE's activations: 8 or 16.")] = 8,
    output: Annotated[list[str] | None, typer.Option(help="End the network at this module. May be repeated.")] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=0, help="Of fine-tuning; 0 only calibrates.", show_default="400, or fewer on a CPU"),
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="The most images at a time.")] = 32,
    augment: Annotated[bool, typer.Option(help="Mirror and shift the images in fine-tuning.")] = True,
    high_precision: Annotated[int, typer.Option(min=0, help="Give 16 bits to this many layers that gain most.")] = 0,
    labels: Annotated[Path | None, typer.Option(help="A CSV file or class folders, to report accuracy.")] = None,
    device: Device = None,
    target: Annotated[str, typer.Option(help="nnie for the mapper's files, or int8 for ONNX.")] = "nnie",
    per: Annotated[
        str | None, typer.Option(help="For int8, a weight scale per tensor, group or channel.", show_default="channel")
    ] = None,
    reduce_range: Annotated[bool, typer.Option("--reduce-range", help="For int8 on x86 CPUs without VNNI.")] = False,
) -> None:
    """Fine-tune a float model without labels, write it for NNIE's mapper or as int8 ONNX, verify that, and report."""
    chosen, paths = _target(target, bits, high_precision, output, per, reduce_range), _own_images(images, out, name)
    answers = None if labels is None else read_labels(labels, images)
    if isinstance(chosen, Int8):
        _spare(Path(model), out / f"{name}.onnx")
    sides = size_of(size) if size else None
    source = load_model(model, weights, classes, sides)
    framing, preprocess = framing_of(source, sides, grey), preprocess_of(source, mean, std, scale, bgr)
    delivery = (
        MapperFiles(chosen, name, preprocess, output)
        if isinstance(chosen, NNIE)
        else OnnxFile(chosen, name, source.batches)
    )
    with joined_job(device) as where:
        leads = ranks.rank() == 0
        if leads:
            print(f"Input: {framing.channels} x {framing.height} x {framing.width}, {preprocess}")
        photos = ImageBatches(framing, preprocess, batch if source.batches else 1)
        batches = photos.shuffled(paths[ranks.rank() :: ranks.world_size()] or paths)
        example = photos.load(paths[:1]).to(where)
        network = _in_fastest_layout(source.model.to(where), example.repeat(min(photos.size, 2), 1, 1, 1))
        _rehearse(delivery, network, example, out)
        scored = None if answers is None else photos.labelled(answers.numbered(_outputs(network, example)))

        overrides = {}
        if high_precision:
            trial = _prepared(copy.deepcopy(network), example, output, preprocess=preprocess)
            overrides = ranks.from_first(promotions(trial, example, batches, high_precision))
            promoted = [path or "(model)" for path, each in overrides.items() if each != chosen]
            if leads:
                print(f"16 bits for: {', '.join(promoted) or 'nothing'}")
        _prepared(network, example, output, overrides=overrides, **delivery.options())
        if source.ranges and chosen.keeps_ranges:
            _keep_ranges(network, source.ranges)
        checkpoint = out / f"{name}.resume"
        with _resumable(checkpoint):
            tuned = finetune(network, batches, steps=steps, augment=augment, checkpoint=checkpoint)
    if not leads:
        return
    held_out = sum(map(example_count, tuned.held_out))
    remark("Measuring and exporting.")
    with _resumable(checkpoint), staged(out) as stage:
        delivery.write(network, example, stage, tuned.calibration)
        report = measured_report(network, scored or tuned.held_out, min(max(held_out // 4, 2), DETAILED_EXAMPLES))
        report.save(stage / f"{name}.report.html")
        report.save(stage / f"{name}.report.json")
    if steps != 0:
        checkpoint.unlink(missing_ok=True)
    print(as_text(report, by_layer=False), end="\n\n")
    _comment_on(report)
    if steps != 0:
        print(f"{tuned.steps} steps took the held-out error from {tuned.calibrated_error:.2g} to {tuned.error:.2g}.")
    delivery.print_checks(out, where)
    print(f"Each layer's figures are in {out / f'{name}.report.html'}.")


def _target(name: str, bits: int, high_precision: int, outputs: Any, per: Any, reduce_range: bool) -> NNIE | Int8:
    flags = {
        "nnie": {"--bits": bits != 8, "--high-precision": high_precision, "--output": outputs},
        "int8": {"--per": per, "--reduce-range": reduce_range},
    }
    if name.lower() not in flags:
        raise ArgumentError(f"--target is {name!r}. Give nnie or int8.")
    for other, own in flags.items():
        if other != name.lower() and (given := [flag for flag, value in own.items() if value]):
            raise ArgumentError(f"{given[0]} is only for --target {other}. Leave it out.")
    if high_precision and bits == 16:
        raise ArgumentError("With --bits 16 every layer has high precision. Leave out --high-precision.")
    return NNIE(bits) if name.lower() == "nnie" else Int8(per or "channel", reduce_range)


def _own_images(images: Path, out: Path, name: str) -> list[Path]:
    """Without those that an earlier run wrote."""
    written = out.resolve() / f"{name}.calibration"
    paths, root = find_images(images), images.resolve()
    paths = [path for path in paths if not (root / path.relative_to(images)).is_relative_to(written)]
    if not paths:
        raise ArgumentError(f"The images are in {written}, which this command replaces. Choose another --out.")
    return paths


def _comment_on(report: Report) -> None:
    if report.examples < _FEW_EXAMPLES:
        print(
            f"Figures from {report.examples} images are rough. With hundreds in --images, more are held out for them."
        )
    if (sqnr := report.stages[-1].sqnr) is not None and sqnr < _POOR_SQNR:
        message = (
            f"Rounding changes the outputs greatly: their SQNR is {sqnr:.1f} dB. Check --mean, --std, --scale and the "
            "images. If they are right, the report names the layers that lose most."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=1)


def _spare(source: Path, written: Path) -> None:
    if source.suffix.lower() == ".onnx" and source.exists() and written.exists() and written.samefile(source):
        raise ArgumentError(f"The result would replace {source} itself. Choose another --out or --name.")


def _keep_ranges(network: nn.Module, ranges: dict[str, Tensor]) -> None:
    """The weights have learned to suit them."""
    own = [key for key in network.state_dict() if RANGES in key.split(".")]
    if set(own) == {key for key in ranges if not key.endswith("stretch")}:
        network.load_state_dict(ranges, strict=False)
        if required_simulation(network).ranges.known():
            freeze(network)
            remark("Keeping the ranges of --weights.")
    else:
        message = (
            "The ranges in --weights are for another target or other overrides, so new ones are measured. "
            "To keep them, prepare the model as in training, load it, and call bitwright.export_onnx."
        )
        warnings.warn(message, BitwrightWarning, stacklevel=1)


def _rehearse(delivery: MapperFiles | OnnxFile, network: nn.Module, example: Tensor, out: Path) -> None:
    """Whatever would stop the export must do so before the long work."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=BitwrightWarning):
        try:
            delivery.rehearse(network, example, Path(folder))
        except ArgumentError as error:
            if error.__cause__ is None:
                raise
            raise ArgumentError(
                f"{str(error).splitlines()[0]}\nCheck --size. Give --grey for one channel, and only then."
            ) from error
    if ranks.rank() == 0:
        check_writable(out)


@torch.no_grad()
def _outputs(network: nn.Module, example: Tensor) -> int:
    outputs = tensors_in(network(example))
    if not gives_classes(outputs, 1):
        shapes = [list(y.shape) for y in outputs]
        raise ArgumentError(f"--labels needs a classifier, and this model's outputs are {shapes}. Leave it out.")
    return outputs[0].shape[1]


@torch.no_grad()
def _in_fastest_layout(network: Any, batch: Tensor) -> nn.Module:
    try:
        network.to(memory_format=torch.channels_last)(batch)
    except (RuntimeError, TypeError, ValueError, AssertionError, IndexError):  # as with x.view(len(x), -1)
        network.to(memory_format=torch.contiguous_format)
    return network


def _prepared(network: nn.Module, example: Tensor, outputs: list[str] | None, **options: Any) -> nn.Module:
    """Its error is measured where the exported network will end."""
    prepare(network, example, **options)
    if outputs:
        graph = record(network, example)
        graph.end_at(outputs)
        mark_ends(required_simulation(network).plan, graph)
    return network


@contextmanager
def _resumable(checkpoint: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if ranks.rank() == 0 and checkpoint.exists():
            remark(f"Stopped. The same command goes on from {checkpoint}.")
        raise
