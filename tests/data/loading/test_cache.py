import errno
import multiprocessing
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from fastfusion import data, layouts
from fastfusion.data.loading import cache
from fastfusion.data.loading import load as loading
from fastfusion.errors import InputError
from tests.data.files import class_folders, person, same_clips, write

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Counts the times that any process parses the data."""
    monkeypatch.setenv("FASTFUSION_CACHE", str(tmp_path / "cache"))
    log, assemble = write(tmp_path / "log", ""), loading.assemble

    def counted(*arguments):
        with log.open("a") as file:
            file.write(".")
        return assemble(*arguments)

    monkeypatch.setattr(loading, "assemble", counted)
    return lambda: len(log.read_text())


@pytest.fixture
def clips(tmp_path):
    return class_folders(tmp_path / "clips")


def test_a_cached_dataset_is_mapped_and_equals_a_fresh_one(tmp_path, builds):
    folder = data.write_synthetic(tmp_path / "clips", subjects=2, trials=1)
    (folder / "manifest.csv").unlink()
    write(folder / "bow" / "subject1_trial1.mp4", b"video")
    fresh, _, again = data.load(folder, cache=False), data.load(folder), data.load(folder)
    assert builds() == 2 and isinstance(again.skeleton.values.base.base, np.memmap) and same_clips(again, fresh)
    for name in vars(fresh).keys() - {"skeleton", "inertial"}:
        np.testing.assert_equal(getattr(again, name), getattr(fresh, name))


def replace_keeping_size_and_time(path):
    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # file times advance in ticks
        write(path, person(99))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: replace_keeping_size_and_time(folder / "sit/clip0.npy"),
        lambda folder: write(folder / "sit/new.npy", person(99)),
        lambda folder: (folder / "sit/clip0.npy").unlink(),
        lambda folder: (folder / "sit").rename(folder / "zoom"),
    ],
    ids=["edited", "added", "removed", "relabelled"],
)
def test_a_changed_source_is_read_again_and_old_mappings_stay_valid(clips, builds, change):
    old, expected = data.load(clips), data.load(clips, cache=False)
    change(clips)
    new = data.load(clips)
    assert same_clips(new, data.load(clips, cache=False)) and not same_clips(new, old) and same_clips(old, expected)
    assert sum(path.is_dir() for path in (data.cache_folder() / "clips").iterdir()) == 1


def test_files_that_a_manifest_names_elsewhere_are_watched(tmp_path, clips, builds):
    manifest = write(tmp_path / "lists" / "a.csv", "label,skeleton\nsit,../clips/sit/clip0.npy\n")
    data.load(manifest)
    write(clips / "sit/clip0.npy", person(frames=2))
    assert data.load(manifest).skeleton.frames.tolist() == [2]


def test_options_that_change_the_clips_have_their_own_entry(clips, builds):
    data.load(clips)
    assert len(data.load(clips, test_share=0.4, split_seed=1).splits["test"]) == 4 and builds() == 1
    assert data.load(clips, persons=2).format.persons == 2 and builds() == 2


@pytest.mark.parametrize("name", ["skeleton", "index.npz", "facts.json"])
@pytest.mark.parametrize("length", [0, 136])
def test_a_damaged_entry_is_rebuilt(clips, builds, name, length):
    data.load(clips)
    os.truncate(next(data.cache_folder().glob(f"clips/*/{name}")), length)
    assert same_clips(data.load(clips), data.load(clips, cache=False))


def in_processes(count, work):
    processes = [multiprocessing.get_context("fork").Process(target=work) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def test_processes_that_start_together_build_once(clips, builds):
    expected, start = data.load(clips, cache=False), multiprocessing.get_context("fork").Barrier(4)

    def load():
        start.wait()
        assert same_clips(data.load(clips), expected)

    assert in_processes(4, load) == [0] * 4 and builds() == 2


def test_a_killed_build_leaves_nothing_that_is_trusted(clips, builds):
    def die_while_saving():
        cache.os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        data.load(clips)

    assert in_processes(1, die_while_saving) == [-signal.SIGKILL]
    assert len(data.load(clips)) == 10 and builds() == 2 and not list(data.cache_folder().glob("clips/*.partial"))


def test_a_full_disk_is_reported_and_cleaned_up(clips, builds, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", full)
    with pytest.raises(InputError, match=r"No space left.*FASTFUSION_CACHE"):
        data.load(clips)
    assert not any(path.is_dir() for path in data.cache_folder().glob("clips/*"))


def test_without_a_usable_cache_folder_the_clips_are_read_into_memory(tmp_path, clips, monkeypatch):
    monkeypatch.setenv("FASTFUSION_CACHE", str(write(tmp_path / "a file", "")))
    dataset = data.load(clips)
    assert len(dataset) == 10 and "held in memory" in dataset.notes[-1]


def test_entries_of_deleted_datasets_are_removed(tmp_path, clips, builds):
    data.load(class_folders(tmp_path / "kept"))
    data.load(clips)
    data.load(clips.rename(tmp_path / "moved"))
    assert sorted(Path(file.read_text()).name for file in data.cache_folder().glob("clips/*/origin")) == [
        "kept",
        "moved",
    ]


def test_progress_is_reported_only_while_parsing(clips, builds):
    reports = []
    for _ in range(2):
        data.load(clips, progress=lambda *report: reports.append(report))
    assert reports == [(done, 10) for done in range(1, 11)]


def test_a_runs_own_format_shares_the_entry_and_entries_are_bounded(clips, builds):
    def entries():
        return len(list(data.cache_folder().glob("clips/*/origin")))

    data.load(clips, format=data.load(clips).format)
    assert builds() == 1
    for persons in range(1, 7):
        data.load(clips, persons=persons)
    assert entries() == 4
    (clips / "sit" / "clip0.npy").unlink()
    data.load(clips)
    assert entries() == 1


def test_entries_of_other_readers_are_not_used(clips, builds, monkeypatch):
    data.load(clips)
    monkeypatch.setattr(cache, "_OWN_CODE", "of another release")
    data.load(clips)
    assert builds() == 2


def test_a_layout_counts_by_its_contents(clips, builds):
    assert data.load(clips, layout="coco17").format == data.load(clips, layout=layouts.COCO17).format
    assert builds() == 1
