"""A model that a command has loaded, with what is known of it."""

from dataclasses import dataclass, field

from torch import Tensor, nn

from ..nnie import Preprocess


@dataclass
class Source:
    model: nn.Module
    size: tuple[int, int] | None = None
    channels: int = 3
    preprocess: Preprocess = field(default_factory=Preprocess)
    crop: float | None = None  # as in images.Framing
    batches: bool = True  # whether it takes more than one image at a time
    ranges: dict[str, Tensor] = field(default_factory=dict)  # from the checkpoint of a prepared model
