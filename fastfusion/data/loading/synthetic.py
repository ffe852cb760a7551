"""An animated stick figure with a sensor on its right wrist, so that the demo and the tests need no download."""

import csv
import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fastfusion.data.core.catalogue import Catalogue, Entry
from fastfusion.data.core.clip_format import ClipFormat
from fastfusion.data.core.options import LoadOptions
from fastfusion.data.core.recording import RawClip, skeleton_recording
from fastfusion.data.formats.signals import Signal, combine
from fastfusion.data.loading.assembly import assemble
from fastfusion.data.loading.dataset import Dataset
from fastfusion.layouts import KINECT20
from fastfusion.settings import check_range

_FRAME_RATE, _SENSOR_RATE, _GRAVITY = 30, 50, 9.81
_SENSOR_COLUMNS = "acc_x,acc_y,acc_z,gyro_x,gyro_y,gyro_z"

# Angles in radians, from `effort`, which rises from 0 to 1 and back once, and `beat`, which swings in [-1, 1].
# A name without a side moves both sides.
_ACTIONS: dict[str, Callable[[np.ndarray, np.ndarray], dict[str, np.ndarray]]] = {
    "bow": lambda effort, beat: {"lean": effort, "arm_forward": 0.5 * effort},
    "clap": lambda effort, beat: {"arm_forward": effort, "elbow": 0.7 * effort, "arm_out": 0.35 * effort * beat},
    "jumping_jack": lambda effort, beat: {"arm_out": 1.3 * effort * (1 + beat), "leg_out": 0.2 * effort * (1 + beat)},
    "kick": lambda effort, beat: {"right_leg_forward": 1.3 * effort**3, "right_knee": 4 * effort * (1 - effort) / 3},
    "march": lambda effort, beat: {
        "left_leg_forward": effort * np.maximum(beat, 0),
        "left_knee": 1.2 * effort * np.maximum(beat, 0),
        "right_leg_forward": effort * np.maximum(-beat, 0),
        "right_knee": 1.2 * effort * np.maximum(-beat, 0),
        "left_arm_forward": -0.5 * effort * beat,
        "right_arm_forward": 0.5 * effort * beat,
    },
    "punch": lambda effort, beat: {"right_arm_forward": effort * (1 + 0.5 * beat), "right_elbow": effort * (1 - beat)},
    "squat": lambda effort, beat: {"leg_forward": 1.3 * effort, "knee": 2 * effort, "lean": 0.4 * effort},
    "wave": lambda effort, beat: {"right_arm_out": effort * (2.3 + 0.35 * beat), "right_elbow": 0.4 * effort},
}


@dataclass(frozen=True)
class _Take:
    """One performance. Performers differ in all of these, and their trials differ a little."""

    action: str
    height: float
    arm_length: float
    seconds: float
    vigour: float
    beats: float
    facing: float
    slouch: float
    place: np.ndarray


def _turn(axis: int, angles: np.ndarray) -> np.ndarray:
    a, b = (axis + 1) % 3, (axis + 2) % 3
    matrices = np.tile(np.eye(3), (len(angles), 1, 1))
    matrices[:, a, a] = matrices[:, b, b] = np.cos(angles)
    matrices[:, b, a], matrices[:, a, b] = np.sin(angles), -np.sin(angles)
    return matrices


def _animate(take: _Take, rate: int) -> tuple[np.ndarray, np.ndarray]:
    """Joint positions [T,20,3] in metres, and the right forearm's orientation [T,3,3]."""
    phase = np.arange(round(take.seconds * rate)) / (take.seconds * rate)
    effort = np.sin(np.pi / 2 * np.minimum(1, 1.25 * np.sin(np.pi * phase))) ** 2
    angles = _ACTIONS[take.action](effort, np.sin(2 * np.pi * take.beats * phase))

    def angle(name: str, side: str = "") -> np.ndarray:
        return take.vigour * angles.get(f"{side}_{name}", angles.get(name, 0 * phase))

    hips = _turn(1, take.facing + 0 * phase)
    chest = hips @ _turn(0, take.slouch + angle("lean"))
    spine = [chest @ [0, height, 0] for height in (0, 0.12, 0.48, 0.68)]
    arms, legs = [], []
    for side, sign in (("left", 1), ("right", -1)):
        upper_arm = chest @ _turn(2, sign * (0.12 + angle("arm_out", side))) @ _turn(0, -angle("arm_forward", side))
        forearm = upper_arm @ _turn(0, -0.15 - angle("elbow", side))
        down = np.array([0, -take.arm_length, 0])
        bones = [
            chest @ [sign * 0.18, 0.44, 0],
            upper_arm @ (0.29 * down),
            forearm @ (0.25 * down),
            forearm @ (0.08 * down),
        ]
        arms += list(np.cumsum(bones, 0))
        thigh = hips @ _turn(2, sign * angle("leg_out", side)) @ _turn(0, -angle("leg_forward", side))
        shin = thigh @ _turn(0, angle("knee", side))
        bones = [hips @ [sign * 0.09, -0.06, 0], thigh @ [0, -0.43, 0], shin @ [0, -0.41, 0], shin @ [0, -0.05, 0.12]]
        legs += list(np.cumsum(bones, 0))
    joints = take.height * np.stack(spine + arms + legs, 1)
    joints[..., 1] -= joints[:, [14, 18], 1].min(1, keepdims=True)  # the lower ankle stays on the floor
    return joints + take.place, forearm


