import collections
import pickle
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from fastfusion import data
from fastfusion.data.formats import safe_pickle
from fastfusion.errors import InputError
from tests.data.files import person, write


def annotation(number, persons=1):
    values = np.stack([person(10 * number + body, channels="xyc") for body in range(persons)]).astype(np.float16)
    return {
        "frame_dir": f"clip{number}",
        "label": np.int64(number % 2 * 10 + 2),
        "total_frames": 6,
        "img_shape": (480, 640),
        "keypoint": values[..., :2],
        "keypoint_score": values[..., 2],
    }


def saved(tmp_path, content, protocol=4):
    return write(tmp_path / "data.pkl", pickle.dumps(content, protocol))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_arrays_and_containers_survive_every_protocol(tmp_path, protocol):
    cube = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    arrays = [cube, cube.T, cube.transpose(1, 0, 2), cube[:, ::2], cube.astype(">f8"), cube[:0], np.array(["a", "é"])]
    plain = [
        {1},
        collections.OrderedDict(a=(1, None)),
        collections.defaultdict(list, b=[2]),
        np.float32(0.5),
        np.str_("x"),
    ]
    loaded_arrays, loaded_plain = safe_pickle.load(saved(tmp_path, (arrays, plain), protocol))
    assert loaded_plain == plain
    for loaded, array in zip(loaded_arrays, arrays, strict=True):
        np.testing.assert_array_equal(safe_pickle.unwrapped(loaded), array)


def test_keypoints_gain_a_confidence_channel_and_persons_vary(tmp_path):
    annotations = [annotation(number, persons) for number, persons in enumerate([1, 2, 5, 1, 1])]
    annotations[4] |= {"keypoint": np.zeros((0, 6, 17, 2)), "keypoint_score": np.zeros((0, 6, 17))}
    dataset = data.load(saved(tmp_path, annotations))
    assert (dataset.format.layout.name, dataset.format.channels, dataset.classes) == ("coco17", "xyc", ("2", "12"))
    assert dataset.skeleton.bodies.tolist() == [1, 2, 2, 1] and not dataset.split_given
    assert dataset.anomalies == {"bystanders": 3, "clips_without_a_body": 1}
    assert np.array_equal(dataset.skeleton[3][..., 2], annotations[3]["keypoint_score"])


def test_ntu_in_3d_keeps_its_metres_and_its_val_is_the_test_split(tmp_path):
    names = ["S001C001P001R001A001", "S001C002P003R001A002", "S018C002P003R001A061"]
    points = np.random.default_rng(0).normal(3, 1, (3, 1, 4, 25, 3)).astype(np.float16)
    annotations = [
        {"frame_dir": n, "label": int(n[-3:]) - 1, "keypoint": p} for n, p in zip(names, points, strict=True)
    ]
    lists = {"xsub_train": names[:1], "xsub_val": names[1:], "xview_train": names[1:], "xview_val": names[:1]}
    path = saved(tmp_path, {"split": lists, "annotations": annotations})
    default, by_view = data.load(path), data.load(path, split="ntu60-xview")
    assert default.splits["test"].tolist() == [1, 2] and "xview" in default.split_rule
    assert by_view.splits["test"].tolist() == [0] and by_view.classes == ("A001", "A002")
    assert np.array_equal(default.skeleton[2], points[2]) and default.subjects.tolist() == ["1", "3", "3"]


def test_numbered_splits(tmp_path):
    lists = {"train1": ["clip0"], "test1": ["clip1"], "train2": ["clip1"], "test2": ["clip2"]}
    path = saved(tmp_path, {"split": lists, "annotations": [annotation(number) for number in range(3)]})
    assert data.load(path, split="2").names == data.load(path, split="train2").names == ["clip1", "clip2"]
    with pytest.raises(InputError, match="it has 1, 2"):
        data.load(path, split="3")


def test_code_in_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    for content in ([annotation(0) | {"extra": Payload()}], [annotation(0) | {"keypoint": np.array([None])}]):
        with pytest.raises(InputError, match="the pickle is refused"):
            data.load(saved(tmp_path, content))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(b"\x80\x04\x8e" + struct.pack("<Q", 2**33) + b".", id="huge bytes"),
        pytest.param(b"\x80\x05\x96" + struct.pack("<Q", 2**33) + b".", id="huge bytearray"),
        pytest.param(b"\x80\x04Nr\xff\xff\xff\x7f.", id="huge memo index"),
        pytest.param(b"cbuiltins\nbytes\n(I8000000000\ntR.", id="bytes(n)"),
        pytest.param(b"cnumpy\nndarray\n((I8000000000\nttR.", id="ndarray(n)"),
        pytest.param(b"cnumpy\ndtype\n(N(Vrestore\nNdtb.", id="sets a class's attribute"),
        pytest.param(b"\x80\x02\x82\x01.", id="extension"),
        pytest.param(b"", id="empty"),
        pytest.param(b"label,skeleton\n", id="text"),
        pytest.param(pickle.dumps([annotation(0)])[:-200], id="cut short"),
    ],
)
def test_malformed_pickles_are_refused_without_allocating(tmp_path, content):
    path = write(tmp_path / "data.pkl", content)
    tracemalloc.start()
    with pytest.raises(InputError, match=r"data\.pkl"):
        data.load(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7 and safe_pickle._Type.restore is not None


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"frame_dir": "a", "label": 0, "raw_file": "a.pkl", "frame_inds": []}], "Kinetics"),
        (
            {"split": {"train": ["clip0"], "test": ["clip1.mp4"]}, "annotations": [annotation(0), annotation(1)]},
            r"clip1\.mp4",
        ),
        ({"weights": 1}, "list of annotations"),
        ([annotation(0) | {"label": [1, 2]}], "one class in label"),
        ([annotation(0), annotation(1) | {"keypoint_score": np.ones(3)}], r"\[clip1\]: keypoint_score"),
        ({"split": {"train": ["clip0"], "test": ["clip0"]}, "annotations": [annotation(0)]}, "in both train and test"),
    ],
)
def test_other_contents_are_refused_by_name(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        data.load(saved(tmp_path, content))
