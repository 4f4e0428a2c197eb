"""What the library raises and warns with."""

import importlib
from typing import Any


class BitwrightError(Exception):
    """Base of every error that the library raises on purpose."""


class BitwrightWarning(UserWarning):
    """The call succeeded, but did something that the caller may not expect."""


class ArgumentError(BitwrightError, ValueError):
    """An argument or an input file cannot be used."""


class PlanError(BitwrightError, RuntimeError):
    """A prepared model ran in a way that its plan does not cover."""


class ExportError(BitwrightError):
    """The model cannot be written for the chip. Nothing was written."""


class CheckpointError(BitwrightError, RuntimeError):
    """A checkpoint does not belong to the model. Nothing was loaded."""


def require(module: str, extra: str) -> Any:
    """Import a module that only an extra installs, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ArgumentError(f'This needs {module}. In bitwright\'s folder, run: pip install ".[{extra}]"') from error
