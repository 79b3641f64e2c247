"""What is emitted for each target. Other tests execute it."""

import functools
import re

import assembly
import pytest
from emulators import require

from tecore.cli import main

BF16 = "bfloat16"
ARM = "llvm -mattr=+bf16,+i8mm"
listing = functools.cache(assembly.of)

# target, op, its full register tiles, the instruction, and how many of it one step takes
TILES = [
    ("avx512-bf16", "linear", ["gemm_6x64"], "vdpbf16ps", 24),
    ("avx512-bf16", "attention", ["qk_6x64", "pv_6x64"], "vdpbf16ps", 24),
    ("avx512-bf16", "quant_linear", ["gemm_6x64"], "vpdpbusd", 24),
    ("avx512", "scaled_mm", ["gemm_6x64"], "vpmaddwd", 24),
    ("avx512", "linear", ["gemm_6x64"], "vfmadd", 24),
    ("avx2-vnni", "scaled_mm", ["gemm_6x16"], "vpdpbusd", 12),
    ("avx2", "scaled_mm", ["gemm_5x16"], "vpmaddwd", 10),
    ("avx2", "linear", ["gemm_6x16"], "vfmadd", 12),
    ("avx2", "attention", ["qk_6x16", "pv_6x16"], "vfmadd", 12),
    ("llvm -mattr=+bf16", "linear", ["gemm_8x8"], "bfmmla", 16),
    ("llvm -mattr=+bf16", "attention", ["qk_8x8", "pv_8x8"], "bfmmla", 16),
    (ARM, "scaled_mm", ["gemm_8x8"], "smmla", 16),
    ("neon-dot", "scaled_mm", ["gemm_5x16"], "sdot", 20),
    ("neon", "scaled_mm", ["gemm_5x16"], "smlal", 40),
    ("neon", "linear", ["gemm_5x16"], "fmla", 20),
]


def loops(target, op, names, instruction):
    lines = listing(op, BF16, target)
    return [assembly.hottest_loop(assembly.function(lines, name), instruction) for name in names]


@pytest.mark.parametrize(("target", "op", "names", "instruction", "per_step"), TILES)
def test_inner_loops_use_the_instruction(target, op, names, instruction, per_step):
    for loop in loops(target, op, names, instruction):
        steps, left_over = divmod(assembly.count(loop, instruction), per_step)
        assert steps >= 1
        assert left_over == 0


@pytest.mark.parametrize(("target", "op"), [tile[:2] for tile in TILES])
def test_no_tile_spills_with_or_without_prefetching(target, op):
    lines = listing(op, BF16, target)
    names = [line[:-1] for line in lines if re.fullmatch(r"(gemm|qk|pv)_\d+x\d+:", line)]
    assert names
    for name in names:
        found = list(assembly.inner_loops(assembly.function(lines, name)))
        assert any(assembly.count(loop, "pr") for loop in found), name
        assert [line for loop in found for line in assembly.vector_spills(loop)] == [], name


# target, op, its full tile, the instruction, and how many of it a chunk of 32 weights takes
GROUPED_TILES = [
    ("avx512-bf16", "grouped_linear/Q4_K", "gemm_6x32", "vpdpbusd", 96),
    ("avx512-bf16", "grouped_linear/Q6_K", "gemm_6x32", "vpdpbusd", 96),
    ("avx2", "grouped_linear/Q4_K", "gemm_6x16", "vpmaddubsw", 96),
    (ARM, "grouped_linear/Q4_0", "gemm_6x8", "smmla", 48),
    (ARM, "grouped_linear/Q6_K", "gemm_6x8", "smmla", 48),
    ("llvm -mattr=+bf16", "grouped_linear/Q5_0", "gemm_3x16", "sdot", 96),
]


