"""PyTorch's own ops, run eagerly."""

from __future__ import annotations

from functools import partial

import torch
from torch.nn import functional

from tecore.bench.calls import Contender, in_turn
from tecore.bench.peers import Peer, Work, flex_attention
from tecore.bench.peers.tensors import Tensor, returning, tensors, unpaged


def load() -> Peer:
    return Peer(
        "PyTorch",
        str(torch.__version__),
        {
            "rms_norm": [_norm],
            "fused_add_rms_norm": [_norm],
            "silu_and_mul": [_silu_and_mul],
            "linear": [_prepacked_linear, _linear],
            "quant_linear": [_quant_linear],
            "attention": [_attention],
            "relative_bias": [flex_attention.relative_bias],
            "documents": [flex_attention.documents],
        },
    )


def _norm(work: Work) -> Contender:
    x, residual, weight = tensors(work, "input", "residual", "weight")
    norm = partial(torch.rms_norm, normalized_shape=x.shape[1:], weight=weight, eps=work["epsilon"])
    return returning(
        (lambda: norm(residual.add_(x))) if work["residual"] is not None else partial(norm, x)
    )


def _silu_and_mul(work: Work) -> Contender:
    gate, up = tensors(work, "input")[0].chunk(2, dim=1)
    return returning(lambda: functional.silu(gate).mul_(up))


def _linear(work: Work) -> Contender:
    x, weight, bias = tensors(work, "input", "weight", "bias")
    runs = [partial(functional.linear, x, weight.clone(), bias) for _ in range(work.copies)]
    return returning(in_turn(runs), work.copies)


def _prepacked_linear(work: Work) -> Contender:
    """What torch.compile makes of a linear layer with frozen weights."""
    x, weight, bias = tensors(work, "input", "weight", "bias")
    pack, op = torch.ops.mkldnn._reorder_linear_weight, torch.ops.mkldnn._linear_pointwise.default
    runs = [partial(op, x, pack(weight, len(x)), bias, "none", [], "") for _ in range(work.copies)]
    return returning(in_turn(runs), work.copies)


def _quant_linear(work: Work) -> Contender:
    # Elsewhere on x86 it is a plain loop, which nobody would serve with and which takes seconds.
    if torch.cpu._is_avx2_supported() and not torch.cpu._is_vnni_supported():
        raise NotImplementedError("its int8 matmul has an x86 kernel only for AVX-512 VNNI")
    x, weight, weight_scale, bias = tensors(work, "input", "weight", "weight_scale", "bias")

    def run(b: Tensor) -> Tensor:
        scale = x.abs().amax(dim=1, keepdim=True).float().div_(127)
        y = (torch._int_mm((x / scale).round_().to(torch.int8), b) * scale).mul_(weight_scale)
        return (y if bias is None else y.add_(bias)).to(x.dtype)

    runs = [partial(run, weight.clone().t()) for _ in range(work.copies)]
    return returning(in_turn(runs), work.copies)


def _attention(work: Work) -> Contender:
    sdpa = functional.scaled_dot_product_attention

    def attend(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
        if causal:
            return sdpa(query, key, value, is_causal=True, enable_gqa=True)
        # In a decode, a group's heads can pose as the queries of one head, and share its loads.
        grouped = query.view(len(query), work["num_heads_kv"], -1, work.case.spec["head_dim"])
        return sdpa(grouped, key, value).reshape(query.shape)

    return unpaged(work, attend)
