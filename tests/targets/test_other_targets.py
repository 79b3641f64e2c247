"""Executes the targets that are not this CPU's own: directly, under qemu, or with modelled AVX-512.

Each repeats the op tests for one dtype. With TECORE_TEST_ALL=1 (`make test-targets`), for all.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from emulators import require

import tecore
from tecore.catalog.spec import FLOAT_DTYPES
from tecore.cli import main
from tecore.formats.gguf_types import GGUF_TYPES
from tecore.targets import ALL_TARGETS, host_target, parse_target
from tecore.targets.amx import amx_usable

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        platform.machine() != "x86_64", reason="the emulators are set up for x86-64"
    ),
]

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
OP_TESTS = [
    *(f"rowwise/test_{name}.py" for name in ("norms", "quant", "small_ops")),
    "gemm/test_matmul.py",
    "attention/test_attention.py",
    "api/test_bfmmla.py",
]
OP_NAMES = (
    "rms_norm fused_add_rms_norm rms_norm_quant fused_add_rms_norm_quant static_quant "
    "dynamic_quant silu_and_mul rotary_embedding linear quant_linear attention gemm_rowpairs_x8"
).split()
# Between them, these give every instruction each kind of code that it treats in its own way.
GROUPED = {
    "generic-x86": ["IQ2_XS"],
    "avx2": ["Q4_0", "Q5_1", "Q6_K", "Q8_0", "MXFP4"],
    "avx2-vnni": ["Q3_K"],
    "avx512": ["Q4_K"],
    "avx512-vnni": [],
    "avx512-bf16": ["Q2_K", "IQ3_S"],
    "neon": ["Q5_1"],
    "neon-dot": ["Q2_K", "NVFP4"],
    "neon-bf16-i8mm": ["Q4_K", "IQ2_XS", "Q8_0"],
}
EVERYTHING = bool(os.environ.get("TECORE_TEST_ALL"))
OTHER_X86 = [each.name for each in ALL_TARGETS if each.arch == "x86_64" and each != host_target()]
ARM = [each.name for each in ALL_TARGETS if each.arch == "aarch64"]
PYTEST = "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", "-m", "not large"
KINDS = [each.name for each in GGUF_TYPES]
HEAD_DIMS = {"bfloat16": 40, "float16": 72, "float32": 80}


def run(*command, cwd=TESTS, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    command = list(map(str, command))
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


def op_tests(python, dtype, *options, tests=OP_TESTS, **environment):
    report = run(python, *PYTEST, *options, *tests, TECORE_TEST_DTYPE=dtype, **environment)
    assert " passed" in report


def on_x86(target, folder):
    """pytest's options and environment for a target, with models of what this CPU lacks."""
    if not parse_target(target).missing_on_host():
        return [], {"TECORE_TARGET": target}
    cache = str(folder / "emulated")
    return ["-p", "emulate_x86"], {"TECORE_TARGET": target, "TECORE_CACHE_DIR": cache}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    def build(target, dtype, ops=OP_NAMES):
        if parse_target(target).arch == "aarch64":
            require("aarch64-linux-gnu-gcc")
        path = tmp_path_factory.mktemp("library") / "kernels.so"
        return tecore.build(path, ops=ops, target=target, dtype=dtype, head_dim=HEAD_DIMS[dtype])

    return build


def test_each_avx512_instruction_has_a_model():
    """On a CPU that runs every target, nothing else would miss one."""
    declared = re.findall(
        r"declare .*@llvm.x86.avx512(\S+)\(", (ROOT / "intrinsics/x86.ll").read_text()
    )
    modelled = re.findall(r"define .*@model(\S+)\(", (TESTS / "x86_models.ll").read_text())
    assert declared
    assert set(declared) <= set(modelled)