def _sense(take: _Take) -> np.ndarray:
    """[T,6] in the sensor's own axes: acceleration in g, and angular velocity in degrees a second."""
    joints, orientation = _animate(take, _SENSOR_RATE)
    step = 1 / _SENSOR_RATE
    force = np.gradient(np.gradient(joints[:, 10], step, axis=0), step, axis=0) / _GRAVITY + [0, 1, 0]
    spin = orientation.mT @ np.gradient(orientation, step, axis=0)
    return np.hstack([np.einsum("tij,ti->tj", orientation, force), np.degrees(spin[:, [2, 0, 1], [1, 2, 0]])])


def _perform(take: _Take, seed: list[int], modalities: Collection[str]) -> RawClip:
    random = np.random.default_rng(seed)
    joints, signal = _animate(take, _FRAME_RATE)[0], _sense(take)
    joints = joints + random.normal(0, 0.008, joints.shape)
    signal = signal + random.normal(0, [0.02] * 3 + [2] * 3, signal.shape)
    return RawClip(
        skeleton_recording(take.action, joints, "xyz") if "skeleton" in modalities else None,
        combine([Signal(take.action, signal)]) if "inertial" in modalities else None,
    )


def _entries(subjects: int, trials: int, seed: int) -> Iterator[Entry]:
    check_range("subjects", subjects, 2, whole=True)
    check_range("trials", trials, 1, whole=True)
    for subject in range(1, subjects + 1):
        random = np.random.default_rng([seed, subject])
        height, arm_length, seconds, vigour = random.uniform([0.85, 0.92, 1.6, 0.75], [1.12, 1.08, 2.6, 1.1])
        for number, action in enumerate(_ACTIONS):
            for trial in range(1, trials + 1):
                take = _Take(
                    action,
                    height,
                    arm_length,
                    seconds=seconds * random.uniform(0.85, 1.15),
                    vigour=vigour * random.uniform(0.9, 1.1),
                    beats=random.uniform(2, 3.5),
                    facing=np.pi + random.uniform(-0.6, 0.6),
                    slouch=random.uniform(-0.05, 0.12),
                    place=random.uniform([-0.6, -1.1, 2.2], [0.6, -0.9, 3.4]),
                )
                yield Entry(
                    f"{action}/subject{subject}_trial{trial}",
                    action,
                    ("skeleton", "inertial"),
                    functools.partial(_perform, take, [seed, subject, number + 1, trial]),
                    subject=str(subject),
                    split="test" if subject > subjects - max(subjects // 4, 1) else "train",
                )


def synthetic(subjects: int = 8, trials: int = 3, seed: int = 0) -> Dataset:
    """Eight generated actions, as kinect20 skeletons and six inertial channels."""
    catalogue = Catalogue(
        "synthetic",
        list(_entries(subjects, trials, seed)),
        split_rule="The last quarter of the generated performers is the test split.",
        format=ClipFormat(KINECT20, inertial_channels=6, frame_rate=_FRAME_RATE, inertial_clock=True),
        notes=["This data is synthetic: accuracy on it says nothing about real recordings."],
    )
    return assemble("the synthetic data", catalogue, LoadOptions())


def write_synthetic(folder: str | Path, subjects: int = 8, trials: int = 3, seed: int = 0) -> Path:
    """Saves the clips of `synthetic` as a user might: class folders of .npy and .csv files, and manifest.csv."""
    folder = Path(folder)
    rows = [["label", "subject", "split", "skeleton", "inertial"]]
    for entry in _entries(subjects, trials, seed):
        clip, paths = entry.read(entry.modalities), [f"{entry.name}_skeleton.npy", f"{entry.name}_inertial.csv"]
        assert clip.skeleton and clip.inertial
        (folder / entry.label).mkdir(parents=True, exist_ok=True)
        np.save(folder / paths[0], clip.skeleton.values[0])
        np.savetxt(folder / paths[1], clip.inertial.values[0, :, 0], "%.9g", ",", header=_SENSOR_COLUMNS, comments="")
        rows.append([entry.label, str(entry.subject), str(entry.split), *paths])
    with (folder / "manifest.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return folder
