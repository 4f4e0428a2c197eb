"""Where ActNN keeps `QBNScheme`."""

from .qscheme import QBNScheme, QScheme

__all__ = ["QBNScheme", "QScheme"]
