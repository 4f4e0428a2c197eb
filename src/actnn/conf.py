"""ActNN's options and levels."""

import os
from dataclasses import dataclass, field
from typing import Any

from bitwright.errors import ArgumentError


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


@dataclass
class QuantizationConfig:
    """It is read at each forward."""

    compress_activation: bool = True
    activation_compression_bits: list[float] = field(default_factory=lambda: [2, 8, 8])  # by a layer's `group`
    adaptive_conv_scheme: bool = True
    adaptive_bn_scheme: bool = True
    enable_quantized_bn: bool = True
    perlayer: bool = True
    use_gradient: bool = False
    training: bool = True
    swap: bool = False
    pipeline_threshold: int | None = None
    empty_cache_threshold: float | None = None
    defragment: bool = False  # ours, for L5
    # For scripts to read.
    debug_memory_model: bool = field(default_factory=lambda: _is_set("DEBUG_MEM"))
    debug_speed: bool = field(default_factory=lambda: _is_set("DEBUG_SPEED"))
    debug_remove_bn: bool = False
    debug_remove_relu: bool = False
    # These have no effect.
    pergroup: bool = True
    initial_bits: int = 8
    stochastic: bool = True
    group_size: int = 256
    simulate: bool = False
    cudnn_benchmark_conv2d: bool = True
    debug_memory_op_forward: bool = False
    debug_memory_op_backward: bool = False

    def bits_of(self, group: int) -> float:
        widths = self.activation_compression_bits
        if not isinstance(widths, list | tuple):
            raise ArgumentError(f"config.activation_compression_bits is {widths!r}. Give a list, such as [{widths!r}].")
        if not 0 <= group < len(widths):
            raise ArgumentError(f"A layer has group={group}. Give config.activation_compression_bits an entry for it.")
        return widths[group]


config = QuantizationConfig()

_NAMES = list(vars(config))
WITHOUT_EFFECT = {name: getattr(config, name) for name in _NAMES[_NAMES.index("pergroup") :]}  # with their defaults

_FIXED_4 = {"activation_compression_bits": [4], "adaptive_conv_scheme": False, "adaptive_bn_scheme": False}
_LEVELS: dict[str, dict[str, Any]] = {
    "L0": {"compress_activation": False},
    "L1": {**_FIXED_4, "enable_quantized_bn": False},
    "L2": _FIXED_4,
    "L3": {},
    "L3.1": {"empty_cache_threshold": 0.2, "pipeline_threshold": 3 << 30},
    "L4": {"swap": True},
    "L5": {"swap": True, "defragment": True},
    "swap": {"swap": True, "compress_activation": False},
}
_replaced: dict[str, tuple[Any, Any]] = {}  # for each option that the present level set: what it found, and what it set


def set_optimization_level(level: str) -> None:
    """Undoes the level before it. Options that the script set itself stay, unless this level sets them."""
    if level not in _LEVELS:
        raise ArgumentError(f"There is no level {level!r}. Use one of {', '.join(_LEVELS)}.")
    vars(config).update({name: old for name, (old, new) in _replaced.items() if getattr(config, name) == new})
    _replaced.clear()
    for name, value in _LEVELS[level].items():
        _replaced[name] = getattr(config, name), value
        setattr(config, name, value.copy() if isinstance(value, list) else value)
