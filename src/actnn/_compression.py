"""Run a module's forward under the compression that `config` asks for."""

import threading
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from bitwright import BitwrightWarning, compress_activations
from bitwright.errors import ArgumentError

from .conf import WITHOUT_EFFECT, config


class _Thread(threading.local):
    def __init__(self) -> None:
        self.group: int | None = None  # that of the block which is open


_thread = _Thread()
# Kept outside the modules, so that their copies and pickles hold nothing of this.
_compressors: weakref.WeakKeyDictionary[nn.Module, tuple[dict[str, Any], compress_activations]] = (
    weakref.WeakKeyDictionary()
)
_warned: set[str] = set()


def run_compressed(module: nn.Module, group: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    wanted = config.training and (config.compress_activation or config.swap)
    if not (wanted and module.training and torch.is_grad_enabled()) or _thread.group == group:
        return forward(*args, **kwargs)
    outer, _thread.group = _thread.group, group
    try:
        with _compressor(module, group):
            return forward(*args, **kwargs)
    finally:
        _thread.group = outer
        if config.empty_cache_threshold and torch.cuda.is_initialized():
            _trim_cache(config.empty_cache_threshold)


def _trim_cache(least_share: float) -> None:
    if torch.cuda.memory_allocated() < least_share * torch.cuda.memory_reserved():
        torch.cuda.empty_cache()


def _compressor(module: nn.Module, group: int) -> compress_activations:
    _warn_of_ignored()
    widths = config.activation_compression_bits
    if not isinstance(widths, list | tuple):
        raise ArgumentError(f"config.activation_compression_bits is {widths!r}. Give a list, such as [{widths!r}].")
    if not 0 <= group < len(widths):
        raise ArgumentError(f"A layer has group={group}. Give config.activation_compression_bits an entry for it.")
    bits = widths[group] if config.compress_activation else None
    settings: dict[str, Any] = {
        "bits": bits,
        "adaptive": bits is not None and (config.adaptive_conv_scheme or bits % 1 != 0),
        "exact": () if config.enable_quantized_bn else ("batch_norm",),
        "offload": config.swap,
        "defragment": config.defragment,
        **({"chunk_bytes": int(config.pipeline_threshold)} if config.pipeline_threshold else {}),
    }
    if module not in _compressors or _compressors[module][0] != settings:
        _compressors[module] = (settings, compress_activations(**settings))
    return _compressors[module][1]


def _warn_of_ignored() -> None:
    ignored = {name for name, default in WITHOUT_EFFECT.items() if getattr(config, name) != default}
    if config.adaptive_bn_scheme != config.adaptive_conv_scheme:  # one allocation serves both
        ignored.add("adaptive_bn_scheme")
    for name in sorted(ignored - _warned):
        _warned.add(name)
        warnings.warn(f"actnn.config.{name} has no effect in bitwright.", BitwrightWarning, stacklevel=1)
