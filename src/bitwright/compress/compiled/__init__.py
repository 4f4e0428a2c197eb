"""Compression under `torch.compile`, as a rewrite of the forward and backward graphs that it has made.

The compiler saves what is cheapest to compute everything else from. Noise on that would pass through masks and
derivatives and bias them. So the values that meet the gradient are computed in the forward, and those are coded.
"""

from .rewrite import Settings, rewrite

__all__ = ["Settings", "rewrite"]
