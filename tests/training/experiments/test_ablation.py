import json
import shutil

import numpy as np
import pytest
from scipy import stats

from fastfusion import training
from fastfusion.cli import main
from fastfusion.cli.ablate import table_lines
from fastfusion.errors import InputError
from fastfusion.inference.cost import model_cost
from fastfusion.runs.selection import load_data, with_data_path
from fastfusion.tasks import task_class
from fastfusion.training.experiments.statistics import difference, mean_and_deviation
from fastfusion.training.experiments.variants import distinct_recipes
from tests.tiny_runs import TINY, same_weights, tiny, train


def ablate(out, clips, *variants, settings=(), **options):
    return training.ablate(tiny("epochs=1", *settings), clips, out, variants, quiet=True, **{"seeds": 1} | options)


def cost(clips, name, *overrides):
    recipe = with_data_path(training.load_recipe(name, overrides), clips)
    dataset = load_data(recipe)
    return model_cost(task_class(recipe.task).for_dataset(recipe, dataset, dataset.splits["train"]))


def test_each_row_is_the_run_that_train_gives(clips, tmp_path):
    variants = ("model.mag=true", "model.mag=false  model.widths=[16, 32]", "model.mag = false,model.widths=16,32")
    results = ablate(tmp_path / "all", clips, *variants, seeds=2)
    baseline, varied = results["table"]
    alone = train(tmp_path / "alone", clips, "epochs=1", "model.mag=false", "model.widths=16,32", seeds=2)
    assert same_weights(tmp_path / "all" / varied["folder"] / "seed-1", tmp_path / "alone" / "seed-1")
    assert (varied["top1"], varied["deviation"]) == (alone["test"]["top1"], alone["test"]["deviation"])
    assert varied["difference"]["mean"] == pytest.approx(varied["top1"] - baseline["top1"])
    model = training.Run.open(tmp_path / "alone" / "seed-0").build_model()
    assert varied["parameters"] == sum(weight.numel() for weight in model.parameters())
    assert json.loads((tmp_path / "all" / "metrics.json").read_text()) == results
    assert ablate(tmp_path / "all", clips, *variants, seeds=2, resume=True) == results


@pytest.mark.parametrize(("name", "rows"), [("maformer-ucla-paper", 13), ("ucfformer-utd-paper", 8)])
def test_the_papers_lists_leave_out_what_the_recipe_already_is(name, rows):
    recipe = training.load_recipe(name)
    assert len(distinct_recipes(recipe, ())) == rows


def test_another_model_is_trained_in_the_same_way(clips, tmp_path):
    _, row = ablate(tmp_path / "all", clips, "task=ctrgcn model.widths=8")["table"]
    train(tmp_path / "alone", clips, "epochs=1", "task=ctrgcn", "model.widths=8")
    assert same_weights(tmp_path / "all" / row["folder"], tmp_path / "alone")
    assert row["flops"] > 0


def test_another_recipe_keeps_its_own_settings_but_shares_the_clips(tmp_path):
    (tmp_path / "mine.toml").write_text('extends = "maformer"\nseed = 7\nbatch_size = 4\nvalidation = 0.3\n')
    overrides = ["epochs=2", "model.mag=true", "input.frames=6", "data.test_subjects=1"]
    baseline = training.load_recipe(tmp_path / "mine.toml", overrides)
    _, graph, fused = distinct_recipes(
        baseline, ["recipe=stgcn model.dropout=0.3", "recipe=ucfformer"], overrides
    ).values()
    shared = ["seed=7", "validation=0.3", "epochs=2", "data.test_subjects=1"]
    assert graph == training.load_recipe("stgcn", [*shared, "model.dropout=0.3"])
    assert fused == training.load_recipe("ucfformer", shared)


