"""Progress bars and remarks, on standard error."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")


def remark(text: str) -> None:
    from rich.console import Console

    # Markup is off, since messages hold users' paths and names.
    Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True).print(text)


@contextmanager
def bar(title: str, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Gives a function that takes the share that is done."""
    from rich.console import Console
    from rich.progress import Progress

    if not shown:
        yield lambda done: None
        return
    with Progress(console=Console(stderr=True)) as progress:
        task = progress.add_task(f"{title:<12}", total=1.0)
        yield lambda done: progress.update(task, completed=done)


def track(items: Sequence[T], title: str) -> Iterator[T]:
    with bar(title) as show:
        for count, item in enumerate(items, 1):
            yield item
            show(count / len(items))
