"""The windows that a timeline run learns from. Each is labelled with the state of its middle frame."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastfusion import data
from fastfusion.data import Dataset
from fastfusion.data.loading.assembly import ClipsBuilder
from fastfusion.data.loading.progress import tracked
from fastfusion.errors import InputError
from fastfusion.inference.timelines.decoder import PHASES
from fastfusion.inference.timelines.grid import Grid
from fastfusion.inference.timelines.truth import Truth
from fastfusion.inference.windows import Rates
from fastfusion.recipes.recipe import Recipe
from fastfusion.tasks.timeline import TimelinePlan, states_of

_ENOUGH_WINDOWS = 20_000
_MOST_BYTES = 1 << 30


def draw_windows(
    recipe: Recipe, dataset: Dataset, truths: Sequence[Truth], rates: Rates, plan: TimelinePlan
) -> Dataset:
    """A dataset of cleaned windows. Its "train" lists the draws of all the epochs, so a window may be there often."""
    grids = [Grid.at_pace(plan.window, plan.stride, rates.pace(t.timeline), t.first, t.last) for t in truths]
    spacing = _spacing(truths, grids, plan)
    candidates = [_candidates(truth, grid, spacing) for truth, grid in zip(truths, grids, strict=True)]
    steps, states, weights = (np.concatenate(column) for column in zip(*candidates, strict=True))
    owners = np.repeat(np.arange(len(truths)), [len(own[0]) for own in candidates])

    spans = sum(len(truth.actions) for truth in truths)
    in_epoch = max(round(recipe.timeline.windows_per_span * spans), recipe.min_steps_per_epoch * recipe.batch_size)
    # Evenly spaced draws give each state its due share, which independent ones would only do on average.
    count, random = in_epoch * recipe.epochs, np.random.default_rng(recipe.seed)
    drawn = np.searchsorted(weights.cumsum() / weights.sum(), (np.arange(count) + random.random()) / count)
    chosen, repeats = np.unique(drawn.clip(max=len(steps) - 1), return_counts=True)

    builder = ClipsBuilder(dataclasses.replace(dataset.format, frame_rate=dataset.format.frame_rate or rates.training))
    kept = np.zeros(len(chosen), bool)
    for row, window in enumerate(tracked(chosen, len(chosen), "Cutting windows")):
        truth, grid = truths[owners[window]], grids[owners[window]]
        kept[row] = _append(builder, truth.name, grid.clip(truth.timeline, rates, steps[window]))
    if not kept.any():
        raise InputError(f"{dataset.origin}: no window of {plan.window} frames holds enough to train on")
    clips, owners, nothing = builder.finish(trim_persons=False), owners[chosen[kept]], np.empty(0, np.int64)
    fields: dict[str, Any] = {
        "labels": states[chosen[kept]],
        "subjects": None if dataset.subjects is None else np.array([truth.subject for truth in truths])[owners],
        "recordings": owners.astype(str),
        "hashes": np.zeros((len(clips), 3), np.uint64),
        "splits": {"train": np.repeat(np.arange(len(clips)), repeats[kept]), "val": nothing, "test": nothing},
    }
    fields |= {"names": clips.names, "skeleton": clips.skeleton, "inertial": clips.inertial, "videos": None}
    return dataclasses.replace(dataset, classes=states_of(plan.actions), **fields)


def _spacing(truths: Sequence[Truth], grids: Sequence[Grid], plan: TimelinePlan) -> float:
    """The strides from one window to the next that may be drawn: a frame on little data, and at most one stride unless
    the windows would take over `_MOST_BYTES`. They never take more than that or than the recordings themselves."""
    overlap, size = plan.window / plan.stride, 0.0
    for truth in truths:
        share = (truth.last - truth.first) / truth.timeline.length
        size += share * sum(track.values.nbytes for track in truth.timeline.tracks.values())
    fine = np.clip(sum(grid.steps for grid in grids) / _ENOUGH_WINDOWS, 1 / plan.stride, 1)
    return float(max(fine, overlap * min(size / _MOST_BYTES, 1)))


def _candidates(truth: Truth, grid: Grid, spacing: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The steps of a recording's windows, which need not be whole, with their states and their weights."""
    steps = np.arange(0, (grid.last - grid.first) / grid.stride, spacing) - 0.5
    starts, ends = truth.bounds.T
    # A start or an end is what lies near enough to the boundary for the window to show it.
    edge = np.minimum(ends - starts, grid.window) / PHASES
    borders = np.r_[grid.first, np.stack([starts, starts + edge, ends - edge, ends], 1).ravel(), grid.last]
    of_parts = np.r_[0, np.c_[1 + PHASES * truth.actions[:, None] + np.arange(PHASES), np.zeros_like(ends)].ravel()]
    parts = np.searchsorted(borders, grid.first + (steps + 0.5) * grid.stride + 1e-6).clip(1, len(borders) - 1) - 1
    # A part is drawn by the root of its length, so that half a second is not drowned out by half a minute.
    weights = np.maximum(np.diff(borders)[parts] / grid.window, 1 / PHASES) ** -0.5
    return steps, of_parts[parts].astype(np.int64), weights


def _append(builder: ClipsBuilder, name: str, window: dict[str, Any]) -> bool:
    """As in prediction, a window without a body is left to the other modality, and one without either is skipped."""
    try:
        if window:
            builder.append(name, builder.clean(data.RawClip(**window)))
    except data.NoBodyError:
        return _append(builder, name, {modality: part for modality, part in window.items() if modality != "skeleton"})
    return bool(window)
