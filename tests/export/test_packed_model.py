"""A whole model, run from C."""

import sys

import numpy as np
import pytest
from c_programs import CXX, C, linked
from processes import REPOSITORY, run, tecore_command

from tecore.export import builds
from tecore.export.header import header_of
from tecore.models.decoder import decoder_specs
from tecore.runtime import manifest
from tecore.targets import host_target

sys.path.append(str(REPOSITORY / "tests" / "models"))
import tiny_models

TOKENS = (np.arange(603) ** 2 % 89).tolist()  # more than one step takes
PROGRAM = r"""
#include "kernels.h"

static tecore_decoder decoder;
static tecore_error error;
static int32_t tokens[2200];

static void extend(int first, int count) {
  float logits[96];
  if (tecore_decoder_extend(&decoder, tokens + first, count, logits, &error))
    fprintf(stderr, "%s\n", error.message);
  else
    for (int i = 0; i < decoder.vocab_size; i++) printf("%.7g ", logits[i]);
}

int main(int argc, char **argv) {
  for (int i = 0; i < 2200; i++) tokens[i] = i == 603 ? 96 : i * i % 89;
  if (tecore_decoder_open(&decoder, argv[argc - 1], &error)) {
    fprintf(stderr, "%s\n", error.message);
    return (int)error.code;
  }
  extend(0, 600);
  extend(600, 1);
  extend(601, 3);
  extend(604, 1500);
  extend(601, 2);
  if (!tecore_decoder_truncate(&decoder, 604, NULL) || tecore_decoder_truncate(&decoder, 0, NULL))
    return 9;
  tecore_decoder_extend(&decoder, tokens, 5, NULL, NULL);
  extend(5, 1);
  tecore_decoder_close(&decoder);
  return 0;
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Gemma 2 has two kinds of layer, and so two sets of slots and block tables."""
    folder, source = tmp_path_factory.mktemp("packed"), tiny_models.saved("gemma2")[1]
    specs = decoder_specs(source, None, "float32")
    library = builds.export(folder / "libkernels.so", specs, host_target(), "tiny")
    (folder / "kernels.h").write_text(header_of(manifest.read(library.read_bytes(), "")))
    options = "--kv-dtype", "float32", "--context", 2100, "-o", folder / "model.bin"
    tecore_command("pack", library, source, *options, TECORE_DISABLE_JIT=1)
    return folder


@pytest.mark.parametrize("compiler", [C, CXX], ids=["C", "C++"])
def test_its_logits_are_those_of_transformers(folder, compiler):
    done = run([linked(compiler, PROGRAM, folder), folder / "model.bin"], OMP_NUM_THREADS=3)
    expected = tiny_models.logits_of(tiny_models.saved("gemma2")[0], TOKENS)[[599, 600, 602, 5]]
    found = np.array(done.stdout.split(), float).reshape(-1, 96)
    assert tiny_models.error_of(found, expected) < 1e-4
    refusals = ["a token is out of range", "the tokens do not fit the context"]
    assert done.stderr.splitlines() == refusals


def test_a_bad_file_is_named(folder, tmp_path):
    program, data = linked(C, PROGRAM, folder), (folder / "model.bin").read_bytes()
    cases = [
        (b"", "not from `tecore pack`"),
        ((folder / "kernels.h").read_bytes(), "not from `tecore pack`"),
        (data[:-1], "cut off"),
        (data[:8] + b"\3" + data[9:], "another format version"),
        (data[:8] + b"\1" + data[9:], "damaged"),
    ]
    anywhere = np.random.default_rng(0).integers(40, len(data), 40)
    for at in 16, 31, 999, len(data) - 1, *anywhere:
        cases.append((data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :], "damaged"))
    signs = np.frombuffer(data, np.uint64).copy()
    signs[[-100, -200]] ^= np.uint64(1 << 63)  # these cancel in a sum of whole words
    cases.append((signs.tobytes(), "damaged"))
    for content, message in cases:
        (tmp_path / "bad").write_bytes(content)
        assert message in run([program, tmp_path / "bad"], status=4).stderr
    assert "No such file" in run([program, tmp_path / "absent"], status=4).stderr
    assert "not from" in run([program, tmp_path], status=4).stderr


def test_a_library_without_the_models_kernels_is_refused(folder, tmp_path):
    library = builds.build(tmp_path / "norm.so", ops="rms_norm", dtype="float32")
    source, options = tiny_models.saved("gemma2")[1], ("--kv-dtype", "float32")
    done = tecore_command("pack", library, source, *options, "-o", tmp_path / "m.bin", status=1)
    assert "norm.so lacks" in done.stderr
    assert not (tmp_path / "m.bin").exists()
