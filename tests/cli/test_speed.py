"""`tecore speed`, `tecore bench --report`, and the warning on a busy machine."""

import json
import os

import pytest

from tecore.bench import checks, limits, load, page, whole
from tecore.catalog.spec import Spec
from tecore.cli import main
from tecore.tuning import contest
from tecore.tuning.device import LocalDevice

CONFIG = {
    "model_type": "llama",
    "torch_dtype": "bfloat16",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "vocab_size": 256,
    "tie_word_embeddings": True,
}


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return str(tmp_path / "config.json")


@pytest.mark.slow
def test_speed_gives_each_form_against_its_limits(model, capsys, monkeypatch):
    monkeypatch.setattr(limits, "peak", lambda *_: 1e12)
    monkeypatch.setattr(limits, "fastest", lambda *_: 1e-6)
    assert main(["speed", "--model", model, "--quantize", "none", "--json"]) == 0
    run = json.loads(capsys.readouterr().out)
    (speed,) = run["results"]
    weights = 2 * (4 * 64 * 64 + 3 * 64 * 128)
    assert speed["weights"] == "bfloat16"
    assert speed["nbytes"] == pytest.approx(2 * (weights + 256 * 64), rel=0.02)
    assert speed["prefill_limit"] == pytest.approx(1e12 / (2 * weights))

    speed |= {"prefill": 50, "prefill_limit": 100, "decode": 9, "decode_limit": 10}
    quiet, busy = (whole.table({**run, "busy": each}) for each in ("", "Too busy."))
    assert "with random weights" in quiet
    assert quiet.splitlines()[3].split()[2:] == ["50", "50%", "9", "90%"]
    assert "%" not in busy
    assert busy.endswith("Too busy.")


def test_a_model_too_large_for_the_machine_is_refused(capsys, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda _: 1 << 16)  # 4 GB
    assert main(["speed", "--model", "llama-3-8b"]) == 1
    assert "two thirds of this machine's memory" in capsys.readouterr().err


@pytest.mark.parametrize(("idle", "threads", "warns"), [(1, 1, 0), (0.95, 1, 0), (0.1, 1, 1)])
def test_a_busy_machine_is_noticed(monkeypatch, idle, threads, warns):
    ticks = iter([(500, 1000), (500 + 100 * idle, 1100)])
    monkeypatch.setattr(load, "_CPUS", {0, 1})
    monkeypatch.setattr(load, "_ticks", lambda: next(ticks))
    assert ("leaves 0.2 of 2 CPUs idle" in load.busy_warning(threads)) == warns


def test_a_report_is_written_even_when_something_is_broken(tmp_path, monkeypatch):
    def broken(*_, **__):
        raise RuntimeError("no ``` decoder")

    monkeypatch.setattr(limits, "measure", lambda: limits.Limits(1e10, lambda *_: 1e11))
    monkeypatch.setattr(checks, "every_op", lambda _: [Spec("rms_norm", "bfloat16")])
    monkeypatch.setattr(whole, "measure", broken)
    path = tmp_path / "report.md"
    for _ in range(2):  # it may replace its own page
        assert main(["bench", *"--op rms_norm --tokens 2 --peers --report".split(), str(path)]) == 0
    text = path.read_text()
    for part in "micro-kernels", "## Checks: 1 of 1 are right", "rms_norm 2x576":
        assert part in text
    assert "````text\nNot timed: no ``` decoder\n````" in text


def test_a_report_does_not_name_the_user(monkeypatch):
    monkeypatch.setenv("HOME", "/home/someone")
    assert "cache ~/.cache" in page.markdown({"Machine": "cache /home/someone/.cache"})


@pytest.mark.slow
def test_the_tuner_times_a_model_under_each_log(model, capfd):
    identity = LocalDevice(None, None).identity
    record = {
        "version": 1,
        "spec": {"op": "matmul", "dtype": "bfloat16", "sizes": {"n": 256, "k": 64}},
        "target": identity.target.name,
        "cpu": identity.cpu,
        "threads": identity.threads,
        "config": {"unroll": 3},  # refused with a warning, which shows who read it
    }
    line = contest.compare((model, None, "auto"), identity, [], [record])
    assert line.count(" -> ") == 2
    errors = capfd.readouterr().err
    assert "skipped the config of 1.jsonl:1" in errors
    assert "0.jsonl" not in errors
