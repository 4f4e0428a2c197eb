"""A network as source code, with the settings to prepare it under. This is all that the checks see."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from tests.differential.parts import initialized, random_inputs

HEADER = """\
import torch
import torch.nn.functional as F
from torch import nn

from tests.differential.parts import FrozenNorm, initialized, random_inputs
"""
BATCH = 4


class Options(NamedTuple):
    batchnorm: str = "frozen"
    ranges: str = "minmax"
    channels_last: bool = False
    bits: int = 8  # for NNIE
    per: str = "channel"  # for int8
    reduce_range: bool = False
    override: str = ""  # a module that gets NNIE's other width, or stays float in int8

    def changed(self):
        return {name: value for name, value in self._asdict().items() if value != self._field_defaults[name]}


DEFAULTS = Options()


@dataclass(frozen=True)
class Case:
    source: str  # defines the class Net
    shapes: tuple[tuple[int, ...], ...]  # of the inputs, without the batch
    seed: int = 0
    options: Options = DEFAULTS
    causes: tuple[str, ...] = ()  # patterns for the true reasons that an export has to refuse it

    @cached_property
    def _class(self):
        names = {}
        exec(HEADER + self.source, names)
        return names["Net"]

    @property
    def mixes_images(self):
        """Whether, even in eval, an image's results depend on the others in its batch."""
        return "track_running_stats=False" in self.source

    def model(self):
        model = initialized(self._class(), self.seed)
        return model.to(memory_format=torch.channels_last) if self.options.channels_last else model

    def inputs(self, draw=0, gain=1.0):
        layout = torch.channels_last if self.options.channels_last else torch.contiguous_format
        made = random_inputs([(BATCH, *shape) for shape in self.shapes], self.seed + draw)
        return tuple((gain * x).contiguous(memory_format=layout) for x in made)

    def __str__(self):
        lines = [
            f"model = initialized(Net(), {self.seed})",
            f"inputs = random_inputs({[(BATCH, *shape) for shape in self.shapes]}, {self.seed})",
        ]
        if changed := self.options.changed():
            lines.append(f"options = {changed}")
        return self.source + "\n" + "\n".join(lines)
