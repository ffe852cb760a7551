"""What the names of a table's columns say: which joint and channel each holds, and which layout they form."""

import functools
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from fastfusion.data.formats.names import channel_name, is_motion, words
from fastfusion.data.formats.tables.units import split_unit
from fastfusion.errors import InputError
from fastfusion.files import blaming
from fastfusion.layouts import BUILT_IN, Layout

JointName = tuple[str, ...]

_AXES = {"x": "x", "y": "y", "z": "z", "depth": "z"}
_CONFIDENCE = re.compile(r"c|conf|confidence|s|score|v|vis|visibility|likelihood|p|prob|probability")
_NOT_JOINTS = re.compile(r"\b(b?box|presence|vel|velocity|speed)\b")
_BOX_CORNER = re.compile(r"|[0-9]+|c|center|centre|min|max")
_BODY_PART = re.compile(r"nose|eye|ear|neck|head|spine|shoulder|elbow|wrist|hand|hip|knee|ankle|foot|heel|toe")
_FEWEST_NAMED_JOINTS = 8


@functools.lru_cache(maxsize=4096)
def _joint_and_channel(column: str) -> tuple[JointName, str] | None:
    """None for a column that is known to be something else. The channel is "" if the name has none."""
    name = words(split_unit(column)[0])
    if _NOT_JOINTS.search(" ".join(name)) or is_motion(channel_name(column)):
        return None
    places = [n for n, word in enumerate(name) if word in _AXES]
    places = places or [n for n, word in enumerate(name) if _CONFIDENCE.fullmatch(word)]
    channel = _AXES.get(name.pop(places[-1]), "c") if places else ""
    return tuple(name), channel


def find_joints(origin: str, header: Sequence[str], features: list[int]) -> dict[JointName, dict[str, int]]:
    """Each joint's column for each channel, in the order x, y, z, c. Empty unless the names tell."""
    joints: dict[JointName, dict[str, int]] = defaultdict(dict)
    unknown = []
    for column in features:
        if (found_in_name := _joint_and_channel(header[column])) is None:
            continue
        name, channel = found_in_name
        if not channel:
            unknown.append(header[column])
        elif (other := joints[name].setdefault(channel, column)) != column:
            raise InputError(f"{origin}: the column {header[column]} repeats {header[other]}")
    located = {
        name: {c: found[c] for c in "xyzc" if c in found} for name, found in joints.items() if set(found) != {"c"}
    }
    # A detector's box (x1, y1, x2, y2) is named unlike the many joints beside it.
    corners = [name for name in located if _BOX_CORNER.fullmatch(" ".join(name))]
    if len(corners) <= 3 < len(located) - len(corners):
        located = {name: found for name, found in located.items() if name not in corners}
    fullest = max(located.values(), key=len, default={})
    for found in located.values():
        if lacking := sorted({"x", "y", *fullest} - set(found)):
            raise InputError(
                f"{origin}: the column {header[min(found.values())]} has no matching {lacking[0]} column; "
                "data.joint_columns can list the columns to read"
            )
    if len(unknown) >= len(located) > 1:
        raise InputError(
            f"{origin}: is the column {unknown[0]} depth or confidence? Name such columns z or conf, "
            "or leave them out of data.joint_columns"
        )
    sensors = [header[column] for column in features if is_motion(channel_name(header[column]))]
    if 2 * len(sensors) > len(features) and not located:
        raise InputError(f"{origin}: holds sensor channels such as {sensors[0]}, and no joints")
    return located


def names_a_body(names: Collection[JointName]) -> bool:
    return sum(bool(_BODY_PART.search(" ".join(name))) for name in names) >= max(_FEWEST_NAMED_JOINTS, len(names) / 2)


def spelled_out(names: Sequence[JointName]) -> tuple[str, ...]:
    """For `Recording.joint_names`: nothing, if they differ only in their numbers."""
    stems = {tuple(word for word in name if not word.isdecimal()) for name in names}
    return tuple("_".join(name) for name in names) if len(stems) > 1 else ()


def _side(name: Sequence[str]) -> str:
    return _spelling(name).partition(" ")[0]


def _spelling(name: Sequence[str]) -> str:
    """The same for left_wrist, WristLeft, L_wrist and LWRIST."""
    sides = [word[0] for word in name if word in ("l", "r", "left", "right")]
    rest = "".join(word for word in name if word not in ("l", "r", "left", "right") and not word.isdecimal())
    if fused := re.fullmatch(rf"(l|r)(?:eft|ight)?((?:{_BODY_PART.pattern}|big|small).*)", rest):
        sides, rest = [fused[1]], fused[2]
    return "".join(sides) + " " + rest.replace("centre", "center")


def in_layout_order(origin: str, names: list[JointName], given: Layout | None) -> tuple[list[JointName], Layout | None]:
    """The joints in their layout's order, and that layout if the names identify one.

    The `given` layout takes its joints by name, from among any others. It never goes by position against the names.
    """
    with blaming(origin, ValueError):
        order, layout = _in_layout_order(tuple(names), given)
    return list(order), layout


@functools.lru_cache(maxsize=64)
def _in_layout_order(names: tuple[JointName, ...], given: Layout | None) -> tuple[Sequence[JointName], Layout | None]:
    shared = set.intersection(*map(set, names))  # such as the kp of kp_nose
    bare = {name: tuple(word for word in name if word not in shared) for name in names}
    if given and (order := _by_name(bare, given)):
        return order, given
    layouts = (layout for layout in BUILT_IN.values() if layout.joints == len(names))
    order, layout = next(((order, layout) for layout in layouts if (order := _by_name(bare, layout))), (names, None))
    numbers = {name: tuple(int(word) for word in name if word.isdecimal()) for name in names}
    if not layout and all(numbers.values()) and len(set(numbers.values())) == len(names):
        order = sorted(names, key=numbers.__getitem__)
    elif not layout and given and list(names) == sorted(names) and len(names) > _FEWEST_NAMED_JOINTS:
        raise ValueError("the joints are in alphabetical order, and their names are not the layout's")
    if given and given.joints == len(names):
        _check_positions([bare[name] for name in order], given)
    return order, layout


def _by_name(bare: dict[JointName, JointName], layout: Layout) -> Sequence[JointName]:
    """Each of the layout's joints among the keys of `bare`, or nothing unless it is plain which they are."""
    wanted = [words(name) for name in layout.joint_names]
    for spell in (" ".join, _spelling):
        known = list(map(spell, wanted))
        for held in (list(map(spell, bare)), list(map(spell, bare.values()))):
            if len(set(known)) == len(known) and all(held.count(spelling) == 1 for spelling in known):
                return [list(bare)[held.index(spelling)] for spelling in known]
    return ()


def _check_positions(names: list[JointName], layout: Layout) -> None:
    """Other words for the layout's joints may stand in its order, but not its own words or sides in another."""
    known = [_spelling(words(name)) for name in layout.joint_names]
    for name, own, own_name in zip(names, known, layout.joint_names, strict=False):
        elsewhere = _spelling(name) != own and _spelling(name).strip() and _spelling(name) in known
        if elsewhere or {_side(name), own.partition(" ")[0]} == {"l", "r"}:
            raise ValueError(
                f"names other joints than the layout {layout.name}: {'_'.join(name)} stands where {own_name} would. "
                "Leave data.layout unset, or give a layout with these names"
            )
