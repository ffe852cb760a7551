"""How `qualify` orders, pauses, stops and resumes its jobs."""

import io
import math
import os
import time
from dataclasses import replace
from functools import partial

import pytest

from fastfusion.bench.harness.results import FAILED, NOT_RUN, OK, OURS, Row, read_csv
from fastfusion.bench.qualify import runner
from fastfusion.bench.qualify.jobs import Backlog, Job, Stage
from fastfusion.bench.qualify.ledger import JOB, Ledger
from tests.bench import toy_jobs

STAGES = [Stage("first", "", list), Stage("second", "", list), Stage("slow", "", list, head_start=0.25)]


def job(function, *arguments, **options):
    return Job("first", function.__name__, partial(function, *arguments), "fastfusion.bench.harness.sizes", **options)


def outcomes(path):
    return {row.problem: (row.status, row.note) for row in read_csv(path) if row.contender == JOB}


def run(path, jobs, processes=2, until=lambda: False, monkeypatch=None):
    """Returns the log. The deadline comes as soon as `until` holds."""
    ledger, log = Ledger(path, "a GPU", read_csv(path) if path.exists() else ()), io.StringIO()
    backlog = Backlog(STAGES, ledger.plan(jobs, ["first"]), processes, 80)
    if monkeypatch:
        monkeypatch.setattr(runner.time, "monotonic", lambda now=time.monotonic: now() + 100 * until())
    runner.Runner(backlog, ledger, os.environ, log).run(time.monotonic() + 100)
    return log.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "rows.csv"


def test_no_job_can_stop_the_others(path, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "LONGEST_PAUSE_SECONDS", 1)
    jobs = [job(toy_jobs.hanging, seconds=3), job(toy_jobs.out_of_memory_once, tmp_path / "marker")]
    names = ("crashing", "raising", "hanging_while_timing", "failing_a_check", "beside_a_failed_peer", "passing")
    log = run(path, jobs + [job(getattr(toy_jobs, name)) for name in names])
    assert outcomes(path) == {
        "hanging": (FAILED, "it hung, and was killed after 3 s"),
        "out_of_memory_once": (OK, ""),
        "crashing": (FAILED, "its process crashed (Killed)"),
        "raising": (FAILED, "a bad shape"),
        "hanging_while_timing": (FAILED, "it hung while timing, and was killed after 1 s"),
        "failing_a_check": (FAILED, "odd: dx is off"),
        "beside_a_failed_peer": (OK, ""),
        "passing": (OK, ""),
    }
    assert {"first: crashing", "first: raising"} <= {row.job for row in read_csv(path) if row.contender == OURS}
    assert "last words" in log
    assert "ValueError: a bad shape" in log


def test_a_timing_pauses_the_others_and_the_deadline_ends_them(path, tmp_path, monkeypatch):
    (ticks := tmp_path / "ticks").touch()
    jobs = [job(toy_jobs.compiling, ticks), job(toy_jobs.timing, ticks), job(toy_jobs.passing, gib=math.inf)]
    with monkeypatch.context() as patch:
        run(path, jobs, until=lambda: outcomes(path)["timing"][0] != NOT_RUN, monkeypatch=patch)
    assert outcomes(path) == {
        "compiling": (NOT_RUN, "the time ran out"),
        "timing": (OK, ""),
        "passing": (NOT_RUN, "not reached"),
    }
    assert "first: compiling" in {row.job for row in read_csv(path) if row.contender == OURS}
    time.sleep(0.2)
    assert not toy_jobs.grows(ticks, 0.3)


def test_a_second_run_does_only_what_is_left(path):
    passing, raising, new = job(toy_jobs.passing), job(toy_jobs.raising), job(toy_jobs.beside_a_failed_peer)
    run(path, [raising, passing])

    def left(jobs, machine="a GPU"):
        return Ledger(path.with_name("copy.csv"), machine, read_csv(path)).plan(jobs, ["first"])

    assert left([raising, passing, new]) == [new, raising]
    assert left([passing], "a GPU with another torch") == [passing]
    changed = replace(passing, covers="fastfusion.bench.harness.mode")
    assert left([changed]) == [changed]
    run(path, [passing, new])
    assert outcomes(path) == {"passing": (OK, ""), "beside_a_failed_peer": (OK, "")}


def test_an_earlier_figure_stays_until_its_problem_is_measured_again(path):
    old = [Row("toy", "", "peer", 5.0), Row("toy", "another", "peer", 6.0)]
    ledger = Ledger(path, "a GPU", old)
    ledger.record(job(toy_jobs.passing), [], FAILED, "a crash")
    assert read_csv(path)[:2] == old
    ledger.record(job(toy_jobs.passing), [toy_jobs.ROW], OK, "")
    assert [row.value for row in read_csv(path) if row.contender != JOB] == [6.0, 1.0]


def started(processes, *jobs):
    """The names of the jobs that start at once, and of those that start whenever all have ended."""
    backlog, waves = Backlog(STAGES, [Job(*job[:2], list, "", job[2]) for job in jobs], processes, 80), []
    while backlog.waiting:
        running = []
        while job := backlog.take(running):
            running.append(job)
        waves.append("".join(job.name for job in running))
    return waves


def test_jobs_start_in_the_order_of_their_stages():
    jobs = [
        (stage, name, 1) for stage, names in (("first", "abcd"), ("second", "ef"), ("slow", "yz")) for name in names
    ]
    assert started(2, *jobs) == ["ab", "cd", "ef", "yz"]
    assert started(4, *jobs) == ["yabc", "zdef"]


def test_jobs_wait_for_memory():
    jobs = [("first", "a", math.inf), ("first", "b", 50), ("first", "c", 50), ("second", "d", 20)]
    assert started(3, *jobs) == ["b", "cd", "a"]
