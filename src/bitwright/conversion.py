"""`convert`: a float model and a folder of images in, verified files for a chip and a report out."""

import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, is_dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from . import distributed
from .console import for_stdout, remark, showing_progress
from .conversion_inputs import Given, chosen_inputs, image_port
from .conversion_options import Numbers, Size, chosen_framing, chosen_settings, parse_size
from .conversion_tuning import Tuner, TuningOptions
from .errors import ArgumentError, BitwrightWarning
from .graph.inputs import tensors_in
from .graph.signature import signature_of
from .importers.modules import ImportedModel
from .io.files import PathLike
from .io.images import Framing, ImageBatches, find_images
from .io.memory import explaining_no_memory, require_memory
from .io.ownership import Claim, append_record, files_in, is_ours, recorded_files, typed_path
from .io.signals import stops_as_ctrl_c
from .io.sources import Source, open_source
from .io.staging import claimed, rehearsed, staged
from .nnie.cost import Cost
from .plan.settings import Settings
from .plan.target import Target
from .preprocess import Preprocess
from .reporting import Report
from .reporting.measure import DETAILED_EXAMPLES, measured_report
from .reporting.report import as_text, evaluation_text, is_report
from .runtime.batches import example_count, moved, varied
from .runtime.calibration import calibrate
from .runtime.install import install
from .runtime.observers import saved_settings
from .runtime.prepared import runtime_of
from .tasks.evaluator import FloatModel
from .tasks.scoring import Scoring, Wishes, evaluate_export, float_copy
from .tasks.user_code import Decode, Evaluate
from .tasks.verdict import Effort, judge
from .torch_internals import tree_map_only
from .tuning.cudnn import without_cudnn
from .tuning.layout import choose_layout
from .tuning.resume import resume_claim, saved_recipe

_OTHER, _SMALLER = "another --out or --name", "Give a smaller --batch or --size."


@dataclass(frozen=True)
class Conversion:
    """What `convert` made. `print` it for what the command prints. Under `torchrun`, only rank 0 has the last two."""

    model: nn.Module = field(repr=False)  # prepared and fine-tuned, in eval mode
    report: Report | None = field(repr=False)
    export: Any  # an `nnie.Export` or an `int8.Export`
    _summary: str = field(repr=False)

    def __str__(self) -> str:
        return for_stdout(self._summary)


