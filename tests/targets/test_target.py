import itertools
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import cgroups
import pytest
from emulators import require
from hypothesis import given, settings
from hypothesis import strategies as st

from tecore.targets import ALL_TARGETS, Target, cpu, host_target, parse_target, target
from tecore.targets.llvm_names import CPUS, ENABLES, PRODUCTS
from tecore.targets.target import IMPLIED, with_implied

x86_host = pytest.mark.skipif(cpu.host_arch() != "x86_64", reason="needs an x86-64 Python")


@pytest.mark.parametrize("each", ALL_TARGETS, ids=str)
def test_every_form_of_a_target_gives_it_back(each):
    for form in (each, each.name, f" {each.name.upper()}\n", each.llvm, json.dumps(each.llvm)):
        assert parse_target(form) == each
    assert {pickle.loads(pickle.dumps(each))} == {each}


def test_every_set_of_features_has_a_name():
    reachable = {
        Target(arch, frozenset(subset))
        for arch, features in IMPLIED.items()
        for size in range(len(features) + 1)
        for subset in itertools.combinations(features, size)
    }
    assert reachable == set(ALL_TARGETS)
    assert len({each.name for each in reachable}) == len(ALL_TARGETS)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("llvm -mattr=+bf16", "neon-bf16"),
        *((name, "neon-dot") for name in ("graviton2", "ampere-altra")),
        *((name, "neon-bf16-i8mm") for name in ("Graviton3", "graviton4", "axion", "cobalt-100")),
        ("llvm -mcpu=zen4", "avx512-bf16"),
        ("llvm -mtriple=aarch64-linux-gnu", "neon"),
        ("llvm -mtriple=aarch64-unknown-linux-gnu -mattr=+neon,+sve", "neon"),
        ("llvm -device=arm_cpu -mattr=+v8.2a,+dotprod -num-cores=4 -keys=cpu", "neon-dot"),
        ("llvm -mattr=+v8.6a", "neon-bf16-i8mm"),
        ("llvm -mattr=+v8.6a,-bf16", "neon-i8mm"),
        ("llvm -mattr=+bf16 -mattr='+i8mm'", "neon-bf16-i8mm"),
        ("llvm -mcpu=neoverse-n1", "neon-dot"),
        ("llvm -mcpu=neoverse-v1 -mattr=-i8mm,-sve", "neon-bf16"),
        ("llvm -mcpu=apple-m1", "neon-dot"),
        ("neoverse-v2", "neon-bf16-i8mm"),
        ("llvm --mcpu=znver4", "avx512-bf16"),
        ("llvm -mcpu=alderlake", "avx2-vnni"),
        ("llvm -mcpu=sapphirerapids -mattr=-avx512f", "avx2-vnni"),
        ("llvm -mcpu=znver4 -mattr=-avx512vl", "avx2"),
        ("llvm -mcpu=haswell -mattr=-fma", "generic-x86"),
        ("llvm -mattr=+amx-bf16", "avx512-bf16"),
        ("avx512_vnni", "avx512-vnni"),
        ('{"kind": "llvm", "mattr": ["+bf16"], "num-cores": 8}', "neon-bf16"),
    ],
)
def test_spellings(text, name):
    assert parse_target(text).name == name


@pytest.mark.parametrize("arch", IMPLIED)
def test_only_host_relative_spellings_depend_on_the_host(monkeypatch, arch):
    monkeypatch.setattr(target, "host_arch", lambda: arch)
    for module in "tecore.targets", "tecore.targets.syntax":
        monkeypatch.setattr(f"{module}.host_arch", lambda: arch)
    assert parse_target("generic") == parse_target("llvm") == Target(arch)
    assert tuple(parse_target(each.name) for each in ALL_TARGETS) == ALL_TARGETS


