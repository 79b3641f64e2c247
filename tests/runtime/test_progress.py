import io
import re
import sys
import threading

import pytest

from tecore.runtime import progress
from tecore.runtime.progress import Progress


class Closed(io.StringIO):
    def write(self, text):
        raise BrokenPipeError


def test_a_log_gets_few_plain_lines(capsys):
    with Progress("Compiling", 1000) as bar:
        for _ in range(1000):
            bar.advance("rms_norm")
    out, err = capsys.readouterr()
    assert out == ""
    assert re.findall(r"\d+/1000", err) == ["0/1000", "1000/1000"]


def test_slow_work_keeps_reporting_in_a_log(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0)
    with Progress("Tuning", 4) as bar:
        bar.advance("matmul", steps=3)
        last = capsys.readouterr().err.splitlines()[-1]
    assert re.match("Tuning: .* 3/4 .*matmul", last)


def test_a_reader_that_has_gone_does_not_stop_the_work(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Closed())
    with Progress("Compiling", 2) as bar:
        bar.advance()
    assert bar.done == 1


@pytest.mark.parametrize(("total", "enabled"), [(3, False), (0, True)])
def test_silence(capsys, total, enabled):
    with Progress("Compiling", total, enabled=enabled) as bar:
        bar.advance()
    assert capsys.readouterr() == ("", "")


def test_a_write_that_failed_holds_up_no_other_thread(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    monkeypatch.setattr(progress, "_LOG_INTERVAL", 0)
    with Progress("compiling", 2) as bar:
        with monkeypatch.context() as patch:
            patch.setattr(sys, "stderr", Closed())
            with Progress("loading", 1) as failing:
                failing.advance()
        other = threading.Thread(target=bar.advance, daemon=True)
        other.start()
        other.join(10)
        assert not other.is_alive()
