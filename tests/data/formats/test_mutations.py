"""However a file is damaged, the result is finite clips or an InputError."""

import io
import json
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
from scipy.io import savemat

from fastfusion import data, layouts
from fastfusion.errors import InputError
from tests.data.estimators import yolo_line
from tests.data.files import column_names, csv_text, person, write

TOKENS = [
    b",",
    b";",
    b"\n",
    b'"',
    b" ",
    b"#",
    b":",
    b"-",
    b".",
    b"0",
    b"nan",
    b"inf",
    b"1e308",
    b"9" * 25,
    b"\xff",
    b"[",
    b"/",
]
POSES = person(frames=3).reshape(3, -1).tolist()
KEYPOINTS = person(frames=1, channels="xyc").reshape(1, -1).tolist()


def saved(save, *arguments, **named):
    file = io.BytesIO()
    save(file, *arguments, **named)
    return file.getvalue()


def zipped(file):
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("a/0.csv"), csv_text(POSES[:1]), zipfile.ZIP_DEFLATED)


CLIPS = np.random.default_rng(0).normal(size=(1, 1, 150)).astype(np.float16)
SENSOR = {"d_iner": np.arange(6.0).reshape(2, 3)}
SAMPLES = {
    "flat.csv": csv_text(POSES),
    "tracks.csv": csv_text(
        [[n // 2, n / 9, n % 2, *row] for n, row in enumerate(POSES)], ["frame", "t", "id", *column_names()]
    ),
    "joints.csv": csv_text([[0, n, *xy] for n, xy in enumerate(person()[0])], ["frame", "joint", "x", "y"]),
    "sensor.csv": "time,acc_x,acc_y\n0,1,2\n20,3,4\n45,5,6\n",
    "dates.csv": "time,x\n2024-01-01 10:00:00.00,1\n2024-01-01 10:00:00.05,2\n",
    "list.csv": "label,skeleton,subject,split,start,end\na,clip.npy,1,train,0,2\nb,clip.npy,2,train,2,4\n",
    "a.npy": saved(np.save, person(frames=1)),
    "a.npz": saved(np.savez, x_train=CLIPS, y_train=np.eye(1), x_test=CLIPS, y_test=np.eye(1)),
    "a.zip": saved(zipped),
    "a.mat": saved(savemat, SENSOR),
    "compressed.mat": saved(savemat, SENSOR, do_compression=True),
    "a.json": json.dumps({"skeletons": person(0, 1, layouts.KINECT20, "xyz").tolist()}),
    "openpose.json": json.dumps({"people": [{"person_id": [-1], "pose_keypoints_2d": KEYPOINTS[0]}]}),
    "coco.json": json.dumps(
        {
            "images": [{"id": n, "file_name": f"{n}.jpg"} for n in range(2)],
            "annotations": [{"image_id": n, "track_id": 1, "keypoints": [4, n, 2, 1, 9, 2]} for n in range(2)],
            "categories": [{"keypoints": ["head", "tail"]}],
        }
    ),
    "yolo.txt": yolo_line(person(frames=1, channels="xyc")[0], 3),
    "a.bvh": "HIERARCHY ROOT a { OFFSET 0 1 0 CHANNELS 2 Xposition Zrotation JOINT b { OFFSET 0 2 0 CHANNELS 0 } }\n"
    "MOTION\nFrames: 2\nFrame Time: 0.1\n1 20\n2 40\n",
    "a.ts": "@classLabel true a b\n@data\n1,2,3:4,5,6:a\n3,1:?,2:b\n",
    "stack.npz": saved(np.savez, X=np.arange(24.0).reshape(2, 6, 2), y=["a", "b"]),
    "a.pkl": pickle.dumps(
        {"split": {"train": ["a"]}, "annotations": [{"frame_dir": "a", "label": 1, "keypoint": person(0, 1)}]}
    ),
}


@pytest.mark.filterwarnings("error::RuntimeWarning", "ignore::SyntaxWarning", "ignore:.*created on Python 2")
@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_files(tmp_path, name):
    write(tmp_path / "clip.npy", person())
    sample, draws = write(tmp_path / name, SAMPLES[name]).read_bytes(), random.Random(0)
    assert len(data.load(tmp_path / name, cache=False))
    refused = 0
    for _ in range(int(os.environ.get("FASTFUSION_FUZZ_ROUNDS", 6000)) // 50):
        content = bytearray(sample)
        for _ in range(draws.randint(1, 3)):
            at = draws.randrange(len(content) + 1)
            token = draws.choice([draws.choice(TOKENS), draws.randbytes(1), b""])
            content[at : at + draws.choice([0, 1, len(token), len(token), 20])] = token
        try:
            dataset = data.load(write(tmp_path / name, bytes(content)), cache=False, test_share=0)
        except InputError:
            refused += 1
        else:
            assert np.isfinite((dataset.skeleton or dataset.inertial).values).all()
    assert refused
