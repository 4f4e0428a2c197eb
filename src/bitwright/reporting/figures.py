"""The report's content. Its fields are those of the JSON format."""

from dataclasses import dataclass, field

from ..nnie.cost import Cost
from ..nnie.precedents import Form
from ..tasks.figures import Evaluation, Verdict

# A histogram counts magnitudes in half octaves, from this far below the largest level to this far above it.
OCTAVES_BELOW, OCTAVES_ABOVE, BINS = 14, 2, 32


@dataclass(frozen=True)
class Row:
    """One quantized input of one op, or a result that the op rounds itself."""

    site: str
    format: str
    low: float | None  # None until there are ranges
    high: float | None
    z: int | None  # GFPQ's exponent
    weights: str  # their format, and what is folded into them
    scale: float | None = None  # an affine format's
    zero_point: int | None = None


@dataclass(frozen=True)
class Version:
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
    octaves: float  # from the smallest level to the largest
    shares: list[float]  # of all values, by bin; the outer bins also hold what lies beyond them
    zero: float  # the share that is zero before rounding, and in no bin
    flushed: float
    clipped: float  # in GFPQ, by more than one level


@dataclass(frozen=True)
class Sensitivity:
    """What one op's rounding adds to the calibrated model's squared error, relative to the outputs' variance."""

    site: str
    activations: float
    weights: float


@dataclass(frozen=True)
class Figures:
    """The fields from `examples` on are empty unless the report was made with batches."""

    target: str
    backend: str
    device: str
    frozen: bool
    rows: list[Row]
    rewrites: list[tuple[str, str]]  # each op that the chip runs in another form, and how
    floats: list[tuple[str, str]]  # each op or module that stayed float, and why
    examples: int = 0
    output_cosines: list[float] = field(default_factory=list)  # against the float model
    stages: list[Version] = field(default_factory=list)
    detailed_examples: int = 0  # how many of the examples the rest is measured on
    layers: list[Similarity] = field(default_factory=list)
    histograms: list[Histogram] = field(default_factory=list)
    sensitivity: list[Sensitivity] = field(default_factory=list)  # largest first
    # Of the files that `convert` wrote for NNIE.
    cost: Cost | None = None
    forms: list[Form] = field(default_factory=list)
    # From `convert`.
    evaluation: Evaluation | None = None
    verdict: Verdict | None = None
