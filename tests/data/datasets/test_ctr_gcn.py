import io
import tracemalloc
import zipfile

import numpy as np
import pytest

from fastfusion import data
from fastfusion.errors import InputError


def arrays(clips=4):
    x = np.zeros((clips, 300, 2, 25, 3), np.float32)
    for clip in range(clips):
        x[clip, : 3 + clip % 4, : 1 + clip % 2] = np.random.default_rng(clip).normal(
            size=(3 + clip % 4, 1 + clip % 2, 25, 3)
        )
        x[clip, 0, 0] -= x[clip, 0, 0].mean(0)
        x[clip, 0, 0, 1] = 0  # these files are centred on the second joint
    x, y = x.reshape(clips, 300, 150), np.eye(60)[np.arange(clips) % 2 * 59]
    return {"x_train": x[:-1], "y_train": y[:-1], "x_test": x[-1:], "y_test": y[-1:]}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_clips_lose_their_padding_and_nothing_else(tmp_path, save):
    save(tmp_path / "NTU60_CS.npz", **(saved := arrays()))
    dataset = data.load(tmp_path)
    assert dataset.skeleton.frames.tolist() == [3, 4, 5, 6] and dataset.skeleton.bodies.tolist() == [1, 2, 1, 2]
    assert np.array_equal(dataset.skeleton[1].transpose(1, 0, 2, 3).reshape(4, 150), saved["x_train"][1, :4])
    assert [dataset.classes[label] for label in dataset.labels] == ["A001", "A060"] * 2
    assert dataset.splits["test"].tolist() == [3] and not dataset.anomalies


def test_the_padded_arrays_are_never_in_memory(tmp_path):
    np.savez(tmp_path / "a.npz", **(saved := arrays(200)))
    tracemalloc.start()
    data.load(tmp_path / "a.npz")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < saved["x_train"].nbytes / 10


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": None}, "has no y_test"),
        ({"y_test": np.ones((1, 60))}, "one-hot"),
        ({"y_test": np.eye(60)[:2]}, r"must be \[2 clips"),
        ({"x_test": np.ones((1, 300, 75))}, "150"),
        ({"x_test": np.array([print])}, "not an array of real numbers"),
    ],
)
def test_other_contents_are_refused(tmp_path, change, message):
    np.savez(tmp_path / "a.npz", **{name: value for name, value in (arrays() | change).items() if value is not None})
    with pytest.raises(InputError, match=message):
        data.load(tmp_path / "a.npz")


def test_a_header_that_claims_too_much_is_refused(tmp_path):
    np.savez(tmp_path / "a.npz", **{name: value for name, value in arrays().items() if name != "x_test"})
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (1, 10**12, 150)})
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.writestr("x_test.npy", header.getvalue())
    with pytest.raises(InputError, match="over the limit"):
        data.load(tmp_path / "a.npz")


def test_a_failed_checksum_cannot_be_skipped(tmp_path):
    np.savez(tmp_path / "a.npz", **arrays())
    content = bytearray((tmp_path / "a.npz").read_bytes())
    content[400] ^= 1
    (tmp_path / "a.npz").write_bytes(content)
    with pytest.raises(InputError, match="CRC"):
        data.load(tmp_path / "a.npz", skip_damaged=True)


def test_a_split_that_the_files_name_contradicts_is_refused(tmp_path):
    np.savez(tmp_path / "NTU60_CV.npz", **arrays())
    assert len(data.load(tmp_path, split="ntu60-xview")) == 4
    for split in ("ntu60-xsub", "ntu120-xset", "bogus"):
        with pytest.raises(InputError, match=split):
            data.load(tmp_path, split=split)
