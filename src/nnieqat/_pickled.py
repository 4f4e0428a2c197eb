"""The hooks that a whole model names if nnieqat itself pickled it.

Such a model keeps that package's ways: `weight_origin` is a buffer, and a forward leaves `weight` rounded until
`unquant_weight`. Pickle calls nothing of ours when it loads one, so the hooks must take it as they find it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from bitwright import GFPQ, fake_quantize
from bitwright.errors import ArgumentError
from bitwright.graph.intercept import owner_of
from bitwright.runtime.prepared import NNIEQAT_HOOKS
from bitwright.torch_internals import BatchNormBase, hooks_of

from ._weights import is_paused, round_in_place

PEAK = "activation_max_value"


def _quantizing_weight(module: nn.Module, input: Any) -> None:
    if _takes_part(module):
        round_in_place(module)


def _quantizing_data(module: nn.Module, input: Any) -> None:
    """Other readers of the tensor get the rounded values too. Only float32 is rounded."""
    if _takes_part(module):
        for x in input:
            if isinstance(x, Tensor) and x.dtype == torch.float32:
                x.data = fake_quantize(x.detach(), GFPQ())


def _quantizing_activation(module: nn.Module, input: Any, output: Tensor) -> None:
    """The running maximum also rises in evaluation."""
    if _takes_part(module) and output.numel():
        peak = raised_peak(module, output)
        getattr(module, PEAK).copy_(peak)
        output.data = fake_quantize(output.detach(), GFPQ(), (peak, peak))


def raised_peak(module: nn.Module, y: Tensor) -> Tensor:
    """Return the larger of the module's running maximum and y's largest finite magnitude."""
    kept = getattr(module, PEAK)
    return y.detach().abs().nan_to_num_(0.0, 0.0, 0.0).amax().to(kept).maximum(kept)


def _takes_part(module: nn.Module) -> bool:
    if NNIEQAT_HOOKS not in vars(module):
        adopt(_outermost_running(module))
    if is_paused():
        return False
    if owner_of(module) is not None:
        raise ArgumentError(
            "bitwright cannot see through nnieqat's hooks. Build the model anew, without them, and give it the weights "
            "with nnieqat.load_checkpoint(new, model.state_dict())."
        )
    return True


def _outermost_running(module: nn.Module) -> nn.Module:
    """A module does not know its parents, but their forwards are on the stack."""
    callers, frame = [module], inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_argcount and isinstance(first := frame.f_locals.get(frame.f_code.co_varnames[0]), nn.Module):
            callers.append(first)
        frame = frame.f_back
    return next(each for each in reversed(callers) if module in each.modules())


def adopt(model: nn.Module) -> None:
    """Note which of these hooks each module has, and mend the BatchNorms that nnieqat folded."""
    kinds = {"weight": _quantizing_weight, "data": _quantizing_data, "activation": _quantizing_activation}
    for module in model.modules():
        if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
            continue
        hooks = [*hooks_of(module.register_forward_pre_hook).values(), *hooks_of(module.register_forward_hook).values()]
        if found := {kind for kind, hook in kinds.items() if hook in hooks}:
            vars(module).setdefault(NNIEQAT_HOOKS, set()).update(found)
        if isinstance(module, BatchNormBase) and module.eps == 0 and module.momentum == 0:
            module.eps = torch.finfo(torch.float32).tiny  # torch now refuses 0, and a variance of 1 absorbs this
            if _stay_frozen not in hooks:  # replicas share their hooks
                module.register_forward_pre_hook(_stay_frozen)


def _stay_frozen(norm: nn.Module, args: Any) -> None:
    """After `model.train()` it would normalize what has been normalized."""
    norm.eval()
