"""Tuning logs: what is looked up, in which order, and what a damaged log costs."""

import contextlib
import json
import os
import random
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import pytest
from fuzzing import with_one_oddity
from hypothesis import given
from support import seeds

import tecore
from tecore.api import dispatch
from tecore.catalog import all_ops
from tecore.catalog.spec import Spec
from tecore.runtime import manifest, outputs, tune_logs
from tecore.targets import parse_target
from tecore.tuning import log, report
from tecore.tuning.moves import Moves

SAMPLE = Path(__file__).parents[1] / "data" / "tune_log_v1.jsonl"
SPEC, AVX2 = Spec("rms_norm", "float16"), parse_target("avx2")


def line(unroll=1, **fields):
    record = {
        "version": 1,
        "spec": {"op": SPEC.op, "dtype": SPEC.dtype, "sizes": {}},
        "target": "avx2",
        "cpu": tune_logs.cpu_model(),
        "threads": tecore.get_num_threads(),
        "config": {"unroll": unroll},
    }
    return json.dumps(record | fields) + "\n"


def found(spec=SPEC, target=AVX2):
    return [(config["unroll"], source) for config, source in tune_logs.lookup(spec, target)]


@pytest.fixture
def logs(tmp_path, monkeypatch):
    """The paths of a listed log, the user's own, and a shipped one."""
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setenv("TECORE_TUNE_LOGS", str(tmp_path / "listed"))
    monkeypatch.setattr(tune_logs, "SHIPPED", tmp_path / "shipped")
    paths = tmp_path / "listed/a.jsonl", tune_logs.user_log(), tmp_path / "shipped/s.jsonl"
    for path in paths:
        path.parent.mkdir()
    tune_logs.shipped_records.cache_clear()
    yield paths
    tune_logs.shipped_records.cache_clear()


def test_listed_logs_come_before_the_users_and_the_shipped(logs):
    for path, text in zip(logs, [line(1) + line(2), line(3), line(4)], strict=True):
        path.write_text(text)
    sources = ["a.jsonl:2", "a.jsonl:1", "tuning.jsonl:1", "tune_logs/s.jsonl:1"]
    assert found() == list(zip([2, 1, 3, 4], sources, strict=True))


def test_own_records_prefer_this_cpu_and_shipped_ones_need_it(logs):
    logs[1].write_text(line(1) + line(2, threads=999) + line(3, cpu="another"))
    logs[2].write_text(line(4, threads=999) + line(5, cpu="another"))
    assert [unroll for unroll, _ in found()] == [1, 2, 3, 4]


def test_another_target_or_spec_or_an_unconfirmed_search_is_never_used(logs):
    logs[1].write_text(line(1, target="avx512") + line(config=None))
    assert found() == []
    assert found(Spec("rms_norm", "float32"), parse_target("avx512")) == []
    assert found(target=parse_target("avx512")) == [(1, "tuning.jsonl:1")]


def test_kernels_that_share_packed_weights_get_one_answer_for_good(logs):
    spec = {"op": "matmul", "dtype": "int8", "sizes": {"n": 8, "k": 16}}
    logs[1].write_text(line(2, spec=spec, threads=998) + line(1, spec=spec, threads=999))
    first = found(Spec.of("pack_weights", "int8", n=8, k=16))
    logs[1].write_text(line(4, spec=spec))
    tecore.set_num_threads(998)
    try:
        assert found(Spec.of("quant_linear", "float16", n=8, k=16)) == first
    finally:
        tecore.set_num_threads(None)
    assert first[0][0] == 1
    assert found(Spec.of("pack_weights", "int8", n=16, k=8)) == []


def test_models_that_share_a_head_size_keep_their_own_records(logs):
    def record(unroll, **heads):
        sizes = {"head_dim": 64, **heads}
        return line(unroll, spec={"op": "attention", "dtype": "float16", "sizes": sizes})

    def first(**heads):
        return found(Spec.of("cache_write", "float16", head_dim=64, **heads))[0][0]

    logs[1].write_text(record(1, heads=9, kv_heads=3) + record(2, heads=32, kv_heads=8) + record(4))
    assert (first(heads=9, kv_heads=3), first(kv_heads=8), first(kv_heads=5)) == (1, 2, 4)


def test_a_format_has_its_own_record(logs):
    spec = {"op": SPEC.op, "dtype": SPEC.dtype, "sizes": {}, "variant": {"kind": "other"}}
    logs[1].write_text(line(2, spec=spec))
    assert (found(), found(SPEC.varied(kind="other"))) == ([], [(2, "tuning.jsonl:1")])


