"""Building and packing a model on x86-64, for a C program on Arm."""

import os
import runpy
import sys

import numpy as np
import pytest
from c_programs import C, arm_compiler, linked, on_arm
from processes import REPOSITORY, run, tecore_command

from tecore.export import builds
from tecore.export.header import header_of
from tecore.models.decoder import decoder_specs
from tecore.models.family import REGISTERED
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


RECORD_TWICE = """
import sys
import numpy as np
import tecore
from tecore.api.program import Program
from tecore.export.foreign import load_for_packing

load_for_packing(sys.argv[1])
program, x = Program(), np.ones((2, 8), np.float32)
for _ in range(2):
    program.add(tecore.gelu, x, out=np.empty_like(x))
print(*(call.kernel.target for call in program.calls))
"""


def test_a_row_wise_op_of_another_cpu_is_recorded_each_time(tmp_path):
    arm_compiler()
    library = builds.build(tmp_path / "gelu.so", ops="gelu", dtype="float32", target="neon")
    assert run([sys.executable, "-c", RECORD_TWICE, library]).stdout.split() == ["neon", "neon"]


@pytest.mark.skipif(not os.environ.get("TECORE_TEST_ALL"), reason="set TECORE_TEST_ALL")
@pytest.mark.parametrize("target", [None, "neon"])
def test_a_users_family_and_its_op_run_from_c(target, tmp_path):
    sizes = {"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 96, "n_positions": 22}
    tiny_models.torch.manual_seed(0)
    config = tiny_models.transformers.GPT2Config(**sizes, initializer_range=0.3)
    model, source = tiny_models.transformers.GPT2LMHeadModel(config).eval(), tmp_path / "gpt2"
    model.save_pretrained(source)
    runpy.run_path(family := str(REPOSITORY / "examples" / "own_family.py"))
    specs = decoder_specs(source, None, "float32")
    del REGISTERED["gpt2"]
    chosen = parse_target(target) if target else host_target()
    library = builds.export(tmp_path / "libkernels.so", specs, chosen, "tiny")
    (tmp_path / "kernels.h").write_text(header_of(manifest.read(library.read_bytes(), "")))
    options = "--kv-dtype", "float32", "--context", 22, "-o", tmp_path / "model.bin"
    tecore_command("pack", "--family", family, library, source, *options)
    program = linked(arm_compiler() if target else C, PROGRAM, tmp_path)
    done = on_arm("max", program, cwd=tmp_path) if target else run([program], cwd=tmp_path)
    found = np.array(done.stdout.split(), float).reshape(3, 96)
    assert tiny_models.error_of(found, tiny_models.logits_of(model, TOKENS)[19:]) < 1e-4
