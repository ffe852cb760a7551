"""The docs' tables follow from the rows, and their stale marks from the sources."""

import shutil

import pytest

from fastfusion.bench import report
from fastfusion.bench.harness import sources
from fastfusion.bench.harness.results import FAILED, OURS, ROOT, Row
from fastfusion.bench.harness.sources import is_stale, stamped
from fastfusion.bench.qualify.ledger import JOB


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

    for folder in ("fastfusion", "csrc"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    monkeypatch.setattr(sources, "ROOT", tmp_path)
    forget()
    yield append
    forget()


def test_a_change_of_code_marks_the_rows_that_it_concerns(append):
    rows = [
        stamped(Row(benchmark, problem, contender, time), "NVIDIA H200, torch 2", f"fastfusion.bench.ops.{benchmark}")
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
    files = sources.files("fastfusion.bench.models.maformer")
    for folder in ("csa", "batch_norm", "pooled_attention", "runtime"):
        assert any(name.startswith(f"fastfusion/kernels/{folder}/") for name in files), folder
    assert {"fastfusion/models/maformer.py", "fastfusion/bench/peers/maformer.py"} <= set(files)
    assert not [name for name in files if name.startswith(("fastfusion/cli/", "fastfusion/training/"))]


def test_a_failed_job_is_published():
    row = Row("verify", "csa: odd", JOB, 1.0, "s", note="dx is off", status=FAILED, job="verify: csa: odd")
    text = report.tables([stamped(row, "a GPU", "fastfusion.bench.ops.csa")])["docs/verification.md"]["qualified"]
    assert text.startswith("On a GPU:")
    assert "| 0 | 1 | 0 | 0 |" in text
    assert text.endswith("- verify: csa: odd: `dx is off`")


def test_a_cpu_s_rows_have_their_own_tables_and_a_column_for_each_number_of_threads():
    def measured(threads, benchmark, problem, **times):
        machine = f"Some CPU, {threads}, torch 2"
        return [
            stamped(Row(benchmark, problem, *entry), machine, "fastfusion.bench.ops.csa") for entry in times.items()
        ]

    rows = [
        *measured("2 threads", "csa", "csa 8×96×14×150", fastfusion=1000.0, eager=9000.0),
        *measured("1 thread", "csa", "csa 8×96×14×150", fastfusion=2000.0, eager=20000.0, compiled=8000.0),
        *measured("1 thread", "mag", "mag 8×96×10×150", fastfusion=2000.0, compiled=10000.0),
        *measured("1 thread", "sweep", "csa (point 1)", fastfusion=1.0, compiled=8.0),
        *measured("1 thread", "sweep", "mag (point 4)", fastfusion=2.0, compiled=1.0),
    ]
    texts = report.tables(rows)
    headline, page = texts["README.md"]["cpu headline"], texts["docs/performance.md"]
    assert headline.startswith("| Work | 1 thread | 2 threads |")
    assert "| CSA and MAG, either memory format | 4.0 to 5.0× | 9.0× † |" in headline
    assert "| Random shapes, geometric mean | 2.0× (worst 0.50×) | unmeasured |" in headline
    assert "| 2.0 ms | 8.0 ms, compiled | 4.00× |" in page["cpu"]
    assert "| **All** | 2 | 1 |" in page["cpu sweep"]
    assert "Some CPU" not in page["results"] + page["sweep"] + texts["README.md"]["headline"]


def test_an_operator_s_hash_covers_the_cpu_kernels_but_not_the_sampler():
    operator, sampler = map(sources.files, ("fastfusion.bench.ops.csa", "fastfusion.data._native"))
    assert {"csrc/ops/csa.cpp", "csrc/ops/simd.h"} <= set(operator) - set(sampler)
    assert "csrc/module.cpp" in set(sampler) - set(operator)
