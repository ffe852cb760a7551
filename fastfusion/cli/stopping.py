"""How the commands that train end when they are stopped or run out of memory."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from fastfusion.errors import InputError
from fastfusion.training.engine.signals import Interrupted


@contextmanager
def stopping_cleanly(recipe: str, batch_size: int) -> Iterator[None]:
    import torch

    try:
        yield
    except Interrupted as stop:
        print(stop, file=sys.stderr)
        raise typer.Exit(128 + stop.signal_number) from None
    except (MemoryError, torch.OutOfMemoryError) as error:
        raise InputError(f"{recipe}: ran out of memory; in a new --out, try a batch_size below {batch_size}") from error
