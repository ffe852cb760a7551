"""How a benchmark gets along with the other processes of `qualify`. Run by itself, it never waits."""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

alone: Callable[[], AbstractContextManager[object]] = nullcontext
"""Inside, every other job is paused. Compile nothing there: a paused job may hold the compiler's lock."""


@contextmanager
def one_at_a_time() -> Iterator[None]:
    """For long work that fills the GPU. Other jobs go on, but none enters such a block."""
    with Path(__file__).open("rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
