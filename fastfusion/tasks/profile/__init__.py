"""What a run's training clips looked like, so that it can tell a clip that it cannot judge."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from fastfusion.data import ClipFormat, Clips, Dataset
from fastfusion.layouts import BUILT_IN
from fastfusion.tasks.profile.measures import MEASURES, OF_MODALITY, of_skeleton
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
            name: Spread.fit(np.array(values), groups, MEASURES[name].tolerance, MEASURES[name].signed).to_dict()
            for name, values in rows.items()
        }
    return profile


class ClipJudge:
    """Judges one clip at a time, in plain NumPy. With an empty profile, as in format 1, nothing is unusual."""

    def __init__(self, learned: Mapping[str, Any]) -> None:
        self._spreads = {
            modality: {name: Spread.from_dict(fields) for name, fields in spreads.items()}
            for modality, spreads in learned.items()
        }

    def judge(
        self, clip: dict[str, np.ndarray], form: ClipFormat, *, any_length: bool = False, mend: bool = True
    ) -> tuple[dict[str, np.ndarray], str | None, str | None]:
        """The clip with what is certain mended, the reason to give it no label, and a note on the mending.

        A cause is certain if undoing it, and nothing else, makes the clip like the training clips in every measure.
        """
        known = {
            modality: clip[modality] for modality, spreads in self._spreads.items() if spreads and modality in clip
        }
        reason = self._reason(known, form, any_length)
        if reason and mend and "skeleton" in known:
            for skeleton, note in self._mends(clip["skeleton"], form):
                if not self._reason(known | {"skeleton": skeleton}, form, any_length):
                    return clip | {"skeleton": skeleton}, None, note
        return clip, reason, None

    def _reason(self, clip: Mapping[str, np.ndarray], form: ClipFormat, any_length: bool) -> str | None:
        for modality, values in clip.items():
            spreads, measured = self._spreads[modality], OF_MODALITY[modality](values, form)
            for name, measure in MEASURES.items():
                if name in spreads and spreads[name].distance(measured[name]) > spreads[name].limit:
                    offsets = spreads[name].offsets(measured[name])
                    if measure.side * offsets[0] >= 0 and not (any_length and name == "length"):
                        return measure.complaint(offsets)
        return None

    def _mends(self, skeleton: np.ndarray, form: ClipFormat) -> Iterator[tuple[np.ndarray, str]]:
        """Other readings of a clip with the same movement, each with the note that it needs."""
        if size := self._spreads["skeleton"].get("size"):
            resized = skeleton.copy()
            resized[..., : form.axes] /= np.exp(size.offsets(of_skeleton(skeleton, form)["size"]))
            yield resized, RESIZED
        names = form.body.joint_names
        for layout in BUILT_IN.values():
            if layout.joint_names != names and sorted(layout.joint_names) == sorted(names):
                order = [layout.joint_names.index(name) for name in names]
                yield skeleton[:, :, order], f"Joints in the order of {layout.name} were put in the run's order."


class Profile(ClipJudge):
    def screen(
        self, clips: C, indices: np.ndarray, *, any_length: bool = False, mend: bool = True
    ) -> tuple[C, list[str | None]]:
        """The clips with what is certain mended, and for each of `indices` the reason to give it no label, if any."""
        reasons, skeletons, notes = [], {}, []
        stores = {modality: getattr(clips, modality) for modality in self._spreads}
        for index in indices:
            clip = {modality: store[index] for modality, store in stores.items() if store and store.frames[index]}
            clip, reason, note = self.judge(clip, clips.format, any_length=any_length, mend=mend)
            if note:
                skeletons[index] = clip["skeleton"]
                notes.append(note)
            reasons.append(reason)
        if skeletons and clips.skeleton:
            store = dataclasses.replace(clips.skeleton, values=clips.skeleton.values.copy())
            for index, skeleton in skeletons.items():
                store[index][...] = skeleton
            clips = dataclasses.replace(clips, skeleton=store, notes=[*clips.notes, *dict.fromkeys(notes)])
        return clips, reasons
