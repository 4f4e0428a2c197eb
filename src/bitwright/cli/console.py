"""What the commands share: output, progress bars and the choice of device."""

from collections.abc import Iterable, Sequence
from typing import Annotated, TypeVar

import torch
import typer
from rich.console import Console
from rich.progress import track

from ..errors import ArgumentError

T = TypeVar("T")

# Markup is off, since messages hold users' paths and names.
errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N.", show_default="the GPU, if there is one")]


def progress(items: Sequence[T], description: str) -> Iterable[T]:
    return track(items, f"{description:<12}", console=errors)


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise ArgumentError(
            f"Cannot use the device {name!r}: {str(error).splitlines()[0]} Try --device cpu."
        ) from error
    # TF32 has 10 bits of mantissa, which is enough to move a value onto another level.
    torch.backends.cudnn.allow_tf32 = False
    return device
