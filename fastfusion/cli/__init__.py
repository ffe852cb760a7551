"""The `fastfusion` command. Each subcommand imports its libraries when it runs, which keeps `--help` quick."""

import io
import sys
import warnings
from collections.abc import Sequence

import typer

from fastfusion.cli.ablate import ablate
from fastfusion.cli.baseline import baseline
from fastfusion.cli.bench import bench
from fastfusion.cli.evaluate import evaluate
from fastfusion.cli.export import export
from fastfusion.cli.inspect import inspect
from fastfusion.cli.predict import predict
from fastfusion.cli.recipes import recipes
from fastfusion.cli.train import train
from fastfusion.cli.tune import tune
from fastfusion.cli.verify import verify
from fastfusion.errors import InputError
from fastfusion.files import printable
from fastfusion.runtime.allocator import keep_freed_memory

app = typer.Typer(
    help="Train, evaluate and deploy human action recognition models on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (train, ablate, baseline, recipes, evaluate, predict, export, inspect, verify, bench, tune):
    app.command()(command)


@app.callback()
def _prepare(context: typer.Context) -> None:
    if context.invoked_subcommand != "bench":  # which times the operators as any other program gets them
        keep_freed_memory()


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as standard error does, for names that it cannot encode
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: print(f"warning: {printable(str(message))}", file=sys.stderr)
            app(arguments, prog_name="fastfusion")
    except InputError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
