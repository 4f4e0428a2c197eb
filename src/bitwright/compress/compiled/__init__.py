"""Compression under `torch.compile`, as a rewrite of AOTAutograd's forward and backward graphs.

The compiler saves the tensors from which the rest is cheapest to recompute. Noise on those would pass through masks and
derivatives and bias them. So the values that multiply the gradient are computed in the forward, and encoded there.
"""

from .rewrite import PassOptions, rewrite

__all__ = ["PassOptions", "rewrite"]
