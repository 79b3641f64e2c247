"""The cache of compiled kernels: races, crashes, damage, keys, and disks that cannot be used."""

import ast
import os
import shutil
import signal
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from processes import NORM, TIMEOUT, command, environment, python, warm_norm

import tecore
from tecore.catalog.spec import Spec
from tecore.compiler import request as requests
from tecore.compiler.request import Choice, Request
from tecore.runtime import cache
from tecore.targets import host_target, parse_target

TARGET = host_target()
NAME = f"entry-{'0' * 24}.obj"

# Prints each warning that running two kernels gives.
COUNT_WARNINGS = """
import warnings
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    check_norm()
    halves = np.ones((512, 2048), np.float32)
    np.testing.assert_allclose(tecore.silu_and_mul(halves), 0.7310586, rtol=1e-5)
    try:
        tecore.rms_norm(halves, halves[0, :5])
    except ValueError as error:
        assert "weight" in str(error)
    else:
        raise SystemExit("a weight of the wrong length was accepted")
for each in caught:
    print(each.message)
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TECORE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_problems", {})
    return tmp_path / "cache"


def names(root):
    return sorted(path.name for path in root.glob("*/*"))


def test_eight_processes_on_a_cold_cache_compile_once(root):
    script = """
        from tecore.compiler import pool
        run = pool.run
        pool.run = lambda *call: print(call[1]) or run(*call)
        print("ready", flush=True)
        sys.stdin.read()
        check_norm()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    racers = [subprocess.Popen(command(script), env=environment(), **pipes) for _ in range(8)]
    for racer in racers:
        assert racer.stdout.readline() == b"ready\n"
    for racer in racers:
        racer.stdin.close()
    printed = b""
    for racer in racers:
        with racer:
            assert racer.wait(TIMEOUT) == 0, racer.stdout.read()
            printed += racer.stdout.read()
    assert printed.split() == [b"compile_kernel", b"compile_support"]
    assert sorted(Path(name).suffix for name in names(root)) == [".obj", ".obj", ".so"]


@pytest.mark.filterwarnings("error")
def test_threads_make_an_entry_once(root):
    start, made = threading.Barrier(8), []

    def make():
        made.append(None)
        time.sleep(0.05)  # let the others arrive
        return b"content"

    def fetch(_):
        start.wait()
        return cache.fetch(TARGET, NAME, make)

    with ThreadPoolExecutor(8) as threads:
        assert set(threads.map(fetch, range(8))) == {b"content"}
    assert len(made) == 1
    assert names(root) == [NAME]


def test_a_writer_killed_midway_blocks_nobody(root):
    """Not even when a child that it forked meanwhile lives on."""
    script = """
        import signal
        from tecore.runtime import cache
        from tecore.targets import host_target

        def fork_and_die(_):
            if os.fork():
                os.kill(os.getpid(), signal.SIGKILL)
            sys.stdin.read()
            os._exit(0)

        os.fsync = fork_and_die
        cache.fetch(host_target(), sys.argv[1], lambda: b"first")
    """
    with ThreadPoolExecutor(1) as thread:
        options = {"env": environment(), "stdin": subprocess.PIPE}
        with subprocess.Popen(command(script, NAME), **options) as writer:
            assert writer.wait(TIMEOUT) == -signal.SIGKILL
            assert sorted(Path(name).suffix for name in names(root)) == [".lock", ".part"]
            assert cache.read(TARGET, NAME) is None
            second = thread.submit(cache.fetch, TARGET, NAME, lambda: b"second")
            assert second.result(TIMEOUT) == b"second"
    assert names(root) == [NAME]


def test_a_damaged_entry_counts_as_missing(root):
    other = NAME.replace("entry", "other")
    for name in NAME, other:
        cache.fetch(TARGET, name, (name.encode() * 9).strip)
    path = cache.path_of(TARGET, NAME)
    whole = path.read_bytes()
    swapped = cache.path_of(TARGET, other).read_bytes()
    for damaged in b"", whole[:20], whole[:-1], b"X" + whole[1:], whole + b"\0", swapped:
        path.write_bytes(damaged)
        assert cache.fetch(TARGET, NAME, lambda: b"again") == b"again"
        assert cache.read(TARGET, NAME) == b"again"


def test_cut_off_kernels_are_rebuilt(tmp_path):
    request = warm_norm()
    folder = tmp_path / request.target.name
    folder.mkdir(0o700)
    for suffix in "so", "obj":
        whole = cache.path_of(request.target, f"{request.file_stem}.{suffix}")
        (folder / whole.name).write_bytes(whole.read_bytes()[:9000])
    done = [python("print(check_norm())", TECORE_CACHE_DIR=tmp_path) for _ in range(2)]
    assert [each.stdout + each.stderr for each in done] == ["compiled\n", "cache\n"]


def test_the_key_covers_the_spec_the_target_and_the_config():
    usual = Request(NORM, parse_target("avx2"))
    others = [
        replace(usual, spec=Spec("rms_norm", "float16")),
        replace(usual, target=parse_target("avx512")),
        replace(usual, choices=(Choice({"unroll": 1}, "a log"),)),
        replace(usual, choices=(Choice({"unroll": 4}, "a log"),)),
    ]
    assert len({each.key for each in [usual, *others]}) == 5