@pytest.mark.parametrize(("target", "op", "full", "instruction", "per_chunk"), GROUPED_TILES)
def test_grouped_tiles_are_tensorized_and_do_not_spill(target, op, full, instruction, per_chunk):
    lines = listing(op, BF16, target)
    names = [line[:-1] for line in lines if re.fullmatch(r"(gemm|stream)_\d+x\d+:", line)]
    found = {n: max(assembly.inner_loops(assembly.function(lines, n)), key=len) for n in names}
    assert assembly.count(found[full], instruction) == per_chunk
    for name, loop in found.items():
        assert assembly.count(loop, instruction) and assembly.count(loop, "pr"), name
        assert assembly.vector_spills(loop) == [], name
    if instruction in ("smmla", "sdot"):  # the rest of the four pipes' time goes to the scales
        cycles = assembly.modelled_cycles(require("llvm-mca"), found[full], "neoverse-v2")
        assert per_chunk / cycles >= {"smmla": 2.1, "sdot": 2.8}[instruction]


def test_spills_are_recognised():
    lines = ["vmovups %ymm0, 32(%rsp)", "str q0, [sp, #16]", "movq %rax, 8(%rsp)"]
    assert assembly.vector_spills(lines) == lines[:2]


@pytest.mark.parametrize("op", ["silu_and_mul", "fused_add_rms_norm_quant", "attention"])
def test_spills_elsewhere_cannot_straddle_a_page(op):
    loops = list(assembly.inner_loops(listing(op, BF16, "avx2")))
    assert any("%ymm" in line for loop in loops for line in loop), "found no vector loop"
    spills = [line for loop in loops for line in assembly.vector_spills(loop)]
    assert [line for line in spills if re.match(r"vmov(ups|dqu) %ymm", line)] == []


@pytest.mark.parametrize("tile", [tile[:4] for tile in TILES if tile[3].endswith("mmla")], ids=str)
def test_matrix_loops_are_modelled_near_peak_on_neoverse_v2(tile):
    for loop in loops(*tile):
        cycles = assembly.modelled_cycles(require("llvm-mca"), loop, "neoverse-v2")
        assert assembly.count(loop, tile[3]) / cycles >= 0.9 * 4  # four pipes


@pytest.mark.parametrize(
    ("target", "op", "instruction"),
    [
        ("avx512-bf16", "rms_norm", "vcvtne2ps2bf16"),
        ("avx512-bf16", "rms_norm", "vmovnt"),
        ("avx512-bf16", "attention", "vcvtne2ps2bf16"),
        ("llvm -mattr=+bf16", "rms_norm", "bfcvtn"),
        ("llvm -mattr=+bf16", "attention", "bfcvtn"),
        ("llvm -mattr=+bf16", "gemm_rowpairs_x8", "bfmmla"),
        ("neon", "dynamic_quant", "sqxtn"),
        ("generic-x86", "dynamic_quant", "packsswb"),
    ],
)
def test_conversions_are_native(target, op, instruction):
    assert assembly.count(listing(op, BF16, target), instruction)


@pytest.mark.parametrize(
    ("stage", "expected"),
    [("te", "product"), ("tir", "tecore_bfmmla"), ("llvm", "neon.bfmmla"), ("asm", "\tbfmmla")],
)
def test_show(stage, expected, capsys):
    assert main(["show", "linear", "--target", "llvm -mattr=+bf16", "--stage", stage]) == 0
    shown = capsys.readouterr().out
    assert expected in shown
    assert "config from default" in shown


@pytest.mark.parametrize("op", ["rms_norm_quant", "rotary_embedding", "attention", "quant_linear"])
def test_show_prints_definitions_that_name_no_instruction(op, capsys):
    assert main(["show", op, "--target", "avx512-bf16", "--stage", "te"]) == 0
    definitions = capsys.readouterr().out.split("\n", 2)[2]
    assert "T.sblock" in definitions
    assert "tecore_" not in definitions


def test_show_refuses_unknown_names(capsys):
    assert main(["show", "softplus"]) == 1
    assert "rms_norm" in capsys.readouterr().err


def test_show_prints_the_grouped_product_that_is_lowered(capsys):
    assert main(["show", "grouped_linear/Q4_K", "--target", "avx2", "--stage", "te"]) == 0
    shown = capsys.readouterr().out
    assert all(f'T.sblock("{name}")' in shown for name in ("codes", "levels", "sums", "totals"))
    assert "written_as_tir" in shown
