import json

import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.errors import InputError
from tests.data.estimators import arrays, openpose, ultralytics, walker, yolo_line
from tests.data.files import csv_text, write

SHARES = np.float32([1024, 1024, 1])
WRITERS = [(openpose, 1), (ultralytics, SHARES), (arrays, 1)]


@pytest.mark.parametrize(("save", "scale"), WRITERS)
def test_frames_sort_by_number_and_those_without_a_file_or_a_person_are_gaps(tmp_path, save, scale):
    poses = walker(frames=13)
    frames = [None if number == 4 else [] if number in (0, 7, 12) else [pose] for number, pose in enumerate(poses)]
    poses[[0, 4, 7, 12]] = 0
    np.testing.assert_array_equal(np.nan_to_num(data.read_skeleton(save(tmp_path, frames))), poses[None] / scale)


@pytest.mark.parametrize("apart", [40, 400])
def test_people_who_swap_places_in_the_list_are_followed_by_position(tmp_path, apart):
    pair = np.stack([walker(0, 9, layouts.OPENPOSE25), walker(0, 9, layouts.OPENPOSE25, apart)])
    frames = [pair[:: 1 if number in (0, 3, 4) else -1, number] for number in range(9)]
    frames[6], pair[0, 6] = pair[1:, 6], 0
    read = data.read_skeleton(openpose(tmp_path, frames))
    np.testing.assert_array_equal(read[np.argsort(read[:, 0, 0, 0])], pair)
    found = data.load(tmp_path).format
    assert (found.layout.name, found.channels, found.persons) == ("openpose25", "xyc", 1)


@pytest.mark.parametrize("channels", [2, 3])
@pytest.mark.parametrize("extras", [(), (0.9,), (7,), (0.9, 7)])
def test_ultralytics_with_a_confidence_or_an_id(tmp_path, channels, extras):
    poses = walker()[..., :channels]
    for number, pose in enumerate(poses):
        write(tmp_path / f"a_{number}.txt", "\ufeff" + yolo_line(pose, *extras).replace("\n", "\r\n\r\n"))
    np.testing.assert_array_equal(data.read_skeleton(tmp_path), poses[None] / SHARES[:channels])


def test_a_table_of_numbered_frames_is_not_ultralytics(tmp_path):
    poses = walker(layout=layouts.KINECT20)[..., :2] / 1024
    table = csv_text([[number, *pose.ravel()] for number, pose in enumerate(poses)], delimiter=" ")
    np.testing.assert_array_equal(data.read_skeleton(write(tmp_path / "labels" / "a_1.txt", table)), poses[None])


@pytest.mark.parametrize("shape", [(-1,), (1, -1), (33, 3), (1, 33, 3)])
def test_the_shapes_of_a_frames_array(tmp_path, shape):
    poses = walker(layout=layouts.MEDIAPIPE33)
    np.testing.assert_array_equal(data.read_skeleton(arrays(tmp_path, poses[:, None], shape=shape)), poses[None])


@pytest.mark.parametrize("order", ["bh", "hb", "bfh", "fbh", "hbf", "bhf"])
@pytest.mark.parametrize("hands_seen", [0, 1])
def test_mediapipe_holistic_gives_the_body_and_the_hands(tmp_path, order, hands_seen):
    random = np.random.default_rng(0)
    body, hands, face = (random.random((3, *shape), np.float32) for shape in ((33, 4), (42, 3), (468, 3)))
    for part in (body, hands, face):
        part[..., 2] -= 0.5
    hands[:, ::21, 2] = 1e-7
    parts = {"b": body, "h": hands * hands_seen, "f": face}
    (read,) = data.read_skeleton(arrays(tmp_path, np.hstack([parts[name].reshape(3, -1) for name in order])[:, None]))
    np.testing.assert_array_equal(read, np.hstack([body[..., :3], parts["h"]]))


def records(poses, **more):
    return [{"image_id": f"{n}.jpg", "keypoints": pose.ravel().tolist(), **more} for n, pose in enumerate(poses)]


