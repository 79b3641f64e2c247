"""Shared caches and latent attention, packed and run from C."""

import sys

import numpy as np
import pytest
from c_programs import C, linked
from processes import REPOSITORY, run, tecore_command
from test_packed_model import PROGRAM, TOKENS

from tecore.export import builds
from tecore.export.header import header_of
from tecore.models.decoder import decoder_specs
from tecore.runtime import manifest
from tecore.targets import host_target

sys.path.append(str(REPOSITORY / "tests" / "models"))
from family_models import logits_of, saved
from test_checkpoints import EVERYTHING
from tiny_models import error_of


@pytest.mark.parametrize("name", ["gemma4-shared", *["deepseek-v3-wide"] * EVERYTHING])
def test_its_logits_are_those_of_transformers(name, tmp_path):
    model, source = saved(name)
    specs = decoder_specs(source, None, "float32")
    library = builds.export(tmp_path / "libkernels.so", specs, host_target(), "tiny")
    (tmp_path / "kernels.h").write_text(header_of(manifest.read(library.read_bytes(), "")))
    options = "--kv-dtype", "float32", "--context", 2100, "-o", tmp_path / "model.bin"
    tecore_command("pack", library, source, *options, TECORE_DISABLE_JIT=1)
    printed = run([linked(C, PROGRAM, tmp_path), tmp_path / "model.bin"]).stdout
    found = np.array(printed.split(), float).reshape(-1, 96)
    assert error_of(found, logits_of(model, TOKENS)[[599, 600, 602, 5]]) < 1e-4
