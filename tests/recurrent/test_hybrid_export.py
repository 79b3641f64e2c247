"""A hybrid model through `build`, `pack` and the C decoder."""

import os
import sys

import numpy as np
import pytest
from hybrid_models import DATA, error_of, open_exact
from processes import REPOSITORY, run, tecore_command

from tecore.bench import suite
from tecore.export import builds
from tecore.export.header import header_of
from tecore.models import read_model
from tecore.models.decoder import decoder_specs
from tecore.runtime import manifest
from tecore.targets import host_target, parse_target

sys.path.append(str(REPOSITORY / "tests" / "export"))
from c_programs import CXX, C, arm_compiler, linked, on_arm

EVERYTHING = bool(os.environ.get("TECORE_TEST_ALL"))
# Each move keeps so many tokens, and then adds so many. They go back within the journal, to a
# checkpoint, and past the oldest one; and in turns of 272 they keep the most checkpoints.
SHORT = [(0, 600), (600, 1), (585, 20), (605, 1), (530, 3), (0, 5), (5, 1)]
LONG = [*SHORT, *((at, 272) for at in range(6, 5400, 272)), (2000, 2), (900, 40), (939, 1)]
PROGRAM = r"""
#include "kernels.h"

static const int moves[][2] = {MOVES};
static int32_t tokens[600];

int main(void) {
  tecore_decoder decoder;
  tecore_error error;
  float logits[96];
  if (tecore_decoder_open(&decoder, PATH, &error)) return 2;
  for (unsigned move = 0; move < sizeof moves / sizeof *moves; move++) {
    for (unsigned i = 0; i < 600; i++) tokens[i] = (int32_t)((i * i + move) % 89);
    if (tecore_decoder_truncate(&decoder, moves[move][0], &error) ||
        tecore_decoder_extend(&decoder, tokens, moves[move][1], logits, &error))
      return fputs(error.message, stderr), 3;
    for (int i = 0; i < 96; i++) printf("%.7g ", logits[i]);
  }
  tecore_decoder_close(&decoder);
  return 0;
}
"""


def packed(name, target, moves, folder):
    """The source of a program that makes the moves."""
    source = DATA / f"{name}.gguf"
    specs = decoder_specs(source, None, "float32")
    library = builds.export(folder / "libkernels.so", specs, target, "tiny")
    (folder / "kernels.h").write_text(header_of(manifest.read(library.read_bytes(), "")))
    options = "--kv-dtype", "float32", "--context", 5500, "-o", folder / "model.bin"
    tecore_command("pack", library, source, *options)
    listed = ", ".join(f"{{{kept}, {count}}}" for kept, count in moves)
    return PROGRAM.replace("MOVES", listed).replace("PATH", f'"{folder / "model.bin"}"')


def check(name, moves, printed):
    decoder = open_exact(DATA / f"{name}.gguf")
    sequence, expected = decoder.sequence(), []
    for move, (kept, count) in enumerate(moves):
        sequence.truncate(kept)
        expected.append(decoder.extend([sequence], [(np.arange(count) ** 2 + move) % 89]))
    assert error_of(np.array(printed.split(), float).reshape(-1, 96), np.vstack(expected)) < 1e-4


@pytest.mark.parametrize("name", ["qwen3_5", *["lfm3", "nemotron_h"] * EVERYTHING])
def test_from_c(name, tmp_path):
    source = packed(name, host_target(), LONG, tmp_path)
    linked(CXX, source, tmp_path)
    check(name, LONG, run([linked(C, source, tmp_path)], OMP_NUM_THREADS=2).stdout)


@pytest.mark.emulated
@pytest.mark.skipif(not EVERYTHING, reason="it compiles each of the model's kernels for Arm")
@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "granite-dense"])
def test_from_c_on_arm(name, tmp_path):
    compiler = arm_compiler()
    source = packed(name, parse_target("neon"), SHORT, tmp_path)
    check(name, SHORT, on_arm("max", linked(compiler, source, tmp_path)).stdout)


def test_the_commands_find_a_models_recurrent_ops():
    model = read_model(DATA / "nemotron_h.gguf")
    conv, scan = suite.of_groups(model, ["recurrent"], "float32", [1])
    assert (conv.spec["width"], conv.settings) == (4, {"hidden": 416})
    assert (scan.spec.op, scan.spec["key_dim"], scan.spec["value_dim"]) == ("mamba2_scan", 24, 40)
    assert scan.settings == {"key_heads": 2, "value_heads": 8}
    assert {conv.spec, scan.spec} <= set(builds.model_specs(model, "float32", int8=False))
    assert not model.uncovered
