"""Working out the format of a user's own clips from a sample of them."""

import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np

from fastfusion.data.cleaning.actors import Body, find_bodies
from fastfusion.data.cleaning.check_axes import check_joint_after_joint, check_not_sensors
from fastfusion.data.cleaning.check_channels import check_channels
from fastfusion.data.cleaning.find_layout import check_layout, choose_layout
from fastfusion.data.cleaning.skeleton import in_order_of
from fastfusion.data.cleaning.timing import clock_of
from fastfusion.data.core.catalogue import Catalogue
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.limits import MAX_PERSONS
from fastfusion.data.core.options import LoadOptions
from fastfusion.data.core.recording import Recording
from fastfusion.errors import InputError
from fastfusion.layouts import HAND21, KINECT20, Layout

_SAMPLE_SIZE = 15


def settle_format(
    origin: object, catalogue: Catalogue, modalities: Collection[str], options: LoadOptions
) -> ClipFormat:
    """The options where they speak, and otherwise what most clips say, so that the odd file is the one blamed.

    `persons` is an upper bound until every clip has been read.
    """
    found = catalogue.format or ClipFormat()
    layout = options.resolved_layout()
    if found.layout and "skeleton" in modalities:
        joints, channels = found.layout.joints, found.channels
        if (layout and layout.joints != joints) or not set(options.channels or "") <= set(channels):
            raise InputError(
                f"{origin}: has {joints} joints and channels {channels}; check data.layout and data.channels"
            )
        if layout and layout != found.layout:
            actors = _actors(_sample(catalogue, "skeleton", modalities), channels, found.confidence_threshold)
            check_layout(origin, layout, [body.coordinates for body in actors])
    if catalogue.format is None:
        if skeletons := list(_sample(catalogue, "skeleton", modalities)):
            found = _skeleton_format(origin, skeletons, layout, catalogue.persons, options)
            rates = [clock.rate for clock in map(clock_of, skeletons) if clock]
            if 2 * len(rates) > len(skeletons):
                found = dataclasses.replace(found, frame_rate=statistics.median_high(rates))
        if signals := list(_sample(catalogue, "inertial", modalities)):
            width = statistics.mode(signal.values.shape[-1] for signal in signals)
            names = statistics.mode([signal.sensors for signal in signals if len(signal.sensors) == width] or [()])
            usual = [signal for signal in signals if (signal.sensors, signal.values.shape[-1]) == (names, width)]
            if not options.sensor_columns:
                check_channels(origin, usual)
            units = [signal.sensor_units for signal in usual if names]
            found = dataclasses.replace(
                found,
                inertial_channels=width,
                sensors=names,
                sensor_units=statistics.mode([*filter(None, units)] or [()]),
                inertial_clock=any(signal.times is not None for signal in signals),
            )
    return dataclasses.replace(
        found,
        layout=(layout or found.layout) if "skeleton" in modalities else None,
        channels=options.channels or found.channels,
        persons=options.persons or found.persons,
        min_confidence=options.min_confidence,
        image_size=options.image_size,
        inertial_channels=found.inertial_channels if "inertial" in modalities else 0,
        inertial_rate=options.inertial_rate,
        frame_rate=options.frame_rate or found.frame_rate,
        **options.column_choices,
    )


def _sample(catalogue: Catalogue, modality: str, wanted: Collection[str]) -> Iterator[Recording]:
    """A readable clip from each of several stretches of the catalogue. Damaged ones are reported later."""
    entries = [entry for entry in catalogue.entries if modality in entry.modalities and modality in wanted]
    stretch = len(entries) // _SAMPLE_SIZE + 1
    for start in range(0, len(entries), stretch):
        for entry in entries[start : start + stretch]:
            with contextlib.suppress(InputError):
                yield getattr(entry.read([modality]), modality)
                break


