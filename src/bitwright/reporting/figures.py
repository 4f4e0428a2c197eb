"""The report's content. Its fields are those of the JSON format."""

from dataclasses import dataclass, field
from pathlib import Path

from ..errors import ArgumentError
from ..files import PathLike, staged

# A histogram counts magnitudes in half octaves, from this far below the window's top to this far above it.
OCTAVES_BELOW, OCTAVES_ABOVE, BINS = 14, 2, 32


@dataclass(frozen=True)
class Row:
    """One quantized input of one op, or a result that the op rounds itself."""

    site: str
    format: str
    low: float | None  # None until there are ranges
    high: float | None
    z: int | None  # GFPQ's window
    weights: str  # their format, and what is folded into them
    scale: float | None = None  # an affine format's
    zero_point: int | None = None


@dataclass(frozen=True)
class Stage:
    """The outputs of one version of the model, against those of the float one."""

    name: str
    sqnr: float | None  # in dB, at the last layers; None for the float model itself
    divergence: float | None  # KL. This and the rest are None unless the model gives class scores
    agreement: float | None  # how often the top class is the float model's
    accuracy: float | None


@dataclass(frozen=True)
class Similarity:
    """One tensor against the float model's, with all the error that has built up before it."""

    site: str
    cosine: list[float]  # for each stage after the float one
    sqnr: list[float]


@dataclass(frozen=True)
class Histogram:
    site: str
    kind: str  # "activation" or "weight"
    octaves: float  # the window's width
    shares: list[float]  # of all values, by bin; the outer bins also hold what lies beyond them
    zero: float  # the share that is zero before rounding, and in no bin
    flushed: float
    clipped: float  # in GFPQ, by more than one level


@dataclass(frozen=True)
class Blame:
    """What one op's rounding adds to the calibrated model's squared error, relative to the outputs' variance."""

    site: str
    activations: float
    weights: float


@dataclass(frozen=True)
class Report:
    """`print` it for tables. The fields from `examples` on are empty unless it was made with batches."""

    target: str
    backend: str
    device: str
    frozen: bool
    rows: list[Row]
    rewrites: list[tuple[str, str]]  # each op that the chip runs in another form, and how
    floats: list[tuple[str, str]]  # each op or module that stayed float, and why
    examples: int = 0
    output_cosines: list[float] = field(default_factory=list)  # against the float model
    stages: list[Stage] = field(default_factory=list)
    detailed_examples: int = 0  # how many of the examples the rest is measured on
    layers: list[Similarity] = field(default_factory=list)
    histograms: list[Histogram] = field(default_factory=list)
    sensitivity: list[Blame] = field(default_factory=list)  # largest first

    def __str__(self) -> str:
        from .terminal import as_text

        return as_text(self)

    def save(self, path: PathLike) -> None:
        """As one self-contained page if the name ends in .html, or as data if in .json."""
        from .page import as_html
        from .stored import as_json

        path = Path(path)
        write = {".html": as_html, ".htm": as_html, ".json": as_json}.get(path.suffix.lower())
        if write is None or path.is_dir():
            raise ArgumentError(f"A report cannot be saved as {path}. Give a file name that ends in .html or .json.")
        with staged(path.parent) as stage:
            (stage / path.name).write_text(write(self), "utf-8", "replace")

    @staticmethod
    def load(path: PathLike) -> "Report":
        """A report that this or an earlier release saved as JSON."""
        from .stored import from_json

        return from_json(Path(path))
