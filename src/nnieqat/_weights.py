"""A layer's float weight, which is the master, and its rounded form.

`weight` holds the master, except between `quant_dequant_weight` and `unquant_weight`. `weight_origin` is another
name for the master. Only in a model that nnieqat itself pickled is it a buffer.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from bitwright import GFPQ, fake_quantize
from bitwright.formats import straight_through
from bitwright.torch_internals import BatchNormBase, is_exporting, own_tensor

_MASTER, _SHOWN = "_nnieqat_master", "_nnieqat_shown"
_ORIGIN = "weight_origin"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.paused = False


_thread = _Thread()


@contextmanager
def rounding_paused() -> Iterator[None]:
    _thread.paused = True
    try:
        yield
    finally:
        _thread.paused = False


def is_paused() -> bool:
    """An exported graph has no rounding in it, since the mapper does that."""
    return _thread.paused or is_exporting()


def has_weight(module: nn.Module) -> bool:
    is_leaf = next(module.children(), None) is None
    return is_leaf and not isinstance(module, BatchNormBase) and isinstance(getattr(module, "weight", None), Tensor)


def _master(module: Any) -> Tensor:
    aside = vars(module).get(_MASTER)
    return module.weight.detach() if aside is None else aside.to(module.weight)


def origin_buffer(module: nn.Module) -> Tensor | None:
    """Return `weight_origin` if it is the buffer that nnieqat itself registered."""
    return own_tensor(module, _ORIGIN)


def name_master(module: Any) -> None:
    """Point `weight_origin` at the master. That is mostly the Parameter itself, which follows steps and moves."""
    master = vars(module).get(_MASTER, own_tensor(module, "weight"))
    vars(module)[_ORIGIN] = module.weight.detach() if master is None else master


def round_in_place(module: Any) -> None:
    """Move the weight into the buffer `weight_origin`, and round it. A second rounding can lower the top level."""
    weight, origin = module.weight.data, module.weight_origin.data
    origin.copy_(origin.where(_is_rounded_form(weight, origin), weight))
    weight.copy_(fake_quantize(origin, GFPQ()))


def _is_rounded_form(weight: Tensor, origin: Tensor) -> Tensor:
    rounded = fake_quantize(origin.detach(), GFPQ()).float()
    # nnieqat's own kernel is not exact in the last bits.
    return torch.isclose(rounded, weight.float(), rtol=1e-5, atol=0).float().mean() > 0.99


def quant_dequant_weight(m: Any) -> None:
    """Put the rounded weight into `m.weight`, as for saving it. Use it with `model.apply`."""
    hide_shown(m)
    if origin_buffer(m) is not None:
        round_in_place(m)
    elif has_weight(m):
        vars(m)[_MASTER] = master = _master(m).clone()
        m.weight.data.copy_(fake_quantize(master, GFPQ()))
        if _ORIGIN in vars(m):
            name_master(m)


def unquant_weight(m: Any) -> None:
    """Undo `quant_dequant_weight`. A call without that one before it does nothing."""
    hide_shown(m)
    if (origin := origin_buffer(m)) is not None:
        # After a step the buffer is a step old.
        m.weight.data.copy_(origin.where(_is_rounded_form(m.weight.data, origin), m.weight.data))
    elif (master := vars(m).pop(_MASTER, None)) is not None:
        m.weight.data.copy_(master)
        if _ORIGIN in vars(m):
            name_master(m)


def show_rounded(module: Any, args: Any) -> None:
    hide_shown(module)  # in case Ctrl-C cut the last forward short
    if module.training and torch.is_grad_enabled() and isinstance(module.weight, nn.Parameter):
        unquant_weight(module)  # or the optimizer would step a weight that no forward reads
    if not is_paused():
        name_master(module)  # the Parameter may have been replaced
        show(module, straight_through(module.weight, fake_quantize(_master(module), GFPQ())))


def show(module: nn.Module, weight: Tensor) -> None:
    """For one forward, an attribute hides the Parameter. That works in DataParallel's replicas too."""
    vars(module).update({_SHOWN: (weight, vars(module).get("weight")), "weight": weight})


def hide_shown(module: nn.Module, *_: Any) -> None:
    attributes = vars(module)
    shown, hidden = attributes.pop(_SHOWN, (None, None))
    if shown is not None and attributes.get("weight") is shown:
        del attributes["weight"]
        if hidden is not None:
            attributes["weight"] = hidden


def save_master(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    if f"{prefix}weight" in state:
        state[f"{prefix}weight_origin"] = (
            _master(module) if _MASTER in vars(module) else state[f"{prefix}weight"].clone()
        )


def load_master(module: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """nnieqat's `weight_origin` is the master only if `weight` is its rounded form. Otherwise it is a step old."""
    origin, weight = state.pop(f"{prefix}weight_origin", None), state.get(f"{prefix}weight")
    if weight is None:
        return
    unquant_weight(module)
    if origin is not None and origin.shape == weight.shape and _is_rounded_form(weight, origin.float()):
        state[f"{prefix}weight"] = origin
    if f"{prefix}bias" in state and getattr(module, "bias", False) is None:  # nnieqat's folding added it
        module.bias = nn.Parameter(module.weight.new_zeros(state[f"{prefix}bias"].shape), module.weight.requires_grad)
