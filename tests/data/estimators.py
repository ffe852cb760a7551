"""Poses as the estimators save them."""

import json

import numpy as np

from fastfusion import layouts
from tests.data.files import person, write


def walker(seed=0, frames=6, layout=layouts.COCO17, shift=0):
    """[T,V,3] of x, y and confidence, in which each frame follows on from the one before."""
    poses = np.repeat(person(seed, 1, layout, "xyc"), frames, 0)
    poses[..., 0] += shift + 2 * np.arange(frames)[:, None]
    return poses


def openpose(folder, frames, video="take"):
    """`frames` holds the poses in each frame, or None for a frame without a file."""
    for number, poses in enumerate(frames):
        if poses is not None:
            people = [{"person_id": [-1], "pose_keypoints_2d": pose.ravel().tolist()} for pose in poses]
            write(folder / f"{video}_{number:012}_keypoints.json", json.dumps({"version": 1.3, "people": people}))
    return folder


def yolo_line(pose, *extras):
    shares = pose / np.array([1024, 1024, 1][: pose.shape[1]])
    return " ".join(map(str, [0, 0.5, 0.5, 0.25, 0.75, *shares.ravel().tolist(), *extras])) + "\n"


def ultralytics(folder, frames, video="take"):
    for number, poses in enumerate(frames, 1):
        if poses is not None:
            write(folder / "labels" / f"{video}_{number}.txt", "".join(map(yolo_line, poses)))
    return folder


def arrays(folder, frames, video="", shape=(-1,)):
    for number, poses in enumerate(frames):
        if poses is not None:
            write(folder / f"{video}{number}.npy", np.reshape(poses, shape) if len(poses) else np.empty(0))
    return folder
