"""Catching sensor channels that are none, whatever their names and their files' format.

One file cannot tell a label from an axis that is dead. Several can, since the label differs between them.
"""

import numpy as np

from fastfusion.data.core.recording import Recording
from fastfusion.data.formats.tables.trends import ENOUGH_ROWS, book_of, is_steady, time_is_last
from fastfusion.errors import InputError

_FEWEST_CLIPS = 3
_MOST_CHANGES = 4  # of a label within a clip; a slow sensor whose samples are repeated changes more often


def check_channels(origin: object, sample: list[Recording]) -> None:
    """`sample` holds clips of the same channels."""
    clips = [recording.values[0, :, 0] for recording in sample]
    could_be_samples = clips and not sample[0].sensors and clips[0].shape[1] >= ENOUGH_ROWS
    if could_be_samples and all(len(clip) > 1 and time_is_last(clip[None]) for clip in clips):
        samples, width = clips[0].shape
        raise InputError(
            f"{origin}: sensor data of [{samples}, {width}] looks like [channels, samples]; transpose it. "
            f'If there really are {width} channels, set data.sensor_columns to ["1-{width}"]'
        )
    clips = [clip for clip in clips if len(clip) >= ENOUGH_ROWS]
    if len(clips) < _FEWEST_CLIPS:
        return
    names = sample[0].sensors or [str(number + 1) for number in range(clips[0].shape[1])]
    faults = {name: _fault([clip[:, channel] for clip in clips]) for channel, name in enumerate(names)}
    others = ", ".join(f'"{name}"' for name, fault in faults.items() if not fault)
    moving = np.any([(clip != clip[0]).any(0) for clip in clips], 0)
    if not any(moves and not fault for moves, fault in zip(moving, faults.values(), strict=True)):
        return  # there is no measurement to tell them from
    for name, fault in faults.items():
        if fault:
            raise InputError(
                f"{origin}: the sensor channel {name} {fault}, which could give away the class. "
                f"List the real channels in data.sensor_columns, as in [{others[:300]}]"
            )


def _fault(columns: list[np.ndarray]) -> str:
    columns = [known for column in columns if len(known := column[np.isfinite(column)])]
    if all(is_steady(column) and np.count_nonzero(np.diff(column)) <= _MOST_CHANGES for column in columns):
        differs = len({float(value) for column in columns for value in np.unique(column)}) > 1
        return "stands still within clips but differs between them, as a label does" if differs else ""
    return (
        "runs like a clock or a counter" if all(book_of(column) in ("clock", "counter") for column in columns) else ""
    )
