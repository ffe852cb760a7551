"""The docs' tables for a CPU, with each number of threads apart."""

import re
from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from fastfusion.bench.harness.machine import short_name, threads_of, without_threads
from fastfusion.bench.harness.ratios import Pair, against_fastest_peer, pairs
from fastfusion.bench.harness.results import OURS, SWEEP, Row
from fastfusion.bench.harness.sources import is_stale
from fastfusion.bench.harness.tables import figure, lacks_compiled_peer, span, speedups, sweep_summary, table
from fastfusion.files import counted

WORST_POINTS = 5
HEADLINES = {  # a pattern for the benchmark and its problems
    "CSA and MAG, either memory format": r"(csa|mag) .*",
    "`axis_attention`, 4 and 12 tokens": r"axis_attention 200×4×12×.*",
    "`beta_attention`, 102 tokens": r"beta_attention 96×4×102×.*",
    "`beta_attention`, 2,048 tokens": r"beta_attention 1×4×2048×.*",
    "MAFormer's training step": r"maformer .*",
    "A live window's network, against onnxruntime": r"live_window .*network alone",
}
UNCOMPILED = "†"


def is_of_a_cpu(row: Row) -> bool:
    """A rehearsal of `qualify` also runs on a CPU, but its jobs stand for a GPU's."""
    return threads_of(row.machine) is not None and not row.job


def _by_machine(rows: Sequence[Row]) -> dict[str, list[Row]]:
    machines = sorted({row.machine for row in rows}, key=lambda name: (without_threads(name), threads_of(name)))
    return {machine: [row for row in rows if row.machine == machine] for machine in machines}


def _threads(machine: str) -> str:
    return counted(threads_of(machine) or 0, "thread")


def _results(rows: Sequence[Row]) -> Iterator[str]:
    for machine, own in _by_machine([row for row in rows if row.benchmark != SWEEP]).items():
        yield from (f"On {machine}:", speedups(against_fastest_peer(own), own))
        yield from (f"Ours **failed** at {row.problem}: `{row.note}`" for row in own if row.is_ours and row.failed)


def _step(rows: Sequence[Row]) -> str:
    lines = [
        (peer.problem, threads_of(peer.machine), peer.contender, figure(peer), f"{pair.speedup:.2f}×")
        for pair in pairs(row for row in rows if row.benchmark == "maformer")
        for peer in [pair.other]
    ]
    return table(("Step", "Threads", "Peer", "Its time", "Our speed-up"), lines) if lines else ""


def _sweeps(rows: Sequence[Row]) -> Iterator[str]:
    for machine, own in _by_machine([row for row in rows if row.benchmark == SWEEP]).items():
        yield from (f"On {_threads(machine)}:", sweep_summary(own, WORST_POINTS))


def sections(rows: Sequence[Row]) -> dict[str, str]:
    return {
        "cpu": "\n\n".join(_results(rows)) or "A CPU is unmeasured.",
        "cpu step": _step(rows) or "These steps are unmeasured.",
        "cpu sweep": "\n\n".join(_sweeps(rows)) or "The sweep is unmeasured on a CPU.",
    }


def _cell(text: str, found: Sequence[Pair], rows: Sequence[Row]) -> str:
    uncompiled = any(lacks_compiled_peer(pair, rows) for pair in found)
    return text + f" {UNCOMPILED}" * uncompiled + ", **stale**" * any(is_stale(pair.ours) for pair in found)


def _column(rows: Sequence[Row]) -> Iterator[str]:
    chosen = against_fastest_peer(rows)
    for pattern in HEADLINES.values():
        found = [pair for pair in chosen if re.fullmatch(pattern, f"{pair.ours.benchmark} {pair.ours.problem}")]
        yield _cell(f"{span([pair.speedup for pair in found], 1)}×", found, rows) if found else "unmeasured"
    if not (points := [pair for pair in chosen if pair.ours.benchmark == SWEEP]):
        yield "unmeasured"
        return
    ratios = [pair.speedup for pair in points]
    failures = sum(row.failed for row in rows if (row.benchmark, row.contender) == (SWEEP, OURS))
    text = f"{geometric_mean(ratios):.1f}× (worst {min(ratios):.2f}×)" + f", {failures} failed" * bool(failures)
    yield _cell(text, points, rows)


def headline(rows: Sequence[Row]) -> str:
    machines = _by_machine(rows)
    columns = [list(_column(own)) for own in machines.values()]
    if all(cell == "unmeasured" for column in columns for cell in column):
        return "The present CPU kernels are unmeasured."
    works = (*HEADLINES, "Random shapes, geometric mean")
    text = table(("Work", *map(_threads, machines)), zip(works, *columns, strict=True))
    where = f"These are speed-ups over the fastest peer on {' and '.join(dict.fromkeys(map(short_name, machines)))}."
    legend = f" {UNCOMPILED} marks a figure for which some problem had no compiled peer." * (UNCOMPILED in text)
    return f"{text}\n\n{where}{legend}"
