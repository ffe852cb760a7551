import re

import pytest

from fastfusion.errors import InputError
from fastfusion.recipes.layers import shipped_recipes
from fastfusion.settings import to_toml
from fastfusion.training import load_recipe


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_shipped_recipe_reads_back_from_its_resolved_form(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "recipe.toml").write_text(to_toml(recipe))
    assert load_recipe(tmp_path / "recipe.toml") == recipe


@pytest.mark.parametrize("text", ['C:\\données\\"clips" 😀', "two\nlines", "\x7f"])
def test_any_text_survives_the_resolved_form(text, tmp_path):
    recipe = load_recipe("demo").with_changes({"description": text})
    (tmp_path / "recipe.toml").write_text(to_toml(recipe), encoding="utf-8")
    assert load_recipe(tmp_path / "recipe.toml").description == text


def test_the_ntu_recipes_are_the_papers_and_differ_only_in_their_split():
    paper = load_recipe("maformer-ntu60-xsub-paper", ["description="])
    assert (paper.epochs, paper.batch_size, paper.input.frames) == (90, 32, 120)
    assert (paper.optimizer.milestones, paper.input.frame_sampling) == ((60, 80), "crop")
    for split in ("ntu60-xsub", "ntu60-xview", "ntu120-xsub", "ntu120-xset"):
        assert load_recipe(f"maformer-{split}", ["description="]) == paper.with_changes({"data": {"split": split}})


@pytest.mark.parametrize(
    ("override", "read", "expected"),
    [
        ("optimizer.lr=1e-3", lambda r: r.optimizer.lr, 0.001),
        ("optimizer.lr = .5", lambda r: r.optimizer.lr, 0.5),
        ("optimizer.name=AdamW", lambda r: r.optimizer.name, "adamw"),
        ("optimizer.clip_norm=None", lambda r: r.optimizer.clip_norm, None),
        ("model.mag=False", lambda r: r.model.mag, False),
        ("model.widths=[16, 32]", lambda r: r.model.widths, (16, 32)),
        ("model.widths=16,32", lambda r: r.model.widths, (16, 32)),
        ("model.widths=(16,)", lambda r: r.model.widths, (16,)),
        ("data.split=1", lambda r: r.data.split, "1"),
        ("data.test_subjects=[007,'Zoë']", lambda r: r.data.test_subjects, ("007", "Zoë")),
        ('input.stream="bone"', lambda r: r.input.stream, "bone"),
        ("description=a=b", lambda r: r.description, "a=b"),
    ],
)
def test_values_are_read_as_people_type_them(override, read, expected):
    assert read(load_recipe("demo", [override])) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("epoch=3", "unknown key 'epoch'; did you mean 'epochs'?"),
        ("lr=0.1", "did you mean 'optimizer.lr'?"),
        ("model.depth=3", "unknown key 'model.depth'"),
        ("epochs", "not of the form key=value"),
        ("epochs=0", "'epochs' must be a whole number that is at least 1"),
        ("epochs=2.5", "'epochs' must be a whole number"),
        ("seed=99999999999999999999", "'seed' must be"),
        ("optimizer.lr=0,1", "'optimizer.lr' must be a number"),
        ("optimizer.lr=nan", "'optimizer.lr' must be a number"),
        ("optimizer=sgd", "'optimizer' must be a table"),
        ("epochs.x=1", "'epochs' must be"),
        ("test=maybe", "true or false"),
        ("task=resnet", "'task' must be one of"),
        ("input.stream=bones", '\'input.stream\' must be one of "joint", "bone"'),
    ],
)
def test_a_wrong_value_is_named(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_recipe("demo", [override])


def test_a_file_saved_on_windows_extends_a_file_that_extends_a_shipped_recipe(tmp_path):
    (tmp_path / "base.toml").write_text('extends = "maformer-utd"\nseed = 5\n[optimizer]\nlr = 1')
    (tmp_path / "mine.toml").write_bytes('extends = "base.toml"\r\n[input]\r\nframes = 12\r\n'.encode("utf-8-sig"))
    assert load_recipe(tmp_path / "mine.toml") == load_recipe(
        "maformer-utd", ["seed=5", "optimizer.lr=1", "input.frames=12"]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"epochs = ", "not valid TOML"),
        (b"", "is empty"),
        (b"epochs = true", "whole number"),
        ("epochs = 3".encode("utf-16"), "not UTF-8"),
        (b'extends = "mine.toml"', "extends itself"),
        (b'extends = "gone.toml"', "no such recipe"),
        (b"[optimizer]\nepochs = 3", "unknown key 'optimizer.epochs'"),
    ],
)
def test_a_wrong_file_is_named_with_the_cause(content, message, tmp_path):
    (tmp_path / "mine.toml").write_bytes(content)
    with pytest.raises(InputError, match=rf"mine\.toml.*{message}"):
        load_recipe(tmp_path / "mine.toml")


