"""AMD's kernels for PyTorch."""

from __future__ import annotations

from functools import partial

import torch
import zentorch

from tecore.bench.calls import Contender, in_turn
from tecore.bench.peers import Peer, Work
from tecore.bench.peers.tensors import returning, tensors, unpaged, writing

_ops = torch.ops.zentorch


def load() -> Peer:
    matmul = [partial(_matmul, prepacked=flag) for flag in (True, False)]
    return Peer(
        "zentorch",
        zentorch.__version__,
        {
            "rms_norm": [_norm],
            "fused_add_rms_norm": [_norm],
            "linear": matmul,
            "quant_linear": matmul,
            "attention": [_attention],
        },
    )


def _require(work: Work) -> None:
    """Refuse what zentorch would not: it logs and carries on, or dies of an illegal instruction."""
    if work.case.arithmetic == "int8" and not torch.cpu._is_vnni_supported():
        raise NotImplementedError("its int8 matmul needs AVX-512 VNNI")
    needs_fp16 = work.case.spec.dtype == "float16" and work["query"] is None
    if needs_fp16 and not torch.cpu.get_capabilities().get("avx512_fp16"):
        raise NotImplementedError("its float16 kernels need AVX-512 FP16")


def _norm(work: Work) -> Contender:
    _require(work)
    x, residual, weight = tensors(work, "input", "residual", "weight")
    if work["residual"] is not None:
        return writing(
            partial(_ops.zentorch_add_rms_norm_.default, x, weight, residual, work["epsilon"]), x
        )
    return returning(partial(_ops.zentorch_rms_norm.default, x, weight, work["epsilon"]))


def _matmul(work: Work, prepacked: bool) -> Contender:
    _require(work)
    x, weight, scale, bias = tensors(work, "input", "weight", "weight_scale", "bias")
    out = x.new_empty(work["out"].shape)
    if scale is not None:
        op, pack = _ops.zentorch_dynamic_qlinear, _ops.zentorch_weight_prepack_for_dynamic_qlinear
    else:
        op, pack = _ops.zentorch_linear_unary, _ops.zentorch_weight_prepack_for_linear
    others = (scale, bias) if scale is not None else (bias,)
    runs = []
    for _ in range(work.copies):
        copy = pack(weight) if prepacked else weight.clone()
        runs.append(partial(op.out, x, copy, *others, is_weight_prepacked=prepacked, out=out))
        if len(runs) == 1:
            runs[0]()  # if this CPU is refused, find out before making the other copies
    return writing(in_turn(runs), out, period=work.copies)


def _attention(work: Work) -> Contender:
    sdpa = _ops.zentorch_sdpa.default
    return unpaged(work, lambda q, k, v, causal: sdpa(q, k, v, 0.0, causal)[0])
