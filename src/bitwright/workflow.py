"""Preparing a model, and switching its modes."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar, get_args

import torch
from torch import nn

from .capture.intercept import owner_of
from .capture.record import as_arguments, record, tensors_in
from .errors import ArgumentError
from .nnie.preprocess import Preprocess, input_gains
from .nnie.target import NNIE
from .qat.following import Policy
from .qat.fused.planning import plan_fusion
from .qat.layout import Overrides, lay_out
from .qat.plan import Plan
from .qat.planner import place_sites
from .qat.refusals import require_plain
from .qat.simulation import Simulation, required_simulation, unwrapped
from .qat.target import Target

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    example_inputs: Any,
    target: Target = NNIE(),  # noqa: B008 (frozen)
    *,
    overrides: Overrides | None = None,
    batchnorm: Literal["frozen", "live"] = "frozen",
    ranges: Policy = "minmax",
    preprocess: Preprocess | Sequence[Preprocess | None] | None = None,
    fuse: bool = True,
) -> Model:
    """Make `model` compute as the chip does, in place, and return it. Its parameters and their names do not change.

    Args:
        example_inputs: A tensor, or a tuple of arguments. Only the path that they take through the model matters.
        overrides: Maps a glob over module paths to another target, or to None for float. The first match wins.
        batchnorm: "frozen" keeps the statistics, for fine-tuning. "live" learns them until `freeze`.
        ranges: In training, "minmax" follows the recent extremes, and "average" is their moving average. For int8,
            "learned" adds a parameter that scales them, and implies `fuse=False`. Make the optimizer afterwards.
        preprocess: How images become the model's input, if the chip is to do that; one for each input.
        fuse: False runs op by op under plain autograd: the same values, slower, with second derivatives.
    """
    inner = unwrapped(model)
    if batchnorm not in ("frozen", "live"):
        raise ArgumentError(f'batchnorm must be "frozen" or "live", not {batchnorm!r}.')
    if ranges not in get_args(Policy):
        raise ArgumentError(f'ranges must be "minmax", "average" or "learned", not {ranges!r}.')
    if not isinstance(overrides, Mapping | None):
        raise ArgumentError(f"overrides must map globs to targets, as in {{'head.*': None}}, not {overrides!r}.")
    if isinstance(inner, nn.Module) and any(owner_of(module) for module in inner.modules()):
        raise ArgumentError(
            "The model, or a part of it, is already prepared. For other settings, start from a float copy."
        )
    require_plain(inner, "prepare")
    graph = record(inner, example_inputs)
    plan = Plan(target, dict(overrides or {}), batchnorm == "live", len(as_arguments(example_inputs)), preprocess)
    layout = lay_out(inner, graph, target, plan.overrides)
    if ranges == "learned" and not target.keeps_ranges:
        raise ArgumentError(f"The tools for {target!r} measure the ranges themselves, so they cannot be learned.")
    if preprocess is not None and not target.preprocesses:
        raise ArgumentError(f"Only NNIE preprocesses images. For {target!r}, do that inside the model or before it.")
    plan_fusion(plan, layout, place_sites(plan, layout, input_gains(preprocess, graph)))
    if plan.last_weighted is None:
        raise ArgumentError("Nothing to quantize: the example inputs reach no convolution or Linear that has a target.")
    device = next(inner.parameters(), tensors_in(example_inputs)[0]).device
    with torch.inference_mode(False):
        Simulation(plan, device, fuse, ranges).install(inner)
    return model


def freeze(model: nn.Module) -> None:
    """Stop training from changing the ranges and the BatchNorm statistics. It outlasts `.train()`, and is saved."""
    ranges = required_simulation(model).ranges
    if not ranges.known():
        raise ArgumentError("There are no ranges to freeze yet. Call bitwright.calibrate(), or train, first.")
    ranges.freeze()


def float_mode(model: nn.Module) -> AbstractContextManager[None]:
    """In a `with` block, run the same model with quantization off. Frozen BatchNorm statistics stay frozen."""
    return required_simulation(model).switched(False)
