"""The stage that runs those of the project's tests that use a GPU where there is one."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fastfusion.bench.harness.machine import release_memory
from fastfusion.bench.harness.results import FAILED, NOT_RUN, OK, OURS, ROOT, Row
from fastfusion.bench.qualify.checks import operators
from fastfusion.bench.qualify.jobs import Job

CONTRACT, TOY_FILE = "tests/ops/test_contract.py", "tests/ops/test_temporal_shift.py"
HUGE = "2_to_the_31"  # in the name of a test that needs nearly all of an 80 GB card
_FIRST_FOLDERS = ("ops", "kernels", "nn", "models")
_LEFT_OUT = ("bench", "csrc", "ptx")  # these show on a GPU only what they show without one
_USES_A_GPU = re.compile(r"\b(device|DEVICE|cuda)\b|mark\.gpu")


class _Plugin:
    """Keeps one part of a file's tests, and counts how they end."""

    def __init__(self, part: str | None) -> None:
        self.part, self.counts, self.failures = part, Counter[str](), list[str]()

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        def part_of(item: Any) -> str:
            case = item.callspec.params.get("case") if hasattr(item, "callspec") else None
            return HUGE if HUGE in item.name else getattr(case, "operator", "")

        items[:] = [item for item in items if self.part in (None, part_of(item))]

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1
        if report.failed:
            errors = re.findall(r"^E +(.+)", report.longreprtext, re.MULTILINE)
            self.failures.append(f"{report.nodeid.rpartition('::')[2]}: {''.join(errors[:1])[:200]}")
            try:
                release_memory()
            except RuntimeError:
                import pytest

                pytest.exit("a kernel has faulted, so every later test would fail too")


def run_tests(name: str, file: str, part: str | None) -> Iterator[Row]:
    row = partial(Row, "tests", name, OURS, unit="passed")
    if find_spec("pytest") is None:
        yield row(None, note="pytest is not installed", status=NOT_RUN)
        return
    import pytest

    plugin = _Plugin(part)
    with TemporaryDirectory() as scratch:
        code = pytest.main([file, "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={scratch}/t"], [plugin])
    counts = ", ".join(f"{count} {outcome}" for outcome, count in plugin.counts.items()) or "no test ran"
    if code not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        yield row(plugin.counts["passed"], note="; ".join([counts, *plugin.failures[:3]]), status=FAILED)
    else:
        yield row(plugin.counts["passed"], note=counts, status=OK if plugin.counts["passed"] else NOT_RUN)


def _job(file: str, part: str | None = None, covers: str = "", gib: float = 1) -> Job:
    name, module = file + f", {part}" * bool(part), file.removesuffix(".py").replace("/", ".")
    work = partial(run_tests, name, file, part)
    return Job("tests", name, work, f"{module} tests.conftest {covers}".strip(), gib, seconds=900, own_process={})


def _rank(path: Path) -> tuple[int, Path]:
    return (*_FIRST_FOLDERS, path.parent.name).index(path.parent.name), path


def test_jobs(toy: bool) -> Iterator[Job]:
    """The contract suite is split by operator, and every other file is one job."""
    if toy:
        yield _job(TOY_FILE)
        return
    by_operator = operators(toy)
    every_case = " ".join(sorted({name for covers in by_operator.values() for name in covers.split()}))
    yield from (_job(CONTRACT, operator, covers) for operator, covers in by_operator.items())
    yield _job(CONTRACT, "", every_case)
    for path in sorted((ROOT / "tests").rglob("test_*.py"), key=_rank):
        file, text = path.relative_to(ROOT).as_posix(), path.read_text(encoding="utf-8")
        if file != CONTRACT and file.split("/")[1] not in _LEFT_OUT and _USES_A_GPU.search(text):
            yield _job(file, covers=every_case if "all_cases" in text else "")
    yield _job(CONTRACT, HUGE, every_case, gib=math.inf)
