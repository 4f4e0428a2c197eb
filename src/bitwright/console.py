"""What the terminal shows: remarks and progress bars on standard error, and tables as text."""

import io
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_is_shown = ContextVar("is_shown", default=True)


@contextmanager
def showing_progress(shown: bool) -> Iterator[None]:
    """Hide remarks and bars inside the block, unless `shown`."""
    token = _is_shown.set(shown and _is_shown.get())
    try:
        yield
    finally:
        _is_shown.reset(token)


def remark(text: str) -> None:
    if _is_shown.get():
        print_error(text)


def print_error(text: str) -> None:
    """Print on standard error. Markup is off, since messages hold users' paths and names."""
    from rich.console import Console

    Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True).print(text)


@contextmanager
def bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share that is done."""
    from rich.console import Console
    from rich.progress import Progress

    if not _is_shown.get():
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


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], numeric: Sequence[str] = ()) -> str:
    """Return a table as text. Cells have no markup: a module named `[red]` stays as it is."""
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [Column(name, justify="right" if name in numeric else "left", overflow="fold") for name in header]
    built = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        built.add_row(*map(Text, row))
    text, width = io.StringIO(), max(shutil.get_terminal_size((120, 0)).columns, 80)
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(built)
    return "\n".join([title, *(line.rstrip() for line in text.getvalue().splitlines())])