@pytest.mark.parametrize(
    ("text", "ours"),
    [
        ("\n", True),
        (f"\ufeff{line()}junk\r\n", True),
        (line()[:30], True),
        (json.dumps(json.loads(line()), sort_keys=True), True),
        ('{"version": 1, "spec": {"replicas": 2}}', False),
        ('{\n  "hidden_size": 576\n}\n', False),
        (f"# Notes\nI measured:\n{line()}", False),
    ],
    ids=range(7),
)
def test_records_are_added_only_to_a_log(tmp_path, text, ours):
    (tmp_path / "file").write_text(text, "utf-8")
    with contextlib.nullcontext() if ours else pytest.raises(ValueError, match="not a tuning log"):
        outputs.check(tmp_path / "file", log.LOG)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (line()[:40], "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("__import__('os')._exit(3)", "not JSON"),
        ("[1]", "'version'"),
        (line(version=2), "version 2"),
        (line(threads="2"), "'threads'"),
        (line(config=[]), "'config'"),
        (line(True), "'unroll'"),
        (line(spec={"op": "matmul", "dtype": "int8", "sizes": {"n": []}}), "'n'"),
    ],
    ids=range(9),
)
def test_a_damaged_line_is_skipped_with_a_notice(logs, damage, cause):
    logs[1].write_text(f"{line(1)}{damage.strip()}\n{line(2)}")
    with pytest.warns(UserWarning, match=f"line 2 of .*{cause}"):
        assert found() == [(2, "tuning.jsonl:3"), (1, "tuning.jsonl:1")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.filterwarnings("error")
def test_a_log_saved_on_windows_is_read(logs, encoding):
    logs[1].write_text(f"\n{line(1)}  \n{line(2, version=1.0).strip()}", encoding, newline="\r\n")
    assert found() == [(2, "tuning.jsonl:4"), (1, "tuning.jsonl:2")]


def test_a_listed_log_that_cannot_be_read_is_named(logs, monkeypatch, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    monkeypatch.setenv("TECORE_TUNE_LOGS", f"{tmp_path}/absent.jsonl:{tmp_path}/pipe")
    logs[1].write_text(line(1))
    with pytest.warns(UserWarning, match="absent.jsonl: No such|pipe: it is not") as notices:
        assert found() == [(1, "tuning.jsonl:1")]
    assert len(notices) == 2


def test_build_skips_an_illegal_config_and_uses_the_next(logs, tmp_path):
    target = dispatch.default_target().name
    logs[1].write_text(line(1, target=target) + line("__import__('os')", target=target))
    with pytest.warns(UserWarning, match="tuning.jsonl:2: unroll is"):
        built = tecore.build(tmp_path / "k.so", ops="rms_norm", dtype="float16")
    (kernel,) = manifest.read(built.read_bytes(), "k.so").kernels
    assert (kernel.config["unroll"], kernel.config_source) == (1, "tuning.jsonl:1")


def test_looking_up_imports_neither_tvm_nor_the_tuner():
    script = (
        "import sys, tecore; from tecore.runtime.tune_logs import *; from tecore.targets import *\n"
        "assert lookup(Spec('rms_norm', 'bfloat16'), parse_target('avx2'))\n"
        "assert not {'tvm', 'tvm_ffi', 'tecore.tuning'} & set(sys.modules)"
    )
    environment = os.environ | {"TECORE_TUNE_LOGS": str(SAMPLE)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=60)


@pytest.mark.filterwarnings("error")
def test_version_1_stays_readable():
    matmul, norm = log.outcomes(tune_logs.read(SAMPLE))
    assert matmul.spec == Spec.of("matmul", "bfloat16", n=576, k=576)
    assert matmul.machine == ("AMD EPYC (family 25, model 1)", "avx2", 2)
    assert matmul.config["tile_columns"] == 16
    assert [result.tokens for result in norm.results] == [1, 16, 512]


def test_two_writers_after_a_torn_line_lose_nothing(tmp_path):
    path, outcome = tmp_path / "log.jsonl", log.outcomes(tune_logs.read(SAMPLE))[0]
    path.write_text(line()[:30])
    written = [replace(outcome, threads=n, trials=outcome.trials * 100) for n in range(40)]
    with ProcessPoolExecutor(2, get_context("spawn")) as writers:
        list(writers.map(log.append, [path] * len(written), written))
    with pytest.warns(UserWarning, match="line 1 of") as notices:
        read = log.outcomes(tune_logs.read(path))
    assert len(notices) == 1
    assert sorted(read, key=lambda each: each.threads) == written


def test_the_report_escapes_a_log_and_skips_damaged_measurements(tmp_path):
    first, second = map(json.loads, SAMPLE.read_text().splitlines())
    first["search"]["label"] = first["cpu"] = "<script>"
    second["search"]["results"][0]["tuned_seconds"] = 0
    (tmp_path / "log").write_text(f"{json.dumps(first)}\n{json.dumps(second)}\n{line()}")
    with pytest.warns(UserWarning, match="measurements of log:2"):
        page = report.html(log.outcomes(tune_logs.read(tmp_path / "log")))
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert page.count("<svg") == 2  # the roofline and one search


@given(seeds)
def test_fuzzed_records_are_skipped_or_can_be_looked_up_and_drawn(tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "log"
    samples = [json.loads(text) for text in SAMPLE.read_text().splitlines()]
    lines = [json.dumps(with_one_oddity(rng, rng.choice(samples))).encode() for _ in range(40)]
    lines[-1] = lines[-1][: rng.randrange(1, len(lines[-1]) - 9)] + rng.randbytes(3)
    path.write_bytes(b"\n".join([*lines, line(4).encode()]))
    with pytest.warns(UserWarning, match="tecore: skipped"):
        outcomes = log.outcomes(records := tune_logs.read(path))
    machine = "avx2", tune_logs.cpu_model(), tecore.get_num_threads()
    assert tune_logs.ranked(records[::-1], SPEC, *machine)[0].config == {"unroll": 4}
    for outcome in outcomes:
        assert "<svg" in report.html([outcome])


@pytest.mark.filterwarnings("error")
def test_every_shipped_record_is_a_measured_and_legal_gain():
    records = tune_logs.shipped_records()
    outcomes = log.outcomes(records)
    assert len(outcomes) == len(records) > 0
    for outcome in outcomes:
        kernels = (replace(outcome.spec, op=op) for op in all_ops())
        kernel = next(spec for spec in kernels if spec.tuned == outcome.spec)
        space = Moves(kernel, parse_target(outcome.target), {}, [])
        (resolved,) = space.resolve([outcome.config])
        assert resolved.items() >= outcome.config.items()  # later knobs take their defaults
        assert outcome.speedup > 1