@pytest.mark.parametrize("target", OTHER_X86)
def test_x86_ops(target, tmp_path):
    # Without F16C, float16 takes a path of its own.
    usual = ["bfloat16", "float16"] if target == "generic-x86" else ["bfloat16"]
    for dtype in FLOAT_DTYPES if EVERYTHING else usual:
        options, environment = on_x86(target, tmp_path)
        if target.endswith("vnni") and not EVERYTHING:  # all else is the same without VNNI
            options += ["-k", "quant or scaled or int8"]
            op_tests(sys.executable, dtype, *options, tests=["gemm/test_matmul.py"], **environment)
        else:
            op_tests(sys.executable, dtype, *options, **environment)


@pytest.mark.parametrize("target", [each for each in OTHER_X86 if EVERYTHING or GROUPED[each]])
def test_x86_grouped_weights(target, tmp_path):
    kinds = " or ".join(KINDS if EVERYTHING else GROUPED[target])
    chosen = f"(gguf_types or extreme_codes) and ({kinds})" + " or quantiser or codes" * EVERYTHING
    options, environment = on_x86(target, tmp_path)
    tests = "gemm/test_grouped.py", "-k", chosen
    assert " passed" in run(sys.executable, *PYTEST, *options, *tests, **environment)


@pytest.mark.emulated
@pytest.mark.parametrize("target", [each for each in ARM if EVERYTHING or each in GROUPED])
def test_arm_grouped_weights(target, tmp_path, capsys):
    require("aarch64-linux-gnu-gcc"), require("qemu-aarch64")
    kinds = [*KINDS, "int4", "int8-grouped"] if EVERYTHING else GROUPED[target]
    ops = [f"grouped_linear/{kind}" for kind in kinds]
    path = tecore.build(tmp_path / "k.so", ops=ops, target=target, dtype="float32")
    assert main(["check", str(path)]) == 0
    wanted = "smmla" if "i8mm" in target else "smlal" if target == "neon" else "sdot"
    assert capsys.readouterr().out.count(f"neon-{wanted}") >= len(kinds)
    if wanted == "smmla":  # a single row has an instruction of its own
        probe = TESTS / "row_independence.py", path, *(each for each in kinds if each in KINDS)
        run(require("arm-python"), *probe, TECORE_DISABLE_JIT="1")


def test_the_register_tiles_where_amx_would_run(tmp_path):
    if not amx_usable():
        pytest.skip("this CPU has no AMX, so the other tests run the register tiles")
    arguments = "-m", "tecore", "check", "--op", "linear", "quant_linear"
    with_tiles, without = (run(sys.executable, *arguments, TECORE_DISABLE_AMX=off) for off in "01")
    assert "amx-tdpbf16ps" in with_tiles and "amx-tdpbusd" in with_tiles
    assert "avx512-vdpbf16ps" in without and "amx" not in without
    tests = "attention/test_attention.py", "attention/test_formats.py"
    chosen = "-k", "(any_batch and 64) or (int8-bf16 and (every or deterministic))"
    assert " passed" in run(sys.executable, *PYTEST, *tests, *chosen, TECORE_DISABLE_AMX="1")


@pytest.mark.emulated
@pytest.mark.parametrize("target", ARM if EVERYTHING else ["llvm -mattr=+bf16,+i8mm"])
def test_arm_ops(target, library):
    for dtype in FLOAT_DTYPES if EVERYTHING else ["bfloat16"]:
        kernels = str(library(target, dtype))
        alone = {"TECORE_TEST_LIBRARY": kernels, "TECORE_DISABLE_JIT": "1"}
        # Under qemu, rewriting the assertions of the tests and of hypothesis takes 20 s.
        op_tests(require("arm-python"), dtype, "--assert=plain", **alone)


