"""Our times as ratios to the fastest peer's."""

from statistics import geometric_mean

import pandas as pd

from bench.harness.results import OURS, SWEEP


def against_fastest_peer(results: pd.DataFrame) -> pd.DataFrame:
    """One row for each problem: ours, and beside it (as "peer_…") the fastest other contender that has a time."""
    timed, problem = results[results["unit"].isin(["µs", "ms"]) & results["value"].notna()], ["benchmark", "problem"]
    timed = timed[~timed["benchmark"].isin(["data", "epoch_rate"])]  # these measure overhead, against a bare step
    peers = timed[~timed["contender"].str.startswith(OURS)].sort_values("value").drop_duplicates(problem)
    paired = timed[timed["contender"] == OURS].merge(peers.set_index(problem).add_prefix("peer_"), on=problem)
    return paired.assign(speedup=paired["peer_value"] / paired["value"])


def table(paired: pd.DataFrame) -> str:
    def time(value: float, unit: str) -> str:
        return f"{value:,.{1 if unit == 'ms' else 0}f} {unit}"

    lines = [
        "| Benchmark | Problem | Ours | Fastest peer | Speed-up | Floor | Peak MiB, ours / peer |",
        "| --- " * 7 + "|",
    ]
    for row in paired.to_dict("records"):
        peer = f"{time(row['peer_value'], row['unit'])}, {row['peer_contender']}"
        floor = "" if pd.isna(row["floor_us"]) else f"{row['floor_us'] / row['value']:.0%}"
        memory = (
            ""
            if pd.isna(row["peak_mib"] + row["peer_peak_mib"])
            else f"{row['peak_mib']:,.0f} / {row['peer_peak_mib']:,.0f}"
        )
        cells = (row["benchmark"], row["problem"], time(row["value"], row["unit"]), peer, f"{row['speedup']:.2f}×")
        lines.append(f"| {' | '.join((*cells, floor, memory))} |")
    return "\n".join(lines)


def _totals(name: str, speedups: list[float]) -> str:
    slower = sum(speedup < 1 for speedup in speedups)
    return f"| {name} | {len(speedups)} | {slower} | {min(speedups):.2f}× | {geometric_mean(speedups):.2f}× |"


def sweep_summary(results: pd.DataFrame, worst: int | None = None) -> str:
    """The points with the worst ratios first, then the totals. Points that have no ratio are named, never dropped."""
    results = results[results["benchmark"] == SWEEP]
    paired = against_fastest_peer(results).sort_values("speedup")
    parts = []
    if len(paired):
        operators = paired.groupby(paired["problem"].str.split().str[0], sort=False)["speedup"]
        totals = [_totals(str(name), list(speedups)) for name, speedups in (*operators, ("**All**", paired["speedup"]))]
        header = ["| Operator | Points | Slower than a peer | Worst | Geometric mean |", "| --- " * 5 + "|"]
        parts += [table(paired[:worst]), "\n".join(header + totals)]
    ours = results[(results["contender"] == OURS) & ~results["problem"].isin(paired["problem"])]
    if lines := [
        f"- {row['problem']}: " + (f"**failed**, `{row['note']}`" if pd.isna(row["value"]) else "no peer was timed")
        for row in ours.to_dict("records")
    ]:
        parts += ["Points without a ratio:", "\n".join(lines)]
    return "\n\n".join(parts)
