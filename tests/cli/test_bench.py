"""`tecore bench`, and the parts that it is made of."""

import argparse
import importlib.util
import json
import subprocess
import sys
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pytest

import tecore
from tecore import ops
from tecore.api import dispatch
from tecore.bench import calls, chart, checks, limits, report, suite
from tecore.bench.calls import Contender
from tecore.bench.peers import Peer, find_peers
from tecore.bench.runner import Measurement, Outcome, measure
from tecore.bench.timing import time_in_turn
from tecore.catalog import all_ops
from tecore.catalog.case import Case, checks_of
from tecore.catalog.spec import Spec
from tecore.cli import bench
from tecore.models import read_model
from tecore.reference import MismatchError
from tecore.targets.cpu import cpu_name, host_features

MACHINE = SimpleNamespace(ops_per_second=lambda *_: 1e11, memory_bytes_per_second=1e10)
NORM = Case.of(Spec("rms_norm", "bfloat16"), 4, hidden=64)


@pytest.fixture
def command(capfd, monkeypatch):
    monkeypatch.setattr(limits, "measure", lambda: MACHINE)

    def run(module, *arguments):
        parser = argparse.ArgumentParser()
        module.add_arguments(parser)
        return module.run(parser.parse_args(arguments)), capfd.readouterr().out

    return run


@pytest.fixture
def broken_norm(monkeypatch):
    """An RMSNorm that leaves out the variance, which loose tolerances would pass."""
    monkeypatch.setattr(ops, "rms_norm", lambda out, x, weight, _: np.multiply(x, weight, out=out))


OWN_KERNELS = [s for s in checks.every_op(["bfloat16"]) if all_ops()[s.op].backend == "te"]


@pytest.mark.parametrize("spec", OWN_KERNELS, ids=lambda spec: spec.op)
def test_samples_accept_right_results_and_no_others(spec):
    for case in checks_of(spec):
        sample, direct = case.sample(), case.sample()
        results = calls.bind(case.spec, sample, "te").results()
        sample.verify(*results)
        # As the tuner and the emulator run it: on the kernels themselves.
        calls.on_kernel(direct, dispatch.kernel(case.spec), dispatch.kernel)()
        direct.verify(*(direct.arguments[name] for name in direct.outputs))

        for index in range(len(results)):
            spoilt = [array.copy() for array in results]
            last = (-1,) * spoilt[index].ndim
            spoilt[index][last] = 60 if spoilt[index][last] < 30 else -60
            with pytest.raises(MismatchError):
                sample.verify(*spoilt)


def test_work_is_counted():
    def sample(op, dtype, tokens, **settings):
        return Case.of(Spec(op, dtype), tokens, **settings).sample()

    assert sample("fused_add_rms_norm", "float32", 3, hidden=10).nbytes == 4 * 120 + 40
    matmul = sample("quant_linear", "bfloat16", 2, n=10, k=30)
    assert (matmul.flops, matmul.nbytes, matmul.weight_bytes) == (1200, 460 + 40, 300)
    # Three queries that see 3, 4 and 5 keys, or 3, 4 and 4 through the window.
    heads = {"requests": [(3, 5)], "heads": 2, "kv_heads": 1, "head_dim": 8}
    assert sample("attention", "bfloat16", 3, **heads).flops == 12 * 2 * 8 * 4
    assert sample("attention", "bfloat16", 3, **heads, window=4).flops == 11 * 2 * 8 * 4


def test_grouped_weights_are_held_to_the_peak_of_the_vector_unit():
    machine = limits.Limits(1e10, lambda dtype, grouped: 1e9 if grouped else 4e9)
    for op, share in ("grouped_linear", 1), ("routed_grouped_linear", 1), ("quant_linear", 0.25):
        result = Measurement(Case.of(Spec(op, "float32"), 64), op, 10**9, 1, Outcome("ok", 1.0))
        assert report.record(result, machine)["share_of_limit"] == share


def test_only_decode_matmuls_are_cold(monkeypatch):
    monkeypatch.setattr(suite, "cold_bytes", lambda: 5000)
    made, linear = [], tecore.Linear
    monkeypatch.setattr(tecore, "Linear", lambda *given: made.append(1) or linear(*given))
    for tokens, name, copies in (1, "linear 1x32x16 cold", 5), (40, "linear 40x32x16", 1):
        made.clear()
        result = measure(Case.of(Spec("linear", "bfloat16"), tokens, n=16, k=32))
        assert (result.name, result.own.status, len(made)) == (name, "ok", copies)


def test_a_prefill_leaves_out_the_output_layer():
    cases = suite.of_groups(read_model("smollm2-135m"), ["matmul"], "bfloat16", [1, 512])
    assert [case.tokens for case in cases if case.label == "lm_head"] == [1, 1]
    assert sum(case.tokens == 512 for case in cases) == 8


def test_calls_are_timed_in_turn():
    order = []

    def sleeper(seconds):
        return Contender(lambda: (order.append(seconds), time.sleep(seconds)), list)

    short, long = time_in_turn([sleeper(0.001), sleeper(0.02)])
    assert 0.001 <= short < 0.02 <= long
    assert np.count_nonzero(np.diff(order)) > 6