def _skeleton_format(
    origin: object, sample: list[Recording], layout: Layout | None, persons: int | None, options: LoadOptions
) -> ClipFormat:
    shape = statistics.mode(recording.values.shape[2:] for recording in sample)
    sample, width = [recording for recording in sample if recording.values.shape[2:] == shape], shape[1]
    plain_arrays = not any(recording.channels or recording.tracks is not None for recording in sample)
    if plain_arrays and not options.channels and all(recording.values.shape[::3] == (3, 2) for recording in sample):
        raise InputError(
            f"{origin}: the arrays could be [3 axes, T, V, 2 persons] or [3 persons, T, V, 2 axes]. "
            "Save the first kind as [P,T,V,C]; for the second, set data.channels to xy"
        )
    if plain_arrays and not (layout or options.channels):
        check_not_sensors(origin, sample)
    named = [recording.channels for recording in sample if recording.channels]
    found = statistics.mode(named) if named else {2: "xy", 4: "xyzc"}.get(width)
    channels = options.channels or found
    doubtful = width == 3 and _looks_like_scores(np.concatenate([r.values.reshape(-1, 3) for r in sample]))
    # Only the Kinect has this many joints, and it measures depth. In an image, x and y would be pixels.
    from_kinect = shape[0] == KINECT20.joints and not any((np.abs(r.values) > 10).any() for r in sample)
    if channels is None and doubtful and not from_kinect:
        raise InputError(f"{origin}: the third channel could be depth or confidence. Set data.channels to xyz or xyc")
    channels = channels or "xyz"
    tracked = any(recording.tracks is not None for recording in sample)
    taken = _where_possible(lambda recording: recording.with_channels(channels), sample)
    scores = np.concatenate([[], *(recording.values[..., -1].ravel() for recording in taken)])
    full_confidence = 100.0 if channels.endswith("c") and (scores > 5).sum() > (scores > 0).sum() / 2 else 1.0
    layout, actors = _layout_and_actors(origin, sample, layout, channels, options.min_confidence * full_confidence)
    return ClipFormat(
        layout,
        channels,
        persons=persons or (1 if tracked else MAX_PERSONS),
        y_down=_is_y_down(layout, actors, channels),
        rescale=True,
        rank_bodies=True,
        full_confidence=full_confidence,
        shallow_depth=doubtful and channels == "xyz",
    )


def _layout_and_actors(
    origin: object, sample: list[Recording], stated: Layout | None, channels: str, threshold: float
) -> tuple[Layout, list[Body]]:
    """What the user states, else what the files' names say, else what the coordinates show."""
    layout = stated or statistics.mode([recording.layout for recording in sample if recording.layout] or [None])
    if layout is None:
        check_joint_after_joint(origin, [recording.values[0] for recording in sample if not recording.channels])
        names = statistics.mode(recording.joint_names for recording in sample)
        actors = _actors([recording for recording in sample if recording.joint_names == names], channels, threshold)
        nobody = np.zeros((1, sample[0].values.shape[2], 2))
        return choose_layout(origin, [body.coordinates for body in actors] or [nobody], names), actors
    actors = _actors(_where_possible(functools.partial(in_order_of, layout), sample), channels, threshold)
    if stated:
        check_layout(origin, stated, [body.coordinates for body in actors])
    return layout, actors


def _actors(sample: Iterable[Recording], channels: str, threshold: float) -> list[Body]:
    taken = _where_possible(lambda recording: recording.with_channels(channels), sample)
    return [body for recording in taken for body in find_bodies(recording, threshold, 1, rank=True)[0]]


def _where_possible(change: Callable[[Recording], Recording], sample: Iterable[Recording]) -> Iterator[Recording]:
    for recording in sample:
        with contextlib.suppress(InputError):
            yield change(recording)


def _is_y_down(layout: Layout, actors: list[Body], channels: str) -> bool:
    if not layout.has_legs:
        return channels != "xyz" or layout == HAND21  # these come from images
    return sum(body.stands_along_y(layout, -1) - body.stands_along_y(layout, 1) for body in actors) > 0


def _looks_like_scores(points: np.ndarray) -> bool:
    """Whether the last channel of points [N,3] could be confidence."""
    points = points[np.isfinite(points).all(1) & (points[:, 2] != -1) & points.any(1)]
    if not len(points):
        return False
    # Scores stray a little from [0, 1], and some tools write percentages beside pixels.
    low, high = np.quantile(points[:, 2].astype(np.float64), [0.05, 0.95])
    in_pixels = points[:, :2].max() > 100 and (points[:, :2] >= 0).mean() > 0.9
    return bool(low >= -0.02 and high <= (100 if in_pixels else 1.5))
