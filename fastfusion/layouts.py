"""Joint layouts: which joint hangs from which, the body's parts, the centre and the mirror pairs."""

import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

PART_NAMES = ("trunk", "left_arm", "right_arm", "left_leg", "right_leg")
MAX_JOINTS = 256

Groups = tuple[tuple[int, ...], ...]  # of joints


@dataclass(frozen=True)
class Layout:
    """A skeleton's topology. Joints are numbered from 0.

    Attributes:
        parents: each joint's parent. A root is its own parent.
        parts: the joints of up to five parts, by default the trunk, the arms and the legs. Each is in exactly one.
        centre: the joints whose mean is the body's centre.
        mirror: the pairs of joints that trade places in a mirror.
        joint_names: optional. Columns of a table that bear these names are put in this order.
        part_names: one for each part: some of `PART_NAMES`, in that order, or other names altogether.
    """

    name: str
    parents: tuple[int, ...]
    parts: Groups
    centre: tuple[int, ...]
    mirror: Groups = ()
    joint_names: tuple[str, ...] = ()
    part_names: tuple[str, ...] = PART_NAMES

    def __post_init__(self) -> None:
        if not 0 < len(self.parts) == len(self.part_names) <= len(PART_NAMES) or not all(self.parts):
            raise ValueError(f"parts must give at least one joint to each of at most {len(PART_NAMES)} named parts")
        if self.joints > MAX_JOINTS:
            raise ValueError(f"{self.joints} joints are more than the limit of {MAX_JOINTS}")
        mirrored = sum(self.mirror, ())
        listed = {"parents": self.parents, "parts": self.part_order, "centre": self.centre, "mirror": mirrored}
        for key, joints in listed.items():
            for joint in joints:
                if type(joint) is not int or not 0 <= joint < self.joints:
                    raise ValueError(f"{key} names joint {joint!r}, but the joints are 0 to {self.joints - 1}")
        for joint in range(self.joints):
            if (count := self.part_order.count(joint)) != 1:
                raise ValueError(f"joint {joint} must be in exactly one part, but is listed {count} times")
        if not self.centre:
            raise ValueError("centre must name at least one joint")
        if any(len(pair) != 2 for pair in self.mirror) or len(set(mirrored)) != len(mirrored):
            raise ValueError("mirror must list pairs of joints, each joint at most once")

    @property
    def joints(self) -> int:
        return len(self.parents)

    @property
    def part_order(self) -> tuple[int, ...]:
        """All joints, sorted by body part."""
        return sum(self.parts, ())

    @property
    def mirror_order(self) -> tuple[int, ...]:
        """For each joint, the joint that takes its place in a mirror."""
        twins = {pair[side]: pair[1 - side] for pair in self.mirror for side in (0, 1)}
        return tuple(twins.get(joint, joint) for joint in range(self.joints))

    @property
    def has_legs(self) -> bool:
        """Whether it is a whole human body, of which one can tell which way is up."""
        return self.part_names == PART_NAMES

    @property
    def is_found(self) -> bool:
        """Whether it was worked out from the data, for want of one that fits."""
        return self.name == f"found{self.joints}"

    def reordered(self, name: str, order: Sequence[int]) -> "Layout":
        """The same skeleton, whose joint i is this one's joint `order[i]`."""

        def moved(joints: Iterable[int]) -> tuple[int, ...]:
            return tuple(map(order.index, joints))

        parents = moved(self.parents[joint] for joint in order)
        parts, mirror = tuple(map(moved, self.parts)), tuple(map(moved, self.mirror))
        names = tuple(self.joint_names[joint] for joint in order if self.joint_names)
        return Layout(name, parents, parts, moved(self.centre), mirror, names, self.part_names)

    def to_dict(self) -> dict[str, Any]:
        """Plain lists and strings, fit for JSON or TOML."""
        return {
            "name": self.name,
            "joints": list(self.joint_names),
            "parents": list(self.parents),
            "parts": {name: list(part) for name, part in zip(self.part_names, self.parts, strict=True)},
            "centre": list(self.centre),
            "mirror": [list(pair) for pair in self.mirror],
        }

    @classmethod
    def from_dict(cls, table: Mapping[str, Any]) -> "Layout":
        """The inverse of `to_dict`. With a list of names under `joints`, joints may be given by name."""
        required, optional = ("parents", "parts", "centre"), ("name", "joints", "mirror")
        if unknown := [key for key in table if key not in required + optional]:
            raise ValueError(f"unknown key {unknown[0]!r}; the keys are {', '.join(required + optional)}")
        if missing := [key for key in required if key not in table]:
            raise ValueError(f"the key {missing[0]!r} is missing")
        parts = table["parts"] if isinstance(table["parts"], Mapping) else {}
        part_names = tuple(name for name in PART_NAMES if name in parts) or tuple(parts)
        if not parts or len(part_names) < len(parts):
            raise ValueError(f"parts must be a table with keys among {', '.join(PART_NAMES)}, or with none of these")
        names = _as_list(table.get("joints", []))
        if names and not len(set(map(str, names))) == len(names) == len(_as_list(table["parents"])):
            raise ValueError("joints must give one distinct name for each entry of parents")

        def numbered(joints: Any) -> tuple[int, ...]:
            for joint in _as_list(joints):
                if isinstance(joint, str) and joint not in names:
                    raise ValueError(f"{joint!r} is not among the names under joints")
            return tuple(names.index(joint) if isinstance(joint, str) else joint for joint in _as_list(joints))

        return cls(
            name=str(table.get("name", "custom")),
            parents=numbered(table["parents"]),
            parts=tuple(numbered(parts[name]) for name in part_names),
            centre=numbered(table["centre"]),
            mirror=tuple(numbered(pair) for pair in _as_list(table.get("mirror", []))),
            joint_names=tuple(map(str, names)),
            part_names=part_names,
        )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _symmetric(name: str, parts: Groups, face_pairs: Groups = (), **fields: Any) -> Layout:
    """A layout whose left and right limbs list their joints in the same order."""
    _, left_arm, right_arm, left_leg, right_leg = parts
    limb_pairs = zip(left_arm + left_leg, right_arm + right_leg, strict=True)
    return Layout(name, parts=parts, mirror=(*face_pairs, *limb_pairs), **fields)


