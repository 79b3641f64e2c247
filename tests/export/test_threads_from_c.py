"""How many threads a C program gets, and where they may run."""

import os

import cgroups
import pytest
from c_programs import C, linked
from processes import run

import tecore

QUOTAS = r"""
#include "kernels.h"

int main(int argc, char **argv) {
  for (int i = 1; i < argc; i += 2) printf("%ld ", tecore_quota_(argv[i], argv[i + 1]));
  tecore_set_quota(1);
  printf("%ld", (long)tecore_num_threads());
  return 0;
}
"""
# It stands in for the system: every thread seems to be on CPU 0, in a cpuset of four.
AFFINITY = r"""
#include "kernels.h"

static __thread uint64_t asked;
static uint64_t at_start, last;

int sched_getcpu(void) { return 0; }

int sched_getaffinity(int thread, size_t size, uint64_t *mask) {
  memset(mask, 0, size);
  *mask = (asked ? asked : at_start) & 15;
  return thread;
}

int sched_setaffinity(int thread, size_t size, const uint64_t *mask) {
  last = asked = *mask;
  return size ? thread : -1;
}

int main(int argc, char **argv) {
  static float x[512 * 1024];
  at_start = (uint64_t)atoi(argv[argc - 1]);
  for (int i = 0; i < 32; i++) tecore_rms_norm_float32(x, x, NULL, 1e-6f, 512, 1024, NULL);
  printf("%ld", (long)last);
  return 0;
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("threads")
    options = {"ops": "rms_norm", "dtype": "float32", "header": folder / "kernels.h"}
    tecore.build(folder / "libkernels.so", **options)
    return folder


def test_a_quota_caps_the_threads_unless_they_were_asked_for(folder, tmp_path):
    program, paths = linked(C, QUOTAS, folder), []
    for number, (*case, _) in enumerate(cgroups.CASES):
        paths += cgroups.mocked(tmp_path / str(number), *case)
    *quotas, threads = map(int, run([program, *paths]).stdout.split())
    assert quotas == [cores for *_, cores in cgroups.CASES]
    assert threads == 1
    assert run([program], OMP_NUM_THREADS=3).stdout == "3"


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
def test_a_worker_that_steps_aside_keeps_only_an_affinity_that_was_chosen(folder):
    program = linked(C, AFFINITY, folder)
    any_cpu, chosen = (run([program, mask], OMP_NUM_THREADS=2).stdout for mask in ("15", "3"))
    assert (any_cpu, chosen) == ("-1", "3")
