"""A run recognises what it learned from, however that was saved again, and nothing else."""

import itertools
import json
import shutil

import numpy as np
import pytest
from scipy.ndimage import uniform_filter1d

from fastfusion import data, training
from fastfusion.errors import InputError
from fastfusion.runs.seen import seen_clips
from fastfusion.runs.selection import split_data, with_data_path
from fastfusion.runs.split_record import SplitRecord, write_split
from tests.data.files import column_names, csv_text, person, write
from tests.tiny_runs import interrupt, tiny, train, train_ucfformer

HEADER = ["label", "skeleton", "inertial", "start_frame", "end_frame", "subject"]
SPANS = ((0, 40), (50, 90))


def sessions(root, spans=SPANS, *, seed=0, decimals=9, name="clip{}", subject=str, takes=range(8), header=HEADER):
    """Recordings of which two are by each subject, with a span of each class in each. The subject 3 is tested."""
    rows = []
    for take in takes:
        random, stem = np.random.default_rng([seed, take]), name.format(take)
        poses = person(100 * seed + take, 150) / 640 + random.normal(0, 1e-3, (150, 17, 2))
        write(root / f"{stem}.csv", csv_text(poses.round(decimals), column_names()))
        write(root / f"{stem}_imu.csv", csv_text(random.normal(size=(150, 3)).round(decimals), ["x", "y", "z"]))
        rows += [
            [label, f"{stem}.csv", f"{stem}_imu.csv", *span, subject(take % 4)]
            for label, span in zip(("001", "002"), spans, strict=True)
        ]
    return write(root / "manifest.csv", csv_text([row[: len(header)] for row in rows], header))


def fit(out, path, *overrides, **options):
    return train(out, path, "epochs=1", *overrides, **options)


