"""HiSilicon's NNIE: its layers and limits, the mapper's files, and a simulator that runs them."""

from ..preprocess import Preprocess
from .chip import from_fixed_point
from .export import Export
from .simulator import Simulator

__all__ = ["Export", "Preprocess", "Simulator", "from_fixed_point"]
