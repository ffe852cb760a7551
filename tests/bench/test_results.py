import pandas as pd
import pytest
import torch

from bench import report
from bench.harness.mode import EAGER
from bench.harness.problem import Problem, measure_problem, relative_error
from bench.harness.results import OURS, Row, markdown, write_csv

ROWS = [
    Row("op", "large", OURS, 100.0, peak_mib=1.0, floor_us=80.0),
    Row("op", "large", f"{OURS}, variant", 50.0),
    Row("op", "large", "eager", 900.0, peak_mib=3.0),
    Row("op", "large", "compiled", 250.0, peak_mib=2.0),
    Row("op", "large", "broken", None, note="wrong result"),
    Row("op", "no peers", OURS, 1.0),
]


def test_the_speedup_is_against_the_fastest_peer_that_ran(tmp_path):
    write_csv(ROWS, tmp_path / "rows.csv", "a machine")
    table = report.table(report.against_fastest_peer(pd.read_csv(tmp_path / "rows.csv")))
    assert table.splitlines()[2:] == ["| op | large | 100 µs | 250 µs, compiled | 2.50× | 80% | 1 / 2 |"]
    assert "| eager | 900.00 µs | 9.00 |" in markdown(ROWS)


def test_the_published_table_is_the_committed_results():
    assert report.page_with_results() == report.PAGE.read_text(encoding="utf-8")


def test_nan_is_never_close():
    assert relative_error([torch.tensor([1.0, torch.nan])], [torch.ones(2)]) == torch.inf


def test_a_wrong_contender_is_never_timed(device):
    def measure(ours):
        contenders = {OURS: ours, "right": torch.sin, "wrong gradient": lambda x: x.sin().detach() + 0 * x}
        problem = Problem("", lambda: [torch.randn(9, device=device, requires_grad=True)], contenders, torch.sin, EAGER)
        return {row.contender: row for row in measure_problem("op", problem, peers=True, timed=True)}

    rows = measure(torch.sin)
    assert rows["right"].value > 0
    assert rows["wrong gradient"].value is None
    with pytest.raises(ValueError, match="wrong result"):
        measure(torch.cos)
