"""The sweep on a CPU, with tiny sizes, peers that are not compiled, and times that are made up."""

from functools import partial
from itertools import count

import pandas as pd
import pytest

from fastfusion import ops
from fastfusion.bench import report
from fastfusion.bench.harness.results import OURS, Row, write_csv
from fastfusion.bench.harness.sizes import TOY, Ranges, Sizes
from fastfusion.bench.harness.tables import sweep_summary
from fastfusion.bench.ops import sweep


@pytest.fixture
def on_cpu(bench, monkeypatch):
    monkeypatch.setattr(sweep, "cpu_point", partial(sweep.cpu_point, ranges=TOY))


def test_sizes_cover_their_ranges_and_stay_within_memory():
    sizes = Sizes("0", Ranges())
    assert {sizes.of("joints") for _ in range(500)} == set(range(17, 34))
    assert {sizes.of("width", 16) for _ in range(2000)} == set(range(32, 513, 16))
    assert max(sizes.batch(2**24) for _ in range(100)) == 8


def test_points_follow_from_the_seed_and_take_every_mode(on_cpu):
    first, again, other = ([sweep.point(index, seed) for index in range(96)] for seed in (0, 0, 1))
    assert [p.label for p in first] == [p.label for p in again] != [p.label for p in other]
    assert len({p.mode for p in first}) == 3 * 2 * 2


def test_every_operator_agrees_with_its_peers(on_cpu, bench, tmp_path, monkeypatch):
    monkeypatch.setattr(sweep, "cpu_point", partial(sweep.point, ranges=TOY))
    output, rows = (
        bench("sweep", "--points", 36, "--out", tmp_path / "rows.csv").out,
        pd.read_csv(tmp_path / "rows.csv"),
    )
    assert "| **All** | 36 | 0 | 3.00× | 3.00× |" in output
    assert all(f"| {name} | 3 | 0 |" in output for name in sweep.OPERATORS)
    assert set(rows["status"]) == {"ok"}


def test_a_cpu_s_points_stay_small():
    for index in range(sweep.CPU_POINTS):
        problem = sweep.cpu_point(index, 0)
        assert problem.mode.dtype in sweep.CPU_DTYPES
        assert problem.floor_bytes < 2**28, problem.label


def test_an_interrupted_run_keeps_its_rows_and_goes_on(on_cpu, bench, tmp_path, monkeypatch):
    calls = count(1)

    def interrupted(*arguments, measure=sweep.measure_problem):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return measure(*arguments)

    run = partial(bench, "sweep", "--points", 4, "--resume", "--out", tmp_path / "rows.csv")
    monkeypatch.setattr(sweep, "measure_problem", interrupted)
    run(status=130)
    kept = (tmp_path / "rows.csv").read_text(encoding="utf-8")
    assert kept.count(f",{OURS},") == 2
    run()
    whole = (tmp_path / "rows.csv").read_text(encoding="utf-8")
    assert whole.startswith(kept)
    assert (whole.count(f",{OURS},"), next(calls)) == (4, 6)


def test_warming_checks_but_keeps_no_time(on_cpu, bench, monkeypatch, tmp_path):
    monkeypatch.setattr(ops, "csa", lambda x, *weights: 2 * x)
    output = bench("sweep", "--points", 3, "--warm", "--ours", "--out", tmp_path / "rows.csv", status=1).out
    assert "(point 1): **failed**" in output
    assert "point 0" not in output
    assert not (tmp_path / "rows.csv").exists()


def test_another_machine_s_rows_are_neither_continued_nor_lost(bench, tmp_path):
    write_csv([Row("sweep", "csa", OURS, 1.0, machine="another GPU")], tmp_path / "rows.csv")
    assert "measured on another GPU" in bench("sweep", "--resume", "--out", tmp_path / "rows.csv", status=2).err
    assert "another GPU" in (tmp_path / "rows.csv").read_text(encoding="utf-8")


def test_a_wrong_result_of_ours_is_reported_and_the_sweep_goes_on(on_cpu, bench, monkeypatch):
    monkeypatch.setattr(ops, "csa", lambda x, *weights: 2 * x)
    output = bench("sweep", "--points", 3, status=1).out
    assert "(point 1): **failed**, `wrong result" in output
    assert "| **All** | 2 |" in output


def test_the_summary_starts_with_the_worst_and_is_published():
    times = {"csa fast": (1.0, 16.0), "csa even": (3.0, 3.0), "mag slow": (8.0, 4.0), "mag alone": (1.0, None)}
    rows = [
        Row("sweep", problem, contender, time)
        for problem, pair in times.items()
        for contender, time in zip((OURS, "eager"), pair, strict=True)
    ]
    summary = sweep_summary(rows)
    assert summary.index("mag slow") < summary.index("csa even") < summary.index("csa fast")
    assert "| csa | 2 | 0 | 1.00× | 4.00× | 2 |\n| **All** | 3 | 1 | 0.50× | 2.00× | 3 |" in summary
    assert "mag alone: no peer was timed" in summary
    assert summary in report.tables(rows)["docs/performance.md"]["sweep"]