def convert(
    model: nn.Module | PathLike,
    images: PathLike,
    out: PathLike,
    *,
    weights: PathLike | None = None,
    classes: int | None = None,
    name: str = "model",
    size: Size | None = None,
    grey: bool = False,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    scale: float | str | None = None,
    bgr: bool = False,
    target: Target | str | None = None,
    bits: int | None = None,
    per: str | None = None,
    reduce_range: bool = False,
    engine: str | None = None,
    symmetric: bool = False,
    weight_bits: int | None = None,
    activation_bits: int | None = None,
    fixed_batch: bool = False,
    high_precision: int = 0,
    max_loss: float | None = None,
    equalize: bool = True,
    stand_ins: bool = False,
    output: Sequence[str] | str | None = None,
    yuv: bool | None = None,
    keep_names: bool = False,
    letterbox: bool | None = None,
    input: Given = None,
    steps: int | None = None,
    batch: int = 32,
    augment: bool = True,
    labels: PathLike | None = None,
    task: str | None = None,
    decode: str | Decode | None = None,
    evaluate: Evaluate | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Conversion:
    """Quantize a model after training, without labels, write it for a chip, verify the files, and report.

    The keywords are the flags of `bitwright convert`. If `weights` or the model itself was prepared, its target,
    overrides and preprocessing need not be repeated, and must not be contradicted.

    Args:
        model: A module, which is copied and not changed, or a source as for `load`.
        images: A folder of images like those that the chip will see.
        out: The folder to write in. On an error it stays as it was, but for `<name>.resume`. An earlier
            export of this name is replaced. Any other file that is in the way is an error.
        weights: As for `load`, as is `classes`.
        size: A side, or height and width. By default the source's.
        grey: Whether the model takes one channel.
        mean: With `std` and `scale`, input = (pixel * scale - mean) / std. By default the source's, or pixels / 255.
            Text may have fractions, as in "1/255".
        bgr: Whether the model takes BGR. `mean` and `std` are then in that order too.
        target: "nnie", which is the default, "int8", or a target object. `bits`, `per`, `reduce_range`, `symmetric`,
            `weight_bits` and `activation_bits` set its fields. Unless a checkpoint or a target object says otherwise,
            `per` is "channel". With 4-bit weights, the first, last and depthwise layers keep 8.
        engine: As for `Int8`, which it makes the default target.
        fixed_batch: For int8, makes the file take one image at a time.
        high_precision: How many of the most sensitive modules get 16 bits, or stay float if the engine has no 16 bits.
        max_loss: How much of the task's figure may be lost. The fewest modules that meet it get that precision.
        equalize: Whether to even out the channels of a float model's activations, which keeps its function.
        stand_ins: Trains a ReLU in for dearer activations that are near enough to one.
        output: Modules, or tensors of the model's file, at which the exported network ends.
        yuv: For NNIE, makes the chip take YUV420SP. By default only if a source cfg says so.
        keep_names: Gives the export the names of the model's file. A Caffe model always keeps them.
        letterbox: Fits each image whole on grey, in place of stretching or cropping. The default for Ultralytics.
        input: By name, what the model's other inputs get: a folder of images, an array or its file, or numbers.
        steps: As for `finetune`, as is `augment`. 0 only calibrates.
        batch: The most images at a time.
        labels: To score against: a table or class folders; a folder of YOLO labels, a dataset's .yaml or a COCO
            .json; or a folder of masks. Without them the loss is estimated from the float model.
        task: "classification", "detection", "segmentation", "embedding", "image" or "other". By default it is guessed.
        decode: A detector's layout: "yolov5", "yolov8" or "yolox". Or a function, or "FILE.py:function", from the
            outputs for one image to its corners in the input's pixels, scores and classes, after NMS.
        evaluate: Takes the place of those three. It gets a function from a preprocessed batch to the model's outputs,
            once for the float model and once for the files, and returns a number where higher is better.
        device: By default the GPU, if there is one.
        progress: Whether to show bars and remarks.
    """
    _check_arguments(images, out, name, steps, batch, high_precision)
    _check_types(labels=labels, output=output, grey=grey, bgr=bgr, augment=augment, keep_names=keep_names)
    _check_types(yuv=yuv or False, letterbox=letterbox or False, equalize=equalize, stand_ins=stand_ins)
    _check_types(symmetric=symmetric, fixed_batch=fixed_batch)
    effort = TuningOptions(steps, augment, equalize, stand_ins, high_precision, max_loss)
    folder, images, model, weights = typed_path(out), typed_path(images), _expanded(model), _expanded(weights)
    with (
        stops_as_ctrl_c(),
        torch.inference_mode(False),
        explaining_no_memory(_SMALLER),
        showing_progress(progress),
        distributed.exact_device(device) as chosen_device,
        ExitStack() as later,
    ):
        paths, sides = find_images(images), None if size is None else parse_size(size)
        wishes = Wishes.checked(task, decode, evaluate, None if labels is None else typed_path(labels))
        outputs = (output,) if isinstance(output, str) else tuple(output or ())
        source = open_source(model, weights, classes, sides, outputs)
        later.enter_context(without_cudnn(source.model))
        if (signature := signature_of(source.model)) is not None:
            image_port(signature.inputs)  # or it would be asked for a size
        saved = saved_settings(source.observers)
        options = {"bits": bits, "per": per, "reduce_range": reduce_range or None, "symmetric": symmetric or None}
        options |= {"engine": engine, "weight_bits": weight_bits, "activation_bits": activation_bits}
        inputs = {"mean": mean, "std": std, "scale": scale, "order": "BGR" if bgr else None}
        resume = folder / f"{name}.resume"
        resumes = steps != 0 and bool(resume_claim(resume).find_ours())
        recipe = saved_recipe(resume) if resumes else None
        # Trained weights suit the rounding that they had. So do those in an older version's resume file.
        is_trained = bool(source.observers) or (resumes and recipe is None)
        effort = replace(effort, equalize=equalize and not is_trained)
        settings = chosen_settings(source, saved, target, options, inputs, outputs, high_precision, is_trained)
        if settings.outputs and not settings.target.cuts_network and isinstance(source.model, ImportedModel):
            source.model.end_at(settings.outputs)
            settings = replace(settings, outputs=())
        framing, preprocess = chosen_framing(source, saved, sides, grey, letterbox), settings.preprocess
        assert isinstance(preprocess, Preprocess)
        settings.target.check_image_size(framing.height, framing.width)
        yuv = source.yuv and "yuv" in settings.target.export_options if yuv is None else yuv
        export_files = _exporter(settings.target, {"yuv": yuv, "keep_names": keep_names, "fixed_batch": fixed_batch})
        claim = export_claim(settings.target, folder, name, _OTHER)
        read = [Path(each) for each in (model, weights, labels) if isinstance(each, str | os.PathLike)]
        paths = claim.inputs_among(images, paths)
        feeds = chosen_inputs(source.model, input, paths, framing, preprocess)
        settings, lines = replace(settings, preprocess=feeds.preprocess), [*feeds.lines, *filter(None, [source.check])]
        read += [*source.files, *(path for each in filter(None, feeds.feeds) for path in each.files)]
        _protect(claims := [claim] if steps == 0 else [claim, resume_claim(resume, _OTHER)], read)
        original = float_copy(source.model, lambda: open_source(model, weights, classes, sides, outputs).model)

        with distributed.joined_job(chosen_device) as where, showing_progress(leads := distributed.rank() == 0):
            remark("\n".join(lines))
            own = paths[distributed.rank() :: distributed.world_size()] or paths
            batches = feeds.batches(ImageBatches(own, framing, preprocess, batch if source.any_batch else 1), paths)
            _check_batch_fits(framing, min(batches.size, len(own)))
            example = moved(batches.load(paths[:1]), where)
            network = _prepared(source, settings, example, moved(batches.load(paths[:1] * min(batches.size, 2)), where))
            _check_network_fits(network, min(batches.size, len(own)))
            float_model = FloatModel(original, where, preprocess, feeds.feeds.index(None))
            scoring = Scoring(float_model, replace(batches, paths=paths), images, wishes)
            scoring.check_limit(max_loss)
            if scoring.labels:
                _protect(claims, list(scoring.labels))
            price = partial(_dry_run, export_files, network, example, claim, name, source.any_batch)
            tuner = Tuner(network, example, batches, effort, price, saved is not None)
            later.callback(tuner.forget_replaced)
            with _resumable(resume):
                tuned, evaluator = tuner.run(recipe, source.observers, resume, scoring.evaluator)
        if not leads:
            return Conversion(network, None, None, "")

        remark("Measuring and exporting.")
        with _resumable(resume), claimed(claim), staged(folder) as scratch:
            export = export_files(network, example, scratch, name, tuned.calibration, source.any_batch)
            detailed = min(max(sum(map(example_count, tuned.held_out)) // 4, 2), DETAILED_EXAMPLES)
            report = measured_report(network, scoring.class_batches() or tuned.held_out, detailed)
            evaluator = evaluator or scoring.evaluator(tuned.held_out)
            evaluation = evaluate_export(evaluator, settings.target, export, network, where)
            spent = Effort(
                len(paths), tuned.steps, tuner.can_widen, len(tuner.recipe.wide), tuner.is_all_wide, tuner.precision
            )
            verdict = judge(evaluation, spent, max_loss)
            report = replace(report, evaluation=evaluation, verdict=verdict, **settings.target.report_fields(export))
            report.save(scratch / f"{name}.report.html")
            report.save(scratch / f"{name}.report.json")
        if steps != 0 and resume_claim(resume).find_ours():
            resume.unlink()
        export = _relocated(export, scratch, folder)
        lines += [as_text(report, by_layer=False), "", *tuner.summary(report.cost)]
        if steps != 0:
            lines.append(
                f"{tuned.steps} steps took the held-out error from {tuned.calibrated_error:.2g} to {tuned.error:.2g}."
            )
        lines.append(settings.target.describe_export(export, where))
    lines.append(f"Each layer's figures are in {folder / f'{name}.report.html'}.")
    lines += ["", evaluation_text(evaluation), "", str(verdict)]
    if not verdict.fine:
        warnings.warn(" ".join([f"The export is not fine. {verdict.reason}", *verdict.advice]), BitwrightWarning, 2)
    return Conversion(network, report, export, "\n".join(lines))


def _check_arguments(images: Any, out: Any, name: Any, steps: Any, batch: Any, high_precision: Any) -> None:
    for flag, path in {"--images": images, "--out": out}.items():
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(
                f"{flag} must be the path of a folder, not a {type(path).__name__}. For tensors, use prepare, "
                "finetune and an export function."
            )
    if not isinstance(name, str) or not name or Path(name).name != name:
        raise ArgumentError(f"--name is {name!r}. Give the stem of a file's name, without folders.")
    counts = {
        "--steps": (0 if steps is None else steps, 0),
        "--batch": (batch, 1),
        "--high-precision": (high_precision, 0),
    }
    for flag, (value, lowest) in counts.items():
        if type(value) is not int or value < lowest:
            raise ArgumentError(f"{flag} is {value!r}. Give a whole number from {lowest} up.")


def _check_types(**options: Any) -> None:
    kinds = {
        "labels": (str | os.PathLike | None, "the path of a table or a folder"),
        "output": (str | list | tuple | None, "a module's path, or a list of them"),
    }
    for key, value in options.items():
        kind, wanted = kinds.get(key, (int, "True or False"))
        if not isinstance(value, kind):
            raise ArgumentError(f"{key} must be {wanted}, not {value!r:.60}.")


def _expanded(given: Any) -> Any:
    """Expand `~` in a path, or in a source such as ~/net.py:build."""
    is_typed = isinstance(given, str | os.PathLike) and str(given).startswith("~")
    return str(typed_path(given)) if is_typed else given


def export_claim(target: Target, folder: Path, name: str, other: str) -> Claim:
    """Return the claim on a target's files and the reports."""
    reports = [f"{name}.report.html", f"{name}.report.json"]
    record = f".{name}.{re.sub(r'[^A-Za-z0-9]', '_', target.name)}.bitwright"  # for a target that cannot tell its files

    def find_ours(place: Path = folder) -> set[str]:
        known = target.exported_files(place, name) | recorded_files(place, record)
        return known | {each for each in reports if is_ours(place, each, is_report)}

    def seal(scratch: Path) -> None:
        if unknown := set(files_in(scratch)) - find_ours(scratch):
            append_record(scratch, record, unknown)

    return Claim(folder, [*target.replaced_paths(name), *reports], find_ours, other, seal=seal)


def _protect(claims: list[Claim], read: list[Path]) -> None:
    for each in claims:
        with claimed(each):
            each.protect(read)


def _check_batch_fits(framing: Framing, count: int) -> None:
    """Preprocessing holds three float copies of a batch."""
    needed = 3 * 4 * count * framing.channels * framing.height * framing.width
    require_memory(needed, torch.device("cpu"), f"A batch of {count} at {framing.height} x {framing.width}", _SMALLER)


def _check_network_fits(network: nn.Module, count: int) -> None:
    """Measuring holds a batch's largest tensor in float and rounded, and the report all of one example's tensors."""
    runtime = runtime_of(network)
    assert runtime.plan.graph is not None
    made = [node.outputs for node in runtime.plan.graph.nodes if node.op.weighted]
    sizes = [4 * math.prod(value.shape) for outputs in made for value in outputs]
    needed = 2 * max(min(count, 8) * max(sizes, default=0), sum(sizes))
    require_memory(needed, runtime.device, "At this size, the model", _SMALLER)


def _prepared(source: Source, settings: Settings, example: Any, batch: Any) -> nn.Module:
    """Move the model to the example's device, in the best layout for the batch, and prepare it."""
    network = source.model.to(tensors_in(example)[0].device)
    choose_layout(network, *tensors_in(batch))
    try:
        install(network, example, settings)
    except ArgumentError as error:
        if error.__cause__ is None:
            raise
        cause = str(error).splitlines()[0]
        raise ArgumentError(f"{cause}\nCheck --size. Give --grey for one channel, and only then.") from error
    return network


def _exporter(target: Target, flags: dict[str, Any]) -> Callable[..., Any]:
    options: dict[str, Any] = {key: True for key, is_set in flags.items() if is_set}
    for key in options.keys() - set(target.export_options):
        raise ArgumentError(f"--{key.replace('_', '-')} does not apply to {target!r}. Leave it out.")
    return partial(target.export, **options)


def _dry_run(
    export: Callable[..., Any], network: nn.Module, example: Any, claim: Claim, name: str, any_batch: bool
) -> Cost | None:
    """Export with made-up ranges, so that whatever would stop the export does so before the long work."""
    runtime, cost = runtime_of(network), None
    calibrate(network, [example, tree_map_only(Tensor, varied, example)])  # the first image may be black
    if distributed.rank() == 0:
        quiet = warnings.catch_warnings(action="ignore", category=BitwrightWarning)
        with quiet, claimed(claim), rehearsed(claim.folder) as scratch:
            written = export(network, example, scratch, name, [], any_batch)
            cost = runtime.settings.target.report_fields(written).get("cost")
    runtime.observers.clear()
    return cost


@contextmanager
def _resumable(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if path.exists():
            remark(f"Stopped. The same command goes on from {path}.")
        raise


def _relocated(export: Any, scratch: Path, folder: Path) -> Any:
    """Return the export with its paths pointing to where the files have moved."""
    if not is_dataclass(export) or isinstance(export, type):
        return export
    paths = {key: each for key, each in vars(export).items() if isinstance(each, Path) and each.is_relative_to(scratch)}
    return replace(export, **{key: folder / each.relative_to(scratch) for key, each in paths.items()})