def test_a_peer_that_fails_or_errs_is_shown_as_such():
    def right(work):
        return calls.bind(work.case.spec, work.case.sample(), "te")

    def slow(work):
        call = right(work)
        return Contender(lambda: (call.run(), time.sleep(0.02)), call.outputs)

    def wrong(work):
        return Contender(lambda: None, lambda _: [work["input"]])

    def fails(work):
        raise RuntimeError("no such kernel\nand a long trace")

    ways = {"mixed": [fails, right, slow], "slow": [slow], "wrong": [wrong], "fails": [fails]}
    peers = [Peer(name, "1", {"rms_norm": setups}) for name, setups in ways.items()]
    result = measure(NORM, [*peers, Peer("lacks", "1", {})])
    assert [o.status for o in result.peers.values()] == ["ok", "ok", "wrong", "failed", "absent"]
    assert result.peers["mixed"].seconds < 0.02
    assert result.ratio("slow") > 1
    assert result.ratio("wrong") is None
    assert result.peers["fails"].detail == "no such kernel"


@pytest.mark.slow
@pytest.mark.parametrize(("package", "ops"), [("torch", 6), ("vllm", 12), ("zentorch", 5)])
def test_peers_compute_the_same_things(package, ops):
    if package != "torch" and importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")
    # In a process of its own, so that these libraries stay out of the other tests.
    rows = bench_in_process(["--dtype", "float32", "--tokens", "40", "--json", "--peers", package])
    statuses = {(row["op"], peer["status"]) for row in rows for peer in row["peers"].values()}
    tried = {pair for pair in statuses if pair[1] != "absent"}
    assert len({op for op, _ in tried}) == ops
    # Without VNNI, vLLM's int8 sums saturate, and the other two refuse int8.
    excused = ("quant_linear", "wrong" if package == "vllm" else "failed")
    faults = {pair for pair in tried if pair[1] != "ok"}
    assert faults <= (set() if "avx512vnni" in host_features() else {excused})


def bench_in_process(arguments, prelude=""):
    script = f"""{prelude}
import argparse, sys
from tecore.bench import limits, runner
from tecore.cli import bench
limits.measure = lambda: limits.Limits(1e10, lambda *_: 1e11)
runner.time_in_turn, runner.BLAS_SPIN_SECONDS = lambda calls: [1.0] * len(calls), 0
parser = argparse.ArgumentParser()
bench.add_arguments(parser)
sys.exit(bench.run(parser.parse_args()))
"""
    command = [sys.executable, "-c", script, *arguments]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["results"]


@pytest.mark.slow
def test_bench_needs_no_torch():
    hide = "import sys; sys.modules.update(torch=None, vllm=None, zentorch=None)"
    rows = bench_in_process(["norm", "--tokens", "2", "--json"], hide)
    assert [(row["status"], row["peers"]) for row in rows] == [("ok", {})] * 2


def test_a_peer_that_does_not_load_is_reported(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise OSError('libnuma.so.1 is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert find_peers(["torch"], 1) == ([], {"torch": "libnuma.so.1 is missing"})


def test_bench_table_and_chart(command, tmp_path):
    path = tmp_path / "ratios.svg"
    status, out = command(
        bench, "norm", "attention", "--tokens", "3", "--chart", str(path), "--peers"
    )
    assert status == 0
    for part in cpu_name(), "fused_add_rms_norm 3x576", "attention decode 3x1024", "GB/s":
        assert part in out
    assert "linear" not in out
    assert "rms_norm 3x576" in "".join(ElementTree.parse(path).getroot().itertext())


@pytest.mark.usefixtures("broken_norm")
def test_bench_does_not_time_a_wrong_answer(command):
    status, out = command(bench, "norm", "--tokens", "2", "--json", "--peers")
    plain, fused = json.loads(out)["results"]
    assert (status, plain["status"], plain["seconds"]) == (1, "wrong", None)
    assert fused["share_of_limit"] == pytest.approx(fused["bytes"] / fused["seconds"] / 1e10)


@pytest.mark.parametrize("arguments", [["norms"], ["--tokens", "0"], ["--chart", "."]])
def test_bench_refuses_bad_arguments(command, arguments):
    with pytest.raises(SystemExit):
        command(bench, *arguments)


def test_the_chart_shows_losses_to_the_left():
    peers = {"quick": Outcome("ok", 0.25), "slow": Outcome("ok", 4.0), "odd": Outcome("wrong")}
    row = report.record(Measurement(NORM, "norm", 0, 1, Outcome("ok", 1.0), peers=peers), MACHINE)
    run = {"model": "<a & b>", "dtype": "", "cpu": "", "threads": 1, "peers": peers}
    root = ElementTree.fromstring(chart.svg({**run, "results": [row]}))
    loss, gain = (
        [float(point.split(",")[0]) for point in bar.get("points").split()]
        for bar in root.findall(f"*[@stroke-width='{chart.BAR - 1}']")
    )
    assert loss[1] < loss[0] == gain[0]
    assert loss[0] - loss[1] == pytest.approx(gain[1] - gain[0], abs=0.2)
    assert {"0.25x", "4.00x"} <= set(root.itertext())
