import numpy as np
import pytest

from fastfusion import data
from fastfusion.errors import InputError
from tests.data.files import class_folders, person, same_clips, write

NOISE = np.random.default_rng(0).normal(size=(4, 6, 24)).astype(np.float32)
SIGNALS = np.random.default_rng(0).normal(size=(4, 40, 3)).cumsum(1).astype(np.float32)
LABELS = np.array([0, 1, 0, 1])


def inertial(dataset):
    return np.stack([dataset.inertial[clip][0, :, 0] for clip in range(len(dataset))])


def stack(folder, clips, labels=LABELS):
    write(folder / "X_train.npy", clips)
    return write(folder / "y_train.npy", labels).parent


@pytest.mark.parametrize("labels", [LABELS, 1.0 * LABELS[:, None], np.eye(2)[LABELS], LABELS.astype(str)])
def test_x_and_y(tmp_path, labels):
    stack(tmp_path, NOISE, labels)
    for path in (tmp_path, tmp_path / "X_train.npy"):
        dataset = data.load(path)
        np.testing.assert_array_equal(inertial(dataset), NOISE)
        assert (dataset.classes, dataset.labels.tolist(), dataset.split_given) == (("0", "1"), [0, 1, 0, 1], False)
    write(tmp_path / "y_train.npy", 1 - LABELS)
    assert data.load(tmp_path / "X_train.npy").labels.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("names", [("x_{}", "y_{}"), ("{}X", "{}Y"), ("{}_data", "{}_label"), ("{}/X", "{}/y")])
def test_sides_loose_or_in_an_npz(tmp_path, names):
    sides = {"train": (SIGNALS[:3], LABELS[:3]), "test": (SIGNALS[3:], LABELS[3:])}
    named = {name.format(side): own[role] for side, own in sides.items() for role, name in enumerate(names)}
    for name, array in named.items():
        write(tmp_path / "loose" / f"{name}.npy", array)
    np.savez_compressed(tmp_path / "packed.npz", **named)
    for path in ("loose", "packed.npz"):
        dataset = data.load(tmp_path / path)
        np.testing.assert_array_equal(inertial(dataset), SIGNALS)
        assert dataset.splits["test"].tolist() == [3] and dataset.split_given


@pytest.mark.parametrize("order", ["C", "F"])
def test_channels_may_come_before_time(tmp_path, order):
    dataset = data.load(stack(tmp_path, SIGNALS.swapaxes(1, 2).copy(order)))
    np.testing.assert_array_equal(inertial(dataset), SIGNALS)
    assert "X_train.npy is read as [clips, channels, samples]." in dataset.notes


@pytest.mark.parametrize(
    "arrange",
    [
        lambda clips: clips,
        lambda clips: clips[:, None],
        lambda clips: clips.reshape(4, 6, -1),
        lambda clips: clips.transpose(0, 3, 1, 2),
        lambda clips: clips.transpose(0, 3, 1, 2)[..., None],
    ],
)
def test_skeletons_in_the_usual_orders(tmp_path, arrange):
    expected = data.load(class_folders(tmp_path / "folders", clips=2))
    clips = np.stack([person(seed) for seed in (0, 1, 100, 101)])
    assert same_clips(data.load(stack(tmp_path / "stack", arrange(clips), np.sort(LABELS))), expected)


def test_two_persons_in_st_gcns_order(tmp_path):
    clips = np.stack([[person(seed + other, channels="xyz") for other in (0, 9)] for seed in range(4)])
    usual, st_gcn = stack(tmp_path / "a", clips), stack(tmp_path / "b", clips.transpose(0, 4, 2, 3, 1))
    assert same_clips(data.load(st_gcn), data.load(usual))


