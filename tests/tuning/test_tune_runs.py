"""Whole runs of `tecore tune`. Candidates are really compiled, checked and timed; where a test
needs a certain winner, it then replaces the times."""

import contextlib
import os
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from tecore.api import dispatch
from tecore.bench import suite
from tecore.catalog import all_ops
from tecore.catalog.op import Use
from tecore.cli import main
from tecore.cli import tune as tune_command
from tecore.runtime import cache, tune_logs
from tecore.targets import ALL_TARGETS, host_target, parse_target
from tecore.tuning import log, machine, run, tasks
from tecore.tuning.candidates import Compiler
from tecore.tuning.device import LocalDevice
from tecore.tuning.machine import Machine
from tecore.tuning.moves import Moves
from tecore.tuning.rig import Rig
from tecore.tuning.tuner import Tuner

pytestmark = pytest.mark.slow

NORM = "--op rms_norm --dtype float32 --hidden 64 --tokens 1 40 --threads 1"
LINEAR = "--op linear --dtype float16 --n 500 --k 1000 --tokens 1 40 --threads 1"


@pytest.fixture(autouse=True)
def own_log(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.delenv("TECORE_TUNE_LOGS", raising=False)
    monkeypatch.setattr(suite, "cold_bytes", lambda: 4 << 20)
    monkeypatch.setattr(tune_command, "_busy", lambda *_: False)


@pytest.fixture(autouse=True, scope="module")
def compiled_once():
    """Each run would compile the same few candidates again."""
    build, built = Compiler.build, {}

    def shared(self, *arguments):
        self._built = built
        return build(self, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Compiler, "build", shared)
        yield


def tune(options):
    return main(["tune", *options.split()])


def logged():
    return log.outcomes(tune_logs.read(tune_logs.user_log()))


def pretend(monkeypatch, seconds):
    """Make each config take `seconds(config)`."""
    time = Machine.time

    def pretended(self, candidates, rounds):
        taken = time(self, candidates, machine.Rounds(1, 1, 0))
        return [[[seconds(each.config)] * 5 for _ in taken[0]] for each in candidates]

    monkeypatch.setattr(Machine, "time", pretended)
    monkeypatch.setattr(Tuner, "limit", lambda *_: 1e10)


def before_trials(monkeypatch, *actions):
    """Call each action, with the machine and the candidate, as the next new config is checked."""
    check, seen, waiting = Machine.check, [], list(actions)

    def checked(self, candidate):
        if candidate.config not in seen:
            seen.append(candidate.config)
            if len(seen) > 1 and waiting:
                self._revive()
                candidate = waiting.pop(0)(self, candidate) or candidate
        check(self, candidate)

    monkeypatch.setattr(Machine, "check", checked)


def test_a_winner_is_logged_drawn_and_used_by_a_new_process(monkeypatch, capsys, tmp_path):
    pretend(monkeypatch, lambda config: 1e-3 if config["unroll"] == 1 else 2e-3)
    cached = set(cache.root().rglob("linear_float16*"))
    # These two are timed on the same 384 columns, so one search serves both.
    spec, sizes = all_ops()["linear"].spec("float16"), ({"n": n, "k": 8192} for n in (768, 1536))
    workloads = [tasks.of_use(spec, Use(each), [1, 33]) for each in sizes]
    monkeypatch.setattr(tune_command, "_workloads", lambda _: workloads)
    assert tune(f"{LINEAR} --trials 1 --start unroll=1 --report {tmp_path}/r.html") == 0
    assert capsys.readouterr().out.count("+100.0% with unroll=1") == 2
    assert [each.results[0].tuned_seconds for each in logged()] == [2e-3, 4e-3]
    assert set(cache.root().rglob("linear_float16*")) == cached
    assert (tmp_path / "r.html").read_text().count("<svg") == 3
    script = (
        "import numpy as np, tecore\n"
        "layer = tecore.Linear(np.ones((1536, 8192), np.float16))\n"
        "assert (layer(np.ones((3, 8192), np.float16)) == 8192).all()\n"
        "print(layer.info.config_source)\n"
        "from tecore.cli import main\n"
        "main('show linear --dtype float16 --n 768 --k 8192 --stage te'.split())"
    )
    used = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert used.startswith("tuning.jsonl:2\n")
    assert "config from tuning.jsonl:1" in used


def test_onednn_is_chosen_where_it_is_faster(monkeypatch):
    if not LocalDevice(None, None).has_onednn("float32"):
        pytest.skip("oneDNN is not installed")
    pretend(monkeypatch, lambda config: 1e-3 if config["backend"] == "onednn" else 2e-3)
    assert tune(f"{LINEAR} --dtype float32 --trials 1") == 0
    assert logged()[0].config["backend"] == "onednn"
    assert logged()[0].gain == pytest.approx(2)


def test_a_wrong_a_crashing_and_a_hanging_candidate_cost_a_trial_each(monkeypatch):
    def wrong(_, candidate):
        record = candidate.kernel.record
        renamed = [p | {"name": "none"} if p["name"] == "weight" else p for p in record.parameters]
        kernel = replace(candidate.kernel, record=replace(record, parameters=renamed))
        return replace(candidate, kernel=kernel)

    def hang(host, _):
        host._process.send_signal(signal.SIGSTOP)
        host._patience = lambda calls: vars(host).pop("_patience") and 0.2

    before_trials(monkeypatch, wrong, lambda host, _: host._process.kill(), hang)
    pretend(monkeypatch, lambda config: 1e-3)
    assert tune(f"{NORM} --trials 4") == 0
    (outcome,) = logged()
    causes = [" ".join(trial.error.split()[:2]) for trial in outcome.trials]
    assert causes == ["wrong result:", "the worker", "no answer", ""]
    assert outcome.config == outcome.default


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_keeps_what_was_found_and_the_next_run_resumes(monkeypatch, capsys, presses):
    def press(*_):
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)

    pretend(monkeypatch, lambda config: 1e-3 if config["unroll"] == 1 else 2e-3)
    before_trials(monkeypatch, lambda *_: None, press)
    assert tune(f"{NORM} --trials 50 --start unroll=1") == 130
    capsys.readouterr()
    assert tune(f"{NORM} --trials 2") == 0
    # A gain that the user has already is not reported again.
    assert ("kept the config in use" in capsys.readouterr().out) == (presses == 1)
    stopped, resumed = logged()
    assert len(stopped.trials) < 10
    assert stopped.config == (stopped.best if presses == 1 else None)
    assert resumed.config["unroll"] == 1
    earlier = [trial.changes for trial in stopped.trials]
    assert [trial.changes in earlier for trial in resumed.trials] == [True, False, False]


