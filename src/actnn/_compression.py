"""Run a module's forward under the compression that `config` asks for."""

import itertools
import random
import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bitwright import BitwrightWarning, compress_activations
from bitwright.compress.compressor import allocator_of
from bitwright.distributed import rank
from bitwright.torch_internals import own_tensor

from .conf import WITHOUT_EFFECT, config
from .qscheme import QScheme, allocators
from .utils import empty_cache


class _Thread(threading.local):
    def __init__(self) -> None:
        self.group: int | None = None  # that of the block which is open


_thread = _Thread()
# Kept outside the modules, so that their copies and pickles hold nothing of this.
_compressors: weakref.WeakKeyDictionary[nn.Module, tuple[dict[str, Any], compress_activations]] = (
    weakref.WeakKeyDictionary()
)
_warned: set[str] = set()
_seed_count = itertools.count()


def run_compressed(module: nn.Module, group: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (module.training and _is_wanted()) or _thread.group == group:
        return forward(*args, **kwargs)
    compressor = _compressor(module, group)
    if (allocator := allocator_of(compressor)) is not None:
        allocator.layers, allocator.shares_between_tensors = _schemes_by_weight(module), config.perlayer
        allocators.add(allocator)
    outer, _thread.group = _thread.group, group
    try:
        with compressor:
            return forward(*args, **kwargs)
    finally:
        _thread.group = outer
        empty_cache(config.empty_cache_threshold)


def run_function(scheme: QScheme | None, function: Callable[..., Any], /, *args: Any) -> Any:
    """Compress what one call saves, at the scheme's bits."""
    if not _is_wanted():
        return function(*args)
    bits = config.bits_of(0) if scheme is None else scheme.bits
    with compress_activations(**_settings(bits, adaptive=scheme is not None)):
        return function(*args)


def noise_seed() -> int:
    """Return a new seed that follows torch's, without advancing its generator."""
    return random.Random(f"{torch.initial_seed()} {next(_seed_count)} {rank()}").getrandbits(31)


def _is_wanted() -> bool:
    return config.training and (config.compress_activation or config.swap) and torch.is_grad_enabled()


def _schemes_by_weight(model: nn.Module) -> dict[int, Any]:
    layers = ((each, vars(each).get("scheme")) for each in model.modules())
    return {id(own_tensor(layer, "weight")): scheme for layer, scheme in layers if isinstance(scheme, QScheme)}


def _compressor(module: nn.Module, group: int) -> compress_activations:
    settings = _settings(config.bits_of(group), config.adaptive_conv_scheme)
    if module not in _compressors or _compressors[module][0] != settings:
        _compressors[module] = (settings, compress_activations(**settings))
    return _compressors[module][1]


def _settings(bits: float, adaptive: bool) -> dict[str, Any]:
    _warn_of_ignored()
    return {
        "bits": bits if config.compress_activation else None,
        "adaptive": config.compress_activation and (adaptive or bits % 1 != 0),
        "exact": () if config.enable_quantized_bn else ("batch_norm",),
        "offload": config.swap,
        "defragment": config.defragment,
        **({"chunk_bytes": int(config.pipeline_threshold)} if config.pipeline_threshold else {}),
    }


def _warn_of_ignored() -> None:
    ignored = {name for name, default in WITHOUT_EFFECT.items() if getattr(config, name) != default}
    if config.adaptive_bn_scheme != config.adaptive_conv_scheme:  # one allocation serves both
        ignored.add("adaptive_bn_scheme")
    for name in sorted(ignored - _warned):
        _warned.add(name)
        warnings.warn(f"actnn.config.{name} has no effect in bitwright.", BitwrightWarning, stacklevel=1)
