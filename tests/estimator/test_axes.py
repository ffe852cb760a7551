import numpy as np
import pytest

from fastfusion import data
from fastfusion.errors import InputError
from fastfusion.estimator.axes import stated_axes
from fastfusion.estimator.inputs import clips_in, raw_clips, settle_axes

SYNTHETIC = data.synthetic(2, 1)
POSES = [SYNTHETIC.skeleton[clip][0] for clip in range(8)]
SIGNALS = [SYNTHETIC.inertial[clip][0, :, 0] for clip in range(8)]


def read(X, axes=None):
    clips = clips_in(X)
    return raw_clips(clips, settle_axes(clips, stated_axes(axes)))


def noise(*shape):
    return np.random.default_rng(0).normal(size=(8, *shape))


@pytest.mark.parametrize("length", [None, 20, 40])
@pytest.mark.parametrize("transposed", [False, True])
def test_sensors_are_read_in_either_order_where_lengths_or_values_tell(length, transposed):
    wanted = [clip[:length] for clip in SIGNALS]
    for found, clip in zip(read([clip.T if transposed else clip for clip in wanted]), wanted, strict=True):
        np.testing.assert_array_equal(found["inertial"], clip)


@pytest.mark.parametrize("length", [None, 17, 25])
@pytest.mark.parametrize("axes", ["TCV", "VTC", "VCT", "CTV", "CVT", "CTVP", "TVCP"])
def test_skeletons_in_another_order_are_read_only_once_it_is_named(axes, length):
    wanted = [clip[None, :length] if "P" in axes else clip[:length] for clip in POSES]
    X = [clip.transpose(["PTVC"[-clip.ndim :].index(letter) for letter in axes]) for clip in wanted]
    with pytest.raises(InputError, match="axes="):
        read(X)
    for given, stated in ((X, axes), (wanted, None)):
        for found, clip in zip(read(given, stated), wanted, strict=True):
            np.testing.assert_array_equal(found["skeleton"], clip)


@pytest.mark.parametrize(
    ("X", "advice"),
    [
        (noise(50), "axes='T'"),
        (noise(6, 128), "axes='CT'"),
        (noise(16, 16), "axes='TC'"),
        (noise(20, 12, 3), "'VTC'"),
        (noise(100, 2, 3), "axes='TSC'"),
        ([clip.reshape(len(clip), -1) for clip in POSES], "Reshape skeletons"),
        ([{"skeleton": clip.reshape(len(clip), -1)} for clip in POSES], "reshape skeletons"),
        ({"skeleton": POSES}, "an item for each clip"),
        ([{"imu": SIGNALS[0]}], "a key of clip 0 must be one of"),
        ([SIGNALS[0], [[1, 2], [3]]], "clip 1: is not an array of numbers"),
        ([*SIGNALS, SIGNALS[0][:0]], "clip 8: is empty"),
        ([*SIGNALS, *SIGNALS, SIGNALS[0][0]], r"clip 16: has the shape \[6\]"),
        ([], "no clips"),
        ("my_clips", "a list or an array"),
    ],
)
def test_doubt_gets_a_question(X, advice):
    with pytest.raises(InputError, match=advice):
        read(X)


@pytest.mark.parametrize("axes", ["NTC", "TT", "C", "TV", 3, {"imu": "TC"}, {"skeleton": "TC"}])
def test_axes_that_name_no_clip_are_refused(axes):
    with pytest.raises(InputError, match="axes"):
        stated_axes(axes)
