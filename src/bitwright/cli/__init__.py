"""The `bitwright` command."""

import warnings

import typer

from ..errors import BitwrightError, BitwrightWarning
from ..progress import remark
from .compare import compare
from .convert import convert
from .demo import demo
from .simulate import simulate

app = typer.Typer(
    help="Quantized training for PyTorch that matches the chip.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _command in (demo, convert, simulate, compare):
    app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("default", BitwrightWarning)
        warnings.showwarning = lambda message, *_, **__: remark(f"Warning: {message}")
        try:
            app(arguments, prog_name="bitwright")
        except BitwrightError as error:
            remark(f"Error: {error}")
            raise SystemExit(2) from None