def test_the_key_covers_all_that_the_schedules_import():
    covered = {path.resolve() for path in requests.source_files()}
    package = Path(tecore.__file__).parent
    for path in requests.source_files():
        if path.suffix == ".py" and path.relative_to(package).parts[0] not in (
            "compiler",
            "runtime",
            "targets",
        ):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("tecore"):
                    if node.module.startswith("tecore.reference"):  # it only judges results
                        continue
                    module = package.joinpath(*node.module.split(".")[1:])
                    for source in module, *(module / each.name for each in node.names):
                        if (file := source.with_suffix(".py")).exists():
                            assert file.resolve() in covered, f"{path} imports {file}"


def test_an_edited_schedule_changes_the_key_and_is_not_cached_under_the_old_one(tmp_path):
    copy = shutil.copytree(Path(tecore.__file__).parent, tmp_path / "tecore")
    script = """
        from tecore.api import dispatch
        from tecore.compiler import request
        from tecore.catalog.spec import Spec

        def key():
            return dispatch.request_for(Spec("rms_norm", "float32"), dispatch.default_target()).key

        print(key())
        with open(sys.argv[1], "a") as schedule:
            schedule.write("# edited")
        try:
            check_norm()
        except tecore.CompileError as error:
            assert "restart" in str(error)
            request.compiler_digest.cache_clear()
            print(key())
    """
    places = {"cwd": tmp_path, "PYTHONPATH": tmp_path, "TECORE_CACHE_DIR": tmp_path / "cache"}
    before, after = python(script, copy / "schedules" / "row_ops.py", **places).stdout.split()
    assert before == warm_norm().key != after


def test_folders_and_entries_are_private_whatever_the_umask(root):
    umask = os.umask(0)
    try:
        cache.fetch(TARGET, NAME, lambda: b"content")
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (root, *root.rglob("*"))]
    assert modes == [0o700, 0o700, 0o600]


def test_a_folder_that_others_can_write_is_not_trusted(root):
    cache.fetch(TARGET, NAME, lambda: b"planted")
    (root / TARGET.name).chmod(0o777)
    with pytest.warns(RuntimeWarning, match="other users can write"):
        assert cache.fetch(TARGET, NAME, lambda: b"our own") == b"our own"


def test_the_default_folder(monkeypatch):
    monkeypatch.delenv("TECORE_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", "/home/ada")
    for base, expected in ("/var/xdg", "/var/xdg"), ("relative", "/home/ada/.cache"):
        monkeypatch.setenv("XDG_CACHE_HOME", base)
        assert cache.root() == Path(expected, "tecore")


@pytest.mark.parametrize(
    ("setup", "variables", "problem"),
    [
        # Permission bits do not stop root, but nobody can make a folder below a device.
        ("", {"TECORE_CACHE_DIR": "/dev/null/cache"}, "cannot be used"),
        ("", {"PATH": "", "CC": None}, "no C compiler"),
        (
            "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))",
            {},
            "temporary files cannot be written",
        ),
    ],
    ids=["unusable folder", "no compiler", "every disk full"],
)
def test_kernels_still_run_with_one_warning(root, setup, variables, problem):
    # Whether torch is installed makes no difference here, except of seconds.
    done = python(f"sys.modules['torch'] = None\n{setup}{COUNT_WARNINGS}", **variables)
    (warning,) = done.stdout.splitlines()
    assert problem in warning
    assert not done.stderr


def test_a_full_cache_disk_warns_once_and_keeps_no_partial_file(root, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="No space left") as caught:
        assert [cache.fetch(TARGET, NAME, lambda: b"made") for _ in range(2)] == [b"made"] * 2
    assert len(caught) == 1
    assert not names(root)


@pytest.mark.filterwarnings("error")
def test_clearing_during_a_build_is_harmless(root):
    assert cache.fetch(TARGET, NAME, lambda: cache.clear() or b"made") == b"made"


def test_the_least_recently_used_entries_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("TECORE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TECORE_CACHE_MB", "1")
    target, names = tecore.targets.host_target(), [f"k{n}-{n:024x}.obj" for n in range(5)]

    def store(name, size):
        cache.fetch(target, name, lambda: bytes(size))
        return {path.name for path in cache.entries()}

    for age, name in enumerate(names[:3]):
        store(name, 300_000)
        os.utime(cache.path_of(target, name), (age, age))
    (notes := cache.path_of(target, "notes.txt")).write_bytes(bytes(2_000_000))
    os.utime(notes, (0, 0))
    assert cache.read(target, names[0])
    assert store(names[3], 300_000) == {names[0], names[2], names[3]}
    assert store(names[4], 1_500_000) == {names[4]}
    assert notes.exists()
    monkeypatch.setenv("TECORE_CACHE_MB", "1G")
    with pytest.raises(ValueError, match="TECORE_CACHE_MB is '1G'"):
        store(names[0], 1)
