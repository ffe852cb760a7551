import pickle
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from fastfusion import training
from fastfusion.errors import InputError
from tests.tiny_runs import skeleton_files, weights


@pytest.fixture
def folder(trained, tmp_path):
    for name in ("recipe.toml", "model.safetensors"):
        shutil.copy(trained / name, tmp_path)
    return tmp_path


def test_the_recipe_and_the_weights_suffice(folder, trained, clips):
    file = skeleton_files(clips)[0]
    assert training.Predictor(folder).predict(file) == training.Predictor(trained).predict(file)


def test_a_pickle_in_place_of_the_weights_is_not_run(folder):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (folder / "executed",)

    (folder / "model.safetensors").write_bytes(pickle.dumps(MakesAFile()))
    with pytest.raises(InputError, match=r"model\.safetensors: damaged"):
        training.Predictor(folder)
    assert not (folder / "executed").exists()


def test_a_later_format_asks_for_an_upgrade(folder, trained):
    save_file(weights(trained), folder / "model.safetensors", {"format_version": "2"})
    with pytest.raises(InputError, match=r"format version 2.*upgrade"):
        training.Predictor(folder)


def test_weights_that_do_not_fit_the_recipe_are_named(folder):
    recipe = folder / "recipe.toml"
    recipe.write_text(recipe.read_text().replace("widths = [16]", "widths = [32]"))
    with pytest.raises(InputError, match="does not fit"):
        training.Predictor(folder)
