"""Definition + target + config -> TIR. One function builds each op; one space holds its knobs."""

from __future__ import annotations

from collections.abc import Callable

from tecore.schedules import (
    attention,
    attention_plan,
    bfmmla,
    matmul,
    norms,
    onednn,
    packing,
    paging,
    probes,
    rotary,
    row_loop,
    row_ops,
)
from tecore.schedules.context import Context, Knob, Space
from tecore.spec import ROW_OPS, Spec

__all__ = ["SCHEDULES", "Context", "Knob", "Space", "space_of"]

SCHEDULES: dict[str, Callable[[Context], None]] = {
    "rms_norm": norms.norm,
    "fused_add_rms_norm": norms.norm,
    "rms_norm_quant": norms.norm,
    "fused_add_rms_norm_quant": norms.norm,
    "static_quant": row_ops.static_quant,
    "dynamic_quant": row_ops.dynamic_quant,
    "silu_and_mul": row_ops.silu_and_mul,
    "rotary_embedding": rotary.rotary_embedding,
    "pack_weights": packing.pack_weights,
    "linear": matmul.linear,
    "quant_linear": matmul.linear,
    "scaled_mm": matmul.linear,
    "onednn_linear": onednn.linear,
    "onednn_quant_linear": onednn.linear,
    "onednn_scaled_mm": onednn.linear,
    "attention": attention.attention,
    "attention_plan": attention_plan.plan,
    "cache_write": paging.cache_write,
    "reshape_q_2xk": bfmmla.reshape_q_2xk,
    "gemm_rowpairs_x8": bfmmla.gemm_rowpairs_x8,
    "peak_probe": probes.peak,
    "bandwidth_probe": probes.bandwidth,
}

_SPACES = {
    "matmul": matmul.SPACE,
    "attention": attention.SPACE,
    **dict.fromkeys(ROW_OPS, row_loop.SPACE),
}


def space_of(spec: Spec) -> Space:
    """The knobs of `spec.tuned`."""
    return _SPACES.get(spec.tuned.op, Space(lambda spec, target: []))
