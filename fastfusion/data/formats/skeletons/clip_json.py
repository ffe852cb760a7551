"""A whole clip in one JSON file, as Northwestern-UCLA, AlphaPose, COCO and MMPose have it."""

from collections.abc import Hashable
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from fastfusion.data.core.recording import Recording, skeleton_recording
from fastfusion.data.core.sources import Source
from fastfusion.data.formats.format import FileFormat, Hints
from fastfusion.data.formats.frame_files import number_names
from fastfusion.data.formats.skeletons.people import Person, gather, parse_json, person_of, with_joint_names
from fastfusion.errors import InputError
from fastfusion.files import blaming


def _read_skeleton(source: Source, hints: Hints) -> Recording:
    origin = str(source)
    with blaming(source, ValueError, TypeError, LookupError, AttributeError, OverflowError, what="not a readable clip"):
        match parse_json(source):
            case {"skeletons": frames}:
                return skeleton_recording(origin, np.array(frames, np.float64))
            case {"annotations": records} as coco:
                images = {image["id"]: image.get("file_name", image["id"]) for image in coco.get("images", ())}
                recording = _from_records(origin, records, images)
                names = next((kind["keypoints"] for kind in coco.get("categories", ()) if kind.get("keypoints")), None)
            case [{"image_id": _}, *_] | [] as records:
                recording, names = _from_records(origin, records, {}), None
            case [{"instances": _}, *_] as frames:
                recording, names = _from_mmpose(origin, frames), None
            case {"instance_info": frames} as mmpose:
                numbered = mmpose.get("meta_info", {}).get("keypoint_id2name", {})
                recording, names = _from_mmpose(origin, frames), [numbered[n] for n in sorted(numbered, key=int)]
            case _:
                raise InputError(f"{source}: is not the JSON of OpenPose, AlphaPose, COCO, MMPose or NW-UCLA")
        return with_joint_names(recording, names, hints) if names else recording


def _from_records(origin: str, records: list[dict[str, Any]], images: dict[Hashable, Any]) -> Recording:
    """COCO's records, one for each person in each image. `images` gives the names of those that have an ID."""
    images = {record["image_id"]: record["image_id"] for record in records} | images
    frame_of = _frame_numbers(origin, images)
    frames: dict[int, list[Person]] = {frame: [] for frame in frame_of.values()}
    for record in records:
        if any(keypoints := record.get("keypoints", ())):
            identity = record.get("track_id", record.get("idx", record.get("attributes", {}).get("track_id")))
            frames[frame_of[record["image_id"]]].append(person_of(keypoints, identity))
    return gather(origin, frames, "xyc")


def _frame_numbers(origin: str, images: dict[Hashable, Any]) -> dict[Hashable, int]:
    """By the number in each image's name, since IDs are often dealt out in the order 1, 10, 2."""
    by_name = {str(PurePosixPath(str(name)).with_suffix("")): image for image, name in images.items()}
    clips = number_names(origin, by_name)
    if len(images) > 1 and (len(clips) != 1 or len(*clips.values()) < len(images)):
        listed = ", ".join(list(clips if len(clips) > 1 else by_name)[:3])
        raise InputError(f"{origin}: its images ({listed}) are not the numbered frames of one video, as a clip's are")
    return dict.fromkeys(images, 0) | {by_name[name]: n for clip in clips.values() for n, name in clip.items()}


def _from_mmpose(origin: str, frames: list[dict[str, Any]]) -> Recording:
    people = {
        int(frame["frame_id"]): [
            Person(np.column_stack([one["keypoints"], one["keypoint_scores"]]).astype(np.float64), one.get("track_id"))
            for one in frame["instances"]
        ]
        for frame in frames
    }
    if any(person.pose.shape[1] != 3 for found in people.values() for person in found):
        raise InputError(f"{origin}: only MMPose's 2D keypoints are read; save others as an .npy array")
    return gather(origin, people, "xyc")


FORMAT = FileFormat((".json",), _read_skeleton)
