"""vLLM's compiled CPU ops, loaded without importing vLLM itself."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tecore.bench.peers import Peer
from tecore.bench.peers.tensors import Tensor, tensors, writing
from tecore.bench.workloads import (
    Attention,
    CacheWrite,
    Call,
    Inputs,
    Matmul,
    Norm,
    NormQuant,
    Quant,
    Rotary,
    SiluAndMul,
)
from tecore.bench.workloads.base import in_turn
from tecore.bench.workloads.rowwise import EPSILON


def load() -> Peer:
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise ImportError("the vllm package has no files")
    package = Path(spec.origin).parent
    torch.ops.load_library(str(_library(package)))
    # The distribution's name depends on who built it.
    found = (
        importlib.metadata.Distribution.at(path).version
        for path in package.parent.glob("vllm*.dist-info")
    )
    return Peer(
        "vLLM",
        next(found, ""),
        {
            "rms_norm": [_norm],
            "fused_add_rms_norm": [_norm],
            "rms_norm_quant": [_norm_then_quant],
            "fused_add_rms_norm_quant": [_norm_then_quant],
            "static_quant": [_quant],
            "dynamic_quant": [_quant],
            "silu_and_mul": [_silu_and_mul],
            "rotary_embedding": [_rotary],
            "linear": [_linear],
            "quant_linear": [_quant_linear],
            "cache_write": [_cache_write],
            "attention": [_attention],
        },
    )


def _library(package: Path) -> Path:
    """An x86 wheel has a build for each ISA level, and too high a one kills the process."""
    plain = package / "_C.abi3.so"
    if platform.machine() != "x86_64" or torch.cpu._is_avx512_bf16_supported():
        return plain
    if not torch.cpu._is_avx2_supported():
        raise OSError("its kernels need AVX2")
    level = "AVX512" if torch.cpu._is_avx512_supported() else "AVX2"
    if not any(package.glob("_C_AVX*.so")):
        return plain  # built from source, for this machine
    return package / f"_C_{level}.abi3.so"


def _op(name: str, *arguments: Any) -> Callable[[], Any]:
    """Bound to its overload, so that torch's search for one is not timed."""
    return partial(getattr(torch.ops._C, name).default, *arguments)


def _both(first: Callable[[], Any], second: Callable[[], Any]) -> Callable[[], Any]:
    return lambda: (first(), second())


def _bound_norm(work: Norm, inputs: Inputs) -> tuple[Callable[[], Any], Tensor]:
    x, residual, weight = tensors(inputs, "x", "residual", "weight")
    if work.fused:
        return _op("fused_add_rms_norm", x, residual, weight, EPSILON), x
    out = torch.empty_like(x)
    return _op("rms_norm", out, x, weight, EPSILON), out


def _bound_quant(x: Tensor, symmetric: bool) -> tuple[Callable[[], Any], list[Tensor]]:
    values, scale = torch.empty_like(x, dtype=torch.int8), torch.empty(len(x), 1)
    azp = None if symmetric else torch.empty_like(scale, dtype=torch.int32)
    return _op("dynamic_scaled_int8_quant", values, x, scale, azp), [values, scale, azp]


def _norm(work: Norm, inputs: Inputs) -> Call:
    return writing(*_bound_norm(work, inputs))


def _norm_then_quant(work: NormQuant, inputs: Inputs) -> Call:
    """Two calls, as vLLM has no fused kernel for CPUs."""
    norm, normed = _bound_norm(work, inputs)
    quant, outputs = _bound_quant(normed, work.symmetric)
    return writing(_both(norm, quant), *outputs)


def _quant(work: Quant, inputs: Inputs) -> Call:
    x, scale, azp = tensors(inputs, "x", "scale", "azp")
    if work.static:
        out = torch.empty_like(x, dtype=torch.int8)
        return writing(_op("static_scaled_int8_quant", out, x, scale, azp), out)
    run, outputs = _bound_quant(x, work.symmetric)
    return writing(run, *outputs)


