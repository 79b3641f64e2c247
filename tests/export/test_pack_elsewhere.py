"""Building and packing a model on x86-64, for a C program on Arm."""

import os
import sys

import numpy as np
import pytest
from c_programs import arm_compiler, linked, on_arm
from processes import REPOSITORY, tecore_command

from tecore.export import builds
from tecore.export.header import header_of
from tecore.models.decoder import decoder_specs
from tecore.runtime import manifest
from tecore.targets import host_target, parse_target

sys.path.append(str(REPOSITORY / "tests" / "models"))
import tiny_models

pytestmark = [
    pytest.mark.emulated,
    pytest.mark.skipif(host_target().arch != "x86_64", reason="emulates from x86-64"),
]

TOKENS = (np.arange(22) ** 2 % 89).tolist()
PROGRAM = r"""
#include "kernels.h"

int main(void) {
  tecore_decoder decoder;
  tecore_error error;
  int32_t tokens[22];
  float logits[96];
  for (int i = 0; i < 22; i++) tokens[i] = i * i % 89;
  if (tecore_decoder_open(&decoder, "model.bin", &error)) return fputs(error.message, stderr), 1;
  for (int done = 0, count = 20; done < 22; done += count, count = 1) {
    if (tecore_decoder_extend(&decoder, tokens + done, count, logits, &error))
      return fputs(error.message, stderr), 1;
    for (int i = 0; i < decoder.vocab_size; i++) printf("%.7g ", logits[i]);
  }
  return 0;
}
"""
# The target, the weights' form and the error that it may bring. SMMLA's layout is not x86's.
CASES = [("neon-bf16-i8mm", "int8", 0.1)]
if os.environ.get("TECORE_TEST_ALL"):
    CASES += [("llvm -mattr=+bf16", None, 1e-4), ("neon-i8mm", "int8-grouped", 0.1)]


@pytest.mark.parametrize(("target", "quantize", "within"), CASES)
def test_its_logits_are_those_of_transformers(target, quantize, within, tmp_path):
    compiler, (model, source) = arm_compiler(), tiny_models.saved("llama")
    specs = decoder_specs(source, quantize, "float32")
    library = builds.export(tmp_path / "libkernels.so", specs, parse_target(target), "tiny")
    (tmp_path / "kernels.h").write_text(header_of(manifest.read(library.read_bytes(), "")))
    options = "--kv-dtype", "float32", "--context", 64, "-o", tmp_path / "model.bin"
    tecore_command("pack", library, source, *options, *["--quantize", quantize] * bool(quantize))
    printed = on_arm("max", linked(compiler, PROGRAM, tmp_path), cwd=tmp_path).stdout
    found = np.array(printed.split(), float).reshape(3, 96)
    assert tiny_models.error_of(found, tiny_models.logits_of(model, TOKENS)[19:]) < within

    done = tecore_command("pack", library, source, *options, "--quantize", "int4", status=1)
    assert "libkernels.so lacks" in done.stderr
