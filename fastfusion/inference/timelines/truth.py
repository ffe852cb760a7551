"""Labelled recordings, set on a timeline."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastfusion.data import Dataset
from fastfusion.data.loading.stretches import Stretch, read_stretches
from fastfusion.inference.timelines.scores import Labelled
from fastfusion.inference.windows import TIMED, Span, Timeline
from fastfusion.recipes.recipe import Recipe
from fastfusion.runs.selection import load_options, places_in


@dataclass(frozen=True)
class Truth:
    """A recording from the position `first` up to `last`.

    Attributes:
        actions: of its segments in order, as places among the run's actions. Idle time has no segment.
        bounds: [segments, 2], their positions.
    """

    name: str
    subject: str
    timeline: Timeline
    first: float
    last: float
    actions: np.ndarray
    bounds: np.ndarray

    def against(self, predicted: list[Span], names: Sequence[str]) -> Labelled:
        seconds, rows = self.timeline.seconds, zip(self.bounds.tolist(), self.actions, strict=True)
        truth = [Span(seconds(start), seconds(end), names[action], 1.0) for (start, end), action in rows]
        return Labelled(self.name, self.subject, seconds(self.first), seconds(self.last), truth, predicted)


def read_truth(
    recipe: Recipe, dataset: Dataset, clips: np.ndarray, actions: Sequence[str], modalities: Sequence[str], fps: float
) -> list[Truth]:
    """The recordings around `clips`. A label that is none of `actions` is idle time."""
    places = places_in(actions, dataset.classes)[dataset.labels]
    timed = [modality for modality in TIMED if modality in modalities]
    return [_truth(stretch, places, fps) for stretch in read_stretches(dataset, clips, load_options(recipe), timed)]


def _truth(stretch: Stretch, places: np.ndarray, fps: float) -> Truth:
    timeline = Timeline.of(stretch.tracks, next(iter(stretch.tracks)), fps)
    edges, actions = np.append(timeline.positions, timeline.length), places[stretch.clips]
    bounds = edges[stretch.bounds]
    # A segment before a gap in the clock ends with its last frame.
    bounds[:, 1] = np.minimum(bounds[:, 1], edges[stretch.bounds[:, 1] - 1] + 2)
    kept = (actions >= 0) & (bounds[:, 1] > bounds[:, 0])
    first, last = edges[[stretch.first, stretch.last]].tolist()
    return Truth(stretch.name, stretch.subject, timeline, first, last, actions[kept], bounds[kept])
