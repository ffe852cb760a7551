import pytest

from fastfusion.data.loading import progress


def test_quick_work_shows_nothing(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 1e9)
    assert list(progress.tracked("abc", 3, "Spelling")) == list("abc") and capsys.readouterr().err == ""


@pytest.mark.parametrize(("terminal", "shown"), [("1", "3/3"), ("0", "1 of 3")])
def test_slow_work_shows_a_bar_or_a_line(capsys, monkeypatch, terminal, shown):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    for name, value in {"TTY_COMPATIBLE": terminal, "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    assert list(progress.tracked("abc", 3, "Spelling")) == list("abc")
    out, err = capsys.readouterr()
    assert "Spelling" in err and shown in err and not out
