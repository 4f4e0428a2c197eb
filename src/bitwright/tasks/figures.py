"""What an evaluation finds. The fields are those of the report's JSON format."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Metric:
    name: str
    original: float | None  # the float model's; None if that is the truth
    quantized: float


@dataclass(frozen=True)
class Box:
    corners: list[float]  # left, top, right and bottom, in the view's pixels
    category: int
    label: str
    score: float


@dataclass(frozen=True)
class View:
    """One model's result on one image."""

    width: int
    height: int
    jpeg: str  # in base64
    boxes: list[Box] = field(default_factory=list)


@dataclass(frozen=True)
class Picture:
    original: View
    quantized: View


@dataclass(frozen=True)
class Evaluation:
    """A quantized model against the float one, on the same images."""

    task: str
    description: str  # how the outputs were read
    truth: str  # "labels", "float", or "function" for the user's `evaluate`
    images: int  # 0 if only that function knows
    metrics: list[Metric]
    loss: float  # how much of `figure` is lost, in its units. Against float, an estimate of what labels would show
    figure: str
    limit: float  # the most loss that is fine, unless the user says otherwise
    output_error: float | None = None  # relative; only against float
    source: str = ""  # what was run
    notes: list[str] = field(default_factory=list)
    pictures: list[Picture] = field(default_factory=list, repr=False)


@dataclass(frozen=True)
class Verdict:
    fine: bool
    reason: str
    advice: list[str]

    def __str__(self) -> str:
        head = f"Verdict: {'fine' if self.fine else 'not fine'}. {self.reason}"
        return "\n".join([head, *(f"- {each}" for each in self.advice)])
