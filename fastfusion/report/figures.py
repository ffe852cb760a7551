"""The report's figures, as inline SVG in which text stays text."""

import functools
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fastfusion.files import printable
from fastfusion.inference.metrics import interval
from fastfusion.layouts import Layout
from fastfusion.report.calibration import Calibration
from fastfusion.report.probes import AttentionSample, Embedding

P = ParamSpec("P")

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#b6bcc6"
MAX_NAMED_CLASSES = 60
MAX_COUNTED_CLASSES = 30
MAX_NAME_LENGTH = 28
STRONGEST_LINKS = 6
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
}


def _as_svg(draw: Callable[P, Figure]) -> Callable[P, Markup]:
    @functools.wraps(draw)
    def render(*args: P.args, **kwargs: P.kwargs) -> Markup:
        buffer = io.StringIO()
        with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
            draw(*args, **kwargs).savefig(
                buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
            )
        svg = buffer.getvalue()
        return Markup(svg[svg.index("<svg") :])  # matplotlib has escaped the text

    return render


@_as_svg
def curves(history: list[dict[str, float]]) -> Figure:
    figure = Figure(figsize=(10, 2.8))
    panels = figure.subplots(1, 3)
    epochs = [row["epoch"] for row in history]
    for axes, key, title in zip(panels, ("loss", "top1", "lr"), ("Loss", "Top-1", "Learning rate"), strict=True):
        for column, name, colour in ((key, "training", BLUE), (f"validation_{key}", "validation", ORANGE)):
            if column in history[0]:
                marker = "o" if len(epochs) < 10 else None
                axes.plot(epochs, [row[column] for row in history], color=colour, label=name, marker=marker)
        axes.set(title=title, xlabel="epoch")
        axes.set_ylim(bottom=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, nbins=6))
    panels[1].yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels[0].legend()
    return figure


@_as_svg
def confusion(counts: np.ndarray, classes: Sequence[str]) -> Figure:
    side = min(4 + 0.18 * len(classes), 10)
    figure = Figure(figsize=(side, side))
    axes = figure.subplots()
    shares = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    axes.set(xlabel="predicted", ylabel="true")
    axes.spines[:].set(visible=True, color=GREY)
    if len(classes) <= MAX_NAMED_CLASSES:
        names = [_short(name) for name in classes]
        axes.set_xticks(range(len(classes)), names, rotation=55, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(classes)), names)
    if len(classes) <= MAX_COUNTED_CLASSES:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, size=8)
    return figure


@_as_svg
def reliability(calibration: Calibration) -> Figure:
    figure = Figure(figsize=(4.6, 4.2))
    axes = figure.subplots()
    clips, confidence, accuracy = calibration
    low, high = np.transpose(list(map(interval, accuracy, clips)))
    axes.plot([0, 1], [0, 1], color=GREY, linestyle="--")
    axes.vlines(confidence, low, high, color=BLUE, alpha=0.4)
    axes.plot(confidence, accuracy, color=BLUE, marker="o", clip_on=False)
    axes.set(xlabel="confidence", ylabel="top-1", xlim=(0, 1), ylim=(0, 1), aspect="equal")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure


@_as_svg
def embedding(embedded: Embedding) -> Figure:
    figure = Figure(figsize=(8, 6))
    axes = figure.subplots()
    axes.set_axis_off()
    palette = matplotlib.colormaps["tab10"]
    for group in np.unique(embedded.groups):
        points = embedded.points[embedded.groups == group]
        colour, marker = palette(group % 10), "os^Dv"[group // 10 % 5]
        axes.scatter(points[:, 0], points[:, 1], s=16, color=colour, marker=marker, alpha=0.75, linewidths=0)
        if len(embedded.names) <= MAX_NAMED_CLASSES:
            middle = points[np.linalg.norm(points - np.median(points, axis=0), axis=1).argmin()]
            box = {"facecolor": "white", "edgecolor": colour, "alpha": 0.8, "boxstyle": "round,pad=0.15"}
            name = _short(embedded.names[group])
            axes.annotate(name, middle, (0, 10), textcoords="offset points", ha="center", size=8, bbox=box)
    return figure


@_as_svg
def frame_counts(accuracies: dict[int, float], trained: int) -> Figure:
    figure = Figure(figsize=(6, 2.8))
    axes = figure.subplots()
    axes.axvline(trained, color=GREY, linestyle="--", label="frames in training")
    axes.plot(list(accuracies), list(accuracies.values()), color=BLUE, marker="o")
    for frames, accuracy in accuracies.items():
        axes.annotate(f"{accuracy:.1%}", (frames, accuracy), (0, 6), textcoords="offset points", ha="center", size=8)
    axes.set(xlabel="frames in testing", ylabel="top-1", xticks=list(accuracies), ylim=(0, 1.1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.legend(loc="lower right")
    return figure


@_as_svg
def attention(samples: list[AttentionSample], layout: Layout) -> Figure:
    columns = min(len(samples), 6)
    rows = -(-len(samples) // columns)
    figure = Figure(figsize=(1.7 * columns, 2.9 * rows))
    for number, sample in enumerate(samples, start=1):
        _draw_skeleton(figure.add_subplot(rows, columns, number), sample, layout)
    return figure


def _draw_skeleton(axes: Axes, sample: AttentionSample, layout: Layout) -> None:
    poses = sample.poses[np.abs(sample.poses).sum(axis=(1, 2)) > 0][..., :2]
    pose = poses[np.square(poses - poses[0]).sum(axis=(1, 2)).argmax()]
    axes.add_collection(
        LineCollection(list(np.stack([pose, pose[list(layout.parents)]], axis=1)), colors=GREY, linewidths=2)
    )
    links = np.where(np.eye(len(pose), dtype=bool), -np.inf, sample.weights)
    for joint, source in zip(*np.unravel_index(links.argsort(axis=None)[-STRONGEST_LINKS:], links.shape), strict=True):
        axes.plot(*pose[[joint, source]].T, color=BLUE, linewidth=0.8, alpha=0.7)
    received = sample.weights.mean(axis=0)
    share = (received - received.min()) / max(np.ptp(received), 1e-12)
    axes.scatter(
        pose[:, 0], pose[:, 1], s=8 + 110 * share, color=ORANGE, alpha=0.8, linewidths=0, zorder=3, clip_on=False
    )
    axes.set_title(_short(sample.label), size=9)
    axes.set_aspect("equal", adjustable="datalim")
    axes.set_axis_off()


def _short(name: str) -> str:
    name = printable(name)
    return name if len(name) <= MAX_NAME_LENGTH else name[: MAX_NAME_LENGTH - 1] + "…"
