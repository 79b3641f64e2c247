"""vLLM's compiled CPU ops, loaded without importing vLLM itself."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
import weakref
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tecore.bench.calls import Contender, in_turn
from tecore.bench.peers import Peer, Work
from tecore.bench.peers.tensors import Tensor, array, tensor, tensors, writing
from tecore.catalog.recurrent_ops import PANEL, matrices_of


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
            "static_quant": [_static_quant],
            "dynamic_quant": [_dynamic_quant],
            "silu_and_mul": [_silu_and_mul],
            "rotary_embedding": [_rotary],
            "linear": [_linear],
            "quant_linear": [_quant_linear],
            "cache_write": [_cache_write],
            "attention": [_attention],
            "mla_decode": [_mla_decode],
            "gated_delta_rule": [_delta_rule],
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


def _bound_norm(work: Work) -> tuple[Callable[[], Any], Tensor]:
    x, residual, weight = tensors(work, "input", "residual", "weight")
    if work["residual"] is not None:
        return _op("fused_add_rms_norm", x, residual, weight, work["epsilon"]), x
    out = torch.empty_like(x)
    return _op("rms_norm", out, x, weight, work["epsilon"]), out


def _bound_quant(x: Tensor, symmetric: bool) -> tuple[Callable[[], Any], list[Tensor]]:
    values, scale = torch.empty_like(x, dtype=torch.int8), torch.empty(len(x), 1)
    azp = None if symmetric else torch.empty_like(scale, dtype=torch.int32)
    return _op("dynamic_scaled_int8_quant", values, x, scale, azp), [values, scale, azp]


def _norm(work: Work) -> Contender:
    return writing(*_bound_norm(work))


def _norm_then_quant(work: Work) -> Contender:
    """Two calls, as vLLM has no fused kernel for CPUs."""
    norm, normed = _bound_norm(work)
    quant, outputs = _bound_quant(normed, work["azp"] is None)
    return writing(_both(norm, quant), *outputs)


def _static_quant(work: Work) -> Contender:
    out, x, scale, azp = tensors(work, "out", "input", "scale", "azp")
    return writing(_op("static_scaled_int8_quant", out, x, scale, azp), out)


def _dynamic_quant(work: Work) -> Contender:
    run, outputs = _bound_quant(tensors(work, "input")[0], work["azp"] is None)
    return writing(run, *outputs)


def _silu_and_mul(work: Work) -> Contender:
    (x,) = tensors(work, "input")
    out = x.new_empty(work["out"].shape)
    return writing(_op("silu_and_mul", out, x), out)


def _rotary(work: Work) -> Contender:
    query, key, positions, table = tensors(work, "query", "key", "positions", "cos_sin_cache")
    query, key = torch.cat([query, key], dim=1).tensor_split([query.shape[1]], dim=1)
    run = _op("rotary_embedding", positions, query, key, work["head_size"], table, work["is_neox"])
    return writing(run, query, key)


def _handlers(work: Work, create: Callable[[], int]) -> list[Tensor]:
    """One for each copy of the weights, released when its tensor is dropped."""
    handlers = [torch.tensor(create()) for _ in range(work.copies)]
    for handler in handlers:
        weakref.finalize(handler, _op("release_dnnl_matmul_handler", int(handler)))
    return handlers


def _linear(work: Work) -> Contender:
    x, weight, bias = tensors(work, "input", "weight", "bias")
    out = x.new_empty(work["out"].shape)
    handlers = _handlers(work, _op("create_onednn_mm_handler", weight.t(), 4))
    run = in_turn([_op("onednn_mm", out, x, bias, handler) for handler in handlers])
    return writing(run, out, period=work.copies)


def _quant_linear(work: Work) -> Contender:
    x, weight, weight_scale, bias = tensors(work, "input", "weight", "weight_scale", "bias")
    out = x.new_empty(work["out"].shape)
    quant, quantised = _bound_quant(x, work["symmetric"])
    azp_adj = None if work["symmetric"] else weight.sum(dim=1) * weight_scale
    form = x.dtype, True, not work["symmetric"], 4
    create = _op("create_onednn_scaled_mm_handler", weight.t(), weight_scale, *form)
    product = partial(_op, "onednn_scaled_mm", out, *quantised, azp_adj, bias)
    run = _both(quant, in_turn([product(handler) for handler in _handlers(work, create)]))
    # A handler holds only a pointer to the scales.
    return writing(run, out, owner=weight_scale, period=work.copies)


def _isa(work: Work) -> str:
    """The best of vLLM's attention kernels for these sizes."""
    if work.case.spec["head_dim"] % 32 or work["block_size"] % 32:
        return "vec16"
    if platform.machine() == "aarch64":
        return "neon"
    amx = (
        work.case.spec.dtype == "bfloat16"
        and torch.cpu._is_amx_tile_supported()
        and torch.cpu._init_amx()
    )
    return "amx" if amx else "vec"


