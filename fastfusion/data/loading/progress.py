"""Progress bars for the slow steps before training: reading clips, decoding videos and computing features."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

QUIET_SECONDS = 1.0  # work that is done sooner shows nothing
LOG_SECONDS = 30.0

Item = TypeVar("Item")


def _bar(console: Console) -> Progress:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


@contextlib.contextmanager
def reading_bar() -> Iterator[Callable[[int, int], None]]:
    """Shows on standard error while clips are parsed, if that is a terminal, and then disappears."""
    with _bar(Console(stderr=True)) as bar:
        task = bar.add_task("Reading clips", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def tracked(items: Iterable[Item], total: int, description: str) -> Iterator[Item]:
    """`items`, with a bar on standard error once they prove slow. A log file gets a line now and then instead."""
    console = Console(stderr=True, quiet=os.environ.get("RANK", "0") != "0", highlight=False)
    bar, due = _bar(console), time.monotonic() + QUIET_SECONDS
    task = bar.add_task(description, total=total)
    with contextlib.ExitStack() as showing:
        for done, item in enumerate(items, 1):
            yield item
            bar.advance(task)
            if time.monotonic() >= due and not bar.live.is_started:
                due = time.monotonic() + LOG_SECONDS
                if console.is_terminal:
                    showing.enter_context(bar)
                else:
                    console.print(f"{description}: {done:,} of {total:,}")
