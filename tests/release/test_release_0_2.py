"""What release 0.2.0 wrote, and a program written for it, must keep working.

That release made the archive with `use_release_0_2.py store`. Never make it again.
"""

import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from processes import run

from tecore.runtime.library import lacking
from tecore.targets import parse_target

HERE = Path(__file__).parent
PROGRAM = r"""
#include "kernels.h"

int main(void) {
  tecore_decoder decoder;
  tecore_error error;
  int32_t tokens[43];
  float logits[96];
  for (int i = 0; i < 43; i++) tokens[i] = i * i % 89;
  if (tecore_decoder_open(&decoder, "model.bin", &error)) return fputs(error.message, stderr), 1;
  for (int done = 0, count = 40; done < 43; done += count, count = 1) {
    if (tecore_decoder_extend(&decoder, tokens + done, count, logits, &error)) return 2;
    for (int i = 0; i < decoder.vocab_size; i++) printf("%.7g ", logits[i]);
  }
  if (tecore_decoder_truncate(&decoder, 40, &error)) return 3;
  tecore_decoder_close(&decoder);
  return 0;
}
"""

needs_avx2 = pytest.mark.skipif(bool(lacking(parse_target("avx2"))), reason="the code is AVX2")


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(HERE / "stored-by-0.2.0.tar.xz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    return tmp_path


def use(*arguments, **options):
    run([sys.executable, "-W", "error", HERE / "use_release_0_2.py", *arguments], **options)


@pytest.mark.parametrize("part", ["pickles", "decoder", "functions", "torch", "commands"])
def test_the_program(stored, part):
    use(part, cwd=stored)


@needs_avx2
@pytest.mark.parametrize("part", [["library"], ["decoder", "libkernels.so"]], ids=lambda p: p[0])
def test_the_released_library_needs_no_compiler(stored, part):
    use(*part, cwd=stored, TECORE_DISABLE_JIT=1, TECORE_CACHE_DIR=stored / "empty")


@needs_avx2
@pytest.mark.parametrize("header", ["released", "today's"])
def test_the_packed_model_runs_from_c(stored, header):
    if header == "today's":
        from tecore.export.header import header_of
        from tecore.runtime import manifest

        built = manifest.read((stored / "libkernels.so").read_bytes(), "libkernels.so")
        (stored / "kernels.h").write_text(header_of(built))
    (stored / "main.c").write_text(PROGRAM)
    run(["cc", "main.c", "-L.", "-lkernels", "-Wl,-rpath,$ORIGIN", "-o", "main"], cwd=stored)
    found = np.array(run([stored / "main"], cwd=stored).stdout.split(), float).reshape(-1, 96)
    with np.load(stored / "results.npz") as results:
        np.testing.assert_allclose(found, results["logits"], atol=1e-4)
