"""Building a library, reading its manifest, and running it with and without tecore."""

import hashlib
import json
import os
import random
import re
import shutil
import struct
from pathlib import Path

import emulators
import pytest
from fuzzing import with_one_oddity
from hypothesis import given
from processes import REPOSITORY, python, run
from support import seeds

import tecore
from tecore.compiler import export, link
from tecore.export import builds
from tecore.models import read_model
from tecore.runtime import abi, elf, manifest, tvm_libraries
from tecore.targets import ALL_TARGETS, host_target, parse_target

HOST = host_target()
GENERIC = parse_target("generic")
FOREIGN = parse_target("neon-bf16" if HOST.arch == "x86_64" else "avx2")
NO_JIT = {"TECORE_DISABLE_JIT": 1, "TECORE_CACHE_DIR": "/nonexistent"}

needs_avx2 = pytest.mark.skipif("avx2" not in HOST.features, reason="compares avx2 with generic")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Builds float32 libraries, each only once."""
    folder = tmp_path_factory.mktemp("libraries")

    def build(target, *ops):
        path = folder / f"{target}-{'-'.join(ops)}.so"
        if not path.exists():
            tecore.build(path, ops=ops, target=str(target), dtype="float32", head_dim=32)
        return path

    return build


@pytest.fixture(scope="module")
def library(built):
    return built(GENERIC, "rms_norm", "linear", "attention")


@pytest.fixture(scope="module")
def foreign(built):
    if HOST.arch == "x86_64":
        emulators.require("aarch64-linux-gnu-gcc")
    elif not shutil.which("x86_64-linux-gnu-gcc"):
        pytest.skip("needs a cross-compiler for x86-64")
    return built(FOREIGN, "rms_norm", "linear")


def read(path):
    return manifest.read(path.read_bytes(), str(path))


def layout_of(path, op):
    return next(record.layout for record in read(path).kernels if record.spec.op == op)


def empty_library(stored):
    """A sealed library with this manifest and no code."""

    class Stored:
        target = GENERIC

        def to_bytes(self):
            return json.dumps({"sha256": "0" * 64, **stored}).encode()

    return link.link([], Stored())


# Building


def test_a_failed_build_leaves_the_output_as_it_was(built, tmp_path, monkeypatch):
    output, before = tmp_path / "kernels.so", built(GENERIC, "rms_norm").read_bytes()
    output.write_bytes(before)

    def fails(error, match):
        with pytest.raises(error, match=match):
            tecore.build(output, ops="rms_norm", dtype="float32")
        assert list(tmp_path.iterdir()) == [output]
        assert output.read_bytes() == before

    def refuse(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setenv("CC", "false")
        fails(tecore.CompileError, "could not link")
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "")
        patch.delenv("CC", raising=False)
        fails(tecore.CompileError, "no C compiler")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", refuse)
        fails(OSError, r"No space left on device: '.*kernels\.so'")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give a model, or ops"),
        ({"ops": "softmax"}, "no op called 'softmax'"),
        ({"ops": "rms_norm", "dtype": "int8"}, "dtype"),
        ({"ops": "rms_norm", "target": "pentium-9"}, "pentium-9"),
        ({"ops": "attention", "head_dim": 65}, "head_dim"),
        ({"ops": "attention", "head_dim": 64.0}, "head_dim"),
        ({"ops": "attention", "head_dim": []}, "nothing to build"),
        ({"ops": "attention", "block_size": 24}, "block_size"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tecore.build(tmp_path / "new" / "kernels.so", **options)
    assert not list(tmp_path.iterdir())


def test_the_output_must_be_a_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(IsADirectoryError):
        tecore.build(tmp_path, ops="rms_norm")
    with pytest.raises(ValueError, match="not a regular file"):
        tecore.build(tmp_path / "pipe", ops="rms_norm")


def test_a_build_is_repeatable_and_goes_through_a_link(built, tmp_path):
    (tmp_path / "link.so").symlink_to("deep/real.so")
    tecore.build(tmp_path / "link.so", ops="rms_norm", target="generic", dtype="float32")
    assert (tmp_path / "deep/real.so").read_bytes() == built(GENERIC, "rms_norm").read_bytes()


@pytest.mark.parametrize("which", ["library", "foreign"])
def test_a_library_needs_only_libc(which, request):
    listing = run(["readelf", "--wide", "--dynamic", "--dyn-syms", request.getfixturevalue(which)])
    assert set(re.findall(r"NEEDED.*\[(.*)\]", listing.stdout)) <= {"libc.so.6", "libm.so.6"}
    undefined = set(re.findall(r"GLOBAL +\w+ +UND (\S+)", listing.stdout))
    assert {name for name in undefined if "@GLIBC_" not in name} == set()


def test_a_model_build_holds_what_the_model_calls():
    ops = {spec.op for spec in builds.model_specs(read_model("smollm2-135m"), "bfloat16", False)}
    assert {"pack_weights", "cache_write", "attention_plan", "rotary_embedding"} <= ops
    assert "quant_linear" not in ops


# Loading


def test_another_architecture_is_read_but_not_loaded(foreign):
    assert read(foreign).target == FOREIGN
    with pytest.raises(tecore.LibraryError, match=f"{FOREIGN.arch} architecture"):
        tecore.load(foreign)


def test_a_missing_feature_is_named(tmp_path):
    better = [each for each in ALL_TARGETS if each.arch == HOST.arch and each.missing_on_host()]
    if not better:
        pytest.skip("this CPU runs every target")
    path = tmp_path / "better.so"
    path.write_bytes(link.link([], export.manifest_of(better[-1], [])))
    with pytest.raises(tecore.LibraryError, match=f"lacks .*{better[-1].missing_on_host()[0]}"):
        tecore.load(path)


def test_files_that_are_not_libraries_are_named(library, tmp_path):
    data, path = library.read_bytes(), tmp_path / "file.so"
    cases = [
        (b"", "empty"),
        (b"#!/bin/sh\n", "not a shared library"),
        (tvm_libraries.path_of("tvm_ffi", "libtvm_ffi.so").read_bytes(), "did not build it"),
        *((data[:size], "cut off") for size in (3, 40, 4096, len(data) // 2, len(data) - 1)),
    ]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(tecore.LibraryError, match=f"file.so .*{message}"):
            tecore.load(path)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "empty").mkdir()
    for special in tmp_path / "empty", tmp_path / "pipe":
        with pytest.raises(tecore.LibraryError, match="not a regular file"):
            tecore.load(special)
    with pytest.raises(FileNotFoundError):
        tecore.load(tmp_path / "absent.so")


def test_damage_to_any_loaded_section_is_noticed(library):
    data = library.read_bytes()
    spans = [each.span for each in elf.read(data)[1].values() if each.loaded and data[each.span]]
    assert len(spans) > 8
    for span in spans:
        for at in span.start, (span.start + span.stop) // 2, span.stop - 1:
            with pytest.raises(tecore.LibraryError):
                manifest.read(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "flipped")


def test_the_best_runnable_build_is_taken(built, foreign):
    paths = [built(GENERIC, "rms_norm"), built(HOST, "rms_norm"), foreign]
    script = """
        for paths in sys.argv[1:], sys.argv[:0:-1]:
            print(tecore.load(*paths).target, tecore.load(paths).target, check_norm())
    """
    assert python(script, *paths, **NO_JIT).stdout.split() == [HOST.name, HOST.name, "loaded"] * 2


def test_a_file_may_be_stripped_overwritten_and_rebuilt(built, library, tmp_path):
    path = Path(shutil.copy(built(GENERIC, "rms_norm"), tmp_path / "kernels.so"))
    run(["strip", path])
    assert path.stat().st_size < built(GENERIC, "rms_norm").stat().st_size
    script = """
        import shutil
        path, rebuilt = sys.argv[1:]
        tecore.load(path)
        assert check_norm() == "loaded"
        open(path, "wb").close()
        check_norm()
        shutil.copyfile(rebuilt, path)
        tecore.load(path)
        weight = np.eye(40, dtype=np.float32)
        assert (tecore.Linear(2 * weight)(weight) == 2 * weight).all()

        descriptors = os.listdir("/proc/self/fd")
        tecore.load(path)
        assert os.listdir("/proc/self/fd") == descriptors
    """
    python(script, path, library, **NO_JIT)


def test_libraries_add_up_and_a_missing_kernel_is_named(built, library):
    script = """
        tecore.load(sys.argv[1])
        tecore.load(sys.argv[2])
        x = np.eye(8, dtype=np.float32)
        print(tecore.Linear(x).info.origin, check_norm())
        tecore.silu_and_mul(x)
    """
    done = python(script, library, built(HOST, "rms_norm"), status=1, **NO_JIT)
    assert done.stdout.split() == ["loaded", "loaded"]
    assert re.search("TECORE_DISABLE_JIT .* silu_and_mul_float32", done.stderr)


@needs_avx2
def test_layouts_stay_consistent_across_loads(built, library):
    avx2 = built("avx2", "rms_norm", "linear", "attention")
    for op in "linear", "attention":
        assert layout_of(avx2, op) != layout_of(library, op)
    script = """
        import pytest
        from tecore import ops
        rng = np.random.default_rng(0)
        q, k, v = rng.standard_normal((3, 40, 2, 32), np.float32)
        weight, x = rng.standard_normal((2, 50, 70), np.float32)
        scores = np.exp(np.einsum("qhd,khd->hqk", q, k) / 32**0.5)
        attended = np.einsum("hqk,khd->qhd", scores / scores.sum(-1, keepdims=True), v)
        starts, lengths, table = np.int32([0, 40]), np.int32([40]), np.int32([[0, 1]])
        bare = np.zeros((2, 2, 2, 32, 32), np.float32)

        def write_bare():
            ops.cpu_attn_reshape_and_cache(k, v, *bare, np.arange(40), "auto")

        def attend_bare():
            plan = ops.get_scheduler_metadata(
                1, 2, 2, 32, lengths, q.dtype, starts, False, -1, "auto", True
            )
            out = np.empty_like(q)
            ops.cpu_attention_with_kv_cache(
                q, *bare, out, starts, lengths, 32**-0.5, False, None, -1, table, 0.0, plan
            )
            return out

        tecore.load(sys.argv[1])
        layer, cache = tecore.Linear(weight), tecore.KVCache(2, 2, 32, dtype="float32")
        write_bare()
        tecore.load(sys.argv[2])

        # What exists keeps its kernels, even those that it had not called yet.
        cache.write(k, v, range(40))
        plan = cache.plan(2, starts, lengths, table, causal=False)
        np.testing.assert_allclose(cache.attend(q, plan), attended, atol=1e-4)
        for each, target in (layer, "avx2"), (tecore.Linear(weight), "generic-x86"):
            assert each.info.target == target
            np.testing.assert_allclose(each(x), x @ weight.T, atol=1e-4)

        with pytest.raises(ValueError, match="another layout"):
            attend_bare()
        write_bare()
        np.testing.assert_allclose(attend_bare(), attended, atol=1e-4)
    """
    python(script, avx2, library, **NO_JIT)


# The manifest


FORMAT_1 = {
    "format_version": 1,
    "target": GENERIC.name,
    "arch": GENERIC.arch,
    "required_features": [],
    "model": "tiny",
    "versions": {"tecore": "0.1.0", "tvm": "0.27.0.post1", "tvm_ffi": "0.1.14.post1"},
    "kernels": [
        {
            "op": "pack_weights",
            "dtype": "float32",
            "sizes": {"k": 8, "n": 4},
            "symbol": "pack_weights_float32",
            "micro_kernel": "sse2-fma",
            "config": {"backend": "auto", "tile_columns": 8},
            "layout": {"panel_columns": 8, "depth_multiple": 8, "header_bytes": 64},
            "parameters": [{"name": "panels", "dtype": "uint8", "written": True, "shape": ["b"]}],
            "config_source": "default",
            "refusals": [],
        }
    ],
}


def test_format_1_is_still_read_and_written(library):
    """Released libraries hold exactly this. A failure here means that they would not open."""
    assert json.loads(json.dumps(manifest.Manifest.from_json(FORMAT_1).to_json())) == FORMAT_1
    assert manifest.read(empty_library({**FORMAT_1, "a later field": 1}), "old").model == "tiny"

    data = library.read_bytes()
    sections = elf.read(data)[1]
    stored = json.loads(data[sections[".tecore.manifest"].span])
    assert list(stored) == ["sha256", *list(FORMAT_1)[:-1], "self_contained", "kernels"]
    assert stored["kernels"][0].keys() == FORMAT_1["kernels"][0].keys()
    blank = data.replace(stored["sha256"].encode(), b"0" * 64)
    loaded = b"".join(blank[each.span] for _, each in sorted(sections.items()) if each.loaded)
    assert stored["sha256"] == hashlib.sha256(loaded).hexdigest()


def test_the_words_that_libraries_bake_in_have_not_moved():
    released = {
        abi.Host: "THREADS THREAD_LIMIT GOMP_PARALLEL OMP_THREAD_NUM OMP_NUM_THREADS "
        "OMP_MAX_THREADS NONE INCREF AS_DOUBLE AS_INDEX ERROR_OCCURRED ERROR_CLEAR STRING "
        "VECTORCALL RELEASE_GIL TAKE_GIL OBJECT_HEADER NUMPY_ARRAY NUMPY_TYPES TORCH_TENSOR "
        "TORCH_PARAMETER TORCH_EXPORT TORCH RUNTIME CORES",
        abi.Runtime: "ANNOUNCE LAUNCH TAKE_SCRATCH RETURN_SCRATCH UNWIND THREADS RUN_PROGRAM",
        abi.Launch: "STAGE STAGE_WITH_SCRATCH TEAM",
        abi.Replay: "STEPS NEXT STOP MESSAGE",
        abi.Invocation: "FUNCTION HANDLE VALUES COUNT FETCH FETCH_BYTES",
        abi.Binding: "FUNCTION HANDLE RECOVER COUNT",
        abi.Kind: "READ WRITTEN FLOAT INT",
        abi.DnnlPlan: "M N K PRIMITIVE STREAM ARGUMENT_COUNT ARGUMENTS SOURCE RESULT SCRATCHPAD "
        "SCRATCHPAD_BYTES SET_DATA EXECUTE FIRST_ROW",
        abi.PlanHeader: "VERSION REQUESTS QUERY_HEADS KV_HEADS HEAD_DIM",
        abi.PlanRequest: "QUERIES KEYS ITEM_ROWS SPLITS",
    }
    for record, names in released.items():
        assert [record[name] for name in names.split()] == list(range(len(names.split())))
    # Something follows each of these, so they cannot even grow.
    assert list(map(len, (abi.Binding, abi.PlanHeader, abi.PlanRequest))) == [4, 5, 4]
    assert (abi.PLAN_VERSION, abi.ANY_MESSAGE_BUFFER) == (0x7EC00001, -0x7EC0)
    assert (abi.NEEDS_COPY, abi.MAY_OVERLAP) == ("LayoutError", "OverlapError")
    assert abi.NUMPY_TYPE_SLOTS >= 1024


def test_a_variant_is_hidden_from_readers_of_format_1():
    """They would take it for the plain op."""
    varied = {**FORMAT_1["kernels"][0], "variant": {"weights": "Q4_0"}, "definitions": {"a": "b"}}
    stored = {**FORMAT_1, "format_version": 2, "kernels": [varied]}
    assert json.loads(json.dumps(manifest.Manifest.from_json(stored).to_json())) == stored


def test_a_later_format_asks_for_an_upgrade():
    with pytest.raises(tecore.LibraryError, match=r"format version is 3.*upgrade tecore"):
        manifest.read(empty_library({"format_version": 3}), "later")


@given(seeds)
def test_fuzzed_files_are_refused_or_read_unchanged(library, seed):
    data, original, rng = library.read_bytes(), read(library), random.Random(seed)
    stored = elf.read(data)[1][manifest.SECTION].span
    (table,) = struct.unpack_from("<Q", data, 40)
    regions = [(0, 64), (64, 700), (table - 256, len(data)), (stored.start, stored.stop)]
    refused = 0
    for _ in range(100):
        damaged = bytearray(data)
        for _ in range(rng.randint(1, 4)):
            at, size = rng.randrange(*rng.choice(regions)), rng.choice([1, 2, 8])
            damaged[at : at + size] = rng.choice([bytes(size), b"\xff" * size, rng.randbytes(size)])
        try:
            assert manifest.read(bytes(damaged), "fuzzed") == original
        except tecore.LibraryError:
            refused += 1
    assert refused > 33


@given(seeds)
def test_fuzzed_manifests_are_refused_or_usable(seed):
    rng, refused = random.Random(seed), 0
    for _ in range(100):
        stored = with_one_oddity(rng, FORMAT_1)
        try:
            found = manifest.Manifest.from_json(stored)
        except ValueError:
            refused += 1
        else:
            assert manifest.Manifest.from_json(json.loads(found.to_bytes())) == found
            assert len({record.spec for record in found.kernels}) == len(found.kernels)
    assert refused > 33


# Without tecore


def test_tvms_runtime_runs_it_in_parallel_and_raises_its_errors(built, library):
    other = built("avx2", "rms_norm", "linear", "attention") if "avx2" in HOST.features else library
    script = """
        import json, os, sys
        sys.modules["tecore"] = sys.modules["torch"] = None
        import numpy as np, pytest, tvm
        library, other = map(tvm.runtime.load_module, sys.argv[1:3])
        layout = json.loads(sys.argv[3])
        x, weight = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
        out = np.empty_like(x)

        before = len(os.listdir("/proc/self/task"))
        library["rms_norm_float32"](out, tvm.runtime.tensor(x), None, 1e-6, 2)
        assert len(os.listdir("/proc/self/task")) > before
        np.testing.assert_allclose(out, x / np.sqrt((x * x).mean(-1, keepdims=True)), rtol=1e-4)

        panels = np.empty(layout["header_bytes"] + weight.nbytes, np.uint8)
        library["pack_weights_float32"](panels, weight, 2)
        for threads in 1, 2, 7:
            library["linear_float32"](out, x, panels, None, threads)
            np.testing.assert_allclose(out, x @ weight.T, atol=1e-3)

        with pytest.raises(ValueError, match="out has length 9"):
            library["rms_norm_float32"](out[:9], x, None, 1e-6, 2)
        with pytest.raises(TypeError, match="wanted float32"):
            library["rms_norm_float32"](out, x.astype(np.float16), None, 1e-6, 2)
        with pytest.raises(TypeError, match="got 4 arguments"):
            library["rms_norm_float32"](out, x, None, 1e-6)
        with pytest.raises(RuntimeError, match="stride"):
            library["rms_norm_float32"](out, x.T, None, 1e-6, 2)
        if sys.argv[1] != sys.argv[2]:
            with pytest.raises(ValueError, match="packed for layout"):
                other["linear_float32"](out, x, panels, None, 2)
    """
    layout = json.dumps(layout_of(library, "linear"))
    python(script, library, other, layout, prelude="", OMP_NUM_THREADS=2)


@pytest.mark.network
@pytest.mark.slow
def test_the_example_generates_from_a_library_alone(tmp_path):
    for package in "huggingface_hub", "safetensors", "tokenizers":
        pytest.importorskip(package)
    path = tecore.build(tmp_path / "kernels.so", model="smollm2-135m", int8=True)
    script = """
        import runpy, sys
        sys.argv.pop(0)
        for flag in [], ["--int8"]:
            sys.argv += flag
            runpy.run_path(sys.argv[0], run_name="__main__")
        assert not {"tvm", "tvm_ffi", "torch"} & set(sys.modules)
    """
    arguments = REPOSITORY / "examples" / "generate.py", "--kernels", path, "--max-tokens", 12
    bare = {"TECORE_DISABLE_JIT": 1, "TECORE_CACHE_DIR": tmp_path / "cache", "PATH": "", "CC": None}
    assert python(script, *arguments, prelude="", **bare).stdout.count("Paris") >= 2
    assert not (tmp_path / "cache").exists()
