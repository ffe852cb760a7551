"""The docs' tables follow from the rows, and their stale marks from the sources."""

import shutil

import pytest

from bench import report
from bench.harness import sources
from bench.harness.results import FAILED, OURS, ROOT, Row
from bench.harness.sources import is_stale, stamped
from bench.qualify.ledger import JOB


def test_the_docs_show_the_committed_rows():
    outdated = [name for name, text in report.pages(report.published()).items() if text != read(ROOT / name)]
    assert not outdated, "run `python -m bench.report`, and commit what it changes"


def read(path):
    return path.read_text(encoding="utf-8")


@pytest.fixture
def append(tmp_path, monkeypatch):
    """Adds text to a file, in a copy of the sources."""

    def forget():
        for function in vars(sources).values():
            getattr(function, "cache_clear", lambda: None)()

    def append(name, text):
        (tmp_path / name).write_text(read(tmp_path / name) + text, encoding="utf-8")
        forget()

    for folder in ("bench", "fastfusion", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    monkeypatch.setattr(sources, "ROOT", tmp_path)
    forget()
    yield append
    forget()


def test_a_change_of_code_marks_the_rows_that_it_concerns(append):
    rows = [
        stamped(Row(benchmark, problem, contender, time), "NVIDIA H200, torch 2", f"bench.ops.{benchmark}")
        for benchmark, problem in (("csa", "csa 64×256×20×150"), ("beta_attention", "1280×3×150×16"))
        for contender, time in ((OURS, 100.0), ("compiled", 300.0))
    ]
    append("fastfusion/kernels/csa/tiles.py", '\n# A comment\n"""and a docstring"""\n')
    assert "stale" not in str(report.tables(rows)["README.md"]).lower()
    append("fastfusion/kernels/csa/tiles.py", "WARPS = 8\n")
    headline = report.tables(rows)["README.md"]["headline"]
    assert "| CSA, 64×256×20×150 | 100 µs | 3.0× | compiled | H200, **stale** |" in headline
    assert "| `beta_attention`, 150 tokens | 100 µs | 3.0× | compiled | H200 |" in headline
    assert "| MAG, 64×64×20×150 | unmeasured |" in headline


def test_a_row_that_has_no_hash_is_stale():
    assert is_stale(Row("csa", "", OURS, 1.0))


def test_the_steps_hash_covers_the_model_and_its_kernels_but_not_the_commands():
    files = sources.files("bench.models.maformer")
    for folder in ("csa", "batch_norm", "pooled_attention", "runtime"):
        assert any(name.startswith(f"fastfusion/kernels/{folder}/") for name in files), folder
    assert {"fastfusion/models/maformer.py", "bench/peers/maformer.py"} <= set(files)
    assert not [name for name in files if name.startswith(("fastfusion/cli/", "fastfusion/training/"))]


def test_a_failed_job_is_published():
    row = Row("verify", "csa: odd", JOB, 1.0, "s", note="dx is off", status=FAILED, job="verify: csa: odd")
    text = report.tables([stamped(row, "a GPU", "bench.ops.csa")])["docs/verification.md"]["qualified"]
    assert text.startswith("On a GPU:")
    assert "| 0 | 1 | 0 | 0 |" in text
    assert text.endswith("- verify: csa: odd: `dx is off`")
