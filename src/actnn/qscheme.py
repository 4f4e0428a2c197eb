"""Where scripts tell ActNN which samples a batch holds. Bits are allocated here without that."""

from typing import Any


class QScheme:
    num_samples: int = 1
    batch: Any = None


class QBNScheme(QScheme): ...
