import numpy as np
import pytest

from fastfusion import layouts
from fastfusion.data.core.anatomy import Anatomy
from tests.data.bodies import performance, sensor_channels
from tests.data.files import person

BODIES = ["coco17", "h36m17", "openpose18", "kinect20", "utd20", "msr20", "openpose25"]


@pytest.mark.parametrize("axes", [2, 3])
@pytest.mark.parametrize("name", BODIES)
def test_one_clip_tells_its_layout_from_the_others_of_its_size(name, axes):
    layout = layouts.BUILT_IN[name]
    for number in range(8):
        anatomy = Anatomy([performance(number, layout, axes)])
        assert anatomy.fitting_layout() == layout and anatomy.contradiction(layout) is None
        for other in layouts.BUILT_IN.values():
            if other.joints == layout.joints and other != layout:
                assert f"but fit {name}" in anatomy.contradiction(other)


@pytest.mark.parametrize("layout", [layouts.COCO17, layouts.KINECT20], ids=lambda layout: layout.name)
def test_chance_does_not_contradict_a_layout(layout):
    for count in (2, 4, 6, 10):
        for first in range(0, 100, count):
            clouds = [person(seed, 3, layout) for seed in range(first, first + count)]
            assert Anatomy(clouds).contradiction(layout) is None


def test_unit_place_direction_and_missing_joints_do_not_matter():
    clip = performance(2)
    moved = 1000 * clip[..., [2, 0, 1]] + 77
    assert Anatomy([moved]).misfit(layouts.KINECT20) == pytest.approx(Anatomy([clip]).misfit(layouts.KINECT20), 1e-3)
    moved[:, 15], moved[::2, 7], moved[4] = np.nan, 0, np.inf
    assert Anatomy([moved]).fitting_layout() == layouts.KINECT20


def test_a_body_in_any_order_is_a_body_and_sensors_are_not():
    order = np.random.default_rng(0).permutation(20)
    shuffled = Anatomy([performance(number)[:, order] for number in range(8)])
    assert shuffled.looks_like_body() and shuffled.fitting_layout() is None
    assert "not in the order of kinect20" in shuffled.contradiction(layouts.KINECT20)
    for values in (sensor_channels(), np.random.default_rng(0).normal(size=(100, 60))):
        assert Anatomy([values.reshape(100, 20, 3)]).looks_like_body() is False


@pytest.mark.parametrize(
    "clips",
    [
        [person(0)],
        [person(seed, 20) for seed in range(10)],
        [np.ones((30, 17, 2))],
        [np.zeros((30, 17, 2))],
        [np.zeros((0, 17, 2))],
        [person(0, 1) + np.arange(30)[:, None, None]],
    ],
    ids=["few frames", "quivering clouds", "one point", "nobody", "no frames", "a rigid thing"],
)
def test_too_little_evidence_is_no_contradiction(clips):
    anatomy = Anatomy(clips)
    assert anatomy.looks_like_body() is None and anatomy.contradiction(layouts.COCO17) is None
