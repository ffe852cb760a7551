"""`python -m bench qualify` as a whole."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace

import pytest

from fastfusion.bench import report
from fastfusion.bench.harness import sources
from fastfusion.bench.harness.results import FAILED, NOT_RUN, OK, OURS, PUBLISHED, ROOT, Row, read_csv, write_csv
from fastfusion.bench.qualify import checks
from fastfusion.bench.qualify.command import main
from fastfusion.bench.qualify.ledger import JOB
from fastfusion.bench.qualify.self_checks import self_check_jobs
from fastfusion.bench.qualify.stages import STAGES
from fastfusion.errors import InputError

ORDER = ["verify", "tests", "step", "fusions", "replay", "operators", "sweep", "sanitizer", "tuner", "models"]


def stand_in_for_the_sanitizer(folder, script):
    """Returns a PATH that finds it."""
    (folder / "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
    (folder / "compute-sanitizer").chmod(0o755)
    return f"{folder}:{os.environ['PATH']}"


def test_a_rehearsal_runs_every_stage(tmp_path):
    script = 'while [ "${1#--}" != "$1" ]; do shift 2; done; "$@" && echo "========= ERROR SUMMARY: 0 errors"'
    environment = os.environ | {"PATH": stand_in_for_the_sanitizer(tmp_path, script), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "bench", "qualify", "--rehearse", "--processes", "1", "--out", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr + (tmp_path / "qualify.log").read_text(encoding="utf-8")

    rows = read_csv(tmp_path / "rehearsal.csv")
    endings = {(row.benchmark, row.status) for row in rows if row.contender == JOB}
    # The interpreter's launches are never replayed, so that stage runs its calls and then keeps no time.
    assert endings == {(stage, NOT_RUN if stage == "replay" else OK) for stage in ORDER}
    printed = [line[8:].partition(":")[0] for line in done.stdout.splitlines() if line.startswith(("ok ", "not run "))]
    assert list(dict.fromkeys(printed)) == ORDER
    assert not [row for row in rows if row.failed or sources.is_stale(row)]
    assert any(row.note.startswith("ran temporal_shift") for row in rows if row.benchmark == "sanitizer")

    page = report.tables(rows)["docs/performance.md"]
    assert "compiled by block" in page["results"]
    assert "of MAFormer's step" in page["worth"]
    assert "| **All** | 1 |" in page["sweep"]


@pytest.fixture(scope="module")
def jobs():
    return [job for stage in STAGES for job in stage.jobs(False)]


def test_the_full_sized_jobs_can_be_sent_and_told_apart(jobs):
    assert list(dict.fromkeys(job.stage for job in jobs)) == ORDER
    assert len({job.key for job in jobs}) == len(jobs)
    for job in jobs:
        pickle.loads(pickle.dumps(job.work))
        assert any(name.startswith("fastfusion/") for name in sources.files(job.covers)), job.key


def test_an_alarm_of_the_check_before_training_fails_its_job(monkeypatch):
    """At full size, so that this also shows that each recipe and its data fit together."""
    monkeypatch.setattr("fastfusion.verify.self_check.first_fault", lambda *_: "csa: dx is off")
    monkeypatch.setattr("fastfusion.backend.takes_kernels", lambda x: True)
    for job in self_check_jobs(False):
        with pytest.raises(InputError, match="csa: dx is off"):
            list(job.work())


def test_the_tests_stage_leaves_out_what_needs_no_gpu(jobs):
    names = [job.name for job in jobs if job.stage == "tests"]
    assert {"tests/training/test_gpu.py", "tests/ops/test_contract.py, csa"} <= set(names)
    assert not [name for name in names if name.startswith(("tests/ptx", "tests/bench"))]


def test_a_change_to_any_kernel_makes_a_check_stale(jobs):
    covered = {name for job in jobs if job.stage == "verify" for name in sources.files(job.covers)}
    kernels = [path for path in (ROOT / "kernels").rglob("*.py") if b"triton.jit" in path.read_bytes()]
    assert kernels
    assert {f"fastfusion/{path.relative_to(ROOT)}" for path in kernels} <= covered


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("echo '========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)'", OK),
        ("echo '========= ERROR SUMMARY: 10 errors'; exit 1", FAILED),
        ("echo 'ImportError'; echo '========= ERROR SUMMARY: 0 errors'; exit 1", FAILED),
        ("true", FAILED),
        ("echo '========= Error: Device not supported.'; exit 1", NOT_RUN),
    ],
)
def test_the_sanitizer_passes_only_a_clean_and_finished_run(script, status, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", stand_in_for_the_sanitizer(tmp_path, script))
    (row,) = next(checks.sanitizer_jobs(True)).work()
    assert (row.contender, row.status) == (OURS, status)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["verfy"], "no stage is called 'verfy'"),
        (["--minutes", "0"], "must be above zero"),
        (["verify", "--match", "nothing"], "no job's name contains 'nothing'"),
        (["--out", str(PUBLISHED)], "does not write into the published results"),
    ],
)
def test_bad_arguments_are_named(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--rehearse", "--out", str(tmp_path), *arguments], 0)
    assert message in capsys.readouterr().err


def test_the_minutes_count_from_the_start_of_the_command(tmp_path, capsys):
    assert main(["verify", "--rehearse", "--minutes", "1", "--out", str(tmp_path)], started=-60) == 0
    assert {row.note for row in read_csv(tmp_path / "rehearsal.csv")} == {"not reached"}


def test_a_stage_that_cannot_list_its_jobs_keeps_its_rows(tmp_path, monkeypatch):
    earlier = Row("verify", "csa", OURS, 0.5, job="verify: csa")
    write_csv([earlier], tmp_path / "rehearsal.csv")
    monkeypatch.setattr("fastfusion.bench.qualify.command.STAGES", [replace(STAGES[0], jobs=lambda toy: 1 / 0)])
    main(["--rehearse", "--minutes", "1", "--out", str(tmp_path)], started=-60)
    kept, listing = read_csv(tmp_path / "rehearsal.csv")
    assert (kept, listing.job) == (earlier, "verify: listing its jobs")
