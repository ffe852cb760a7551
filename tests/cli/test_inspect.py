import json

import numpy as np
import pytest
from PIL import Image

from fastfusion import data
from fastfusion.cli import main
from tests.data.bodies import performance
from tests.data.files import class_folders, person, write


@pytest.fixture
def inspect(capsys):
    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as ending:
            main(["inspect", *map(str, arguments)])
        printed = capsys.readouterr()
        assert ending.value.code == status, printed.err
        return printed.err if status else printed.out

    return run


def test_json_counts_clips_and_finds_copies(tmp_path, inspect):
    class_folders(tmp_path / "train", clips=3)
    write(tmp_path / "test/sit/copy.npy", np.load(tmp_path / "train/wave/clip1.npy"))
    write(tmp_path / "test/sit/new.npy", person(7, frames=1))
    summary = json.loads(inspect(tmp_path, "--json"))
    assert (summary["clips"], summary["classes"], summary["modalities"]) == (8, ["sit", "wave"], {"skeleton": 8})
    assert summary["splits"] == {"train": 6, "test": 2} and summary["lengths"]["skeleton"] == {
        "min": 1,
        "median": 6,
        "max": 6,
    }
    assert summary["test_clips_duplicated_in_train"] == 1 and summary["duplicates"] == {
        "test/sit/copy": "train/wave/clip1"
    }
    assert summary["anomalies"] == dict.fromkeys(
        ["one_frame_clips", "repeated_clips", "copies_with_another_label", "classes_without_test_clips"], 1
    )
    assert "1 of 2 test clips are exact copies" in inspect(tmp_path)


def test_names_stay_text(tmp_path, inspect):
    class_folders(tmp_path / "clips", classes=(r"[red]$\bad{$", "\x1b[2Jb"))
    printed = inspect(tmp_path / "clips", "--draw", tmp_path / "a.png", "--clip", r"[red]$\bad{$", "--set", "frames=1")
    assert r"[red]$\bad{$" in printed and "\x1b" not in printed


def test_pictures(tmp_path, inspect):
    folder = data.write_synthetic(tmp_path / "clips", subjects=2, trials=1)
    inspect(folder, "--draw", tmp_path / "sheet.png", "--clip", "wave", "--set", "frames=2")
    inspect(folder, "--draw", tmp_path / "film.gif", "--augment", "--set", "input.frames=3")
    with Image.open(tmp_path / "sheet.png") as sheet, Image.open(tmp_path / "film.gif") as film:
        assert (0xD5, 0x5E, 0x00) in {colour for _, colour in sheet.convert("RGB").getcolors(10**6)}  # the right arm
        assert film.n_frames == 3


def test_options_and_errors(tmp_path, inspect):
    class_folders(tmp_path, channels="xyc")
    assert "data.channels" in inspect(tmp_path, status=2)
    assert "channels xyc" in inspect(tmp_path, "--set", "data.channels=xyc")
    for arguments in (["--set", "chanels=xy"], ["--set", "layout=none.toml"], ["--draw", "a.png", "--clip", "99"]):
        assert inspect(tmp_path, "--set", "channels=xyc", *arguments, status=2).count("\n") == 1


def test_real_nw_ucla_has_95_copies(real_data, inspect):
    assert json.loads(inspect(real_data / "nw-ucla", "--json"))["test_clips_duplicated_in_train"] == 95


def test_a_found_layout_is_listed_drawn_and_reusable(tmp_path, inspect):
    clip = write(tmp_path / "arm_skeleton.npy", performance(7)[:, 8:11])  # a shoulder, an elbow and a wrist
    printed = inspect(clip, "--draw", tmp_path / "a.png", "--set", "frames=1")
    assert "layout found3" in printed and "centre: 1; mirror pairs: none" in printed and "part 3: 1-2" in printed
    assert data.load(clip, layout=json.loads(inspect(clip, "--json"))["layout"]).format.layout.parents == (1, 1, 1)
