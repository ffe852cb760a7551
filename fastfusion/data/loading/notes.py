"""What users are told about their data."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.loading.dataset import Dataset

_ANOMALIES = {
    "missing_joints": "{:,} missing joint positions were interpolated.",
    "wild_joints": "{:,} joint positions were impossibly far from the body, and were treated as missing.",
    "empty_frames": "{:,} frames with no body were interpolated.",
    "missing_samples": "{:,} missing sensor values were interpolated.",
    "bystanders": "{:,} bodies were left out as bystanders; data.persons keeps more.",
    "upside_down_clips": "{:,} clips show the body upside down. If it was not, their y axis is reversed.",
    "clips_not_in_metres": "{:,} clips are not in metres, and were scaled to an adult's size.",
    "clips_without_a_body": "{:,} clips with no body were left out.",
    "incomplete_clips": "{:,} clips were left out for lack of a modality.",
}


def anomalies(counts: Mapping[str, int]) -> list[str]:
    return [sentence.format(counts[name]) for name, sentence in _ANOMALIES.items() if name in counts]


def inferred(found: ClipFormat) -> list[str]:
    """What was inferred, so that the user can object."""
    sensors = f"{found.inertial_channels} channels" + f" ({', '.join(found.sensors)})" * bool(found.sensors)
    notes = [f"Inertial data is read as {sensors}."] if found.inertial_channels else []
    if layout := found.layout:
        notes.append(f"Skeletons are read as layout {layout.name}, channels {found.channels}, persons {found.persons}.")
        if layout.is_found:
            notes.append("No built-in layout fits, so the bones were found in the data; inspect --draw shows them.")
        if layout.name in ("mediapipe33", "hand21") and found.y_down and not found.image_size:
            notes.append("If x and y are shares of the image's sides, data.image_size restores the body's proportions.")
    return notes


def split(dataset: Dataset, benchmark_counts: tuple[int, int] | None) -> list[str]:
    """What would make a score on the given split mean less than it seems to."""
    train, test, notes = dataset.splits["train"], dataset.splits["test"], []
    if benchmark_counts and benchmark_counts != (len(train), len(test)):
        here, there = (
            "{:,} training and {:,} test clips".format(*n) for n in ((len(train), len(test)), benchmark_counts)
        )
        notes.append(f"There are {here}, where the benchmark has {there}.")
    if dataset.kind == "clips" and dataset.subjects is not None:
        shared = len(np.intersect1d(dataset.subjects[train], dataset.subjects[test]))
        if shared:
            who = "1 subject has" if shared == 1 else f"{shared:,} subjects have"
            notes.append(f"{who} clips in both splits, so the score is not one for new people.")
    if "val" in dataset.splits and (copies := len(dataset.copies_of_training_clips("val"))):
        notes.append(f"{copies:,} validation clips are exact copies of training clips.")
    return notes


def by_cause(messages: Collection[str]) -> list[str]:
    """Messages of the form "file: cause", with each cause stated once."""
    files = defaultdict(list)
    for message in messages:
        file, _, cause = message.partition(": ")
        files[cause].append(file)
    return [f"{', '.join(names)}: {cause}" for cause, names in files.items()]


def refusal(messages: Collection[str], *, others_are_readable: bool) -> str:
    causes = by_cause(messages)
    if not others_are_readable and len(causes) == 1 and len(messages) > 20:
        return f"none of the {len(messages):,} files can be read, all for one reason; {next(iter(messages))}"
    advice = " (data.skip_damaged leaves them out)" if others_are_readable else ""
    return f"{len(messages):,} damaged file{'s' * (len(messages) > 1)}{advice}: {' | '.join(causes)}"
