"""Every command takes a user's op as module:name."""

import json
import sys

import pytest
from processes import tecore_command

from tecore.bench import limits
from tecore.cli import main
from tecore.runtime import tune_logs
from tecore.tuning import machine
from tecore.tuning.tuner import Tuner

SOURCE = """
import tecore
from tvm import te

@tecore.rowwise
def leaky(x, weight=None, slope: float = 0.25):
    def value(j):
        return te.max(x[j], slope * x[j]) * (1.0 if weight is None else weight[j])
    return te.compute(x.shape, value)
"""
OP = "--op", "own_ops:leaky"


@pytest.fixture(autouse=True)
def module(tmp_path, monkeypatch):
    (tmp_path / "own_ops.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "own_ops.py"
    sys.modules.pop("own_ops", None)


def test_show_check_and_bench(capsys, module, monkeypatch):
    monkeypatch.setattr(limits, "measure", lambda: limits.Limits(1e10, lambda *_: 1e11))
    assert main(["show", "--op", f"{module}:leaky", "--stage", "te"]) == 0
    assert "T.max" in capsys.readouterr().out
    assert main(["check", *OP, "--hidden", "48"]) == 0
    assert capsys.readouterr().out.endswith("2 of 2 are right\n")  # with the weight, and without
    assert main(["bench", *OP, "--tokens", "3", "--json", "--peers"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert (row["status"], "leaky" in row["name"], row["name"][-5:]) == ("ok", True, "3x576")


def test_a_library_is_checked_without_the_source(module):
    assert main(["build", *OP, "-o", "own.so"]) == 0
    module.unlink()
    assert "2 of 2 are right" in tecore_command("check", "own.so", TECORE_DISABLE_JIT=1).stdout


@pytest.mark.slow
def test_a_tuned_config_belongs_to_one_definition(module, monkeypatch, capsys):
    def pretended(self, candidates, rounds):
        taken = time(self, candidates, machine.Rounds(1, 1, 0))
        return [[[each.config["unroll"] * 1e-3] * 5 for _ in taken[0]] for each in candidates]

    time = machine.Machine.time
    monkeypatch.setattr(machine.Machine, "time", pretended)
    monkeypatch.setattr(Tuner, "limit", lambda *_: 1e10)
    monkeypatch.setenv("XDG_DATA_HOME", str(module.parent))
    assert main(["tune", *OP, *"--hidden 64 --trials 1 --start unroll=1".split()]) == 0
    assert len(tune_logs.read(tune_logs.user_log())) == 1
    tune_logs._user_records.cache_clear()
    for source, origin in (
        (SOURCE, "tuning.jsonl:1"),
        (SOURCE.replace("te.max", "te.min"), "default"),
    ):
        module.write_text(f"{source}# {origin}")
        del sys.modules["own_ops"]
        assert main(["show", *OP, "--stage", "te"]) == 0
        assert f"config from {origin}" in capsys.readouterr().out


def test_an_error_in_the_module_gets_one_line(module, capsys):
    module.write_text("def leaky(:\n")
    assert main(["check", *OP]) == 1
    assert "cannot import the op own_ops:leaky: SyntaxError" in capsys.readouterr().err
