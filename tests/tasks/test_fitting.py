"""The general recipe's sampling on data of other lengths and units."""

import pytest

from fastfusion import training
from fastfusion.tasks.multimodal.fitting import fitted

PHONE = [[0.8, 0.0, 0.1, 0.0, 0.0, 0.0], [0.4, 0.4, 0.4, 100.0, 120.0, 90.0]]


def windows(*overrides, length=100, statistics=PHONE, grow=True):
    sampling = training.load_recipe("ucfformer", overrides).input
    return fitted(sampling, {"inertial": length}, statistics, grow=grow).inertial


@pytest.mark.parametrize(
    ("length", "grow", "expected"),
    [(25, True, (64, 1)), (1000, True, (125, 1)), (9000, True, (256, 5)), (1000, False, (64, 2))],
)
def test_windows_lengthen_and_then_spread_to_cover_a_clip(length, grow, expected):
    covering = windows(length=length, grow=grow)
    assert (covering.window, covering.stride) == expected


@pytest.mark.parametrize(
    ("statistics", "rotation", "scale"),
    [
        (PHONE, 0.3, 0.15),
        ([[0.0] * 4, [1.0] * 4], 0, 0.15),
        ([[0.0] * 3, [1.0, 1.0, 100.0]], 0.0075, 0.15),
        ([[1000.0], [2.0]], 0, 0.0015),
    ],
    ids=["a phone", "no triples", "mixed units", "air pressure"],
)
def test_augmentation_is_limited_to_what_the_channels_bear(statistics, rotation, scale):
    asked = ("input.inertial.rotation=0.3", "input.inertial.scale=0.15")
    limited = windows(*asked, statistics=statistics)
    assert (limited.rotation, limited.scale) == pytest.approx((rotation, scale), rel=1e-3)
    unlimited = windows(*asked, "input.limit_augmentation=false", statistics=statistics)
    assert (unlimited.rotation, unlimited.scale) == (0.3, 0.15)
