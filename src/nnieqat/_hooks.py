"""Place quantizers where nnieqat does: on weights, after activation modules, and if asked, on layers' inputs."""

import copy
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present
from torch.nn.utils.parametrize import is_parametrized

from bitwright import GFPQ, BitwrightWarning, fake_quantize
from bitwright.errors import ArgumentError
from bitwright.graph.intercept import owner_of
from bitwright.runtime.prepared import NNIEQAT_HOOKS
from bitwright.torch_internals import BatchNormBase

from ._pickled import PEAK, adopt, raised_peak
from ._weights import (
    has_weight,
    hide_shown,
    is_paused,
    load_master,
    name_master,
    origin_buffer,
    save_master,
    show_rounded,
)

Model = TypeVar("Model", bound=nn.Module)

_ACTIVATIONS = (nn.ReLU, nn.ELU, nn.LeakyReLU, nn.PReLU)


def register_quantization_hook(
    model: Model, quant_weight: bool = True, quant_activation: bool = True, quant_data: bool = False
) -> Model:
    """Make the model round its tensors, in place, and return it. A second call adds only what the first left out."""
    if any(map(owner_of, model.modules())):
        raise ArgumentError("bitwright.prepare has already made this model round. Use one of the two.")
    device = next(model.parameters(), torch.empty(0)).device
    adopt(model)
    for module in model.modules():
        if has_weight(module) and origin_buffer(module) is None and _is_new(module, "loading"):
            module.register_load_state_dict_pre_hook(load_master)
        if has_weight(module) and quant_weight and _is_new(module, "weight"):
            name_master(module)
            module.register_forward_pre_hook(show_rounded)
            module.register_forward_hook(hide_shown, always_call=True, prepend=True)
            module.register_state_dict_post_hook(save_master)
        if has_weight(module) and quant_data and _is_new(module, "data"):
            module.register_forward_pre_hook(_round_input)
        if isinstance(module, _ACTIVATIONS) and quant_activation and _is_new(module, "activation"):
            module.register_buffer(PEAK, torch.zeros((), device=device))
            module.register_forward_hook(_round_output)
            module.register_load_state_dict_pre_hook(_load_peak)
        if isinstance(module, BatchNormBase) and _is_new(module, "loading"):
            module.register_load_state_dict_pre_hook(_load_identity)
    unseen = [
        path
        for path, each in model.named_modules()
        if is_parametrized(each) or isinstance(each, nn.MultiheadAttention | nn.RNNBase)
    ]
    if unseen and quant_weight:
        message = f"These keep float weights: {', '.join(unseen)}. bitwright.prepare covers more, and reports the rest."
        warnings.warn(message, BitwrightWarning, stacklevel=2)
    return model


def load_checkpoint(model: nn.Module, state_dict: Mapping[str, Any]) -> None:
    """Load nnieqat's checkpoint into a float model that has no hooks, for `bitwright.prepare` or `export_nnie`.

    The weights are the float masters. This function is bitwright's own.
    """
    if not isinstance(state_dict, Mapping) or not all(isinstance(x, Tensor) for x in state_dict.values()):
        raise ArgumentError('This takes a state_dict. Pass torch.load(path), or its ["state_dict"] if it has more.')
    state = {key: x for key, x in state_dict.items() if key.rpartition(".")[2] != PEAK}
    consume_prefix_in_state_dict_if_present(state, "module." * (not hasattr(model, "module")))
    for target in (copy.deepcopy(model), model):  # so that a checkpoint which does not fit changes nothing
        with ExitStack() as hooks:
            for module in target.modules():
                if has_weight(module) or isinstance(module, BatchNormBase):
                    hook = load_master if has_weight(module) else _load_identity
                    hooks.enter_context(module.register_load_state_dict_pre_hook(hook))
            try:
                target.load_state_dict(state)
            except RuntimeError as error:
                raise ArgumentError(
                    f"The checkpoint does not fit the model. Build the same network.\n{error}"
                ) from error


def _is_new(module: nn.Module, hook: str) -> bool:
    done = vars(module).setdefault(NNIEQAT_HOOKS, set())
    new = hook not in done
    done.add(hook)
    return new


def _round_input(module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    if is_paused():
        return args
    return tuple(fake_quantize(x, GFPQ()) if isinstance(x, Tensor) and x.is_floating_point() else x for x in args)


def _round_output(module: nn.Module, args: Any, y: Tensor) -> Tensor:
    """The range covers the largest value of training, and of this batch. Only training keeps it."""
    if is_paused() or not y.numel():
        return y
    peak = raised_peak(module, y)
    if module.training:
        getattr(module, PEAK).copy_(peak)
    return fake_quantize(y, GFPQ(), (peak, peak))


def _load_peak(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A float checkpoint has none, and starts the maximum anew."""
    state[prefix + PEAK] = state.get(prefix + PEAK, torch.zeros(())).reshape(())


def _load_identity(norm: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """nnieqat leaves a folded BatchNorm with a variance of 1, and an eps of 0 that it does not store."""
    mean, variance, count = (
        state.get(prefix + name) for name in ("running_mean", "running_var", "num_batches_tracked")
    )
    if mean is not None and variance is not None and count and not mean.any() and (variance == 1).all():
        state[prefix + "running_var"] = variance - norm.eps