@pytest.mark.emulated
def test_the_installed_package_on_arm(library, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT / "tecore", source / "tecore", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, source)
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--target",
        tmp_path / "site",
        source,
    )
    used = "rms_norm linear rotary_embedding attention fused_add_rms_norm_quant quant_linear"
    ops = [*used.split(), "silu_and_mul"]
    builds = [library(each, "bfloat16", ops) for each in ("llvm -mattr=+bf16,+i8mm", "neon-dot")]

    def layer(cpu):
        command = require("arm-python"), TESTS / "decoder_layer.py", "bfloat16", *builds
        site = str(tmp_path / "site")
        used = json.loads(
            run(*command, cwd=tmp_path, PYTHONPATH=site, QEMU_CPU=cpu, TECORE_DISABLE_JIT="1")
        )
        assert used["from"].startswith(site)
        return [used[key] for key in ("host", "library", "attention", "linear", "scaled_mm")]

    best = "neon-bf16-i8mm"
    assert layer("max,pauth=off") == [best, best, "neon-bfmmla", "neon-bfmmla", "neon-smmla"]
    assert layer("neoverse-n1") == ["neon-dot", "neon-dot", "neon-fma", "neon-fma", "neon-sdot"]


@pytest.mark.emulated
def test_plain_neon_in_float16_on_an_old_core(library):
    command = require("arm-python"), "-m", "tecore", "check", library("neon", "float16")
    assert "neon-smlal" in run(*command, QEMU_CPU="cortex-a72", TECORE_DISABLE_JIT="1")


@pytest.mark.emulated
def test_the_avx2_build_on_haswell(library):
    python = require("qemu-x86_64"), "-cpu", "Haswell", sys.executable
    # NumPy's BLAS must detect the emulated CPU for itself.
    report = run(
        *python,
        "-m",
        "tecore",
        "check",
        library("avx2", "bfloat16"),
        OPENBLAS_CORETYPE="Haswell",
        TECORE_DISABLE_JIT="1",
    )
    assert "avx2-pmaddwd" in report


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("generic-x86", "sse2-fma sse2-fma-woven sse2-pmaddwd"),
        ("avx2", "avx2-fma avx2-fma-woven avx2-pmaddwd"),
        ("avx2-vnni", "avx-vpdpbusd"),
        ("avx512-bf16", "avx512-vdpbf16ps avx512-vpdpbusd avx512-pmaddwd avx512-fma-woven"),
        ("neon-bf16-i8mm", "neon-bfmmla neon-smmla neon-sdot neon-smlal neon-fma"),
    ],
)
def test_each_instruction_matches_its_description(target, expected, tmp_path):
    is_arm = target in ARM
    if is_arm:
        require("aarch64-linux-gnu-gcc")
    modelled = not is_arm and parse_target(target).missing_on_host()
    start = "import runpy; runpy.run_path('intrinsic_probe.py', run_name='__main__')"
    probe = "-c", f"import emulate_x86; {start}" if modelled else start
    folder, path = str(tmp_path / "emulated"), tmp_path / "probe.so"
    run(sys.executable, *probe, "build", target, path, TECORE_CACHE_DIR=folder)
    python = require("arm-python") if is_arm else sys.executable
    assert set(expected.split()) <= set(
        run(python, *probe, "run", path, TECORE_CACHE_DIR=folder).split()
    )


# The rest differ from these only in matmul instructions.
BASES = ["generic-x86", "avx2", "avx512", "avx512-bf16", "neon", "neon-bf16-i8mm"]


@pytest.mark.parametrize(
    "target", ALL_TARGETS if EVERYTHING else list(map(parse_target, BASES)), ids=str
)
def test_libraries_need_only_libc(target, tmp_path):
    if target.arch == "aarch64":
        require("aarch64-linux-gnu-gcc")
    # float16 conversions and rounding are what LLVM is likeliest to call a helper for.
    path = tecore.build(
        tmp_path / "k.so", ops=["fused_add_rms_norm_quant"], dtype="float16", target=target
    )
    table = run("readelf", "--wide", "--dyn-syms", path).splitlines()
    undefined = [line.split()[7] for line in table if " GLOBAL " in line and " UND " in line]
    assert any(name.startswith("snprintf@") for name in undefined)
    assert [name for name in undefined if "@GLIBC_" not in name] == []
