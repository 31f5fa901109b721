"""The `fp8ir` command. Each subcommand imports torch and numba only if it needs them."""

import atexit
import functools
import gc
from collections.abc import Callable
from typing import Annotated

import typer

from fp8ir import __version__
from fp8ir.cli.bench import bench
from fp8ir.cli.check import check
from fp8ir.cli.dump import dump
from fp8ir.cli.explain import explain
from fp8ir.cli.output import show_error
from fp8ir.cli.run import run
from fp8ir.ir import Fp8irError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000
"""Graphs have few cycles, so frequent collections would only walk the same nodes again and again."""

app = typer.Typer(
    help="A compiler for FP8: PyTorch functions in, fused Hopper kernels out.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # markup would swallow the brackets of a type
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fp8ir {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def _add_command(command: Callable[..., None]) -> None:
    @functools.wraps(command)
    def without_traceback(**options: object) -> None:
        try:
            command(**options)
        except Fp8irError as error:
            show_error(error)
            raise typer.Exit(1) from None

    app.command()(without_traceback)


_add_command(dump)
_add_command(run)
_add_command(explain)
_add_command(check)
_add_command(bench)


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python searches everything for cycles as it exits
    app(prog_name="fp8ir")
