"""How contenders are checked, timed and compared."""

from contextlib import contextmanager

import pytest
import torch

from fastfusion.bench.harness import timing, turns
from fastfusion.bench.harness.console import every_row
from fastfusion.bench.harness.mode import EAGER
from fastfusion.bench.harness.problem import Problem, measure_problem, relative_error
from fastfusion.bench.harness.ratios import against_fastest_peer
from fastfusion.bench.harness.results import OK, OURS, WRONG, Row, read_csv, write_csv
from fastfusion.bench.harness.tables import peer_name, speedups
from fastfusion.bench.harness.training import judge
from fastfusion.bench.models.maformer import Race
from fastfusion.bench.peers.maformer import FORMS, Form
from fastfusion.bench.qualify.timings import TOY_STEP
from fastfusion.errors import InputError

ROWS = [
    Row("op", "large", OURS, 100.0, peak_mib=1.0, floor_us=80.0, machine="a GPU, torch 2"),
    Row("op", "large", f"{OURS}, variant", 50.0, machine="a GPU, torch 2"),
    Row("op", "large", "eager", 900.0, peak_mib=3.0, machine="a GPU, torch 2"),
    Row("op", "large", "compiled", 250.0, peak_mib=2.0, machine="a GPU, torch 2"),
    Row("op", "large", "compiled", 110.0, machine="a faster GPU"),
    Row("op", "no peers", OURS, 1.0, note='a "quoted", two-line\nnote'),
]


def test_the_speedup_is_against_the_fastest_peer_of_the_same_run():
    (line,) = speedups(against_fastest_peer(ROWS), ROWS).splitlines()[2:]
    assert line == "| op | large | 100 µs | 250 µs, compiled | 2.50× | 80% | 1.0 / 2.0 | a GPU, **stale** |"
    assert ["eager", "900", "µs", "9.00", "3.0"] in [line.split() for line in every_row(ROWS)]


def test_a_wrong_peer_counts_only_if_no_right_one_was_timed():
    ours, eager = Row("step", "", OURS, 10.0), Row("step", "", "eager", 90.0)
    right, wrong = Row("step", "", "compiled A", 40.0), Row("step", "", "compiled B", 20.0, status=WRONG)

    def chosen(*peers):
        (pair,) = against_fastest_peer([ours, *peers])
        return pair.speedup, peer_name(pair, peers)

    assert chosen(eager, wrong, right) == (4, "compiled A (“compiled B” failed the check)")
    assert chosen(eager, wrong) == (9, "eager (“compiled B” failed the check; no right compiled peer was timed)")
    assert chosen(wrong) == (2, "compiled B (it gave wrong gradients in our run, cause not isolated)")


def test_rows_are_read_as_written_and_a_damaged_file_is_named(tmp_path):
    path = tmp_path / "rows.csv"
    write_csv(ROWS, path)
    whole = path.read_text(encoding="utf-8")
    assert read_csv(path) == ROWS
    for damaged in (whole[:-40], whole.replace(",", ";"), whole.replace("900", "fast"), whole.replace("unit", "x")):
        path.write_text(damaged, encoding="utf-8")
        with pytest.raises(InputError, match=r"rows\.csv: not a table of results"):
            read_csv(path)


def test_nan_is_never_close():
    assert relative_error([torch.tensor([1.0, torch.nan])], [torch.ones(2)]) == torch.inf


def test_a_wrong_contender_is_never_timed(device):
    def measure(ours):
        contenders = {OURS: ours, "right": torch.sin, "wrong gradient": lambda x: x.sin().detach() + 0 * x}
        problem = Problem("", lambda: [torch.randn(9, device=device, requires_grad=True)], contenders, torch.sin, EAGER)
        return {row.contender: row for row in measure_problem("op", problem)}

    rows = measure(torch.sin)
    assert rows["right"].value > 0
    assert (rows["wrong gradient"].value, rows["wrong gradient"].status) == (None, WRONG)
    with pytest.raises(ValueError, match="wrong result"):
        measure(torch.cos)


def test_a_step_with_right_logits_and_a_wrong_gradient_is_marked(monkeypatch):
    def spoil(model):
        model.classifier.weight.register_hook(lambda gradient: 2 * gradient)
        return ()

    monkeypatch.setitem(FORMS, "spoilt", Form(spoil))
    race = Race(TOY_STEP)
    with race.peer("eager + graph") as right, race.peer("spoilt") as wrong:
        assert (right.row.status, wrong.row.status) == (OK, WRONG)
    assert wrong.row.note.endswith("most in classifier.weight")
    unwritten = race.truth._replace(gradients={name: g * torch.nan for name, g in race.truth.gradients.items()})
    assert not judge(unwritten, race.plain, race.truth)[0]


def test_nothing_is_timed_while_other_work_is_on_the_gpu(monkeypatch):
    events = []

    @contextmanager
    def alone():
        events.append("pause")
        yield
        events.append("resume")

    monkeypatch.setattr(turns, "alone", alone)
    monkeypatch.setattr(timing.time, "sleep", lambda _: None)
    monkeypatch.setattr(timing, "_is_idle", iter([False, True]).__next__)
    timing.wall_times({"": lambda: events.append("work")}, rounds=1, calls=1)
    assert events == ["pause", "resume", "pause", "work", "work", "resume"]
    monkeypatch.setattr(timing, "_is_idle", lambda: False)
    with pytest.raises(RuntimeError, match="another process keeps the GPU busy"):
        timing.wall_times({"": pytest.fail})


def test_a_slow_contender_gets_fewer_calls_in_a_turn(monkeypatch):
    monkeypatch.setattr(timing, "_wall_us", lambda work, calls=1: work(calls))
    calls = {}
    works = {us: lambda count, us=us: calls.update({us: count}) or us for us in (10, 400, 5000)}
    assert timing.wall_times(works, turn_us=1000) == {10: 10, 400: 400, 5000: 5000}
    assert calls == {10: 20, 400: 3, 5000: 1}


def test_peak_memory_is_the_most_that_is_held_at_once(device):
    def work():
        for _ in range(3):
            torch.ones(2**20, device=device).add(1)

    assert timing.peak_mib(work) == pytest.approx(8, abs=0.01)
