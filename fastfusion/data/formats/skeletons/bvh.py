"""Biovision Hierarchy: a tree of offsets and, for each frame, the joints' rotations. Positions are computed here."""

import dataclasses
import re
from dataclasses import dataclass, field

import numpy as np

from fastfusion.data.core.limits import check_shape
from fastfusion.data.core.recording import Recording, skeleton_recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.skeletons.people import with_joint_names
from fastfusion.files import blaming
from fastfusion.layouts import MAX_JOINTS

_MOTION = re.compile(r"\bMOTION\s+Frames\s*:\s*([0-9]+)\s+Frame\s+Time\s*:\s*(\S+)", re.IGNORECASE)
_KEYWORD = re.compile(r"(?<![^\s{}])(ROOT|JOINT|End\s+Site|OFFSET|CHANNELS)(?![^\s{}])|([{}])", re.IGNORECASE)


@dataclass
class _Joint:
    name: str
    parent: int | None
    offset: list[float] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)


def _hierarchy(text: str) -> list[_Joint]:
    """In the file's order, so parents come first. An end site is only the tip of a bone, and is left out."""
    joints: list[_Joint] = []
    enclosing: list[int | None] = [None]
    current = None
    pieces = _KEYWORD.split(text)
    for keyword, brace, rest in zip(pieces[1::3], pieces[2::3], pieces[3::3], strict=True):
        match (keyword or brace).upper().split()[0]:
            case "ROOT" | "JOINT":
                current = len(joints)
                joints.append(_Joint(rest.strip(), enclosing[-1]))
            case "END":
                current = None
            case "{":
                enclosing.append(current)
            case "}":
                enclosing.pop()
            case "OFFSET" if current is not None:
                joints[current].offset = [float(value) for value in rest.split()]
            case "CHANNELS" if current is not None:
                joints[current].channels = rest.lower().split()[1:]
    if enclosing != [None] or not 0 < len(joints) <= MAX_JOINTS or any(len(joint.offset) != 3 for joint in joints):
        raise ValueError(f"its hierarchy must have matching braces, and 1 to {MAX_JOINTS} joints with an offset each")
    return joints


def _positions(joints: list[_Joint], motion: np.ndarray) -> np.ndarray:
    """[T,V,3]. A joint's rotations apply about its own axes, in the order listed. A position replaces its offset."""
    columns, frames = iter(motion.T), len(motion)
    positions, turns = np.empty((frames, len(joints), 3)), list[np.ndarray]()
    for number, joint in enumerate(joints):
        outer = np.tile(np.eye(3), (frames, 1, 1)) if joint.parent is None else turns[joint.parent]
        offset, turn = np.tile(joint.offset, (frames, 1)), outer.copy()
        for channel, values in zip(joint.channels, columns, strict=False):
            if not re.fullmatch("[xyz](position|rotation)", channel):
                raise ValueError(f"{channel} is neither a position nor a rotation")
            axis = "xyz".index(channel[0])
            if channel.endswith("position"):
                offset[:, axis] = values
            else:
                cos, sin = np.cos(np.radians(values))[:, None], np.sin(np.radians(values))[:, None]
                a, b = turn[..., (axis + 1) % 3], turn[..., (axis + 2) % 3]
                a[:], b[:] = cos * a + sin * b, cos * b - sin * a
        start = 0 if joint.parent is None else positions[:, joint.parent]
        positions[:, number] = start + np.einsum("tij,tj->ti", outer, offset)
        turns.append(turn)
    return positions


def _read_skeleton(source: Source, hints: Hints) -> Recording:
    with blaming(source, ValueError, IndexError, what="not a readable BVH file"), np.errstate(all="ignore"):
        text = source.read_bytes().decode("utf-8-sig")
        if not (header := _MOTION.search(text)) or not 0 < (step := float(header[2])) < np.inf:
            raise ValueError("it needs MOTION, Frames and a positive Frame Time")
        joints, frames = _hierarchy(text[: header.start()]), int(header[1])
        check_shape(source, (1, frames, len(joints), 3))
        values, width = np.fromstring(text[header.end() :], sep=" "), sum(len(joint.channels) for joint in joints)
        if len(values) != frames * width:
            raise ValueError(f"it announces {frames:,} frames of {width} values, but holds {len(values):,} values")
        recording = skeleton_recording(str(source), _positions(joints, values.reshape(frames, width)), "xyz")
    timed = dataclasses.replace(recording, times=step * np.arange(frames))
    return with_joint_names(timed, [joint.name for joint in joints], hints)


FORMAT = FileFormat((".bvh",), _read_skeleton)
