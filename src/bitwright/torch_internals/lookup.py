"""Find private names so that a missing one costs only the feature that needs it."""

import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from ..errors import BitwrightError

_TESTED = "2.11 to 2.14"


class TorchVersionError(BitwrightError, RuntimeError):
    """This torch lacks something that the feature needs."""


def unsupported(feature: str, cause: object) -> TorchVersionError:
    return TorchVersionError(
        f"{feature} needs a private part of PyTorch that differs in torch {torch.__version__} ({cause}). "
        f"Upgrade bitwright, or install a torch from {_TESTED}."
    )


class Missing:
    """Stands in for a function that this torch lacks. It is false, and raises when it is called."""

    def __init__(self, path: str, feature: str) -> None:
        self.path, self.feature = path, feature

    def __bool__(self) -> bool:
        return False

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise unsupported(self.feature, f"{self.path} is missing")


def find(path: str) -> Any:
    """Return the object at "module:attribute", or None."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def needed(path: str, feature: str) -> Any:
    """Return the function at "module:attribute", or a `Missing`."""
    return find(path) or Missing(path.replace(":", "."), feature)


@contextmanager
def needed_for(feature: str) -> Iterator[None]:
    """Name the feature if a block or function misses a private name. Hot paths use a bare `try`, which is free."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        raise unsupported(feature, error) from error
