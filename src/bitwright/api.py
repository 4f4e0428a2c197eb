"""Prepare a model for quantization-aware training, and switch its modes."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, Literal, TypeVar

from torch import nn

from .errors import ArgumentError
from .importers.ultralytics.training import adopt
from .nnie.target import NNIE
from .plan.settings import Overrides, RangeRule, Settings
from .plan.target import Target
from .preprocess import PreprocessArgument
from .runtime.install import install
from .runtime.prepared import runtime_of, unwrapped

Model = TypeVar("Model", bound=nn.Module)


def prepare(
    model: Model,
    example_inputs: Any,
    target: Target = NNIE(),  # noqa: B008 (frozen)
    *,
    overrides: Overrides | None = None,
    batchnorm: Literal["frozen", "live"] = "frozen",
    ranges: RangeRule = "minmax",
    preprocess: PreprocessArgument = None,
    fuse: bool = True,
    cuda_graphs: bool = False,
) -> Model:
    """Make `model` compute as the chip does, in place, and return it. Its parameters and their names do not change.

    After an edit, such as a new head, call it again. The ranges of the tensors that the edit does not reach are kept.

    Args:
        example_inputs: A tensor, a tuple of arguments, or a dict of keyword arguments. Only the path that they take
            through the model matters.
        overrides: Maps a glob over module paths to another target, or to None for float. The first match wins.
        batchnorm: "frozen" keeps the statistics, for fine-tuning. "live" learns them until `freeze`.
        ranges: In training, "minmax" follows the recent extremes, and "average" is their moving average. For int8,
            "learned" adds a parameter that scales them (LSQ), and implies `fuse=False`. Make the optimizer afterwards.
        preprocess: How images become the model's input; one for each input. NNIE does that on the chip. For int8 it
            is only recorded in checkpoints, and the ONNX file still takes the model's own input.
        fuse: False runs op by op under plain autograd: the same values, slower, with second derivatives.
        cuda_graphs: After a few steps, replay the forward and backward without running their Python. What cannot be
            replayed runs eagerly, and a warning says why.
    """
    if not isinstance(overrides, Mapping | None):
        raise ArgumentError(f"overrides must map globs to targets, as in {{'head.*': None}}, not {overrides!r}.")
    settings = Settings(
        target,
        dict(overrides or {}),
        preprocess,
        batchnorm=batchnorm,
        ranges=ranges,
        fuse=fuse,
        cuda_graphs=cuda_graphs,
    )
    install(network := unwrapped(model), example_inputs, settings)
    adopt(network)
    return model


def freeze(model: nn.Module) -> None:
    """Stop training from changing the ranges and the BatchNorm statistics. It outlasts `.train()`, and is saved."""
    observers = runtime_of(model).observers
    if not observers.has_ranges():
        raise ArgumentError("There are no ranges to freeze yet. Call bitwright.calibrate(), or train, first.")
    observers.freeze()


def float_mode(model: nn.Module) -> AbstractContextManager[None]:
    """In a `with` block, run the same model with quantization off. Frozen BatchNorm statistics stay frozen."""
    return runtime_of(model).quantization(False)
