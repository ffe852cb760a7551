"""A progress bar for `load`."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress


@contextlib.contextmanager
def reading_bar() -> Iterator[Callable[[int, int], None]]:
    """Shows on standard error while clips are parsed, if that is a terminal, and then disappears."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Reading clips", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
