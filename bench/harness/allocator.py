"""On a CPU, the peers get a C allocator that keeps freed memory, and ours gets the usual one.

By default glibc hands large blocks back to the system, and a peer with many temporaries then spends much of its time
in page faults. The setting that stops this holds for a whole process and cannot be undone. So this process takes it,
and ours is timed in a second one.
"""

import multiprocessing
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any

import torch


def _serve(connection: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):  # the first process has ended
        while call := connection.recv():
            try:
                reply = call(), ""
            except Exception as failure:
                reply = None, repr(failure)
            connection.send(reply)


@cache
def _second_process() -> Connection:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with theirs:
        context.Process(target=_serve, args=[theirs], daemon=True).start()
    return ours


def _on_threads(threads: int, call: Callable[[], Any]) -> Any:
    if threads != torch.get_num_threads():
        torch.set_num_threads(threads)
    return call()


def with_the_usual(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls it in the second process, on as many threads as this one has. It and its arguments are pickled."""
    connection = _second_process()
    try:
        connection.send(partial(_on_threads, torch.get_num_threads(), partial(function, *arguments)))
        result, failure = connection.recv()
    except (EOFError, ConnectionError):
        _second_process.cache_clear()
        failure = "it crashed"
    if failure:
        raise RuntimeError(f"the process that times ours failed: {failure}")
    return result
