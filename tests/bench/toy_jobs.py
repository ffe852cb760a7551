"""Jobs that misbehave in known ways. They do not import torch, so their processes start at once."""

import os
import signal
import subprocess
import sys
import time

from fastfusion.bench.harness import turns
from fastfusion.bench.harness.results import FAILED, OURS, Row

ROW = Row("toy", "", OURS, 1.0)
_TICKING = "import sys, time\nwhile True: print(file=open(sys.argv[1], 'a')); time.sleep(0.002)"


def passing():
    yield ROW


def failing_a_check():
    yield Row("toy", "odd", OURS, None, note="dx is off", status=FAILED)


def beside_a_failed_peer():
    yield from (ROW, Row("toy", "", "peer", None, note="no such kernel", status=FAILED))


def raising():
    yield ROW
    raise ValueError("a bad shape")


def crashing():
    yield ROW
    print("last words")
    os.kill(os.getpid(), signal.SIGKILL)


def hanging():
    yield ROW
    time.sleep(600)


def hanging_while_timing():
    with turns.alone():
        yield from hanging()


def out_of_memory_once(marker):
    if not marker.exists():
        marker.touch()
        raise RuntimeError("CUDA out of memory")
    yield ROW


def compiling(ticks):
    """Its child adds to a file for ever."""
    yield ROW
    subprocess.run([sys.executable, "-c", _TICKING, ticks])


def grows(ticks, seconds):
    before, give_up = ticks.stat().st_size, time.monotonic() + seconds
    while ticks.stat().st_size == before and time.monotonic() < give_up:
        time.sleep(0.01)
    return ticks.stat().st_size > before


def timing(ticks):
    assert grows(ticks, 30)
    with turns.alone():
        time.sleep(0.2)  # a write may be under way
        assert not grows(ticks, 0.3)
    assert grows(ticks, 30)
    yield ROW
