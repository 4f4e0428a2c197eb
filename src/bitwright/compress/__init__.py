"""Activation compression: shrinks the tensors that autograd saves, and leaves the forward exact."""

from .compressor import compress_activations

__all__ = ["compress_activations"]