def test_native():
    assert parse_target("native") == parse_target("llvm -mcpu=native") == host_target()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("", "Use one of native"),
        ("avx512-bf61", "Did you mean avx512-bf16"),
        ("gravitron3", "Did you mean graviton3"),
        ("cuda", "no such name"),
        ("llvm -mattr=+asimddp", "Did you mean dotprod"),
        ("llvm -mattr=+bf61", "unknown feature 'bf61'"),
        ("llvm -mattrs=+bf16", "Did you mean mattr"),
        ("llvm -mattr", "needs a value"),
        ("llvm -mattr='+bf16", "quotation"),
        ("llvm -mcpu=znver4 -mattr=+bf16", r"\+avx512bf16"),
        ("llvm -mtriple=aarch64-linux-gnu -mcpu=haswell", "haswell is x86-64"),
        ("llvm -mcpu=znver3 -mcpu=znver4", "twice"),
        ("llvm -mattr=+bf16,-bf16", "contradicts"),
        ("llvm -mattr=+avx512bf16,-avx2", "contradicts"),
        ("llvm -mattr=-neon", "needs neon"),
        ("llvm -mtriple=riscv64-linux-gnu", "cannot build for"),
        ("llvm -mtriple=arm64-apple-darwin", "cannot build for"),
        ("{kind: llvm}", "not valid JSON"),
        ({"kind": "cuda"}, "must be 'llvm'"),
        ({"mattr": [16]}, "mattr must be"),
    ],
)
def test_bad_targets_say_why(spec, message):
    with pytest.raises(ValueError, match=message):
        parse_target(spec)


@pytest.mark.parametrize("spec", [None, 3, b"avx2", ["avx2"]])
def test_wrong_types(spec):
    with pytest.raises(TypeError):
        parse_target(spec)


def test_missing_features_and_rank():
    named = parse_target
    assert named("avx512-vnni").missing_on(named("avx2")) == ["avx512", "avx512vnni"]
    assert named("avx2-vnni").missing_on(named("znver4")) == ["avxvnni"]
    assert named("neon").missing_on(named("avx2")) == ["aarch64"]
    for weaker, stronger in itertools.permutations(ALL_TARGETS, 2):
        if not weaker.missing_on(stronger):
            assert weaker.rank < stronger.rank


def test_a_host_with_both_forms_of_vnni_runs_both(monkeypatch):
    features = frozenset(with_implied("x86_64", CPUS["x86_64"]["sapphirerapids"]))
    monkeypatch.setattr(target, "host_arch", lambda: "x86_64")
    monkeypatch.setattr(target, "host_features", lambda: features)
    for each in ALL_TARGETS:
        assert each.missing_on_host() == ([] if each.arch == "x86_64" else ["aarch64"])


def _joined(items, separator):
    return st.lists(items, max_size=4).map(separator.join)


_names = st.sampled_from(
    sorted({name for table in (*CPUS.values(), *ENABLES.values()) for name in table})
)
_attr = st.builds(str.__add__, st.sampled_from(["+", "+", "-", ""]), _names)
_option = st.one_of(
    _joined(_attr, ",").map("-mattr={}".format),
    _names.map("-mcpu={}".format),
    st.sampled_from(["-mtriple=aarch64-linux-gnu", "-mtriple=x86_64", "-num-cores=2"]),
    st.text(max_size=8),
)
_value = st.one_of(st.none(), st.integers(), _names, st.lists(_attr | st.none(), max_size=3))
_dict = st.dictionaries(st.sampled_from(["kind", "mcpu", "mattr", "mtriple", 0]), _value)


@settings(max_examples=max(500, settings().max_examples))
@given(st.one_of(st.text(), _joined(_option, " ").map("llvm {}".format), _dict))
def test_fuzzed_input_gives_a_known_target_or_a_value_error(spec):
    try:
        parsed = parse_target(spec)
    except ValueError as error:
        assert str(error).startswith("bad target")
    else:
        assert parsed in ALL_TARGETS


