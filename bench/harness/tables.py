"""Rows as Markdown tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from fastfusion.bench.harness.compiling import is_compiled
from fastfusion.bench.harness.machine import short_name, threads_of
from fastfusion.bench.harness.ratios import Pair, against_fastest_peer
from fastfusion.bench.harness.results import NOT_RUN, OK, OURS, SWEEP, WRONG, Row
from fastfusion.bench.harness.sources import is_stale


def table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    cells = ([str(cell).replace("|", r"\|") for cell in line] for line in (header, ["---"] * len(header), *lines))
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def figure(row: Row) -> str:
    if row.value is None:
        return ""
    in_ms = row.unit == "µs" and row.value >= 1000 and threads_of(row.machine)
    value, unit = (row.value / 1e3, "ms") if in_ms else (row.value, row.unit)
    return f"{value:,.{0 if value >= 100 else 1}f} {unit}"


def measured_on(row: Row) -> str:
    return short_name(row.machine) + ", **stale**" * is_stale(row)


def memory(row: Row) -> str:
    return "" if row.peak_mib is None else f"{row.peak_mib:,.{0 if row.peak_mib >= 10 else 1}f}"


def share_of_floor(row: Row) -> str:
    return f"{row.floor_us / row.value:.0%}" if row.floor_us and row.value else ""


def span(values: Sequence[float], digits: int) -> str:
    return " to ".join(dict.fromkeys(f"{value:,.{digits}f}" for value in (min(values), max(values))))


def _peers(pair: Pair, rows: Sequence[Row]) -> list[Row]:
    key = (pair.ours.machine, pair.ours.benchmark, pair.ours.problem)
    return [row for row in rows if (row.machine, row.benchmark, row.problem) == key and not row.is_ours]


def lacks_compiled_peer(pair: Pair, rows: Sequence[Row]) -> bool:
    """onnxruntime counts as one, since it optimises the whole graph."""
    right = [row.contender for row in _peers(pair, rows) if row.status == OK]
    return not any(is_compiled(name) or name == "onnxruntime" for name in right)


def peer_name(pair: Pair, rows: Sequence[Row]) -> str:
    """The peer, and whatever about the other peers may flatter the ratio."""
    if pair.other.status == WRONG:
        return f"{pair.other.contender} (it gave wrong gradients in our run, cause not isolated)"
    peers, remarks = _peers(pair, rows), []
    if wrong := [f"“{row.contender}”" for row in peers if row.status == WRONG]:
        remarks.append(f"{' and '.join(wrong)} failed the check")
    if lacks_compiled_peer(pair, rows):
        remarks.append("no right compiled peer was timed")
    elif any(row.status == NOT_RUN for row in peers):
        remarks.append("some peers are not timed yet")
    return pair.other.contender + f" ({'; '.join(remarks)})" * bool(remarks)


def speedups(chosen: Sequence[Pair], rows: Sequence[Row]) -> str:
    def line(pair: Pair) -> tuple[str, ...]:
        ours, peer = pair
        both = f"{memory(ours)} / {memory(peer)}" if memory(ours) and memory(peer) else ""
        times = (figure(ours), f"{figure(peer)}, {peer_name(pair, rows)}", f"{pair.speedup:.2f}×")
        return ours.benchmark, ours.problem, *times, share_of_floor(ours), both, measured_on(ours)

    device = "CPU" if any(threads_of(pair.ours.machine) for pair in chosen) else "GPU"
    header = ("Benchmark", "Problem", "Ours", "Fastest peer", "Speed-up", "Floor", "Peak MiB, ours / peer", device)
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
        if lacking := sum(lacks_compiled_peer(pair, rows) for pair in points):
            parts.append(f"No compiled peer was timed at {lacking} of these {len(points)} points.")
    paired = {pair.ours.problem for pair in points}
    if lines := [
        f"- {row.problem}: " + (f"**failed**, `{row.note}`" if row.failed else "no peer was timed")
        for row in rows
        if row.contender == OURS and row.problem not in paired
    ]:
        parts += ["Points without a ratio:", "\n".join(lines)]
    return "\n\n".join(parts)
