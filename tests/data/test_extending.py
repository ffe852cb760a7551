"""A new file format, or kind of dataset, is one file: with a row in its table, or with an entry point."""

import json
import sys
import types

import numpy as np
import pytest

from fastfusion import data
from fastfusion.data.formats import registry
from fastfusion.errors import InputError
from tests.data.files import class_folders, csv_text, person, same_clips, write
from tests.plugins import installed_package

FORMAT = """
import json
import numpy as np
from fastfusion.data import FileFormat, Recording

def read(source, hints):
    return Recording(str(source), np.float32(json.loads(source.read_bytes())["acme"])[None], "xy")

FORMAT = FileFormat((".acme", ".json"), read, recognises=lambda source: source.read_bytes(7) == b'{"acme"')
"""
DATASET = """
from functools import partial
from fastfusion.data import Catalogue, DatasetKind, Entry

def find(place):
    return [source for source in place.sources if source.name.startswith("acme-")]

def catalogue(place, sources):
    entries = []
    for source in sources:
        read = partial(place.reader.clip, {"skeleton": [source]})
        entries.append(Entry(source.stem, source.stem.split("-")[1], ["skeleton"], read))
    return Catalogue("acme", entries)

KIND = DatasetKind("Acme's clips", find, catalogue)
"""
FORMAT_POINT = "[fastfusion.formats]\nacme = acme:FORMAT"


def converted(root, suffix=".acme"):
    for path in list(class_folders(root).rglob("*.npy")):
        write(path.with_suffix(suffix), json.dumps({"acme": np.load(path).tolist()}))
        path.unlink()
    return root


def test_a_new_format_is_one_file_and_a_row(tmp_path, monkeypatch):
    clips, module = converted(tmp_path / "new"), types.ModuleType("acme")
    with pytest.raises(InputError, match="no dataset"):
        data.load(clips)
    exec(FORMAT, vars(module))
    monkeypatch.setattr(registry, "FORMATS", (*registry.FORMATS, module.FORMAT))
    assert same_clips(data.load(clips), data.load(class_folders(tmp_path / "old")))
    manifest = write(clips / "list.csv", "label,file\nsit,sit/clip1.acme\n")
    assert data.load(manifest).modalities == data.load(clips / "sit/clip1.acme").modalities == ("skeleton",)
    with pytest.raises(InputError, match=r"formats: \.npy, .*\.acme"):
        data.read_skeleton(write(tmp_path / "a.docx", "text"))


def test_a_package_adds_a_format_that_shares_a_suffix(tmp_path):
    clips = converted(tmp_path / "new", ".json")
    write(clips / "sit/clip0.json", json.dumps({"skeletons": person(0).tolist()}))
    with installed_package(tmp_path / "site", "acme", FORMAT, FORMAT_POINT):
        assert same_clips(data.load(clips), data.load(class_folders(tmp_path / "old")))
        with pytest.raises(InputError, match=r"cut\.json: Expecting"):
            data.read_skeleton(write(tmp_path / "cut.json", '{"acme": [1,'))


def test_a_changed_or_removed_plug_in_is_not_answered_from_the_cache(tmp_path):
    clips = converted(tmp_path / "clips")
    for source, frames in [(FORMAT, 6), (FORMAT.replace("[None]", "[None, :2]"), 2)]:
        with installed_package(tmp_path / "site", "acme", source, FORMAT_POINT):
            assert set(data.load(clips).skeleton.frames) == {frames}
    with pytest.raises(InputError, match="no dataset"):
        data.load(clips)


def test_a_package_adds_a_dataset(tmp_path):
    for number, label in enumerate(["sit", "sit", "wave"]):
        write(tmp_path / "flat" / f"acme-{label}-{number}.csv", csv_text(person(number)))
    with installed_package(tmp_path / "site", "acme", DATASET, "[fastfusion.datasets]\nacme = acme:KIND"):
        assert data.read_clips([person()]) and "acme" not in sys.modules
        dataset = data.load(tmp_path / "flat")
        assert (dataset.kind, dataset.classes, dataset.labels.tolist()) == ("acme", ("sit", "wave"), [0, 0, 1])
        assert data.load(class_folders(tmp_path / "own")).kind == "clips"
        with pytest.raises(InputError, match="expected Acme's clips, a manifest CSV, UTD-MHAD"):
            data.load(write(tmp_path / "a.docx", "text"))


def test_a_broken_plug_in_is_named_and_not_taken_for_damaged_files(tmp_path):
    with installed_package(tmp_path / "site", "acme", "import absent", FORMAT_POINT):
        manifest = write(class_folders(tmp_path / "clips") / "manifest.csv", "label,skeleton\nsit,sit/clip0.npy")
        with pytest.raises(InputError, match=r"^the fastfusion\.formats plug-in acme .* No module named 'absent'"):
            data.load(manifest, cache=False)
