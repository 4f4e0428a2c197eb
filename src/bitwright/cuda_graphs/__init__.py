"""Replay a module's forward and backward as CUDA graphs. Nothing here knows of quantization."""

from .hint import HostBoundHint
from .replayer import Replayer

__all__ = ["HostBoundHint", "Replayer"]