def test_the_rate_follows_the_optimiser_unless_it_is_given():
    rates = [load_recipe("demo", o).optimizer.lr for o in ([], ["optimizer.name=adamw"], ["optimizer.lr=0.3"])]
    assert rates == [0.1, 0.005, 0.3]


@pytest.mark.parametrize(
    ("recipe", "overrides", "key"),
    [
        ("demo", "optimizer.milestones=5", "optimizer.milestones"),
        ("demo", "optimizer.schedule=step", "optimizer.schedule"),
        ("maformer-ntu60-xsub", "optimizer.milestones=[]", "optimizer.schedule"),
        ("maformer-ntu60-xsub", "optimizer.schedule=cosine optimizer.milestones=5", "optimizer.milestones"),
        ("maformer", "optimizer.nesterov=false", "optimizer.nesterov"),
        ("demo", "input.rotation=0 input.rotation_axes=y", "input.rotation_axes"),
        ("demo", "input.frame_sampling=crop input.trim=0.1", "input.trim"),
        ("demo", "model.activation=tanh model.beta=2", "model.beta"),
        ("maformer", "model.feed_forward=conv model.groups=4", "model.groups"),
        ("maformer", "data.test_subjects=1 data.test_share=0.5", "data.test_share"),
        ("ucfformer", "model.mcanet=false model.contrastive_weight=1", "model.contrastive_weight"),
        ("ucfformer", "model.fusion=none model.layers=2", "model.layers"),
        ("ucfformer", "input.skeleton.rotation=0 input.skeleton.rotation_axes=y", "input.skeleton.rotation_axes"),
    ],
)
def test_a_setting_that_cannot_take_effect_is_refused(recipe, overrides, key):
    with pytest.raises(InputError, match=f"'{key}' = .* has no effect"):
        load_recipe(recipe, overrides.split())


def test_leaving_the_step_schedule_drops_the_inherited_milestones(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "maformer-ntu60-xsub"\n[optimizer]\nschedule = "cosine"')
    for recipe in (
        load_recipe(tmp_path / "mine.toml"),
        load_recipe("maformer-ntu60-xsub", ["optimizer.schedule=cosine"]),
        load_recipe("maformer-ntu60-xsub").with_changes({"optimizer": {"schedule": "cosine"}}),
    ):
        assert (recipe.optimizer.schedule, recipe.optimizer.milestones) == ("cosine", ())
    assert load_recipe(tmp_path / "mine.toml", ["optimizer.schedule=step"]).optimizer.milestones == (60, 80)


@pytest.mark.parametrize(("written", "meant"), [('schedule = "step"', "constant"), ("milestones = [3]", "cosine")])
def test_only_a_runs_own_recipe_may_hold_a_setting_that_had_no_effect(written, meant, tmp_path):
    (tmp_path / "recipe.toml").write_text(f"[optimizer]\n{written}")
    with pytest.raises(InputError, match="has no effect"):
        load_recipe(tmp_path / "recipe.toml")
    (tmp_path / "split.json").touch()
    optimizer = load_recipe(tmp_path / "recipe.toml").optimizer
    assert (optimizer.schedule, optimizer.milestones) == (meant, ())
    with pytest.raises(InputError, match="has no effect"):
        load_recipe(tmp_path / "recipe.toml", [f"optimizer.{written}"])


def test_a_rule_about_several_keys_names_their_table():
    with pytest.raises(InputError, match=re.escape("in [input.skeleton], frames and frame_sampling do not apply")):
        load_recipe("ucfformer", ["input.skeleton.frames=9"])