@pytest.mark.parametrize(
    ("op", "sizes"),
    [
        ("fused_add_rms_norm", {"hidden": 48}),
        ("attention", {"heads": 4, "kv_heads": 2, "head_dim": 16}),
        ("quant_linear", {"n": 70, "k": 100}),
    ],
)
def test_a_rig_checks_and_times_each_kind_of_op(op, sizes):
    target = dispatch.default_target()
    device = LocalDevice(target, None, cold_bytes=3 << 20)
    task = tasks.of_use(all_ops()[op].spec("bfloat16"), Use(sizes), [2, 40]).task(1)
    moves = Moves.of(task.kernels[0], target)
    least = {name: moves.knobs[name].choices[0] for name in moves.live}
    configs = [moves.default, {**moves.default, **least}]
    first, second = Compiler(target).candidates(task.kernels, configs, moves.live)
    assert first.kernel is second.kernel  # live knobs need no compiling
    rig = Rig(device, task.cases)
    ready = [*rig.checked(first), *rig.checked(second)]
    assert all(each.timer(2) > 0 for each in ready)
    assert [bool(each) for each in rig.checked(replace(second, only="decode"))] == [True, False]
    for filled in ready[0].keep_alive[:1]:  # the weights, or a decode's cache
        arrays = [array for copy in filled.copies for array in copy.values()]
        assert sum(array.nbytes for array in arrays) >= device.identity.cold_bytes
        assert len({array.ctypes.data for array in arrays}) == len(arrays)
        assert filled is ready[2].keep_alive[0]


