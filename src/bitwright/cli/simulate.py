"""`bitwright simulate`: runs a mapper cfg without the mapper."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import torch
import typer
from safetensors.torch import save_file
from torch import Tensor

from ..errors import ArgumentError
from ..files import staged
from ..images import find_images
from ..nnie import Simulator
from ..nnie.compare import cosine
from ..progress import track
from ..tables import table
from .devices import Device, choose_device


def simulate(
    cfg: Annotated[Path, typer.Argument(help="The mapper's configuration file.")],
    images: Annotated[Path | None, typer.Option(help="An image or a folder.", show_default="the cfg's list")] = None,
    out: Annotated[Path | None, typer.Option(help="Save the outputs here, as safetensors.")] = None,
    in_float: Annotated[bool, typer.Option("--float", help="Run in float, not under the chip's arithmetic.")] = False,
    device: Device = None,
) -> None:
    """Run a Caffe model under the mapper's arithmetic, and tell how far it is from float."""
    where, simulator = choose_device(device), Simulator(cfg)
    paths = [] if images is None else [images] if images.is_file() else find_images(images)
    if paths and len(simulator.input_shapes) > 1:
        raise ArgumentError("--images fills one input, and this network has several. List them in the cfg instead.")
    if out is not None and out.is_dir():
        raise ArgumentError(f"--out {out} is a folder. Give a file name, such as outputs.safetensors.")
    samples: Sequence[Sequence[Tensor] | Path] = paths or list(simulator.calibration_inputs())
    outputs = print_similarity(simulator, samples, where, in_float, keep=out is not None)
    if out is not None:
        with staged(out.parent) as stage:
            save_file(outputs, stage / out.name, {"images": "\n".join(map(str, paths))})
        print(f"\nWrote {out}, with one row an input.")


def print_similarity(
    simulator: Simulator,
    samples: Sequence[Sequence[Tensor] | Path],
    device: torch.device,
    in_float: bool = False,
    keep: bool = False,
) -> dict[str, Tensor]:
    """Prints a row for each output. Returns the outputs themselves if asked to `keep` them."""
    figures: dict[str, list[tuple[float, ...]]] = {}
    kept: dict[str, list[Tensor]] = {}
    for sample in track(samples, "Simulating"):
        inputs = [x.to(device) for x in ([simulator.load(sample)] if isinstance(sample, Path) else sample)]
        exact = simulator.run(*inputs, quantized=False)
        results = exact if in_float else simulator.run(*inputs)
        for name, y in results.items():
            error = float((y - exact[name]).abs().max())
            figures.setdefault(name, []).append((float(y.min()), float(y.max()), cosine(y, exact[name]), error))
            if keep:
                kept.setdefault(name, []).append(y.cpu())
    header = ["Output", "Shape", "Values", "Mean cosine to float", "Lowest", "Largest error"][: 3 if in_float else None]
    rows = []
    for name, each in figures.items():
        lows, highs, cosines, errors = zip(*each, strict=True)
        row = [name, " x ".join(map(str, results[name].shape[1:])), f"{min(lows):.4g} to {max(highs):.4g}"]
        rows.append(
            [*row, f"{sum(cosines) / len(cosines):.5f}", f"{min(cosines):.5f}", f"{max(errors):.4g}"][: len(header)]
        )
    title = f"{'In float' if in_float else 'Under the mapper arithmetic'}, on {len(samples)} inputs"
    print(table(title, header, rows, numeric=header[2:]))
    return {name: torch.cat(each) for name, each in kept.items()}
