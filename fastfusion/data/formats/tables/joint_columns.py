"""What the names of a table's columns say: which joint and channel each holds, and which layout they form."""

import re
from collections import defaultdict
from collections.abc import Sequence

from fastfusion.data.formats.names import words
from fastfusion.errors import InputError
from fastfusion.layouts import BUILT_IN, Layout

JointName = tuple[str, ...]

_AXES = {"x": "x", "y": "y", "z": "z", "depth": "z"}
_CONFIDENCE = re.compile(r"c|conf|confidence|s|score|v|vis|visibility|likelihood|p|prob|probability")
_NOT_JOINTS = re.compile(r"\b(b?box|presence)\b")
_BOX_CORNER = re.compile(r"|[0-9]+|c|center|centre|min|max")
_BODY_PART = re.compile(r"nose|eye|ear|neck|head|spine|shoulder|elbow|wrist|hand|hip|knee|ankle|foot|heel|toe")


def find_joints(origin: str, header: Sequence[str], features: list[int]) -> dict[JointName, dict[str, int]]:
    """Each joint's column for each channel, in the order x, y, z, c. Empty unless the names tell."""
    joints: dict[JointName, dict[str, int]] = defaultdict(dict)
    unknown = []
    for column in features:
        name = words(header[column])
        if _NOT_JOINTS.search(" ".join(name)):
            continue
        places = [n for n, word in enumerate(name) if word in _AXES]
        places = places or [n for n, word in enumerate(name) if _CONFIDENCE.fullmatch(word)]
        if not places:
            unknown.append(header[column])
            continue
        channel = _AXES.get(name.pop(places[-1]), "c")
        if (other := joints[tuple(name)].setdefault(channel, column)) != column:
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
            raise InputError(f"{origin}: the column {header[min(found.values())]} has no matching {lacking[0]} column")
    if len(unknown) >= len(located) > 1:
        raise InputError(f"{origin}: is the column {unknown[0]} depth or confidence? Name such columns z or conf")
    return located


def _spelling(name: Sequence[str]) -> str:
    """The same for left_wrist, WristLeft, L_wrist and LWRIST."""
    sides = [word[0] for word in name if word in ("l", "r", "left", "right")]
    rest = "".join(word for word in name if word not in ("l", "r", "left", "right") and not word.isdecimal())
    if fused := re.fullmatch(rf"(l|r)(?:eft|ight)?((?:{_BODY_PART.pattern}|big|small).*)", rest):
        sides, rest = [fused[1]], fused[2]
    return "".join(sides) + " " + rest.replace("centre", "center")


def in_layout_order(origin: str, names: list[JointName], given: Layout | None) -> tuple[list[JointName], Layout | None]:
    """The joints in their layout's order, and that layout if the names identify one."""
    shared = set.intersection(*map(set, names))  # such as the kp of kp_nose
    for spellings in (
        [_spelling(name) for name in names],
        [_spelling([word for word in name if word not in shared]) for name in names],
    ):
        for layout in filter(None, (given, *BUILT_IN.values())):
            known = [_spelling(words(name)) for name in layout.joint_names]
            if sorted(known) == sorted(spellings) and len(set(known)) == len(known):
                return [names[spellings.index(spelling)] for spelling in known], layout
    if not given and 2 * sum(bool(_BODY_PART.search(" ".join(name))) for name in names) > len(names):
        raise InputError(
            f"{origin}: the joints {', '.join('_'.join(name) for name in names[:4])}... are not those of a built-in "
            "layout. Name a TOML file in data.layout, or a built-in layout if they are in its order"
        )
    numbers = {name: tuple(int(word) for word in name if word.isdecimal()) for name in names}
    if all(numbers.values()) and len(set(numbers.values())) == len(names):
        return sorted(names, key=numbers.__getitem__), None
    if names == sorted(names) and len(names) > 8:
        raise InputError(f"{origin}: the joints are in alphabetical order, and their names are not the layout's")
    return names, None
