"""Imports what only an extra installs."""

import importlib
from types import ModuleType

from .errors import ArgumentError


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ArgumentError(f'This needs {module}. In bitwright\'s folder, run: pip install ".[{extra}]"') from error
