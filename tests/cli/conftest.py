import pytest

from tecore.bench import load, runner, timing


@pytest.fixture(autouse=True)
def without_waiting(monkeypatch):
    """No test judges a speed, so none waits for a quiet machine or a steady figure."""
    monkeypatch.setattr(load, "_WATCH_SECONDS", 0)
    monkeypatch.setattr(load, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(runner, "BLAS_SPIN_SECONDS", 0)
    monkeypatch.setattr(timing, "MAX_ROUNDS", 4)
