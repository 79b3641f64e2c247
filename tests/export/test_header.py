"""Calling a library from C and C++ through its header, here and under qemu."""

import itertools
import re

import emulators
import numpy as np
import pytest
from c_programs import CXX, C, arm_compiler, compiled, linked, on_arm
from processes import REPOSITORY, run, tecore_command

import tecore
from tecore.export.header import header_of
from tecore.runtime.manifest import Manifest
from tecore.targets import ALL_TARGETS, host_target

EXAMPLE = REPOSITORY / "examples" / "call_from_c.c"
on_x86 = pytest.mark.skipif(host_target().arch != "x86_64", reason="emulates from x86-64")


def built_as_the_example_says(folder, *more):
    command = re.search(r"tecore (build .*\\\n.*)", EXAMPLE.read_text())[1]
    return tecore_command(*re.sub(r"[\\*]", "", command).split(), *more, cwd=folder)


def check_example(printed):
    def stream(state=1):
        while True:
            yield (state := (state * 1664525 + 1013904223) % 2**32) >> 24

    numbers = stream()

    def take(*shape):
        return np.fromiter(itertools.islice(numbers, np.prod(shape)), int).reshape(shape)

    x = take(40, 256) - 128.0
    x /= np.sqrt((x * x).mean(-1, keepdims=True))
    nibbles = take(3, 256, 8, 18)[..., 2:]
    weights = (np.concatenate([nibbles & 15, nibbles >> 4], -1).reshape(3, 256, 256) - 8) / 64
    q, k, v = (x @ weights.transpose(0, 2, 1)).reshape(3, 40, 4, 64)
    scores = np.tril(np.exp(np.einsum("qhd,khd->hqk", q, k) / 8))
    out = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
    # The layers round their inputs to int8.
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()[1:]), out[::13, :, 0], atol=0.03)


@pytest.mark.parametrize("compiler", [C, CXX], ids=["C", "C++"])
def test_the_example(compiler, tmp_path):
    built_as_the_example_says(tmp_path)
    printed = run([linked(compiler, EXAMPLE, tmp_path)], OMP_NUM_THREADS=3).stdout
    assert "on 3 threads" in printed
    check_example(printed)


@on_x86
def test_the_example_on_arm(tmp_path):
    compiler = arm_compiler()
    done = built_as_the_example_says(tmp_path, "--target", "llvm -mattr=+bf16")
    assert re.search("SDOT.*Graviton 3 and 4.*SMMLA", done.stderr)
    program = linked(compiler, EXAMPLE, tmp_path)
    check_example(on_arm("max,pauth=off", program, OMP_NUM_THREADS=3).stdout)
    assert "this CPU lacks bf16" in on_arm("neoverse-n1", program, status=1).stderr


OWN_OP = """
import tecore
from tvm import te

@tecore.rowwise
def shifted(x, double, int: float):
    return te.compute(x.shape, lambda j: x[j] * double[j] + int)
"""
CALLS = r"""
#include <dirent.h>
#include <stdlib.h>
#include "kernels.h"

static tecore_error error;
static void report(tecore_status status) {
  printf("%d %s\n", (int)status, status ? error.message : "");
}

int main(void) {
  static float x[512 * 1024], y[512 * 1024], row[1024];
  for (int i = 0; i < 512 * 1024; i++) x[i] = (float)i, row[i % 1024] = 2;
  report(tecore_shifted_float32(y, x, row, 0.5f, 512, 1024, 1024, 1, 1024, &error));
  report(tecore_shifted_float32(y, x, row, 0, 512, 1024, 1024, 1, 1000, &error));
  report(tecore_shifted_float32(y, NULL, row, 0, 512, 1024, 1024, 1, 1024, &error));
  report(tecore_shifted_float32(y, x, row, 0, -1, 1024, 1024, 1, 1024, &error));
  report(tecore_shifted_float32(y, x, row, 0, INT64_MAX, 1024, 1024, 1, 1024, &error));
  if (!tecore_shifted_float32(x + 1, x, row, 0, 1, 1024, 1024, 1, 1024, NULL)) return 1;
  int threads = -2;
  for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) threads++;
  printf("%.1f %.1f %d\n", y[1], y[512 * 1024 - 1], threads);
  return 0;
}
"""


@pytest.mark.parametrize("openmp", [True, False])
def test_a_users_op_runs_on_threads_and_refusals_are_codes(tmp_path, openmp):
    (tmp_path / "mine.py").write_text(OWN_OP)
    options = "--dtype", "float32", "-o", "libkernels.so", "--header", "kernels.h"
    tecore_command("build", "--op", "mine:shifted", *options, cwd=tmp_path)
    if not openmp:
        (tmp_path / "libgomp.so.1").write_text("not a library")
    done = run([linked(C, CALLS, tmp_path)], OMP_NUM_THREADS=3, LD_LIBRARY_PATH=tmp_path)
    assert done.stdout.splitlines() == [
        "0 ",
        "1 arg_double has length 1000 in its last dimension; wanted 1024",
        "1 input has no memory behind it",
        *["1 a length is negative or too large"] * 2,
        f"2.5 {2 * (512 * 1024 - 1) + 0.5} 3",
    ]


@on_x86
@pytest.mark.parametrize("target", [each for each in ALL_TARGETS if each.features], ids=str)
def test_the_check_of_the_cpu_agrees_with_pythons(target, tmp_path):
    (tmp_path / "kernels.h").write_text(header_of(Manifest(target, (), {})))
    source = '#include "kernels.h"\nint main(void) { return tecore_check_cpu(NULL) != 0; }\n'
    if target.arch == "x86_64":
        program, qemu = compiled(C, source, tmp_path), emulators.require("qemu-x86_64")
        run([program], status=bool(target.missing_on_host()))
        run([qemu, "-cpu", "Haswell", program], status=target.name != "avx2")
        run([qemu, "-cpu", "IvyBridge", program], status=1)
    else:
        program = compiled(arm_compiler(), source, tmp_path)
        on_arm("max", program)
        on_arm("neoverse-n1", program, status=target.name != "neon-dot")
        on_arm("cortex-a72", program, status=1)


def test_a_header_replaces_only_a_header_of_ours(tmp_path):
    header, options = tmp_path / "mine.h", {"ops": "rms_norm", "dtype": "float32"}
    header.write_text("int mine;\n")
    with pytest.raises(ValueError, match="not a header that tecore wrote"):
        tecore.build(tmp_path / "k.so", header=header, **options)
    with pytest.raises(ValueError, match="are both"):
        tecore.build(tmp_path / "k.so", header=tmp_path / "k.so", **options)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["int mine;\n"]
    header.unlink()
    for _ in range(2):
        tecore.build(tmp_path / "k.so", header=header, **options)
    assert "tecore_rms_norm_float32(" in header.read_text()
