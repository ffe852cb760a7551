"""Rows as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from bench.harness.machine import short_name
from bench.harness.ratios import Pair, against_fastest_peer, pairs
from bench.harness.results import NOT_RUN, OK, OURS, SWEEP, WRONG, Row
from bench.harness.sources import is_stale


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in (header, ["---"] * len(header), *lines))
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def figure(row: Row) -> str:
    return "" if row.value is None else f"{row.value:,.{0 if row.value >= 100 else 1}f} {row.unit}"


def measured_on(row: Row) -> str:
    return short_name(row.machine) + ", **stale**" * is_stale(row)


def memory(row: Row) -> str:
    return "" if row.peak_mib is None else f"{row.peak_mib:,.0f}"


def _share_of_floor(row: Row) -> str:
    return f"{row.floor_us / row.value:.0%}" if row.floor_us and row.value else ""


def every_row(rows: Sequence[Row]) -> str:
    """A peer's ratio is its time over ours on the same problem."""
    ratios = {pair.other: f"{pair.speedup:.2f}" for pair in pairs(rows)}
    header = ("Benchmark", "Problem", "Contender", "Result", "× ours", "Peak MiB", "Share of floor", "Note")

    def line(row: Row) -> tuple[str, ...]:
        names = (row.benchmark, row.problem, row.contender)
        note = f"{row.status}: " * (row.status != OK) + row.note
        return *names, figure(row), ratios.get(row, ""), memory(row), _share_of_floor(row), note

    return table(header, map(line, rows))


def peer_name(pair: Pair, rows: Sequence[Row]) -> str:
    """The peer, and whatever about the other peers may flatter the ratio."""
    if pair.other.status == WRONG:
        return f"{pair.other.contender} (it gave wrong gradients in our run, cause not isolated)"
    key = (pair.ours.machine, pair.ours.benchmark, pair.ours.problem)
    peers = [row for row in rows if (row.machine, row.benchmark, row.problem) == key and not row.is_ours]
    remarks = []
    if wrong := [f"“{row.contender}”" for row in peers if row.status == WRONG]:
        remarks.append(f"{' and '.join(wrong)} failed the check")
    if not any(row.status == OK and row.contender.startswith(("compiled", "Flex")) for row in peers):
        remarks.append("no right compiled peer was timed")
    elif any(row.status == NOT_RUN for row in peers):
        remarks.append("some peers are not timed yet")
    return pair.other.contender + f" ({'; '.join(remarks)})" * bool(remarks)


def speedups(chosen: Iterable[Pair], rows: Sequence[Row]) -> str:
    def line(pair: Pair) -> tuple[str, ...]:
        ours, peer = pair
        both = f"{memory(ours)} / {memory(peer)}" if memory(ours) and memory(peer) else ""
        times = (figure(ours), f"{figure(peer)}, {peer_name(pair, rows)}", f"{pair.speedup:.2f}×")
        return ours.benchmark, ours.problem, *times, _share_of_floor(ours), both, measured_on(ours)

    header = ("Benchmark", "Problem", "Ours", "Fastest peer", "Speed-up", "Floor", "Peak MiB, ours / peer", "GPU")
    return table(header, map(line, chosen))


def _totals(name: str, points: list[Pair]) -> tuple[object, ...]:
    ratios, stale = [pair.speedup for pair in points], sum(is_stale(pair.ours) for pair in points)
    slower = sum(ratio < 1 for ratio in ratios)
    return name, len(ratios), slower, f"{min(ratios):.2f}×", f"{geometric_mean(ratios):.2f}×", stale


def sweep_summary(rows: Sequence[Row], worst: int | None = None) -> str:
    """The points with the worst ratios first, then the totals. Points that have no ratio are named, never dropped."""
    rows = [row for row in rows if row.benchmark == SWEEP]
    points, parts = sorted(against_fastest_peer(rows), key=lambda pair: pair.speedup), []
    if points:
        operators = defaultdict(list)
        for pair in points:
            operators[pair.ours.problem.split()[0]].append(pair)
        header = ("Operator", "Points", "Slower than a peer", "Worst", "Geometric mean", "Stale")
        totals = (_totals(*group) for group in (*operators.items(), ("**All**", points)))
        parts += [speedups(points[:worst], rows), table(header, totals)]
    paired = {pair.ours.problem for pair in points}
    if lines := [
        f"- {row.problem}: " + (f"**failed**, `{row.note}`" if row.failed else "no peer was timed")
        for row in rows
        if row.contender == OURS and row.problem not in paired
    ]:
        parts += ["Points without a ratio:", "\n".join(lines)]
    return "\n\n".join(parts)
