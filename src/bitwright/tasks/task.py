"""The base class of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Generic, TypeVar

from torch import Tensor

from .figures import Metric, View

Result = TypeVar("Result")  # of one image


class Task(ABC, Generic[Result]):
    """Reads a model's outputs, and scores them against the float model's or against labels.

    Attributes:
        figure: What the loss is counted in.
        limit: The most loss that is fine.
    """

    name: ClassVar[str]
    figure: ClassVar[str]
    limit: ClassVar[float]
    description: str

    @abstractmethod
    def read(self, outputs: list[Tensor], count: int) -> list[Result]:
        """Return each image's result, from the outputs of a batch, on the CPU."""

    @abstractmethod
    def against_float(self, exact: Sequence[Result], got: Sequence[Result]) -> tuple[list[Metric], float]:
        """Return how well the results agree, and the loss that labels would be expected to show."""

    def unfit_as_truth(self, exact: Sequence[Result]) -> str:
        """Return why nothing can be scored against these float results, if that is so."""
        return ""

    def match(self, result: Result, label: Any) -> Any:
        """Return as little of one image's result and label as `against_labels` needs."""
        return result, label

    def against_labels(self, matches: Sequence[Any]) -> dict[str, float]:
        """Return the metrics by name. `figure` is among them."""
        raise TypeError(f"{self.name} takes no labels")

    def views(self, pixels: Tensor, exact: Result, got: Result) -> tuple[View, View] | None:
        """Draw both results for a uint8 (C, H, W) image, if there is anything to see."""
        return None
