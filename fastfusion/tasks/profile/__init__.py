"""What a run's training clips looked like, so that it can tell a clip that it cannot judge."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from fastfusion.data import Clips, Dataset
from fastfusion.tasks.profile.measures import MEASURES, OF_MODALITY
from fastfusion.tasks.profile.spread import Spread

MAX_CLIPS = 4000  # that a profile is learned from
RESIZED = "Bodies that are in another unit than in training were scaled to the training clips' size."

C = TypeVar("C", bound=Clips)


def learn_profile(dataset: Dataset, train: np.ndarray) -> dict[str, Any]:
    """As JSON values: the spread of each measure of each modality, over the clips `train`."""
    profile: dict[str, Any] = {}
    for modality, measure in OF_MODALITY.items():
        clips = np.random.default_rng(0).permutation(train[dataset.has(modality)[train]])[:MAX_CLIPS]
        rows = defaultdict(list)
        for index in clips:
            for name, values in measure(getattr(dataset, modality)[index], dataset.format).items():
                rows[name].append(values)
        known = dataset.subjects is not None and len(set(dataset.subjects[clips])) > 1
        groups = np.unique(np.asarray(dataset.subjects)[clips] if known else clips, return_inverse=True)[1]
        profile[modality] = {
            name: Spread.fit(np.array(values), groups, MEASURES[name].tolerance).to_dict()
            for name, values in rows.items()
        }
    return profile


class Profile:
    """An empty one, which is what a run of format 1 has, finds nothing unusual."""

    def __init__(self, learned: Mapping[str, Any]) -> None:
        self._spreads = {
            modality: {name: Spread.from_dict(fields) for name, fields in spreads.items()}
            for modality, spreads in learned.items()
        }

    def screen(
        self, clips: C, indices: np.ndarray, *, any_length: bool = False, mend: bool = True
    ) -> tuple[C, list[str | None]]:
        """The clips with what is certain mended, and for each of `indices` the reason to give it no label, if any.

        Only a unit of length is certain: nothing else makes a body of the usual shape too large or too small.
        """
        reasons, factors = [], {}
        for index in indices:
            unusual = self._unusual(clips, index, any_length)
            if mend and [name for name, _ in unusual] == ["size"]:
                factors[index] = np.exp(-unusual.pop()[1][0])
            reasons.append(next((MEASURES[name].complaint(offsets) for name, offsets in unusual), None))
        return _resized(clips, factors) if factors else clips, reasons

    def _unusual(self, clips: Clips, index: int, any_length: bool) -> list[tuple[str, np.ndarray]]:
        """The names of the measures that are past their limits, with their offsets."""
        unusual = []
        for modality, spreads in self._spreads.items():
            store = getattr(clips, modality)
            if not spreads or store is None or not store.frames[index]:
                continue
            measured = OF_MODALITY[modality](store[index], clips.format)
            for name, measure in MEASURES.items():
                if name in spreads and spreads[name].distance(measured[name]) > spreads[name].limit:
                    offsets = spreads[name].offsets(measured[name])
                    if measure.side * offsets[0] >= 0 and not (any_length and name == "length"):
                        unusual.append((name, offsets))
        return unusual


def _resized(clips: C, factors: Mapping[int, float]) -> C:
    assert clips.skeleton is not None
    store = dataclasses.replace(clips.skeleton, values=clips.skeleton.values.copy())
    for index, factor in factors.items():
        store[index][..., : clips.format.axes] *= factor
    return dataclasses.replace(clips, skeleton=store, notes=[*clips.notes, RESIZED])