@pytest.mark.parametrize(
    ("cpu", "lacks"), [("sapphirerapids", []), ("znver5", []), ("znver4", ["avxvnni"])]
)
def test_a_server_may_have_more_than_its_best_target_uses(cpu, lacks):
    from tecore.tuning.remote import lacking_on

    best = parse_target({"mtriple": "x86_64", "mcpu": cpu})
    assert lacking_on(cpu, best, parse_target("avx2-vnni")) == lacks


FOREIGN = next(target for target in ALL_TARGETS if target.arch != host_target().arch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "nothing to tune"),
        ("--op softmax", "no op called 'softmax'"),
        ("--op pack_weights", "no op to tune called 'pack_weights'"),
        ("--op linear --n 8", "give --k (a matmul's inputs)"),
        ("--op rms_norm --n 8", "--n does not apply to rms_norm"),
        ("--op attention --heads 6 --kv-heads 4", "multiple of the 4 KV heads"),
        ("--op attention --head-dim 12", "multiple of 8"),
        (f"{NORM} --tracker 127.0.0.1:1", "needs the --key"),
        (f"{NORM} --target {FOREIGN}", "cannot be timed here"),
        (f"{NORM} --log {{}}", "not a regular file"),
        (f"{NORM} --start unroll=3", "unroll is 3"),
        ("--report {}/r.html", "no search to draw"),
        ("--report {0}/a --log {0}/a", "overwrite the log"),
    ],
)
def test_bad_options_are_explained(options, message, capsys, tmp_path):
    assert tune(options.format(tmp_path)) == 1
    assert message in capsys.readouterr().err


_SERVE = """
import sys, threading
sys.modules["torch"] = None
from tvm.rpc import server, tracker
place = dict(host="127.0.0.1", port=29100, port_end=29900, silent=True)
if sys.argv[1] == "tracker":
    state = tracker.PopenTrackerServerState(**place)
else:
    joined = [("127.0.0.1", int(port)) for port in sys.argv[2:]]
    state = server.PopenRPCServerState(**place, key="pool", tracker_addr=(joined or [None])[0])
print(state.port, flush=True)
state.thread.join()
"""


@pytest.fixture
def serve():
    """Starts a server or a tracker on loopback, and returns its port and a way to kill it."""
    for module in "cloudpickle", "psutil", "tornado":
        pytest.importorskip(module)
    started = []

    def kill(process):
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    def start(*arguments):
        command = [sys.executable, "-c", _SERVE, *map(str, arguments)]
        environment = os.environ | {"TVM_NUM_THREADS": "1", "TVM_BIND_THREADS": "0"}
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, env=environment, start_new_session=True
        )
        started.append(process)
        return int(process.stdout.readline()), lambda *_: kill(process)

    yield start
    for process in started:
        kill(process)


def test_a_server_that_dies_midway_leaves_a_search_to_resume(serve, monkeypatch, capsys):
    port, kill = serve("server")
    pretend(monkeypatch, lambda config: 1e-3)
    before_trials(monkeypatch, lambda *_: None, lambda *_: None, kill)
    target = dispatch.default_target().name
    assert tune(f"{NORM} --trials 6 --rpc 127.0.0.1:{port} --key pool --target {target}") == 1
    assert f"cannot get a session from 127.0.0.1:{port}" in capsys.readouterr().err
    (outcome,) = logged()
    assert outcome.config is None
    assert outcome.cpu.endswith("over RPC")


def test_a_pool_goes_on_when_one_of_its_servers_dies(serve, monkeypatch):
    tracker, _ = serve("tracker")
    _, kill = serve("server", tracker)

    def replace_the_server(*_):
        serve("server", tracker)
        kill()

    before_trials(monkeypatch, replace_the_server)
    monkeypatch.setattr(run, "_FINAL", run._BASELINE)
    pool = f"--tracker 127.0.0.1:{tracker} --key pool --target {dispatch.default_target()}"
    assert tune(f"{LINEAR} --trials 2 {pool}") == 0
    (outcome,) = logged()
    assert [bool(trial.error) for trial in outcome.trials] == [True, False]
    assert outcome.config is not None
    assert all(result.tuned_seconds > 0 for result in outcome.results)
