"""A library runs a decoder with no compiler, here and on an emulated Arm."""

import json
import platform
import shutil

import numpy as np
import pytest
from emulators import require
from family_models import edit_tensors
from processes import run
from tiny_models import DATA, TOKENS, error_of, logits_of, saved

import tecore
from tecore.api import dispatch
from tecore.export import builds
from tecore.models.decoder import decoder_specs
from tecore.targets import parse_target

GENERATE = """
import json, sys
import tecore

tecore.load(sys.argv[1])
decoder = tecore.Decoder(sys.argv[2])
sequence, tokens, rows = decoder.sequence(), json.loads(sys.argv[3]), []
for _ in range(4):
    sequence = sequence.fork()
    rows += decoder.extend([sequence, sequence.fork()], [tokens[len(sequence) :], [0]])[:1].tolist()
    tokens.append(rows[-1].index(max(rows[-1])))
assert not {"tvm", "torch"} & set(sys.modules)
print(json.dumps([tokens, rows]))
"""


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (lambda: saved("gemma2")[1], {}),
        (lambda: saved("gpt-oss")[1], {}),
        (lambda: saved("llama")[1], {"quantize": "int4"}),
        (lambda: saved("llama")[1], {"quantize": "int8"}),
        (lambda: saved("llama")[1], {"kv_dtype": "float32", "deterministic": True}),
        (lambda: DATA / "gptq-4-reordered", {}),
    ],
    ids=["gemma2", "gpt-oss", "int4", "int8", "deterministic", "gptq"],
)
def test_the_listed_kernels_are_all_that_a_decoder_uses(source, options, monkeypatch, tmp_path):
    folder, used, kernel = source(), set(), dispatch.kernel
    options = {"kv_dtype": "float32"} | options
    monkeypatch.setattr(dispatch, "kernel", lambda *given: used.add(given[0]) or kernel(*given))
    decoder = tecore.Decoder(folder, **options, progress=False)
    sequence = decoder.sequence()
    decoder.extend([sequence], [TOKENS])
    decoder.extend([sequence.fork()], [[1]])
    used.update(decoder._steps[False].program.specs)

    # With the weights at hand, and from the config alone.
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    for place in folder, tmp_path:
        listed = {spec.compiled for spec in decoder_specs(place, **options)}
        assert {spec.compiled for spec in used} - listed == set()


@pytest.mark.emulated
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the emulators are set up for x86-64")
def test_a_model_generates_on_arm_from_a_library_alone(tmp_path):
    python = require("arm-python")
    require("aarch64-linux-gnu-gcc")
    model = DATA / "llama.gguf"
    # The decoder's share of `build --model`; the rest would only take time.
    library = builds.export(
        tmp_path / "kernels.so", decoder_specs(model), parse_target("llvm -mattr=+bf16")
    )
    command = [python, "-c", GENERATE, library, model, json.dumps(TOKENS[:40])]
    tokens, rows = json.loads(run(command, TECORE_DISABLE_JIT=1).stdout)
    assert error_of(np.array(rows), logits_of(saved("llama")[0], tokens[:-1])[-4:]) < 1e-2


@pytest.fixture
def ops_built(monkeypatch, tmp_path):
    """The ops that `build` would compile for a model. Only a Decoder's library has "sample"."""
    monkeypatch.setattr(builds, "export", lambda _, specs, *__: {x.op for x in specs})
    return lambda model, **options: builds.build(tmp_path / "k.so", model=model, **options)


def _edit_config(folder, **fields):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def _overwrite(content):
    return lambda folder: (folder / "model.safetensors").write_bytes(content)


def _cut_off(folder):
    _overwrite((folder / "model.safetensors").read_bytes()[:-9])(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (_cut_off, "cut off"),
        (_overwrite(b"<html>Not found"), "a web page"),
        (lambda folder: edit_tensors(folder, lambda x: x.pop("model.norm.weight")), "is missing"),
        (lambda folder: _edit_config(folder, intermediate_size=48), "has shape"),
    ],
)
def test_build_refuses_weights_that_nothing_could_run(ops_built, damage, message, tmp_path):
    damage(folder := shutil.copytree(saved("llama")[1], tmp_path / "model"))
    with pytest.raises(ValueError, match=message):
        ops_built(folder)


@pytest.mark.parametrize(
    ("change", "runs"),
    [
        (lambda folder: _edit_config(folder, model_type="olmoe"), False),
        (lambda folder: _edit_config(folder, clip_qkv=8), False),
        (lambda folder: edit_tensors(folder, lambda x: x.update({"model.x": np.ones(1)})), False),
        (_overwrite(b"version https://git-lfs.github.com/spec/v1"), True),
    ],
)
def test_build_serves_models_that_torch_may_run(ops_built, change, runs, tmp_path):
    change(folder := shutil.copytree(saved("llama")[1], tmp_path / "model"))
    assert ops_built(folder) & {"attention", "sample"} == {"attention", *["sample"] * runs}


def test_int8_adds_nothing_for_a_decoder_whose_weights_are_quantised(ops_built, capsys):
    assert "sample" in ops_built(DATA / "gptq-4", int8=True, progress=True)
    assert "cannot run" not in capsys.readouterr().err