def _left_and_right(*joints: str) -> tuple[str, ...]:
    return tuple(f"{side}_{joint}" for joint in joints for side in ("left", "right"))


def _limbs(*joints: str, sides: tuple[str, str] = ("left", "right")) -> tuple[str, ...]:
    return tuple(f"{side}_{joint}" for side in sides for joint in joints)


_KINECT_LIMBS = _limbs("shoulder", "elbow", "wrist", "hand") + _limbs("hip", "knee", "ankle", "foot")

# fmt: off
NTU25 = _symmetric(
    "ntu25",
    parents=(1, 20, 20, 2, 20, 4, 5, 6, 20, 8, 9, 10, 0, 12, 13, 14, 0, 16, 17, 18, 20, 22, 7, 24, 11),
    parts=((0, 1, 20, 2, 3), (4, 5, 6, 7, 21, 22), (8, 9, 10, 11, 23, 24), (12, 13, 14, 15), (16, 17, 18, 19)),
    centre=(1,),
    joint_names=("spine_base", "spine_mid", "neck", "head", *_KINECT_LIMBS, "spine_shoulder",
                 *_limbs("hand_tip", "thumb")),
)
KINECT20 = _symmetric(
    "kinect20",
    parents=(1, 2, 2, 2, 2, 4, 5, 6, 2, 8, 9, 10, 0, 12, 13, 14, 0, 16, 17, 18),
    parts=((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15), (16, 17, 18, 19)),
    centre=(1,),
    joint_names=("hip_center", "spine", "shoulder_center", "head", *_KINECT_LIMBS),
)
COCO17 = _symmetric(
    "coco17",
    parents=(0, 0, 0, 1, 2, 0, 0, 5, 6, 7, 8, 0, 0, 11, 12, 13, 14),
    parts=((0, 1, 2, 3, 4), (5, 7, 9), (6, 8, 10), (11, 13, 15), (12, 14, 16)),
    centre=(11, 12),
    face_pairs=((1, 2), (3, 4)),
    joint_names=("nose", *_left_and_right("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")),
)
MEDIAPIPE33 = _symmetric(
    "mediapipe33",
    parents=(0, 0, 1, 2, 0, 4, 5, 3, 6, 0, 0, 0, 0, 11, 12, 13, 14, 15, 16, 15, 16, 15, 16,
             11, 12, 23, 24, 25, 26, 27, 28, 27, 28),
    parts=(tuple(range(11)), tuple(range(11, 23, 2)), tuple(range(12, 23, 2)),
           tuple(range(23, 33, 2)), tuple(range(24, 33, 2))),
    centre=(23, 24),
    face_pairs=((1, 4), (2, 5), (3, 6), (7, 8), (9, 10)),
    joint_names=("nose", "left_eye_inner", "left_eye", "left_eye_outer", "right_eye_inner", "right_eye",
                 "right_eye_outer", "left_ear", "right_ear", "mouth_left", "mouth_right",
                 *_left_and_right("shoulder", "elbow", "wrist", "pinky", "index", "thumb"),
                 *_left_and_right("hip", "knee", "ankle", "heel", "foot_index")),
)
OPENPOSE25 = _symmetric(
    "openpose25",
    parents=(1, 1, 1, 2, 3, 1, 5, 6, 1, 8, 9, 10, 8, 12, 13, 0, 0, 15, 16, 14, 19, 14, 11, 22, 11),
    parts=((8, 1, 0, 15, 16, 17, 18), (5, 6, 7), (2, 3, 4), (12, 13, 14, 19, 20, 21), (9, 10, 11, 22, 23, 24)),
    centre=(8,),
    face_pairs=((15, 16), (17, 18)),
    joint_names=("nose", "neck", *_limbs("shoulder", "elbow", "wrist", sides=("right", "left")), "mid_hip",
                 *_limbs("hip", "knee", "ankle", sides=("right", "left")),
                 "right_eye", "left_eye", "right_ear", "left_ear", *_limbs("big_toe", "small_toe", "heel")),
)
OPENPOSE18 = _symmetric(
    "openpose18",
    parents=(1, 1, 1, 2, 3, 1, 5, 6, 1, 8, 9, 1, 11, 12, 0, 0, 14, 15),
    parts=((1, 0, 14, 15, 16, 17), (5, 6, 7), (2, 3, 4), (11, 12, 13), (8, 9, 10)),
    centre=(8, 11),
    face_pairs=((15, 14), (17, 16)),
    joint_names=tuple(name for name in OPENPOSE25.joint_names[:19] if name != "mid_hip"),
)
H36M17 = _symmetric(
    "h36m17",
    parents=(0, 0, 1, 2, 0, 4, 5, 0, 7, 8, 9, 8, 11, 12, 8, 14, 15),
    parts=((0, 7, 8, 9, 10), (11, 12, 13), (14, 15, 16), (4, 5, 6), (1, 2, 3)),
    centre=(0,),
    joint_names=("pelvis", *_limbs("hip", "knee", "ankle", sides=("right", "left")), "spine", "thorax", "neck", "head",
                 *_limbs("shoulder", "elbow", "wrist")),
)
HAND21 = Layout(
    "hand21",
    parents=(0, 0, 1, 2, 3, 0, 5, 6, 7, 0, 9, 10, 11, 0, 13, 14, 15, 0, 17, 18, 19),
    parts=((0, 1, 2, 3, 4), (5, 6, 7, 8), (9, 10, 11, 12), (13, 14, 15, 16), (17, 18, 19, 20)),
    centre=(0,),
    joint_names=("wrist", "thumb_cmc", "thumb_mcp", "thumb_ip", "thumb_tip",
                 *(f"{finger}_{joint}" for finger in ("index_finger", "middle_finger", "ring_finger", "pinky")
                   for joint in ("mcp", "pip", "dip", "tip"))),
    part_names=("thumb", "index_finger", "middle_finger", "ring_finger", "pinky"),
)
# fmt: on
UTD20 = KINECT20.reordered("utd20", (3, 2, 1, 0, *range(4, 20)))
MSR20 = KINECT20.reordered("msr20", (4, 8, 2, 1, 12, 16, 0, 5, 9, 6, 10, 7, 11, 13, 17, 14, 18, 15, 19, 3))

# What so many joints are taken for, unless the data shows otherwise.
BY_JOINT_COUNT = {layout.joints: layout for layout in (COCO17, OPENPOSE18, KINECT20, HAND21, NTU25, MEDIAPIPE33)}
BUILT_IN = {layout.name: layout for layout in (*BY_JOINT_COUNT.values(), OPENPOSE25, H36M17, UTD20, MSR20)}


def resolve(layout: str | os.PathLike[str] | Mapping[str, Any] | Layout) -> Layout:
    """The layout with this name, in this TOML file, or in this dict. Raises ValueError with the cause."""
    if isinstance(layout, Layout):
        return layout
    if isinstance(layout, Mapping):
        return Layout.from_dict(layout)
    if isinstance(layout, str) and layout in BUILT_IN:
        return BUILT_IN[layout]
    path = Path(layout).expanduser()
    if not path.is_file():
        raise ValueError(f"unknown layout {str(layout)!r}: give one of {', '.join(BUILT_IN)}, or a TOML file")
    try:
        return Layout.from_dict({"name": path.stem} | tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error