def scored(runs, path):
    """The numbers of the recordings whose clips are scored."""
    names = training.evaluate(runs, path).selection.names
    return sorted(int("".join(filter(str.isdigit, name.partition(".")[0]))) for name in names)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trained on all recordings but 3 and 7."""
    root = tmp_path_factory.mktemp("seen")
    rows = sessions(root / "data").read_text().splitlines()
    sides = ["split", *("test" if row.endswith(",3") else "train" for row in rows[1:])]
    write(root / "data/manifest.csv", "".join(f"{row},{side}\n" for row, side in zip(rows, sides, strict=True)))
    fit(root / "run", root / "data")
    return root / "run"


CHANGES = {
    "a frame shorter": {"spans": ((0, 39), (51, 90))},
    "four decimals": {"decimals": 4},
    "other parts of the recordings": {"spans": ((95, 120), (120, 150)), "decimals": 4, "name": "take{}"},
    "all at once": {"spans": ((5, 30), (55, 99)), "decimals": 4, "name": "sub/take{}", "subject": "wxyz".__getitem__},
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("header", [HEADER, HEADER[:-1]], ids=["subjects", "no subjects"])
def test_evaluate_scores_no_training_clip(run, tmp_path, change, header):
    assert scored(run, sessions(tmp_path, header=header, **CHANGES[change])) == [3, 3, 7, 7]


def test_unrelated_data_with_the_same_names_is_scored_whole(run, tmp_path):
    selection = training.evaluate(run, sessions(tmp_path, seed=1)).selection
    assert len(selection.clips) == 16 and not any("Left out" in note for note in selection.notes)
    assert any(note.startswith("The subjects of 12 scored clips") for note in selection.notes)


def test_a_runs_test_subjects_are_chosen_only_in_data_that_it_knows(tmp_path):
    fit(tmp_path / "run", sessions(tmp_path / "a"), "data.test_subjects=3")
    assert scored(tmp_path / "run", sessions(tmp_path / "b", decimals=4)) == [3, 3, 7, 7]
    assert len(scored(tmp_path / "run", sessions(tmp_path / "c", seed=1))) == 16


def test_new_recordings_of_known_subjects_are_left_out(run, tmp_path):
    # Recording 0 gives subject 0 away under any name. Recording 3 shows that the subjects are named as they were.
    renamed = sessions(tmp_path / "a", takes=(0, 8, 9), subject="wxyz".__getitem__)
    assert scored(run, renamed) == [9, 9]
    assert "Left out 2 clips of subjects whom the run trained" in " ".join(
        training.evaluate(run, renamed).selection.notes
    )
    assert scored(run, sessions(tmp_path / "b", takes=(3, 8, 9, 11))) == [3, 3, 11, 11]


def test_a_split_that_divides_recordings_on_purpose_is_respected(tmp_path):
    def divided(root, shift):
        rows = sessions(root, ((0, 40 - shift), (100 + shift, 140))).read_text().splitlines()
        sides = ["train", "test", "test", "train"] * 4
        rows = [f"{row},{side},{n}" for n, (row, side) in enumerate(zip(rows[1:], sides, strict=True))]
        return write(root / "manifest.csv", "\n".join([",".join([*HEADER, "split", "recording"]), *rows]))

    fit(tmp_path / "run", divided(tmp_path / "a", 0))
    assert scored(tmp_path / "run", divided(tmp_path / "b", 1)) == list(range(8))
    assert scored(tmp_path / "run", sessions(tmp_path / "c", ((1, 40), (100, 139)))) == list(range(8))


def test_files_that_were_edited_in_place_are_known_by_name(tmp_path):
    for seed, (label, number) in enumerate(itertools.product("ab", range(5))):
        write(tmp_path / "data" / label / f"{number}.npy", person(seed, 12))
    fit(tmp_path / "run", tmp_path / "data")
    tested = training.evaluate(tmp_path / "run").selection.names
    for file in tmp_path.glob("data/*/*"):
        np.save(file, (np.load(file)[1:] + np.load(file)[:-1]) / 2)
    assert training.evaluate(tmp_path / "run").selection.names == tested


def test_fine_tuning_withholds_what_any_ancestor_saw(run, tmp_path):
    fit(tmp_path / "child", sessions(tmp_path / "other", seed=1), f"init_from={run}")
    assert len(training.evaluate(tmp_path / "child").selection.clips) == 4
    changed = sessions(tmp_path / "changed", **CHANGES["all at once"])
    settings = f"init_from={tmp_path / 'child'}", "data.test_subjects=w,z", "data.validation_subjects=x"
    results = fit(tmp_path / "grandchild", changed, *settings)
    assert "validation" not in results and scored(tmp_path / "grandchild", None) == [3, 3, 7, 7]


def test_a_borrowed_backbone_brings_what_it_saw(tmp_path):
    settings = ["data.modalities=inertial"]
    train_ucfformer(tmp_path / "lender", sessions(tmp_path / "a"), *settings, "data.test_subjects=3")
    changed = sessions(tmp_path / "b", **CHANGES["all at once"])
    borrowing = f"model.backbones_from={tmp_path / 'lender'}", "data.test_subjects=w,z"
    train_ucfformer(tmp_path / "run", changed, *settings, *borrowing)
    assert scored(tmp_path / "run", None) == [3, 3, 7, 7]


def test_an_ensemble_is_not_scored_on_what_one_member_saw(run, tmp_path):
    fit(tmp_path / "other", sessions(tmp_path / "a", decimals=4, subject=lambda s: str(3 - s)), "data.test_subjects=3")
    with pytest.raises(InputError, match="may have trained on the other's"):
        training.evaluate([run, tmp_path / "other"], sessions(tmp_path / "b", ((1, 40), (50, 89)), header=HEADER[:-1]))


def test_a_record_of_format_1_serves_with_what_it_holds(tmp_path):
    """That format read the labels 001 and 002 as 1 and 2, and may have split by clip where people are now asked for."""
    manifest, run = sessions(tmp_path / "data"), tmp_path / "run"
    fit(run, write(manifest.with_name("plain.csv"), manifest.read_text().replace("\n00", "\n")), "data.split_by=clip")
    content = json.loads((run / "split.json").read_text())
    content = {key: content[key] for key in ("fingerprint", "rule", "splits")} | {"inherited": []}
    write(run / "split.json", json.dumps(content))
    record = SplitRecord.read(run / "split.json")
    assert training.evaluate(run, manifest).selection.clips.tolist() == record.clips["test"].tolist()
    resumed = split_data(with_data_path(tiny(), manifest), [], record)
    assert record.describes(resumed) and resumed.classes == ("001", "002")
    # One span of each recording is as it was, and gives the other away.
    changed = sessions(tmp_path / "changed", ((0, 40), (51, 90)), header=HEADER[:-1])
    assert training.evaluate(run, changed).selection.clips.tolist() == record.clips["test"].tolist()


def test_a_recording_of_two_subjects_does_not_train_while_one_is_held_out(tmp_path):
    manifest = sessions(tmp_path)
    write(manifest, manifest.read_text().replace("0,40,0\n", "0,40,1\n"))
    for key, side in (("test_subjects", "test"), ("validation_subjects", "val")):
        dataset = split_data(
            with_data_path(tiny(f"data.{key}=0", *["data.test_share=0"] * (side == "val")), manifest), []
        )
        assert not set(dataset.recordings[dataset.splits["train"]]) & set(dataset.recordings[dataset.splits[side]])
        assert "Left out 2 clips of other subjects" in dataset.split_rule


def test_folds_ask_about_names_that_may_be_people(tmp_path):
    for seed, (label, name) in enumerate(itertools.product("ab", ("anna", "ben"))):
        write(tmp_path / "data" / label / f"{name} 1.npy", person(seed))
    with pytest.raises(InputError, match=r"--folds.*anna, ben may be people.*data.split_by"):
        fit(tmp_path / "run", tmp_path / "data", folds=True)
    assert list(fit(tmp_path / "run", tmp_path / "data", "data.split_by=subject", folds=True)["members"]) == [
        "subject-ben",
        "subject-anna",
    ]


def test_the_label_001_stays_001(run):
    assert {row["truth"] for row in training.evaluate(run).predictions()} == {"001", "002"}
    assert set(training.Predictor(run).predict(person(0, 40) / 640).probabilities) == {"001", "002"}


def test_test_clips_that_overlap_training_clips_in_a_given_split_are_scored_apart(tmp_path):
    for seed, label in enumerate("ab"):
        take = person(seed, 60)
        for number, start in enumerate(range(0, 50, 10)):
            write(tmp_path / "data" / ("test" if number == 2 else "train") / label / f"{number}.npy", take[start:][:20])
        write(tmp_path / "data/test" / label / "fresh.npy", person(seed + 2, 20))
    results = fit(tmp_path / "run", tmp_path / "data")
    assert "2 of the 4 test clips share frames with training clips." in results["notes"]
    assert results["test"]["without_duplicates"]["clips"] == 2


def test_a_timed_file_is_known_although_trimming_moves_its_samples(tmp_path):
    def recordings(root, first_row, seed):
        for label, take in itertools.product((0, 1), range(5)):
            random = np.random.default_rng([seed, label, take])
            rows = np.c_[np.cumsum(random.uniform(0.01, 0.016, 300)), random.normal(size=(300, 3))]
            write(root / f"c{label}" / f"{take}.csv", csv_text(rows[first_row:].round(9 - first_row), ["time", *"xyz"]))
        return split_data(with_data_path(training.load_recipe("ucfformer"), root), [])

    original = recordings(tmp_path / "a", 0, 0)
    write_split(tmp_path / "split.json", original, [])
    record, none = SplitRecord.read(tmp_path / "split.json"), np.empty(0, int)
    trimmed, unrelated = recordings(tmp_path / "b", 5, 0), recordings(tmp_path / "c", 5, 1)
    assert np.flatnonzero(np.any(seen_clips([record], trimmed, None, none), 0)).tolist() == [*original.splits["train"]]
    assert not np.any(seen_clips([record], unrelated, None, none))


@pytest.mark.parametrize("modality", ["skeleton", "inertial"])
def test_a_processed_copy_elsewhere_is_known_and_new_takes_of_the_same_names_are_not(tmp_path, modality):
    def copy(name, change, seed=0):
        source = data.synthetic(subjects=3, trials=2, seed=seed)
        for clip, values in enumerate(getattr(source, modality)):
            values = values[0] if modality == "skeleton" else values[0, :, 0]
            write(tmp_path / name / f"c{source.labels[clip]}" / f"{clip}_{modality}.npy", change(values))
        return split_data(with_data_path(training.load_recipe("ucfformer"), tmp_path / name), [])

    def seen(dataset):
        return np.flatnonzero(np.any(seen_clips([record], dataset, None, np.empty(0, int)), 0)).tolist()

    original = copy("original", lambda clip: clip)
    write_split(tmp_path / "split.json", original, [])
    record = SplitRecord.read(tmp_path / "split.json")
    assert seen(copy("smoothed", lambda clip: uniform_filter1d(clip, 5, 0))) == original.splits["train"].tolist()
    assert seen(copy("halved", lambda clip: 9.81 * clip[::2])) == original.splits["train"].tolist()
    assert not seen(copy("new", lambda clip: clip, seed=1))


def test_a_run_of_format_1_keeps_its_split_however_often_it_resumes(tmp_path, monkeypatch):
    """That format split these by clip, and its recipe does not say so."""
    for seed, (label, subject, trial) in enumerate(itertools.product("ab", range(5), (1, 2))):
        write(tmp_path / "data" / label / f"P{subject}_trial{trial}.npy", person(seed, 12))
    path, run = tmp_path / "data", tmp_path / "run"
    interrupt(monkeypatch, run, path, 1)
    content = json.loads((run / "split.json").read_text())
    rows = sorted(content["splits"]["train"] + content["splits"]["test"])
    splits = {"train": [row for row in rows if row[0] % 5], "val": [], "test": rows[::5]}
    write(run / "split.json", json.dumps({"fingerprint": content["fingerprint"], "rule": "", "splits": splits}))
    interrupt(monkeypatch, run, path, 3)
    train(run, path, resume=True)
    assert training.evaluate(run).selection.clips.tolist() == [0, 5, 10, 15]


def test_fine_tuning_says_when_it_cannot_tell_what_was_seen(run, tmp_path, capsys):
    deployed = shutil.copytree(run, tmp_path / "deployed", ignore=shutil.ignore_patterns("split.json"))
    training.train(tiny("epochs=1", f"init_from={deployed}"), run.parent / "data", tmp_path / "run")
    assert "has no split.json" in " ".join("".join(capsys.readouterr()).split())