def test_a_variant_without_effect_is_left_out_of_the_papers_list_but_refused_if_asked_for():
    recipe = training.load_recipe("maformer", ["model.feed_forward=conv"])
    assert not any("groups" in variant for variant in distinct_recipes(recipe, ()))
    with pytest.raises(InputError, match="has no effect"):
        distinct_recipes(recipe, ["model.groups=4"])


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        ("model.grups=4", "did you mean 'model.groups'"),
        ("model.groups=32", "multiple of groups"),
        ("mag", "key=value"),
        ("task=ucfformer", "compare with recipe=ucfformer"),
        ("task=ctrgcn model.mag=true", "unknown key 'model.mag'"),
        ("task=ctr-gcn", "must be one of ctrgcn"),
        ("recipe=ctr-gcn", "did you mean ctrgcn"),
        ("seed=3", "same for all"),
        ("data.test_subjects=1,2", "other clips"),
        ("init_from=nowhere", "no such run folder"),
    ],
)
def test_a_bad_variant_is_refused_before_anything_trains(clips, tmp_path, variant, message):
    with pytest.raises(InputError, match=message):
        ablate(tmp_path / "out", clips, "model.beta=2", variant)
    assert not (tmp_path / "out").exists()


def test_a_variant_whose_first_weights_saw_the_scored_clips_is_refused(clips, trained, tmp_path):
    settings = ("model.joint_embedding=true", "data.test_subjects=1")
    with pytest.raises(InputError, match="other clips"):
        ablate(tmp_path / "out", clips, f"init_from={trained}", settings=settings)
    assert not (tmp_path / "out").exists()


def test_a_variants_data_is_found_from_anywhere(clips, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(clips, "copy")
    _, row = ablate(tmp_path / "out", clips, "data.path=copy")["table"]
    monkeypatch.chdir(clips)
    assert training.evaluate(tmp_path / "out" / row["folder"]).scores()["top1"] == row["top1"]


def test_the_command_prefers_validation_clips(clips, tmp_path, capsys):
    settings = [f"--set={setting}" for setting in (*TINY, "epochs=1", "validation=0.3")]
    with pytest.raises(SystemExit, match=r"^0$"):
        main(
            [
                "ablate",
                "demo",
                f"--data={clips}",
                f"--out={tmp_path}",
                "--seeds=1",
                "--vary=description=a|../b",
                *settings,
            ]
        )
    out = capsys.readouterr().out
    assert all(text in out for text in ("On the validation clips", r"description=a\|../b", "unknown"))
    assert (tmp_path / "1-description=a_.._b" / "model.safetensors").exists()


def test_flops_follow_the_formulas(clips):
    # One block of width 16 on 6 frames of 20 joints, with a convolution in CSA's place.
    small = ("model.widths=16", "input.frames=6", "model.mag=false", "model.feed_forward=conv")
    per_token = 3 * 16 + 16 * 24 + 3 * 120 * (4 + 16) + 5 * 48 * 16 + 16 * 16 + 3 * 16 * 16
    assert cost(clips, "maformer-ucla-paper", *small)["flops"] == 2 * (120 * per_token + 16 * 8)


def test_flops_include_the_lstm(clips):
    narrow, wide = (
        cost(clips, "ucfformer-utd-tiny", "data.modalities=inertial", f"model.inertial.hidden={size}")["flops"]
        for size in (16, 32)
    )
    steps = 8 * 14  # what the convolutions leave of eight windows
    assert wide - narrow == 2 * (steps * 4 * (6 * 32 * 16 + 3 * (32**2 - 16**2)) + 8 * 16 * 64)


def test_a_difference_has_welchs_interval():
    first, second = [0.91, 0.95, 0.92], [0.80, 0.83, 0.90, 0.85]
    mean, margin = difference(first, second, clips=1000).values()
    interval = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    np.testing.assert_allclose([mean - margin, mean + margin], interval)


@pytest.mark.parametrize(("accuracy", "verdict"), [(0.91, "no"), (0.95, "better"), (0.85, "worse")])
def test_seeds_that_agree_do_not_make_one_clip_a_finding(accuracy, verdict):
    change = difference([accuracy] * 3, [0.90] * 3, clips=100)
    row = {"variant": "x", "parameters": 1, "flops": 1, "top1": accuracy, "difference": change}
    lines = list(table_lines({"table": [row], "split": "test", "seeds": 3, "synthetic": False}))
    assert lines[2].split("|")[-2].strip() == verdict


def test_means_cover_the_inner_scores_that_all_members_have():
    def scores(value, **inner):
        return dict.fromkeys(("top1", "top5", "macro_f1", "loss"), value) | inner

    first = scores(0.5, without_duplicates=scores(0.1), streams={"bone": scores(0.2)})
    summary = mean_and_deviation([first, scores(0.7, streams={"bone": scores(0.4)})])
    assert summary["streams"]["bone"]["top1"] == pytest.approx(0.3)
    assert "without_duplicates" not in summary
