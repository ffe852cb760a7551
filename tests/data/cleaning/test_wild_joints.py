import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.data import ClipFormat
from fastfusion.data.cleaning.skeleton import skeleton_steps
from tests.data.bodies import performance

ALL = slice(None)
IN_METRES = ClipFormat(layouts.KINECT20)
IN_PIXELS = ClipFormat(layouts.KINECT20, "xy", y_down=True, rescale=True, rank_bodies=True)
both_units = pytest.mark.parametrize(("form", "metre"), [(IN_METRES, 1), (IN_PIXELS, 200)], ids=["metres", "pixels"])


def assert_as_if_missing(clip, place, form):
    gap = clip.copy()
    gap[place] = np.nan
    wild, expected = data.read_clips([clip], form), data.read_clips([gap], form)
    np.testing.assert_array_equal(wild.skeleton[0], expected.skeleton[0])
    assert wild.anomalies == expected.anomalies | {"wild_joints": np.isfinite(clip[place][..., 0]).sum()}
    assert any("impossibly far" in note for note in wild.notes)


@both_units
@pytest.mark.parametrize(
    ("frames", "joints", "metres"),
    [
        (20, 7, 2.5),
        (20, 7, 1e30),
        (0, 3, 10),
        (-1, 15, 10),
        (0, 1, 0.8),
        (slice(10, 13), slice(4, 8), 3),
        (slice(5, 20), 11, 50),
        (30, slice(0, 14), 50),
        (0, ALL, 20),
    ],
    ids=["one", "huge", "first", "last", "centre", "an arm", "long", "most joints", "all joints"],
)
def test_a_wild_joint_is_cleaned_as_a_missing_one(form, metre, frames, joints, metres):
    clip = performance(1, axes=form.axes)
    clip[frames, joints, 0] += metres * metre
    assert_as_if_missing(clip, (frames, joints), form)


@both_units
@pytest.mark.parametrize("value", [9999, -9999, np.finfo(np.float32).max])
@pytest.mark.parametrize("place", [(9, 2), (ALL, 15), (slice(0, 40), ALL), (slice(5, None), slice(8, None))], ids=str)
def test_markers_are_missing_however_common(form, metre, value, place):
    clip = performance(1, axes=form.axes)
    clip[place] = value
    assert_as_if_missing(clip, place, form)


def test_a_wild_joint_between_gaps_is_seen():
    clip = performance(1)
    clip[17:23, 7], clip[:, 19] = np.nan, np.nan
    clip[20, 7] = [30, 1, 2]
    assert_as_if_missing(clip, (20, 7), IN_METRES)


def test_a_wild_joint_does_not_make_a_bystander_the_actor():
    actor = performance(2, axes=2)
    bystander = actor[:1].repeat(len(actor), 0) / 2 + 900
    bystander[5, 7] = [1e5, 3]
    clips = data.read_clips([np.stack([bystander, actor])], IN_PIXELS)
    assert np.array_equal(clips.skeleton[0], data.read_clips([actor], IN_PIXELS).skeleton[0])


def test_fast_coarse_or_nearing_bodies_are_not_wild():
    clips = [performance(number, axes=2) for number in range(8)]
    nearing = [(clip - 500) * np.geomspace(1, 12, len(clip))[:, None, None] for clip in clips]
    running = [clip[::10] + np.arange(len(clip[::10]))[:, None, None] * [400, 0] for clip in clips]
    cut = [np.concatenate([clip, 3 * clip[:8] + 4000]) for clip in clips]
    assert "wild_joints" not in data.read_clips([*clips, *nearing, *running, *cut], IN_PIXELS).anomalies


def test_the_notes_say_what_is_wild():
    notes = " ".join(step.describe() for step in skeleton_steps(IN_METRES))
    assert "wild while it is over 2.5 reaches" in notes and "0.5 for the joints [1]" in notes
