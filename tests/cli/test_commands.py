"""The commands that train and use runs, called in this process."""

import io
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from fastfusion import data
from fastfusion.cli import main
from tests.tiny_runs import TINY, before_step, skeleton_files

SET_TINY = [word for setting in TINY for word in ("--set", setting)]


def call(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_:
        main([str(argument) for argument in arguments])
    return exit_.value.code, *capsys.readouterr()


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return data.write_synthetic(tmp_path_factory.mktemp("clips"), subjects=2, trials=1)


@pytest.fixture(scope="module")
def run(clips, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "run"
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["train", "maformer", "--data", str(clips), "--out", str(out), *SET_TINY])
    return out


def test_the_demo_says_that_it_is_synthetic_and_shows_its_progress(tmp_path, capsys):
    code, out, err = call(capsys, "train", "demo", "--out", tmp_path, *SET_TINY, "--set", "epochs=1")
    assert code == 0
    assert "Test (synthetic data): top-1" in out
    assert "clips/s" in err
    assert "left" in err


def test_a_series_prints_its_members_and_their_spread(clips, tmp_path, capsys):
    code, out, _ = call(capsys, "train", "maformer", "--data", clips, "--out", tmp_path, "--seeds", 2, *SET_TINY)
    assert code == 0
    assert "  seed-1: top-1" in out
    assert "Test, mean ± deviation of 2 seeds: top-1" in out


def test_sigterm_exits_as_shells_expect(tmp_path, capsys, monkeypatch):
    before_step(monkeypatch, 1, lambda learner: signal.raise_signal(signal.SIGTERM))
    code, _, err = call(capsys, "train", "demo", "--out", tmp_path, *SET_TINY)
    assert (code, err.splitlines()[-1]) == (143, "SIGTERM: saved step 2; add --resume to continue")


def test_evaluate_prints_the_saved_scores(run, capsys):
    saved = json.loads((run / "metrics.json").read_text())["test"]
    assert json.loads(call(capsys, "evaluate", run, "--json")[1])["test"] == pytest.approx(saved)
    assert f"Test: top-1 {saved['top1']:.1%}" in call(capsys, "evaluate", run, run)[1]


def test_predict_takes_files_clips_and_other_runs(run, clips, capsys):
    first, second = skeleton_files(clips)[:2]
    rows = json.loads(call(capsys, "predict", run, first, "--clip", f"skeleton={second}", "--with", run, "--json")[1])
    assert [row["file"] for row in rows] == [str(first), str(second)]
    for row in rows:
        assert row["label"] == max(row["probabilities"], key=row["probabilities"].get)
        assert sum(row["probabilities"].values()) == pytest.approx(1)


def test_predict_takes_a_folder_of_frames_as_one_clip(run, clips, tmp_path, capsys):
    file = skeleton_files(clips)[0]
    for number, pose in enumerate(np.load(file)):
        np.save(tmp_path / f"{number}.npy", pose)
    whole, in_frames = json.loads(call(capsys, "predict", run, file, tmp_path, "--json")[1])
    assert in_frames["probabilities"] == pytest.approx(whole["probabilities"])
    code, _, message = call(capsys, "predict", run, file.parent)
    assert code == 2 and "is a folder" in message


def test_predict_slides_a_window(run, clips, tmp_path, capsys):
    np.save(tmp_path / "long.npy", np.concatenate([np.load(file) for file in skeleton_files(clips)[:4]])[:90])
    out = call(capsys, "predict", run, tmp_path / "long.npy", "--window", 30, "--stride", 30, "--json")[1]
    assert [(row["start"], row["end"]) for row in json.loads(out)] == [(0, 1), (1, 2), (2, 3)]


def test_names_cannot_act_on_the_terminal(run, clips, tmp_path, capsys):
    file = tmp_path / "[red]\x1b[2J\n.npy"
    file.write_bytes(skeleton_files(clips)[0].read_bytes())
    (line,) = call(capsys, "predict", run, file)[1].splitlines()
    assert r"[red]\x1b[2J\n.npy: " in line


def test_a_name_that_the_terminal_cannot_encode_is_escaped(run, clips, tmp_path, monkeypatch):
    (tmp_path / "zoë.npy").write_bytes(skeleton_files(clips)[0].read_bytes())
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["predict", str(run), str(tmp_path / "zoë.npy")])
    assert rb"zo\xeb.npy" in terminal.buffer.getvalue()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train maformer-utd --data {tmp}/gone --out {tmp}/run", "gone"),
        ("train maformer-utd --out {tmp}/run", "needs data"),
        ("train maformer-utb --out {tmp}/run", "did you mean maformer-utd?"),
        ("train demo --out {tmp}/run --set epoch=1", "unknown key 'epoch'"),
        ("train demo --out {run}", "already holds a run"),
        ("train demo --out {tmp}/damaged.npy", "is a file"),
        ("train demo --out {tmp}/damaged.npy/run", "cannot be written"),
        ("evaluate {tmp}", "not a run folder"),
        ("predict {run}", "nothing to predict"),
        ("predict {run} {tmp}/gone.npy", "gone.npy"),
        ("predict {run} {tmp}/damaged.npy", "damaged.npy"),
        ("predict {run} --clip {tmp}/damaged.npy", "give a modality and a file"),
        ("predict {run} {tmp}/damaged.npy --threshold 80", "between 0 and 1"),
        ("export {tmp}/gone --out {tmp}/model.onnx", "no such run folder"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(arguments, message, run, tmp_path, capsys):
    (tmp_path / "damaged.npy").write_bytes(b"\x93NUMPY and no more")
    code, out, err = call(capsys, *(word.format(tmp=tmp_path, run=run) for word in arguments.split()))
    assert (code, out) == (2, "")
    assert err.splitlines()[-1].startswith("error: ")
    assert message in err.splitlines()[-1]
    assert not (tmp_path / "run").exists()


def test_help_does_not_load_pytorch():
    code = "import sys, fastfusion.cli; assert 'torch' not in sys.modules; fastfusion.cli.main(['--help'])"
    assert "train" in subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
