"""A clip's modalities are aligned by relative time, which is only right if they last equally long."""

from collections.abc import Iterable

from fastfusion.data.core.recording import RawClip, Recording
from fastfusion.data.formats.video.timeline import timeline
from fastfusion.errors import InputError

# Devices are started and stopped by hand, so either difference is accepted.
_SECONDS, _SHARE = 1.0, 0.2


def check_durations(clip: RawClip) -> None:
    """Compares the files that have a clock. Without one, a rate is only nominal."""
    timed = check_clocks([clip.skeleton, clip.inertial])
    if timed and (video := clip.rgb) and (share := video.end - video.start) > 0:
        try:
            found = timeline(video.source)
        except InputError:  # a damaged video is reported where it is decoded
            return
        # A video with a frame for each pose is the poses' own, whatever rate it was saved with.
        if not (clip.skeleton and abs(len(found.times) - clip.skeleton.frames / share) <= 2):
            _compare(timed[0].origin, _seconds(timed[0]) / share, video.source, found.seconds)


def check_clocks(recordings: Iterable[Recording | None]) -> list[Recording]:
    """Compares a skeleton with sensors, and returns those that have a clock."""
    timed = [own for own in recordings if own and own.times is not None and own.frames > 1]
    if len(timed) == 2:
        _compare(timed[0].origin, _seconds(timed[0]), timed[1].origin, _seconds(timed[1]))
    return timed


def _seconds(recording: Recording) -> float:
    assert recording.times is not None
    return float(recording.times[-1] - recording.times[0]) * recording.frames / (recording.frames - 1)


def _compare(one: object, seconds: float, other: object, other_seconds: float) -> None:
    if abs(seconds - other_seconds) > max(_SECONDS, _SHARE * max(seconds, other_seconds)):
        raise InputError(
            f"{one}: lasts {seconds:.1f} s, but {other} of the same clip lasts {other_seconds:.1f} s. "
            "Trim the longer, or leave one out with data.modalities"
        )
