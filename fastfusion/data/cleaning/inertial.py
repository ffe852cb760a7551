"""The steps from recorded sensor values to a stored clip."""

import functools
import itertools

import numpy as np

from fastfusion.data.cleaning.steps import Draft, Step
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.recording import Recording
from fastfusion.data.formats.names import AXES, SENSOR_NAMES, channel_name
from fastfusion.data.formats.tables.units import QUANTITY, SIZE
from fastfusion.errors import InputError

# Words that make an acceleration another quantity: without gravity, or gravity alone.
_OTHER_QUANTITY = frozenset({"user", "linear", "lin", "free", "body", "gravity"})


def inertial_steps(form: ClipFormat) -> list[Step]:
    return [TakeSensors(form), FillSamples(form)]


def channel_list(form: ClipFormat) -> str:
    named = itertools.zip_longest(form.sensors, form.sensor_units, fillvalue="")
    return ", ".join(f"{name} in {unit}" if unit else name for name, unit in named)


class TakeSensors(Step):
    """The reader has already resampled a file that has a clock."""

    def describe(self) -> str:
        order = channel_list(self.format) or "in the order of the training files"
        return (
            f"Record {self.format.inertial_channels} channels ({order}), in the units of the training files. "
            f"If the samples have times, interpolate them linearly to {self.format.inertial_rate:g} Hz."
        )

    def apply(self, draft: Draft) -> None:
        draft.values = fit_inertial(draft.recording, self.format)[None, :, None]


class FillSamples(Step):
    def describe(self) -> str:
        return "Interpolate samples that are missing or not finite linearly over time, in each channel."

    def apply(self, draft: Draft) -> None:
        origin, samples = draft.recording.origin, draft.values[0, :, 0]
        known = np.isfinite(samples)
        missing = known.size - int(np.count_nonzero(known))
        if 2 * missing > known.size:
            raise InputError(f"{origin}: most samples are missing; is there a pause, or a stale timestamp?")
        for channel in np.flatnonzero(~known.all(0)) if missing else ():
            rows = np.flatnonzero(known[:, channel])
            if not len(rows):
                raise InputError(f"{origin}: sensor channel {channel + 1} has no values")
            samples[:, channel] = np.interp(np.arange(len(samples)), rows, samples[rows, channel])
        draft.anomalies["missing_samples"] += missing
        draft.check_magnitude()


def fit_inertial(recording: Recording, clip_format: ClipFormat) -> np.ndarray:
    """A copy [T,C], with the format's channels in its order and its units. Refuses a recording of other sensors."""
    samples, wanted = recording.values[0, :, 0], clip_format.sensors
    try:
        places = _places(recording.sensors, wanted, samples.shape[1], clip_format.inertial_channels)
    except ValueError as error:
        raise InputError(f"{recording.origin}: {error}") from error
    samples = samples.take(places, 1)
    for channel, needed in enumerate(clip_format.sensor_units if recording.sensor_units else ()):
        stated = recording.sensor_units[places[channel]]
        if stated and needed and stated != needed:
            if QUANTITY[stated] != QUANTITY[needed]:
                raise InputError(f"{recording.origin}: channel {channel + 1} is in {stated}, but {needed} is needed")
            samples[:, channel] *= SIZE[stated] / SIZE[needed]
    return samples


@functools.lru_cache(maxsize=64)
def _places(held: tuple[str, ...], wanted: tuple[str, ...], width: int, needed_width: int) -> list[int]:
    """Where each wanted channel is held: by name, and by position only if no name says otherwise."""
    have, need = ([frozenset(channel_name(name).split()) for name in names] for names in (held, wanted))
    if have and need:
        if places := _by_name(have, need):
            return places
        nameless = any(not any(map(_sensor, names)) for names in (have, need))
        if not (
            nameless and len(have) == len(need) and all(_may_be(a, b, need) for a, b in zip(have, need, strict=True))
        ):
            raise ValueError(
                f"has the channels {', '.join(held)}, but {', '.join(wanted)} are needed; "
                "rename those that are the same, or choose channels that all files share with data.sensor_columns"
            )
    if width != needed_width:
        raise ValueError(f"has {width} sensor channels, but {needed_width} are needed; data.sensor_columns can choose")
    kinds = [(_sensor(name), min(name & set(AXES), default="")) for name in have]
    if not need and all(map(all, kinds)) and len(set(kinds)) == len(kinds) and kinds != sorted(kinds):
        raise ValueError(
            f"has the channels {', '.join(held)}, and the training files named none. If these were in this order, "
            "remove the names; otherwise list them as acc x, y, z, then gyro, then mag"
        )
    return list(range(width))


def _by_name(have: list[frozenset[str]], need: list[frozenset[str]]) -> list[int]:
    """Equal names first. Then one name may say more than the other, as "wrist acc x" and "acc x" do."""
    places = {channel: have.index(name) for channel, name in enumerate(need) if name in have}
    spare = set(range(len(have))) - set(places.values())
    for channel, name in enumerate(need):
        if channel not in places:
            alike = [place for place in spare if _says_more(have[place], name) or _says_more(name, have[place])]
            places |= {channel: alike[0]} if len(alike) == 1 else {}
    return [places[channel] for channel in range(len(need))] if len(set(places.values())) == len(need) else []


def _says_more(name: frozenset[str], other: frozenset[str]) -> bool:
    return other <= name and not ("acc" in other and (name - other) & _OTHER_QUANTITY)


def _sensor(name: frozenset[str]) -> str:
    return min(name & set(SENSOR_NAMES), default="")


def _may_be(name: frozenset[str], other: frozenset[str], needed: list[frozenset[str]]) -> bool:
    return name == other or (name not in needed and len((name | other) & set(AXES)) < 2)
