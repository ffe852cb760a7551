"""Constructors check their arguments by the same annotations as recipes."""

from pathlib import Path

import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.errors import InputError


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        (data.Sampling, "frames", 0),
        (data.Sampling, "frames", 2.5),
        (data.Sampling, "frames", True),
        (data.Sampling, "frames", "12"),
        (data.Sampling, "noise", float("inf")),
        (data.Sampling, "rotation", 30),
        (data.Sampling, "stream", "bones"),
        (data.LoadOptions, "test_share", float("nan")),
        (data.LoadOptions, "image_size", (640,)),
        (data.LoadOptions, "modalities", ()),
        (data.LoadOptions, "modalities", "skeleton"),
        (data.LoadOptions, "cache", "no"),
        (data.ClipFormat, "persons", None),
    ],
)
def test_a_wrong_argument_is_named(kind, key, value):
    with pytest.raises(InputError, match=f"^'{key}' must be"):
        kind(**{key: value})


def test_arguments_as_programs_have_them_become_plain_values():
    given = data.LoadOptions(layout=Path("a.toml"), image_size=np.array([640.0, 480.0]), persons=np.int64(2))
    assert repr(given) == repr(data.LoadOptions(layout="a.toml", image_size=(640, 480), persons=2))
    layout = layouts.resolve("coco17")
    assert data.LoadOptions(layout=layout).resolved_layout() is layout
