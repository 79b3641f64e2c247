"""The recurrent ops on other targets. The delta rule has every part, so it stands for the rest."""

import os
import re
import subprocess
import sys
from pathlib import Path

import assembly
import pytest
from emulators import require

import tecore
from tecore.cli import main
from tecore.targets import parse_target

EVERYTHING = bool(os.environ.get("TECORE_TEST_ALL"))
OPS = ["gated_delta_rule", *["mamba2_scan", "causal_conv", "causal_conv/gated"] * EVERYTHING]
TESTS = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.mark.emulated
def test_on_arm(tmp_path, capsys):
    require("aarch64-linux-gnu-gcc"), require("qemu-aarch64")
    path = tecore.build(tmp_path / "k.so", ops=OPS, target="neon", dtype="float32")
    assert main(["check", str(path)]) == 0
    assert "neon-fma" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "kernel"), [("avx512", "avx512"), ("generic-x86", "sse2")][: 1 + EVERYTHING]
)
def test_on_x86(target, kernel, tmp_path):
    paths = os.pathsep.join(map(str, [TESTS.parent, TESTS]))
    environment = {**os.environ, "TECORE_TARGET": target, "PYTHONPATH": paths}
    script = f"from tecore.cli import main; exit(main({['check', '--op', *OPS]}))"
    if parse_target(target).missing_on_host():
        environment["TECORE_CACHE_DIR"] = str(tmp_path / "emulated")
        script = f"import emulate_x86; {script}"
    command = sys.executable, "-c", script
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{kernel}-fma" in done.stdout


@pytest.mark.skipif(not EVERYTHING, reason="each target is another compilation")
@pytest.mark.parametrize(
    ("target", "instruction"),
    [("avx512", "vfmadd"), ("avx2", "vfmadd"), ("neon", "fmla")],
)
def test_the_tiles_multiply_without_spilling(target, instruction):
    lines = assembly.of("gated_delta_rule", "float32", target)
    names = [line[:-1] for line in lines if re.fullmatch(r"(read_\d+x\d+|fold):", line)]
    assert "fold" in names
    for name in names:
        loops = list(assembly.inner_loops(assembly.function(lines, name)))
        assert max(assembly.count(loop, instruction) for loop in loops) >= 24, name
        assert [line for loop in loops for line in assembly.vector_spills(loop)] == [], name
