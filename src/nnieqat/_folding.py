"""Fold BatchNorm into the model's own Parameters, which keep their identity."""

import inspect
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bitwright import BitwrightError, BitwrightWarning
from bitwright.errors import PlanError
from bitwright.folded_copy import foldable_modules
from bitwright.plan.folding import Channels, fold_weights, norm_vectors
from bitwright.torch_internals import BatchNormBase, ConvBase

from ._pickled import adopt
from ._weights import hide_shown, is_paused, rounding_paused, show, unquant_weight

Model = TypeVar("Model", bound=nn.Module)

_PAIRS, _WAITING = "_nnieqat_pairs", "_nnieqat_waiting"
_USUAL_SIDES = (224, 32, 28, 256, 299, 64)


def freeze_bn(m: nn.Module, freeze_bn_affine: bool = True) -> None:
    """Put a BatchNorm in eval mode. Use it with `model.apply`."""
    if isinstance(m, BatchNormBase):
        m.eval()
        if freeze_bn_affine:
            m.requires_grad_(False)


def merge_freeze_bn(model: Model) -> Model:
    """Fold each BatchNorm into the layer that feeds it, and freeze them all. It may be called again at any time.

    The pairs come from a forward: on a blank image if the model takes one, and otherwise the model's next.
    """
    inner: Any = model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model
    adopt(inner)
    for norm in inner.modules():
        freeze_bn(norm, freeze_bn_affine=False)
    if any(isinstance(each, BatchNormBase) for each in inner.modules()):
        for image in () if _PAIRS in vars(inner) else _blank_images(inner):
            with suppress(BitwrightError):
                _find_pairs(inner, image)
                break
        if _PAIRS in vars(inner):
            _merge(inner)
        elif _WAITING not in vars(inner):
            vars(inner)[_WAITING] = inner.register_forward_pre_hook(_merge_at_forward, with_kwargs=True)
    return model


def _blank_images(model: nn.Module) -> Iterator[Tensor]:
    first = next((each for each in model.modules() if isinstance(each, ConvBase)), None)
    if isinstance(first, nn.Conv2d):
        yield from (first.weight.new_zeros(1, first.in_channels, side, side) for side in _USUAL_SIDES)


def _merge_at_forward(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if not any(True for _ in model.parameters()):  # a replica has none of its own
        raise PlanError("Folding needs one forward of this model outside nn.DataParallel. Call model.module(x) once.")
    vars(model).pop(_WAITING).remove()
    call = inspect.signature(model.forward).bind(*args, **kwargs)
    call.apply_defaults()
    _find_pairs(model, call.args)
    _merge(model)


def _find_pairs(model: nn.Module, inputs: Any) -> None:
    with rounding_paused():
        pairs, reasons = foldable_modules(model, inputs)
    paths = {module: path for path, module in model.named_modules()}
    owners = Counter(id(each) for module in paths for each in module.parameters(recurse=False))
    for layer, _, norm in pairs:
        if any(owners[id(each)] > 1 for each in layer.parameters()):
            reasons[paths[norm]] = "the weights before it are tied to another layer's"
    paired = {norm for _, _, norm in pairs}
    for norm, path in paths.items():
        if isinstance(norm, BatchNormBase) and norm not in paired:
            reasons.setdefault(path, "it does not run in eval mode")
    vars(model)[_PAIRS] = [pair for pair in pairs if paths[pair[2]] not in reasons]
    if reasons:
        listed = "".join(f"\n  {path}: {why}" for path, why in reasons.items())
        warnings.warn(f"These BatchNorms were frozen but not folded:{listed}", BitwrightWarning, stacklevel=4)


def _merge(model: nn.Module) -> None:
    for layer, channels, norm in vars(model)[_PAIRS]:
        _fold(layer, channels, norm)


@torch.no_grad()
def _fold(layer: Any, channels: Channels, norm: Any) -> None:
    """A layer gets no new bias, which its optimizer would not know. The BatchNorm's own serves, or else its mean."""
    if "_nnieqat_folded" not in vars(norm):
        vars(norm)["_nnieqat_folded"] = True
        norm.register_forward_pre_hook(_keep_identity)
        norm.register_forward_hook(hide_shown, always_call=True)
    hide_shown(norm)
    unquant_weight(layer)
    weight, bias = fold_weights(layer.weight, layer.bias, channels, partial(norm_vectors, norm))
    assert bias is not None
    layer.weight.copy_(weight)
    norm.running_mean.zero_()
    norm.running_var.fill_(1 - norm.eps)
    if norm.affine:
        norm.weight.fill_(1)
        norm.bias.zero_()
    if layer.bias is None and not norm.affine:
        norm.running_mean.copy_(-bias)
    else:
        (norm.bias if layer.bias is None else layer.bias).copy_(bias)


def _keep_identity(norm: Any, args: Any) -> None:
    """A gain that trained would move the weights off their levels at the next fold. DDP still expects its gradient."""
    norm.eval()  # whatever `model.train()` has done since
    hide_shown(norm)
    if norm.affine and not is_paused():
        show(norm, norm.weight.detach() + 0 * norm.weight)
