"""`bitwright compare`: hold what the mapper wrote against the simulation."""

from pathlib import Path

import torch

from ..errors import ArgumentError
from .config import read_config
from .dumps import DumpComparison, Dumps, compare_dumps, load_chip
from .simulator import Simulator
from .wk import read_wk
from .wk.comparison import Comparison, check_data_scales, compare


def compare_wk(cfg: Path, wk: Path) -> Comparison:
    """Compare a compiled file with the Caffe model that a cfg names, and its ranges with those of the cfg's images."""
    chip, caffemodel = load_chip(cfg, lambda: Dumps(cfg.parent))
    compiled, own_z, notes = read_wk(wk), {}, []
    if caffemodel is None:
        notes.append(f"The caffemodel is missing, so the float weights are those of the dumps in {cfg.parent}.")
    else:
        try:
            (simulator := Simulator(cfg)).calibrate(torch.device("cpu"))
            own_z = simulator.chip.z
        except ArgumentError as error:
            notes.append(f"The ranges are not compared with those of the cfg's images: {error}")
    title = f"{wk}, a build for the {compiled.build} with {len(compiled.layers)} hardware layers"
    comparison = compare(chip.hardware, compiled, title, own_z)
    comparison.findings[:0] = check_data_scales(read_config(cfg), chip.network.inputs, compiled)
    comparison.notes += notes
    return comparison


def compare_files(cfg: Path, result: Path) -> Comparison | DumpComparison:
    """`result` is a compiled file, or a folder of dumps."""
    is_compiled = result.is_file() or result.suffix.lower() == ".wk"
    return compare_wk(cfg, result) if is_compiled else compare_dumps(cfg, result)
