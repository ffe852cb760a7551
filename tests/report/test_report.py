import re
from html.parser import HTMLParser

import pandas as pd
import pytest

from tests.tiny_runs import train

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
    assert page.tags.count("svg") == 5
    assert f"{results['test']['top1']:.1%}" in page.texts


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
