import json

import pytest

from fastfusion import layouts

TOML = """\ufeff
joints = ["hip", "left_hand", "right_hand", "left_foot", "right_foot"]
parents = ["hip", "hip", "hip", 0, 0]
centre = "hip"
mirror = [["left_hand", "right_hand"], [3, 4]]
parts = { trunk = [0], left_arm = [1], right_arm = [2], left_leg = [3], right_leg = ["right_foot"] }
"""


@pytest.mark.parametrize("layout", layouts.BUILT_IN.values(), ids=layouts.BUILT_IN)
def test_built_in_layouts_are_symmetric_and_survive_json(layout):
    twin = layout.mirror_order
    assert [layout.parents[twin[joint]] for joint in range(layout.joints)] == [
        twin[parent] for parent in layout.parents
    ]
    assert sorted(twin[joint] for joint in layout.centre) == list(layout.centre)
    for joint, name in enumerate(layout.joint_names):
        assert layout.joint_names[twin[joint]] in (name.replace("left", "right"), name.replace("right", "left"))
    assert {layouts.resolve(json.loads(json.dumps(layout.to_dict()))), layouts.resolve(layout.name)} == {layout}


def test_a_toml_file_may_use_names_or_numbers(tmp_path):
    (tmp_path / "star.toml").write_text(TOML, encoding="utf-8")
    layout = layouts.resolve(tmp_path / "star.toml")
    assert (layout.name, layout.parents, layout.centre, layout.mirror_order) == (
        "star",
        (0,) * 5,
        (0,),
        (0, 2, 1, 4, 3),
    )


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0, 0]", "0, 5]", "parents names joint 5, but the joints are 0 to 4"),
        ('centre = "hip"', 'centre = "hips"', "'hips' is not among the names"),
        ("centre", "center", "unknown key 'center'"),
        ("left_leg = [3]", "left_leg = [2]", "joint 2 must be in exactly one part"),
        ("left_leg", "leg", "parts must be a table"),
        ("[3, 4]", "[3, 1]", "mirror must list pairs"),
        ("mirror =", "mirror", "line 5"),
    ],
)
def test_mistakes_are_named(tmp_path, old, new, message):
    (tmp_path / "a.toml").write_text(TOML.replace(old, new), encoding="utf-8")
    with pytest.raises(ValueError, match=rf"a\.toml: .*{message}"):
        layouts.resolve(tmp_path / "a.toml")


def test_parts_may_be_fewer_or_have_other_names():
    table = {"parents": [0, 0], "centre": [0]}
    assert layouts.resolve(table | {"parts": {"right_arm": [1], "trunk": [0]}}).parts == ((0,), (1,))
    fish = layouts.resolve(table | {"parts": {"head": [0], "tail": [1]}})
    assert fish.part_names == ("head", "tail") and not fish.has_legs
