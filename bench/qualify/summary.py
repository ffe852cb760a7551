"""What a GPU's rows come to: how far each stage has got, and the figures that say which parts earn their keep."""

from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import geometric_mean, median

from fastfusion.bench.harness.ratios import against_fastest_peer, pairs
from fastfusion.bench.harness.results import FAILED, NOT_RUN, OK, SWEEP, Row
from fastfusion.bench.harness.sources import is_stale
from fastfusion.bench.harness.tables import figure, peer_name, table
from fastfusion.bench.qualify.jobs import Stage
from fastfusion.bench.qualify.ledger import JOB, endings
from fastfusion.files import counted

STALE = "stale"


def state(ending: Row) -> str:
    return STALE if ending.status != NOT_RUN and is_stale(ending) else ending.status


def progress(rows: Sequence[Row], stages: Sequence[Stage]) -> str:
    def line(stage: Stage) -> tuple[object, ...]:
        counts = Counter(map(state, endings(rows, stage.name)))
        numbers = (counts[OK], counts[FAILED], counts[STALE], counts[NOT_RUN]) if counts else (0, 0, 0, "all")
        return f"`{stage.name}`", stage.purpose, *numbers

    return table(("Stage", "What it runs", "Jobs passed", "Failed", "Stale", "Not run"), map(line, stages))


def worth(rows: Sequence[Row]) -> Iterator[str]:
    """A line each on the fusions, replay and the tuner, from current rows only."""
    rows = [row for row in rows if row.status == OK and row.contender != JOB and not is_stale(row)]
    fusions, replay = ([p for p in pairs(rows) if p.ours.benchmark == name] for name in ("fusions", "replay"))
    if not fusions:
        yield "Fusions across operators: unmeasured."
    for pair in fusions:
        times = f"{figure(pair.ours)} with them, {figure(pair.other)} without"
        yield f"Fusions across operators: they save {1 - 1 / pair.speedup:.1%} of MAFormer's step ({times})."
    if saved := sorted(1 - 1 / pair.speedup for pair in replay):
        spread = f"the median of {len(saved)} calls, which range from {saved[0]:.1%} to {saved[-1]:.1%}"
        yield f"Replay of launches: it saves {median(saved):.1%} of a small eager call ({spread})."
    else:
        yield "Replay of launches: unmeasured."
    if gains := sorted((row.value, row.problem) for row in rows if row.benchmark == "tuner" and row.value):
        best, where = gains[-1]
        yield f"Tuning: its largest gain over {len(gains)} points of the sweep is {best - 1:.1%}, at {where}."
    else:
        yield "Tuning: unmeasured."


def _speeds(rows: Sequence[Row]) -> Iterator[str]:
    chosen = [pair for pair in against_fastest_peer(rows) if not is_stale(pair.ours)]
    for pair in chosen:
        if pair.ours.benchmark == "maformer":
            peer = f"{peer_name(pair, rows)} at {figure(pair.other)}"
            yield f"MAFormer's step, {pair.ours.problem}: {figure(pair.ours)}, {pair.speedup:.2f}× against {peer}."
    if ratios := [pair.speedup for pair in chosen if pair.ours.benchmark == SWEEP]:
        slower = f"{sum(ratio < 1 for ratio in ratios)} slower than a peer, the worst at {min(ratios):.2f}×"
        yield f"The sweep: a geometric mean of {geometric_mean(ratios):.2f}× over {len(ratios)} points, {slower}."


def failures(rows: Sequence[Row], stages: Sequence[Stage]) -> list[Row]:
    return [row for stage in stages for row in endings(rows, stage.name) if state(row) == FAILED]


def summary(rows: Sequence[Row], stages: Sequence[Stage], most: int = 10) -> str:
    faults = [f"FAILED {row.job}: {row.note}"[:240] for row in failures(rows, stages)]
    if len(faults) > most:
        faults[most:] = [f"and {len(faults) - most} more"]
    causes = Counter(f"{row.note} ({s.name})" for s in stages for row in endings(rows, s.name) if row.status == NOT_RUN)
    skipped = [
        f"Not run, {counted(count, 'job')}: {cause}" for cause, count in causes.items() if "not reached" not in cause
    ]
    parts = (progress(rows, stages), "\n".join([*_speeds(rows), *worth(rows)]), "\n".join(skipped + faults))
    return "\n\n".join(filter(None, parts))
