"""What the terminal shows: remarks and progress bars on standard error, and tables as text."""

import io
import re
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
_is_shown = ContextVar("is_shown", default=True)
# Control characters but the line break, those that reorder or break a line, and a file name's undecodable bytes.
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_RULE = "\N{BOX DRAWINGS LIGHT HORIZONTAL}"


def printable(text: str) -> str:
    """Spell out the characters that a terminal or a browser would obey, since text holds users' paths and names."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def for_stdout(text: str) -> str:
    """Return printable text that `print` can encode."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not _RULE.encode(encoding, "ignore"):
        text = text.replace(_RULE, "-")
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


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
    encoding = getattr(sys.stderr, "encoding", None) or "utf-8"
    with suppress(OSError):  # a terminal that has hung up must not keep the work from being saved
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), file=sys.stderr, flush=True)


@contextmanager
def bar(title: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that takes the share that is done."""
    from rich.console import Console
    from rich.progress import Progress

    if not _is_shown.get():
        yield lambda done: None
        return
    progress = Progress(console=Console(stderr=True))
    task = progress.add_task(f"{title:<12}", total=1.0)
    try:
        progress.start()
        yield lambda done: progress.update(task, completed=done)
    finally:
        with suppress(OSError, SystemExit):  # as in `print_error`; rich exits on a broken pipe
            progress.stop()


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
        built.add_row(*(Text(printable(cell).replace("\n", r"\n")) for cell in row))
    text, width = io.StringIO(), max(shutil.get_terminal_size((120, 0)).columns, 80)
    Console(file=text, width=width, color_system=None, force_jupyter=False).print(built)
    return "\n".join([printable(title), *(line.rstrip() for line in text.getvalue().splitlines())])
