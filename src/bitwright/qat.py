"""Version 1 of whole-model pickles names modules under `bitwright.qat`. Importing `pickles` provides them."""

from . import pickles  # noqa: F401

__path__: list[str] = []