def test_overlapping_windows_and_subjects_stay_on_one_side(tmp_path):
    windows = np.stack([signal[start : start + 20] for signal in SIGNALS for start in (0, 10, 20)])
    dataset = data.load(stack(tmp_path, windows, LABELS.repeat(3)), test_share=0.5)
    assert sorted(np.bincount(dataset.splits["test"] // 3, minlength=4)) == [0, 0, 3, 3]
    write(tmp_path / "subject_train.npy", np.repeat([7, 8], 6))
    assert data.load(tmp_path).subjects.tolist() == ["7"] * 6 + ["8"] * 6
    order = np.random.default_rng(0).permutation(12)
    dataset = data.load(stack(tmp_path / "shuffled", windows[order], LABELS.repeat(3)[order]), test_share=0.5)
    assert sorted(np.bincount(order[dataset.splits["test"]] // 3, minlength=4)) == [0, 0, 3, 3]


@pytest.mark.parametrize(
    ("clips", "labels", "message"),
    [
        (NOISE, LABELS[:3], "has 3 rows, but X_train.npy has 4"),
        (NOISE, LABELS / 3, "labels must be"),
        (NOISE[:, 0], LABELS, r"\[4, 24\] is neither"),
        (NOISE[:0], LABELS[:0], "holds no clips"),
    ],
)
def test_other_arrays_are_refused(tmp_path, clips, labels, message):
    with pytest.raises(InputError, match=message):
        data.load(stack(tmp_path, clips, labels))


def test_a_stack_beside_class_folders_is_a_copy(tmp_path):
    assert data.load(stack(class_folders(tmp_path), NOISE)).classes == ("sit", "wave")


TS = """# Gestures
@problemName Demo
@timeStamps false
@classLabel true Up 01
@data
1,2,4:0,?,1:Up

3,5,?:7,8,?:01
"""


@pytest.mark.parametrize("text", [TS, "\ufeff" + TS.replace("\n", "\r\n").replace("@data", "@DATA ")])
def test_uea_files(tmp_path, text):
    for side in ("TEST", "TRAIN"):
        write(tmp_path / f"Demo_{side}.ts", text)
    dataset = data.load(tmp_path / "Demo_TRAIN.ts")
    assert [dataset.classes[label] for label in dataset.labels] == ["Up", "01"]
    assert [dataset.inertial[n][0, :, 0].tolist() for n in (0, 1)] == [[[1, 0], [2, 0.5], [4, 1]], [[3, 7], [5, 8]]]
    both = data.load(tmp_path)
    assert [both.names[clip] for clip in both.splits["test"]] == ["Demo_TEST[0]", "Demo_TEST[1]"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("@classLabel true Up 01", "@targetLabel true", "no @classLabel"),
        ("Stamps false", "Stamps true", "has @timeStamps"),
        (":01\n", "", "line 8: ends in"),
        ("1,2,4", "1,2", "line 6: its channels differ"),
        ("1,2,4", "1,x,4", "line 6: could not convert"),
    ],
)
def test_other_ts_files_are_refused(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        data.load(write(tmp_path / "a.ts", TS.replace(old, new)))


def test_many_sensor_channels_in_an_array_are_no_skeleton(tmp_path):
    channels = np.random.default_rng(0).normal(size=(4, 80, 60))
    assert data.load(stack(tmp_path, channels)).modalities == ("inertial",)
    assert data.modality_of(write(tmp_path / "alone.npy", channels[0])) == "inertial"


@pytest.mark.parametrize("spare", [1, 2, 3])
@pytest.mark.parametrize("clips", [SIGNALS, SIGNALS.swapaxes(1, 2)], ids=["samples first", "channels first"])
def test_the_spare_axis_of_a_2d_convolutions_input_means_nothing(tmp_path, clips, spare):
    np.testing.assert_array_equal(inertial(data.load(stack(tmp_path, np.expand_dims(clips, spare)))), SIGNALS)


def test_still_poses_keep_their_one_frame(tmp_path):
    dataset = data.load(stack(tmp_path, np.stack([person(seed, 1) for seed in range(4)])))
    assert dataset.skeleton[0].shape == (1, 1, 17, 2)
