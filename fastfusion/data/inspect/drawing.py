"""Pictures of a clip as a model receives it."""

from pathlib import Path

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from fastfusion.data.loading.dataset import Clips
from fastfusion.data.sampling.native import Key
from fastfusion.data.sampling.settings import Sampling
from fastfusion.data.sampling.skeleton import SkeletonSampler
from fastfusion.errors import InputError
from fastfusion.files import blaming

SUFFIXES = (".png", ".svg", ".pdf", ".gif")

_PART_COLOURS = ("#444444", "#0072b2", "#d55e00", "#56b4e9", "#e69f00")
_SHEET_FRAMES = 8


def draw_clip(clips: Clips, index: int, path: Path, sampling: Sampling, key: Key = None, title: str = "") -> None:
    """Writes a contact sheet, or an animation if `path` ends in .gif. A `key` shows the training's augmentation."""
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: a picture's name must end in {', '.join(SUFFIXES)}")
    animated, title = path.suffix.lower() == ".gif", title or clips.names[index]
    has_sensors = not animated and clips.inertial is not None and clips.has("inertial")[index]
    if not (clips.has("skeleton")[index] or has_sensors):
        raise InputError(f"{clips.names[index]}: has no skeleton to draw")
    figure = Figure(layout="constrained")
    figure.suptitle(title, parse_math=False)
    stage = _Stage(figure, clips, index, sampling, key) if clips.has("skeleton")[index] else None
    with blaming(path):
        if stage and animated:
            stage.animate(figure, path)
            return
        heights = [*([2.4 * len(stage.views)] if stage else []), *([2.0] if has_sensors else [])]
        figure.set_size_inches(13, sum(heights) + 0.7)
        panels = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        if stage:
            frames = np.linspace(0, sampling.frames - 1, min(_SHEET_FRAMES, sampling.frames)).round().astype(int)
            grid = panels[0].subplots(len(stage.views), len(frames), squeeze=False)
            for column, frame in zip(grid.T, frames, strict=True):
                stage.show(frame, column)
        if has_sensors and clips.inertial is not None:
            _plot_sensors(panels[-1].subplots(), clips.inertial[index][0, :, 0])
        figure.savefig(path, dpi=100)


def _plot_sensors(axes: Axes, samples: np.ndarray) -> None:
    deviation = samples.std(0)
    lanes = 5 * np.arange(samples.shape[1])[::-1]
    axes.plot((samples - samples.mean(0)) / np.where(deviation > 0, deviation, 1) + lanes, linewidth=1)
    axes.set_yticks(lanes, [str(channel + 1) for channel in range(len(lanes))])
    axes.set(xlabel="sample", ylabel="sensor channel", xmargin=0)


class _Stage:
    """A sampled clip, seen from the front and, in 3D, from the side."""

    def __init__(self, figure: Figure, clips: Clips, index: int, sampling: Sampling, key: Key) -> None:
        self.layout = clips.format.body
        batch = SkeletonSampler(clips, sampling)([index], key)
        self.poses = batch[0, : clips.format.axes].permute(1, 3, 2, 0).numpy()  # [T,P,V,axes]
        self.views = {"front": [0, 1], "side": [2, 1]} if clips.format.axes == 3 else {"front": [0, 1]}
        self.colours = np.empty(self.layout.joints, object)
        for part, colour in zip(self.layout.parts, _PART_COLOURS, strict=False):
            self.colours[list(part)] = colour
        low, high = self.poses.min((0, 1, 2)), self.poses.max((0, 1, 2))
        reach = 0.55 * (high - low) + 0.08 * (high - low).max() + 1e-6
        reach[[0, *range(2, len(reach))]] = np.delete(reach, 1).max()
        self.limits = np.stack([(low + high) / 2 - reach, (low + high) / 2 + reach], 1)
        lines = [Line2D([], [], color=colour) for colour in _PART_COLOURS[: len(self.layout.parts)]]
        names = [name.replace("_", " ") for name in self.layout.part_names]
        figure.legend(lines, names, loc="outside lower center", ncols=len(names), frameon=False, fontsize=9)

    def show(self, frame: int, column: np.ndarray) -> list[Axes]:
        for axes, (view, plane) in zip(column, self.views.items(), strict=True):
            axes.clear()
            axes.set(xlim=self.limits[plane[0]], ylim=self.limits[plane[1]], xticks=[], yticks=[], aspect="equal")
            axes.set_title(f"{view}, frame {frame}", fontsize=9)
            for pose in self.poses[frame][self.poses[frame].any((1, 2))]:
                points = pose[:, plane]
                bones = np.stack([points, points[list(self.layout.parents)]], 1)
                axes.add_collection(LineCollection(list(bones), colors=list(self.colours), linewidths=2))
                axes.scatter(*points.T, s=8, c=list(self.colours))
        return list(column)

    def animate(self, figure: Figure, path: Path) -> None:
        figure.set_size_inches(6, 4)
        row = figure.subplots(1, len(self.views), squeeze=False)[0]
        self.show(0, row)
        figure.draw_without_rendering()
        figure.set_layout_engine("none")  # laying every frame out again takes most of the time
        FuncAnimation(figure, self.show, len(self.poses), fargs=(row,)).save(path, "pillow", fps=15, dpi=80)
