"""HiSilicon's NNIE: its layers and limits, the mapper's files, and a simulator that runs them."""

from ..preprocess import Preprocess
from .blobs import decode_blob
from .export import Export
from .fixed_point import from_fixed_point
from .simulator import Simulator
from .wk import read_wk

__all__ = ["Export", "Preprocess", "Simulator", "decode_blob", "from_fixed_point", "read_wk"]