def test_alphapose_without_a_tracker(tmp_path):
    poses = walker(frames=12)
    listed = records(poses, idx=[0.0]) + records(walker(frames=2, shift=500), idx=[0.0])
    del listed[5]
    poses[5] = 0
    path = write(tmp_path / "a.json", json.dumps(sorted(listed, key=lambda record: record["image_id"])))
    np.testing.assert_array_equal(data.read_skeleton(path)[0], poses)
    assert data.load(path).format.layout == layouts.COCO17 and data.load(path).anomalies["bystanders"] == 1


def test_a_trackers_ids_are_followed_where_people_cross(tmp_path):
    pair = np.stack([walker(frames=8), walker(frames=8)[::-1]])
    listed = records(pair[0], idx=1) + records(pair[1], idx=2)
    read = data.read_skeleton(write(tmp_path / "a.json", json.dumps(listed)))
    np.testing.assert_array_equal(read[np.argsort(read[:, 0, 0, 0])], pair)


def test_coco_goes_by_the_names_of_images_and_joints(tmp_path):
    poses = walker(frames=4)
    poses[..., 2], poses[3] = 2, 0
    coco = {
        "images": [{"id": 9 - n, "file_name": f"run2/frame_{n + 8}.png"} for n in range(4)],
        "annotations": [{"image_id": 9 - n, "keypoints": poses[n, ::-1].ravel().tolist()} for n in range(3)],
        "categories": [{"id": 1, "keypoints": layouts.COCO17.joint_names[::-1]}],
    }
    np.testing.assert_array_equal(data.read_skeleton(write(tmp_path / "a.json", json.dumps(coco))), poses[None])


def test_mmpose(tmp_path):
    poses = walker()
    people = [{"keypoints": pose[:, :2].tolist(), "keypoint_scores": pose[:, 2].tolist()} for pose in poses]
    frames = [{"frame_id": number, "instances": [one]} for number, one in enumerate(people)]
    for content in (frames, {"meta_info": {}, "instance_info": frames}):
        np.testing.assert_array_equal(data.read_skeleton(write(tmp_path / "a.json", json.dumps(content))), poses[None])


def test_mmposes_joint_names_beat_the_usual_order(tmp_path):
    poses, names = walker(), layouts.COCO17.joint_names[::-1]
    people = [{"keypoints": pose[::-1, :2].tolist(), "keypoint_scores": pose[::-1, 2].tolist()} for pose in poses]
    frames = [{"frame_id": number, "instances": [one]} for number, one in enumerate(people, 1)]
    content = {"meta_info": {"keypoint_id2name": dict(enumerate(names))}, "instance_info": frames}
    np.testing.assert_array_equal(data.read_skeleton(write(tmp_path / "a.json", json.dumps(content))), poses[None])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"image_id": name, "keypoints": [1, 2, 1]} for name in ("a_1.jpg", "b_2.jpg")], "frames of one video"),
        ([{"image_id": name, "keypoints": [1, 2, 1]} for name in ("cat.jpg", "dog.jpg")], "frames of one video"),
        ([{"image_id": 1, "keypoints": [1, 2]}], "2 values are not"),
        ([], "no body"),
        ({"version": 1.3, "people": [{"face": []}]}, "no pose_keypoints_2d"),
        ({"name": "settings"}, "not the JSON of OpenPose"),
    ],
)
def test_other_json_is_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"a\.json: .*{message}"):
        data.read_skeleton(write(tmp_path / "a.json", json.dumps(content)))


def test_a_damaged_frame_is_named(tmp_path):
    write(openpose(tmp_path, walker()[:, None]) / "take_000000000000_keypoints.json", '{"vers')
    with pytest.raises(InputError, match=r"0000_keypoints\.json: not readable JSON"):
        data.read_skeleton(tmp_path)


def test_a_folder_is_one_clip_or_is_refused(tmp_path):
    for video in ("a", "b"):
        openpose(tmp_path / "two", walker()[:, None], video)
    with pytest.raises(InputError, match="frames of several clips"):
        data.read_skeleton(tmp_path / "two")
    with pytest.raises(InputError, match="not one of numbered per-frame files"):
        data.read_skeleton(arrays(tmp_path / "clips", [walker(), walker(1)], shape=(6, 17, 3)))


def test_one_frame_given_alone_is_pointed_out(tmp_path):
    file = openpose(tmp_path, walker()[:, None]) / "take_000000000002_keypoints.json"
    assert "is a single frame" in data.read_clips([file]).notes[-1] and not data.read_clips([tmp_path]).notes
