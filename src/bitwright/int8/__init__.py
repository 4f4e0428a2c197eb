"""Affine int8, for integer engines and most chips."""

from .export import Export

__all__ = ["Export"]
