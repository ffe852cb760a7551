import pytest
import torch

from fastfusion.bench.harness import compiling, timing
from fastfusion.bench.harness.results import OURS
from fastfusion.cli import main


@pytest.fixture
def bench(monkeypatch, capsys):
    """Runs `fastfusion bench` in this process. Nothing is compiled, and a peer takes three times our time."""
    if torch.cuda.is_available():
        pytest.skip("with a GPU, the benchmarks use it")
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    monkeypatch.setattr(compiling, "_has_cpp_compiler", lambda: True)
    monkeypatch.setattr(timing, "is_adjustable", lambda: False)
    monkeypatch.setattr(timing, "_take_turns", lambda timers, *_, **__: {n: [1.0 + 2 * (n != OURS)] for n in timers})
    for module, setting in ((timing, "brief"), (timing, "two_processes"), (compiling, "wanted")):
        monkeypatch.setattr(module, setting, getattr(module, setting))  # the command sets them

    def run(*arguments, status=0):
        with pytest.raises(SystemExit) as end:
            main(["bench", *map(str, arguments)])
        printed = capsys.readouterr()
        assert end.value.code == status, printed
        return printed

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)
