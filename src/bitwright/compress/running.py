"""The `compress_activations` blocks that a thread is in. Hooks and compiled graphs outlive them, and look here."""

import random
import threading
import weakref
from typing import NamedTuple

from ..store import Saved
from .claim import Shared


class Block(NamedTuple):
    unclaimed: "weakref.WeakKeyDictionary[Saved, None]"
    shared: Shared


class _Running(threading.local):
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._spare_seeds = random.Random(0)  # autograd's threads inherit the hooks, but no block

    def seeds(self) -> random.Random:
        return self.blocks[-1].shared.seeds if self.blocks else self._spare_seeds


running = _Running()