def _bound_write(work: Work) -> tuple[Callable[[], Any], Tensor]:
    key, value, slots = tensors(work, "key", "value", "slot_mapping")
    caches = key.new_zeros(2, work["blocks"], key.shape[1], work["block_size"], key.shape[2])
    return _op("cpu_attn_reshape_and_cache", key, value, *caches, slots, _isa(work)), caches


def _cache_write(work: Work) -> Contender:
    write, caches = _bound_write(work)
    # Each library orders a slab in its own way.
    return replace(
        writing(write, *caches), comparable=lambda a: np.sort(a.reshape(*a.shape[:2], -1))
    )


def _mla_decode(work: Work) -> Contender:
    out, query, cache, *batch = tensors(
        work, "out", "query", "kv_cache", "block_tables", "seq_lens"
    )
    return writing(_op("mla_decode_kvcache", out, query, cache, work["scale"], *batch), out)


def _attention(work: Work) -> Contender:
    write, caches = _bound_write(work)
    write()
    query, starts, lengths, table = tensors(
        work, "query", "query_start_loc", "seq_lens", "block_table"
    )
    slopes, sinks = tensors(work, "alibi_slopes", "sinks")
    out, window = torch.empty_like(query), work["window_size"]
    heads, dim = (work["num_heads_q"], work["num_heads_kv"]), query.shape[2]
    plan = torch.ops._C.get_scheduler_metadata(
        len(lengths), *heads, dim, lengths, query.dtype, starts,
        True, window, _isa(work), True, None,
    )  # fmt: skip
    run = _op(
        "cpu_attention_with_kv_cache", query, *caches, out, starts, lengths, dim**-0.5,
        True, slopes, window, table, work["softcap"], plan, sinks, None,
    )  # fmt: skip
    return writing(run, out)


def _delta_rule(work: Work) -> Contender:
    """As vLLM's layer calls it: a fused op for decodes, and its gates and chunks for a prefill."""
    query, key, value, a, b, bias = tensors(work, "query", "key", "value", "a", "b", "bias")
    rows, a_log = (query[None], key[None], value[None]), tensor(np.log(-work["rate"]))
    starts, slots = tensor(work["starts"]), tensor(work["slots"][:, 0])
    bias, value_dim = bias.to(query.dtype), value.shape[-1]
    first = tensor(matrices_of(work["states"], value_dim)).contiguous()
    pools = [first, *(first.clone() for _ in range(work.copies - 1))]

    def decode(states: Tensor) -> Callable[[], Any]:
        arguments = a_log, bias, *rows, a, b, states, slots, starts, True, 1.0, 20.0
        return _op("fused_sigmoid_gating_delta_rule_update_cpu", *arguments)

    gates = _op("fused_gdn_gating_cpu", a_log, a, b, bias)
    chunks = torch.ops._C.chunk_gated_delta_rule_cpu.default

    def prefill() -> Tensor:
        return chunks(*rows, *gates(), first, True, starts, False, True, slots, 1e-6)[0]

    def outputs(out: Tensor) -> list[Any]:
        panels = first.unflatten(-1, (-1, PANEL)).transpose(-3, -2)
        return [array(out.reshape(value.shape)), array(panels)]

    if work.case.regime == "prefill":
        return Contender(prefill, outputs)
    return Contender(in_turn([decode(each) for each in pools]), outputs, period=work.copies)
