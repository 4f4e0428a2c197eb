"""The mapper measures its own ranges. Pick the examples on which it will find the model's, and write them for it."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import ArgumentError
from ..formats import GFPQ
from ..graph.inputs import CallForm, Inputs, call_on_copy, tensors_in
from ..graph.nodes import Graph
from ..graph.trace import evaluating
from ..io.files import PathLike
from ..io.images import Framing, evenly, find_images, save_image
from ..io.ownership import typed_path
from ..io.staging import current_claim
from ..plan.plan import Quantizer, Site
from ..preprocess import Preprocess, to_pixels
from ..runtime.batches import (
    Batches,
    batched,
    byte_count,
    example_count,
    explaining_bad_batches,
    model_inputs,
    moved,
    owned,
    split_batch,
)
from ..runtime.executors import Callbacks
from ..runtime.prepared import find_runtime, runtime_of, unwrapped
from .config import IMAGE, InputConfig
from .preprocess import split_scale

Calibration = PathLike | Batches
COUNTS = range(20, 51)  # what HiSilicon advises for its mapper
MAX_CANDIDATES = 2048
_MAX_BYTES = 256 << 20  # of candidates held at once
_STEPS = GFPQ(8)  # ranges are compared in sixteenths of an octave


def pick_examples(model: nn.Module, examples: Iterable[Inputs], batch: int = 1) -> tuple[list[Inputs], dict[str, int]]:
    """Return 20 to 50 of the examples, or all if there are no more, and by how many steps each range still differs."""
    observers = runtime_of(model).observers
    amax = observers.amax()
    wanted, has_range = _STEPS.qparams(*amax.unbind(1)).cpu(), amax.any(1).cpu()
    kept: list[Inputs] = []
    gaps = torch.zeros(0, len(wanted), dtype=torch.int32)
    for chunk in _chunks(islice(examples, MAX_CANDIDATES)):
        found = torch.cat([_z_by_example(model, each) for each in batched(chunk, batch)])
        kept, gaps = kept + chunk, torch.cat([gaps, (found - wanted) * has_range])
        if len(kept) > COUNTS[-1]:
            chosen = cover(gaps)
            kept, gaps = [kept[index] for index in chosen], gaps[chosen]
    left = gaps.amax(0).tolist() if kept else []
    return kept, {name: gap for name, gap in zip(observers.names, left, strict=False) if gap}


def cover(gaps: Tensor) -> list[int]:
    """Choose rows whose maximum is near zero in each column. A row above zero does lasting harm, so those come last."""
    chosen: list[int] = []
    free, reached = torch.ones(len(gaps), dtype=torch.bool), gaps.amin(0).clamp(max=0) - 1
    for allowed in (gaps.amax(1) <= 0, free):
        while len(chosen) < COUNTS[-1] and (allowed & free).any():
            costs = gaps.maximum(reached).abs().sum(1).double().masked_fill(~(allowed & free), torch.inf)
            best = int(costs.argmin())
            if len(chosen) >= COUNTS[0] and costs[best] >= reached.abs().sum():
                break
            chosen.append(best)
            free[best], reached = False, reached.maximum(gaps[best])
    return sorted(chosen)


def _chunks(examples: Iterable[Inputs]) -> Iterator[list[Inputs]]:
    chunk, size = [], 0
    for example in examples:
        chunk.append(example)
        size += byte_count(example)
        if size > _MAX_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


@torch.no_grad()
def _z_by_example(model: nn.Module, inputs: Inputs) -> Tensor:
    """Return the z that each example gives each quantizer, as (examples, quantizers)."""
    runtime, model = runtime_of(model), unwrapped(model)
    count = example_count(inputs)
    peaks = torch.zeros(len(runtime.plan.quantizers), count, device=runtime.device)

    def observe(site: Site | None, quantizer: Quantizer, x: Tensor, rounded: Tensor) -> None:
        if x.numel():
            rows = x.abs().nan_to_num_(0.0, 0.0, 0.0)
            found = rows.amax(list(range(1, x.dim()))) if x.dim() > 1 and len(x) == count else rows.amax()
            peaks[quantizer.row].clamp_(min=found.float())

    with explaining_bad_batches(), evaluating(model), runtime.measuring(Callbacks(activation=observe)):
        call_on_copy(model, inputs, peaks.device)
    peaks = runtime.observers.with_derived(peaks)
    return _STEPS.qparams(peaks, peaks).T.cpu()


def calibration_samples(
    model: nn.Module, calibration: Calibration, graph: Graph, form: CallForm, steps: Sequence[Preprocess | None]
) -> tuple[list[Inputs], dict[str, int]]:
    """Return up to 50 calls of the model, each on one image, and the ranges that will differ from its own."""
    runtime = find_runtime(model)
    has_ranges = runtime is not None and runtime.observers.has_ranges()
    if isinstance(calibration, str | os.PathLike):
        calibration = evenly(_images_in(typed_path(calibration)), MAX_CANDIDATES if has_ranges else COUNTS[-1])
    batches = (
        [calibration] if isinstance(calibration, Tensor) else (_loaded(each, graph, steps) for each in calibration)
    )
    examples = (_checked(each, graph) for batch in model_inputs(batches, form) for each in split_batch(batch, 1))
    samples, gaps = pick_examples(model, examples) if has_ranges else (list(islice(examples, COUNTS[-1])), {})
    if not samples:
        raise ArgumentError("calibration is empty. Give 20 to 50 images, or None to list them yourself.")
    return samples, gaps


def _checked(example: Inputs, graph: Graph) -> Inputs:
    wanted, found = [value.shape[1:] for value in graph.inputs], [tuple(x.shape[1:]) for x in tensors_in(example)]
    if found != wanted:
        raise ArgumentError(f"A calibration input has shape {found}, and the example {wanted}. Make them equal.")
    return owned(moved(example, "cpu"))


def _loaded(item: Any, graph: Graph, steps: Sequence[Preprocess | None]) -> Any:
    if not isinstance(item, str | os.PathLike):
        return item
    if len(steps) != 1 or steps[0] is None:
        raise ArgumentError("Image files as calibration need a model with one input, and preprocess=. Or give tensors.")
    _, channels, height, width = graph.inputs[0].shape
    if (claim := current_claim.get()) is not None:
        claim.protect([typed_path(item)])
    return steps[0](Framing(channels, height, width).load(typed_path(item))[None])


def _images_in(folder: Path) -> list[Path]:
    claim, found = current_claim.get(), find_images(folder)
    return found if claim is None else claim.inputs_among(folder, found)


def write_input(folder: Path, stem: str, channels: int, step: Preprocess | None, samples: list[Tensor]) -> InputConfig:
    """Write one input's mean file, calibration list and images. Without samples, the list is left to the user."""
    listing = f"{stem}.calibration.txt"
    if step is None:
        lines = (" ".join(f"{number:.9g}" for number in x.flatten().tolist()) for x in samples)
        config = InputConfig(f"./{listing}")
    else:
        # The mapper would stretch other sizes in its own way. Lossless files of the right size leave it no choice.
        lines = (_write_image(folder, f"{stem}.calibration/{index:02}.png", step, x) for index, x in enumerate(samples))
        mean = [each / step.scale for each in step.mean] * (channels // len(step.mean))
        (folder / f"{stem}.mean.txt").write_text("".join(f"{each:.9g}\n" for each in mean), newline="\n")
        config = InputConfig(f"./{listing}", IMAGE, 5, f"./{stem}.mean.txt", split_scale(step)[0], step.order)
    if samples:
        with (folder / listing).open("w", newline="\n") as file:
            file.writelines(f"{line}\n" for line in lines)
    return config


def _write_image(folder: Path, name: str, step: Preprocess, x: Tensor) -> str:
    pixels = to_pixels(step, x)[0].round()
    if not -16 <= pixels.min() <= pixels.max() <= 255 + 16:  # bicubic resizing overshoots a little
        raise ArgumentError(
            f"Under {step}, a calibration tensor has pixels from {pixels.min():.0f} to {pixels.max():.0f}, "
            "not 0 to 255. Give real images, preprocessed in that same way."
        )
    (folder / name).parent.mkdir(exist_ok=True)
    save_image(pixels.clamp(0, 255).to(torch.uint8), folder / name)
    return f"./{name}"
