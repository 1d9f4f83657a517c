import logging
import sys

import pytest

from tmlc_dist.support import progress


@pytest.fixture(autouse=True)
def immediate(monkeypatch):
    monkeypatch.setattr(progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "LINE_INTERVAL_SECONDS", -1)


@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_gets_a_bar_and_a_log_gets_lines(monkeypatch, capsys, caplog, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setattr(logging.getLogger("tmlc_dist"), "handlers", [caplog.handler])
    with caplog.at_level(logging.INFO, "tmlc_dist"):
        assert list(progress.ProgressMeter("Reading", 3, "row").track_items("abc")) == list("abc")
    assert ("\rReading:" in capsys.readouterr().err) == is_terminal
    assert ("Reading  row 2/3  about 0 s left" in caplog.messages) != is_terminal


def test_nothing_is_shown_unless_progress_is_logged(monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with caplog.at_level(logging.WARNING, "tmlc_dist"):
        list(progress.ProgressMeter("Reading", 3, "row").track_items("abc"))
    assert not capsys.readouterr().err and not caplog.messages
