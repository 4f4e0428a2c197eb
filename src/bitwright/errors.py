"""What the library raises and warns with."""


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
