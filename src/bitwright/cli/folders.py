"""Image files as batches, read anew on each pass."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..images import Framing
from ..nnie import Preprocess


@dataclass(frozen=True)
class _Passes:
    paths: Sequence[Path]
    size: int
    load: Callable[[Sequence[Path]], Any]

    def __iter__(self) -> Iterator[Any]:
        return (self.load(self.paths[start : start + self.size]) for start in range(0, len(self.paths), self.size))


@dataclass(frozen=True)
class ImageBatches:
    framing: Framing
    preprocess: Preprocess
    size: int

    def load(self, paths: Sequence[Path]) -> Tensor:
        return self.preprocess(self.framing.load_all(paths))

    def shuffled(self, paths: Sequence[Path]) -> _Passes:
        """In one fixed order, but not the folder's, which is often by class."""
        return _Passes(_mixed(paths), self.size, self.load)

    def labelled(self, labels: Mapping[Path, int]) -> _Passes:
        def load(paths: Sequence[Path]) -> tuple[Tensor, Tensor]:
            return self.load(paths), torch.tensor([labels[path] for path in paths])

        return _Passes(_mixed(sorted(labels)), self.size, load)


def _mixed(paths: Sequence[Path]) -> list[Path]:
    return random.Random(0).sample(paths, len(paths))