def _silu_and_mul(work: SiluAndMul, inputs: Inputs) -> Call:
    (x,) = tensors(inputs, "x")
    out = x.new_empty(work.tokens, work.width)
    return writing(_op("silu_and_mul", out, x), out)


def _rotary(work: Rotary, inputs: Inputs) -> Call:
    x, positions, table = tensors(inputs, "x", "positions", "table")
    query, key = x.tensor_split([work.query_width], dim=1)
    return writing(
        _op("rotary_embedding", positions, query, key, work.head_dim, table, work.neox), x
    )


def _handlers(work: Matmul, create: Callable[[], int]) -> list[Tensor]:
    """One for each copy of the weights, released when its tensor is dropped."""
    handlers = [torch.tensor(create()) for _ in range(work.copies)]
    for handler in handlers:
        weakref.finalize(handler, _op("release_dnnl_matmul_handler", int(handler)))
    return handlers


def _linear(work: Matmul, inputs: Inputs) -> Call:
    x, weight, bias = tensors(inputs, "x", "weight", "bias")
    out = x.new_empty(work.m, work.n)
    handlers = _handlers(work, _op("create_onednn_mm_handler", weight.t(), 4))
    run = in_turn([_op("onednn_mm", out, x, bias, handler) for handler in handlers])
    return writing(run, out, period=work.copies)


def _quant_linear(work: Matmul, inputs: Inputs) -> Call:
    x, weight, weight_scale, bias = tensors(inputs, "x", "weight", "weight_scale", "bias")
    out = x.new_empty(work.m, work.n)
    quant, quantised = _bound_quant(x, work.symmetric)
    azp_adj = None if work.symmetric else weight.sum(dim=1) * weight_scale
    form = x.dtype, True, not work.symmetric, 4
    create = _op("create_onednn_scaled_mm_handler", weight.t(), weight_scale, *form)
    product = partial(_op, "onednn_scaled_mm", out, *quantised, azp_adj, bias)
    run = _both(quant, in_turn([product(handler) for handler in _handlers(work, create)]))
    # A handler holds only a pointer to the scales.
    return writing(run, out, owner=weight_scale, period=work.copies)


def _isa(work: Attention | CacheWrite) -> str:
    """The best of vLLM's attention kernels for these sizes."""
    if work.head_dim % 32 or work.block_size % 32:
        return "vec16"
    if platform.machine() == "aarch64":
        return "neon"
    amx = work.dtype == "bfloat16" and torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()
    return "amx" if amx else "vec"


def _bound_write(work: Attention | CacheWrite, inputs: Inputs) -> tuple[Callable[[], Any], Tensor]:
    key, value, slots = tensors(inputs, "key", "value", "slots")
    caches = key.new_zeros(2, *work.cache_shape)
    return _op("cpu_attn_reshape_and_cache", key, value, *caches, slots, _isa(work)), caches


def _cache_write(work: CacheWrite, inputs: Inputs) -> Call:
    write, caches = _bound_write(work, inputs)
    return writing(write, *caches)


def _attention(work: Attention, inputs: Inputs) -> Call:
    write, caches = _bound_write(work, inputs)
    write()
    query, starts, lengths, table = tensors(inputs, "query", "starts", "lengths", "table")
    slopes, sinks = tensors(inputs, "alibi_slopes", "sinks")
    out, window = torch.empty_like(query), work.window or -1
    plan = torch.ops._C.get_scheduler_metadata(
        len(lengths), work.heads, work.kv_heads, work.head_dim, lengths, query.dtype, starts,
        True, window, _isa(work), True, None,
    )  # fmt: skip
    run = _op(
        "cpu_attention_with_kv_cache", query, *caches, out, starts, lengths, work.head_dim**-0.5,
        True, slopes, window, table, work.softcap, plan, sinks, None,
    )  # fmt: skip
    return writing(run, out)
