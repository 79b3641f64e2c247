"""The commands info, build, inspect, cache and check."""

import json
import re

import numpy as np
import pytest
from processes import REPOSITORY, tecore_command

import tecore
from tecore.cli import main
from tecore.compiler import pool
from tecore.runtime import cache
from tecore.targets import host_target, parse_target


@pytest.fixture
def tecore_says(capsys):
    """Runs a command in this process, and returns its output, or its errors if it should fail."""

    def say(*arguments, status=0):
        assert main([str(each) for each in arguments]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return say


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("cli") / "kernels.so"
    options = "--op rms_norm linear --op attention --head-dim 32 --block-size 48 --dtype float32"
    done = tecore_command("build", *options.split(), "--target", "generic", "-o", path)
    count = len(json.loads(tecore_command("inspect", path, "--json").stdout)["kernels"])
    assert done.stdout.startswith(f"Wrote {path}: {count} kernels for ")
    assert f"{count}/{count}" in done.stderr
    return path


def test_info_names_the_micro_kernels_that_run(tecore_says):
    facts = json.loads(tecore_says("info", "--json"))
    layer = tecore.Linear(np.ones((8, 8), np.float32), backend="te")
    assert facts["micro_kernels"]["matmul float32"] == layer.info.micro_kernel
    assert (facts["target"], facts["threads"]) == (layer.info.target, tecore.get_num_threads())
    assert facts["versions"]["tecore"] == tecore.__version__
    assert facts["cache"]["folder"] == str(cache.root())
    table = tecore_says("info")
    assert all(each in table for each in (facts["cpu"], layer.info.micro_kernel, "apache-tvm"))


def test_info_asks_the_compiler_once_even_for_another_cpu(tecore_says, monkeypatch, tmp_path):
    other = "neon-bf16" if host_target().arch == "x86_64" else "avx512-bf16"
    settings = {"TARGET": other, "DISABLE_JIT": "1", "CACHE_DIR": str(tmp_path)}
    for name, value in settings.items():
        monkeypatch.setenv(f"TECORE_{name}", value)
    first = tecore_says("info")
    assert re.search("bfmmla|vdpbf16ps", first)
    assert re.search("cannot run here.*JIT +off", first, re.DOTALL)
    monkeypatch.delattr(pool, "run")
    assert tecore_says("info") == first


def test_info_reports_what_is_broken(tecore_says, monkeypatch, tmp_path):
    def broken(*_):
        raise tecore.CompileError("Traceback:\nImportError: no TVM")

    monkeypatch.setattr(pool, "run", broken)
    monkeypatch.delenv("CC", raising=False)
    for name in "PATH", "TECORE_CACHE_DIR", "TECORE_DNNL_LIBRARY":
        monkeypatch.setenv(name, str(tmp_path))
    table = tecore_says("info")
    assert re.search("no TVM.*TECORE_DNNL_LIBRARY cannot.*linker +none", table, re.DOTALL)


@pytest.mark.parametrize(("name", "hides"), [("pytest.so", True), ("tecore_own.so", False)])
def test_build_warns_if_its_output_hides_a_module(name, hides, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["build", "--op", "rms_norm", "--dtype", "float32", "-o", name]) == 0
    assert ("instead of the installed module" in capsys.readouterr().err) == hides


def test_inspect(tecore_says, library):
    stored = json.loads(tecore_says("inspect", library, "--json"))
    assert (stored["format_version"], stored["target"]) == (1, parse_target("generic").name)
    table = tecore_says("inspect", library)
    assert all(f"\n{kernel['symbol']}(" in table for kernel in stored["kernels"])
    assert "rms_norm_float32(out, input, weight?, epsilon, threads)" in table
    assert re.search("runs here +yes.*panel_columns=.*head_dim=32", table, re.DOTALL)


def test_check_runs_a_library_without_a_compiler(library, tmp_path):
    done = tecore_command("check", library, TECORE_DISABLE_JIT=1, TECORE_CACHE_DIR=tmp_path)
    for op in "rms_norm", "linear", "attention", "cache_write":
        assert re.search(f"^ok +{op} float32", done.stdout, re.MULTILINE)
    assert re.search("^(ok|NOT CHECKED) +onednn_linear", done.stdout, re.MULTILINE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build", "give a model, or ops"),
        ("build --op softmax", "no op called 'softmax'"),
        ("build --op attention --head-dim 0", "head_dim"),
        ("build --op rms_norm --dtype float64", "float64"),
        ("build --op rms_norm -o .", "is a folder"),
        ("build --op rms_norm -o notes.txt/kernels.so", "notes.txt"),
        ("build --op rms_norm -o notes.txt", "exists and is not a library"),
        ("build --op rms_norm/int8", "has no variant 'int8'"),
        ("show --op absent_module:op", "No module named 'absent_module'"),
        ("check --op json:loads", "is not an op"),
        ("tune --op rms_norm --log notes.txt", "is not a tuning log"),
        ("tune --op linear --n 4000000 --k 4000000", "the limit is 4294967296"),
        ("tune --op rms_norm --hidden 4000000 --tokens 16000", "the limit is 1073741824"),
        ("build --model ./absent/config.json", "absent"),
        ("inspect absent.so", "absent.so"),
        ("inspect notes.txt", "not a shared library"),
        ("check notes.txt", "not a shared library"),
    ],
)
def test_a_mistake_gets_one_line(tecore_says, arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a library")
    (line,) = tecore_says(*arguments.split(), status=1).splitlines()
    assert line.startswith("tecore: error: ")
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    assert (tmp_path / "notes.txt").read_text() == "not a library"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("tune --op rms_norm --hidden 99999999999", "up to 4194304"),
        ("tune --op attention --heads 99999999999", "up to 1024"),
        ("tune --op rms_norm --budget 1e300", "up to 10000000"),
        (f"bench --tokens {'9' * 5000}", "up to 16384"),
        ("show linear --n -1 --k 8", "up to 4194304"),
        ("bench --chart notes.txt", "is not a chart"),
        ("tune --report notes.txt", "is not a report"),
    ],
    ids=lambda text: text[:40],
)
def test_an_option_past_its_limit_is_refused(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("about tecore")
    with pytest.raises(SystemExit):
        main(arguments.split())
    assert message in capsys.readouterr().err


def test_a_tilde_is_the_home_folder(tecore_says, tmp_path, monkeypatch):
    monkeypatch.setenv("TECORE_CACHE_DIR", str(cache.root()))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    tecore_says("build", "--op", "rms_norm", "--dtype", "float32", "--output=~/k.so")
    assert [path.name for path in tmp_path.iterdir()] == ["k.so"]
    assert "1 of 1 are right" in tecore_command("check", "~/k.so").stdout


def test_cache_clear_removes_only_its_own_files(tecore_says, tmp_path, monkeypatch):
    root, name = tmp_path / "cache", f"entry-{'0' * 24}.so"
    monkeypatch.setenv("TECORE_CACHE_DIR", str(root))
    assert "0 files" in tecore_says("cache", "list")
    assert "0 files" in tecore_says("cache", "clear")
    assert not root.exists()

    for target in "avx2", "neon":
        cache.fetch(parse_target(target), name, lambda: b"content")
    (root / "avx2" / f"{name}.1f.part").touch()
    (root / "mine").mkdir()
    foreign = [root / "notes.txt", root / "avx2" / "kernels.so", root / "mine" / name]
    for path in foreign:
        path.touch()
    assert re.search(
        f"avx2 +{name}.*neon +{name}.*2 files", tecore_says("cache", "list"), re.DOTALL
    )
    assert "Removed 2 files" in tecore_says("cache", "clear")
    assert set(root.rglob("*")) == {*foreign, root / "avx2", root / "mine"}


def test_a_gguf_file_that_cannot_run_builds_nothing(tecore_says, tmp_path):
    model = (REPOSITORY / "tests/models/data/llama.gguf").read_bytes()
    (tmp_path / "m.gguf").write_bytes(model.replace(b"blk.1.attn_q.weight", b"blk.1.attn_x.weight"))
    arguments = "build", "--model", str(tmp_path / "m.gguf"), "-o", str(tmp_path / "k.so")
    assert "blk.1.attn_q.weight" in tecore_says(*arguments, status=1)
    assert not (tmp_path / "k.so").exists()