def _llvm_features(options):
    """tecore's features among those that TVM's LLVM turns on for these options."""
    from tvm.target import Target as TvmTarget
    from tvm.target import codegen

    found = set(map(str, codegen.llvm_get_cpu_features(TvmTarget({"kind": "llvm", **options}))))
    levels = {
        "avx2": {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"},
        "avx512": {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"},
    }
    arch = options["mtriple"].split("-")[0]
    return {name for name in IMPLIED[arch] if levels.get(name, {name}) <= found}


@pytest.mark.parametrize("each", ALL_TARGETS, ids=str)
def test_llvm_enables_exactly_the_targets_features(each):
    assert _llvm_features(each.llvm) == each.features


@pytest.mark.parametrize("arch", IMPLIED)
def test_the_cpu_table_agrees_with_llvm(arch):
    # LLVM lists these only under the names that they are aliases of.
    aliases = {"apple-m1": "apple-a14", "apple-m2": "apple-a15", "apple-m3": "apple-a16"}
    aliases |= {"cobalt-100": "neoverse-n2", **PRODUCTS}
    for name, features in CPUS[arch].items():
        options = {"mtriple": f"{arch}-linux-gnu", "mcpu": aliases.get(name, name)}
        assert _llvm_features(options) == with_implied(arch, features), name


@pytest.mark.parametrize("arch", IMPLIED)
def test_a_feature_implies_at_least_what_it_does_in_llvm(arch):
    for name, features in ENABLES[arch].items():
        options = {**Target(arch).llvm, "mattr": [f"+{name}"]}
        assert _llvm_features(options) <= with_implied(arch, features), name


def _detected_by(*python, **env):
    # A stand-in for the package keeps NumPy, which needs x86-64-v2, out of the emulator.
    code = (
        "import sys, types; package = sys.modules['tecore'] = types.ModuleType('tecore');"
        f"package.__path__ = [{str(Path(cpu.__file__).parents[1])!r}];"
        "from tecore.targets import *; print(host_target()); parse_target('llvm -mattr=+bf16');"
        "assert cpu_name() and usable_cores() and 'tvm' not in sys.modules"
    )
    command = [*python, "-S", "-c", code]
    return subprocess.check_output(command, env=os.environ | env, text=True, timeout=120).strip()


@x86_host
@pytest.mark.emulated
@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("Nehalem", "generic-x86"),
        ("Haswell", "avx2"),
        ("Haswell,-fma", "generic-x86"),
        ("Haswell,-xsave", "generic-x86"),  # CPUID shows AVX2, but no OS could save its state
    ],
)
def test_x86_detection_sees_the_emulated_cpu(model, name):
    assert _detected_by(require("qemu-x86_64"), "-cpu", model, sys.executable) == name


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("model", "name"),
    [("cortex-a72", "neon"), ("neoverse-n1", "neon-dot"), ("max,pauth=off", "neon-bf16-i8mm")],
)
def test_arm_detection_sees_the_emulated_cpu(model, name):
    assert _detected_by(require("arm-python"), QEMU_CPU=model) == name


@x86_host
def test_glibc_and_the_kernel_agree_on_this_cpu():
    assert cpu._x86_features(set(cpu._cpuinfo()["flags"].split())) == cpu._detect()


def test_a_feature_counts_only_with_all_that_it_implies():
    flags = set(cpu._X86_NEEDS["avx512bf16"])
    assert cpu._x86_features(flags - {"avx512_vnni"}) == {"avx2", "avx512"}
    assert cpu._x86_features(flags - {"avx512vl"}) == {"avx2"}
    assert cpu._arm_features(0, 1 << 14) == cpu._arm_features(1 << 20, 0) == set()
    amx = {"amx_tile", "amx_bf16", "amx_int8"}
    assert [cpu._x86_features(amx - {each}) for each in ("", *amx)] == [{"amx"}, *[set()] * 3]


def test_arm_targets_with_sdot_use_lse():
    with_lse = [each for each in ALL_TARGETS if "+lse" in each.llvm["mattr"]]
    assert with_lse == [each for each in ALL_TARGETS if "dotprod" in each.features]


@pytest.mark.parametrize(("membership", "mount", "files", "cores"), cgroups.CASES)
def test_usable_cores_respects_quotas(tmp_path, monkeypatch, membership, mount, files, cores):
    quotas = cpu._cgroup_quotas(*cgroups.mocked(tmp_path, membership, mount, files))
    monkeypatch.setattr(cpu, "_cgroup_quotas", lambda: quotas)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert cpu.usable_cores() == (cores or 16)
