"""Draws docs/performance.md's tables and plot from the committed results: `python -m bench.report`."""

import re
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from bench.harness.ratios import against_fastest_peer, sweep_summary, table
from bench.harness.results import SWEEP

ROOT = Path(__file__).parents[1]
RESULTS, PAGE, PLOT = ROOT / "bench/h100.csv", ROOT / "docs/performance.md", ROOT / "docs/speedups.png"
CPU_RESULTS = ROOT / "bench/cpu.csv"
SWEEP_RESULTS, WORST_POINTS = ROOT / "bench/sweep.csv", 10


def _paired() -> pd.DataFrame:
    results = pd.read_csv(RESULTS)
    return against_fastest_peer(results[results["benchmark"] != SWEEP])


def _sweep() -> str:
    if not SWEEP_RESULTS.exists():
        return "The sweep is unmeasured."
    results = pd.read_csv(SWEEP_RESULTS)
    return f"The worst points, and all of them, on {results['machine'][0]}:\n\n{sweep_summary(results, WORST_POINTS)}"


def _cpu() -> str:
    times = pd.read_csv(CPU_RESULTS).pivot_table("value", "problem", "contender", sort=False)
    lines = [f"| Step | Ours | {' | '.join(f'Against {peer}' for peer in times.columns[1:])} |"]
    lines.append("| --- " * (len(times.columns) + 1) + "|")
    for problem, (ours, *peers) in times.iterrows():
        lines.append(f"| {problem} | {ours:,.0f} ms | {' | '.join(f'{peer / ours:.2f}×' for peer in peers)} |")
    return "\n".join(lines)


def _fill(page: str, name: str, text: str) -> str:
    return re.sub(rf"(?<=<!-- {name} -->\n).*?(?=\n<!-- end of {name} -->)", lambda _: text, page, flags=re.DOTALL)


def page_with_results() -> str:
    page = PAGE.read_text(encoding="utf-8")
    for name, text in (("results", table(_paired())), ("sweep", _sweep()), ("cpu", _cpu())):
        page = _fill(page, name, text)
    return page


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
    plot(_paired()).savefig(PLOT, dpi=100)
