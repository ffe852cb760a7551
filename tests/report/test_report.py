import json
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from typer.testing import CliRunner

from fastfusion import training
from fastfusion.cli import app
from fastfusion.inference import metrics
from fastfusion.inference.timelines.evaluation import TimelineEvaluation
from fastfusion.inference.timelines.scores import Labelled
from fastfusion.inference.windows import Span
from fastfusion.report import timelines, write_folds_report
from fastfusion.report.calibration import Calibration
from tests.timelines import train_timeline, write_manifest
from tests.tiny_runs import TINY, train

ODD_NAMES = ("<script>go()</script>", "$x^{2$ & co", "<b>跳ぶ</b>", "{{ 7*7 }}")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, text):
        self.texts.append(text.strip())

    def row(self, title):
        """The texts after this one."""
        return list(filter(None, self.texts[self.texts.index(title) + 1 :]))


@pytest.fixture(scope="module")
def report(clips, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    manifest = pd.read_csv(clips / "manifest.csv", dtype=str).drop(columns="inertial")
    manifest["label"] = manifest.label.replace(dict(zip(manifest.label.unique(), ODD_NAMES, strict=False)))
    manifest["skeleton"] = [clips / file for file in manifest.skeleton]
    manifest.to_csv(folder / "manifest.csv", index=False)
    results = train(
        folder / "<i>run", folder / "manifest.csv", "report=true", "validation=0.3", "description=<u>mine</u>"
    )
    return Page(folder / "<i>run" / "report.html"), results


def test_the_report_has_every_section_and_the_runs_score(report):
    page, results = report
    sections = {"Curves", "Confusion matrix", "Accuracy per class", "Worst mistakes", "Features by class"}
    assert sections | {"Attention on the skeleton", "Accuracy against frame count"} <= set(page.texts)
    assert {"Accuracy per subject", "Calibration"} <= set(page.texts)
    assert page.tags.count("svg") == 6
    assert page.row("Test")[:2] == [
        f"{results['test']['top1']:.1%}",
        "{top1_low:.1%} to {top1_high:.1%}".format(**results["test"]),
    ]


def test_the_report_needs_no_other_file(report):
    page, _ = report
    assert page.links
    assert all(re.match(r"#|data:", link) for link in page.links)


def test_users_names_stay_text(report):
    page, _ = report
    assert not {"script", "b", "i", "u"} & set(page.tags)
    assert {"<i>run", "<u>mine</u>"} <= set(page.texts)
    for name in ODD_NAMES:
        assert page.texts.count(name) >= 5  # both axes of the matrix, the table, the t-SNE and the skeleton


def test_a_run_with_nothing_to_score_still_gets_its_curves(clips, tmp_path):
    results = train(tmp_path, clips, "report=true", "test=false", "epochs=1")
    assert "test" not in results
    assert Page(tmp_path / "report.html").tags.count("svg") == 1


@pytest.mark.parametrize(("right", "clips"), [(14, 14), (0, 5), (1, 1), (7, 9), (412, 430)])
def test_the_interval_is_wilsons(right, clips):
    expected = binomtest(right, clips).proportion_ci(method="wilson")
    assert metrics.interval(right / clips, clips) == pytest.approx(expected, abs=1e-7)


def test_evaluate_prints_the_interval(trained):
    scores = training.evaluate(trained).scores()
    low, high = binomtest(round(scores["top1"] * 8), 8).proportion_ci(method="wilson")
    printed = CliRunner().invoke(app, ["evaluate", str(trained)]).stdout
    assert f"on 8 clips (95% interval of top-1: {low:.1%} to {high:.1%})" in printed


def test_calibration_compares_confidence_with_accuracy_in_groups():
    logits = np.log([[0.6, 0.4]] * 10 + [[0.9, 0.1]] * 30)
    calibration = Calibration.of(logits, np.array([0] * 8 + [1] * 17 + [0] * 15))
    np.testing.assert_allclose(calibration, [[10, 30], [0.6, 0.9], [0.8, 0.5]])
    assert (calibration.error, calibration.mean_confidence) == pytest.approx((0.35, 0.825))


def test_folds_are_pooled_by_clip_and_shown_by_subject(clips, tmp_path, monkeypatch):
    monkeypatch.setattr("fastfusion.report.write_report", lambda *arguments: None)
    manifest = pd.read_csv(clips / "manifest.csv", dtype=str).drop(columns=["inertial", "split"])
    manifest["skeleton"] = [clips / file for file in manifest.skeleton]
    manifest["subject"] = np.where(manifest.subject == manifest.subject[0], "<b>ann", "bo")
    manifest.to_csv(tmp_path / "manifest.csv", index=False)
    settings = [word for key in (*TINY, "report=true", "min_steps_per_epoch=8") for word in ("--set", key)]
    command = ["train", "demo", "--folds", "--data", str(tmp_path / "manifest.csv"), "--out", str(tmp_path / "run")]
    printed = CliRunner().invoke(app, command + settings).stdout
    results, page = json.loads((tmp_path / "run/metrics.json").read_text()), Page(tmp_path / "run/report.html")
    (bo, ann), pooled = (member["test"] for member in results["members"].values()), results["test"]["pooled"]
    assert (ann["clips"], bo["clips"], pooled["clips"]) == (8, 24, 32)
    for key in ("top1", "loss"):
        assert pooled[key] == pytest.approx((ann[key] + 3 * bo[key]) / 4)
    assert f"All folds, pooled: top-1 {pooled['top1']:.1%}" in printed
    assert page.row("All folds, pooled")[0] == f"{pooled['top1']:.1%}"
    assert [page.row(name)[:2] for name in ("<b>ann", "bo")] == [
        [str(s["clips"]), f"{s['top1']:.1%}"] for s in (ann, bo)
    ]


def test_a_timeline_run_and_its_folds_show_their_recordings(tmp_path):
    settings = ("report=true", "epochs=1", "min_steps_per_epoch=1")
    results = train_timeline(tmp_path / "run", write_manifest(tmp_path / "data", subjects=2), *settings, folds=True)
    fold, pooled = Page(tmp_path / "run/subject-1/report.html"), Page(tmp_path / "run/report.html")
    assert {"True against predicted timelines", "Curves", "1_inertial.npy", "shake"} <= set(fold.texts)
    score = results["members"]["subject-1"]["test"]["segment_f1"]
    assert fold.row("Test")[0] == fold.row("Scores per subject")[7] == f"{score:.1%}"
    assert {"0_inertial.npy", "1_inertial.npy"} <= set(pooled.texts)
    assert (results["test"]["pooled"]["segments"], pooled.row("All folds, pooled")[5]) == (12, "12")


def test_a_long_recording_is_drawn_in_lines_and_its_names_stay_text(tmp_path):
    name = '"><script>'
    truth, predicted = [Span(100 + s, 101 + s, name, 1) for s in (0, 19.5)], [Span(130, 135, name, 0.5)]
    evaluation = TimelineEvaluation((name,), [Labelled(name, name, 100, 140, truth, predicted)], [])
    (drawn,) = timelines.timeline_sections(evaluation)["recordings"]
    boxes = [[(box.left, box.width) for box in line[lane]] for lane in ("true", "predicted") for line in drawn["lines"]]
    expected = [[(0, 0.05), (0.975, 0.025)], [(0, 0.025)], [], [(0.5, 0.25)]]
    for found, wanted in zip(boxes, expected, strict=True):
        np.testing.assert_allclose(found, wanted)
    recipe, scores = training.load_recipe("demo", ["timeline.enabled=true"]), evaluation.scores()
    write_folds_report(tmp_path, recipe, evaluation, {"test": scores | {"pooled": scores}})
    page = Page(tmp_path / "report.html")
    assert "script" not in page.tags
    assert {name, "1:40", "2:10"} <= set(page.texts)
