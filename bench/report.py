"""Draws docs/performance.md's table and plot from the committed results: `python -m bench.report`."""

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from bench.results import OURS

ROOT = Path(__file__).parents[1]
RESULTS, PAGE, PLOT = ROOT / "bench/h100.csv", ROOT / "docs/performance.md", ROOT / "docs/speedups.png"
_TABLE = re.compile(r"(?<=<!-- results -->\n).*?(?=\n<!-- end of results -->)", re.DOTALL)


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


def page_with_results() -> str:
    return _TABLE.sub(lambda _: table(against_fastest_peer(pd.read_csv(RESULTS))), PAGE.read_text(encoding="utf-8"))


def plot(paired: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(9, 1 + 0.22 * len(paired)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(paired["benchmark"] + ": " + paired["problem"], paired["speedup"], color="#3b6ea5")
    axes.bar_label(bars, fmt="%.1f×", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="speed-up over the fastest peer", ylim=(len(paired) - 0.4, -0.6))
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    return figure


if __name__ == "__main__":
    PAGE.write_text(page_with_results(), encoding="utf-8")
    plot(against_fastest_peer(pd.read_csv(RESULTS))).savefig(PLOT, dpi=100)
