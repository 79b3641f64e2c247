"""CPU kernels for LLM inference, compiled and tensorized by Apache TVM.

The names below, `tecore.ops`, `tecore.bfmmla` and `tecore.torch` are public. The rest may change.
"""

import importlib
from types import ModuleType

from tecore import bfmmla, ops
from tecore._version import __version__
from tecore.api.dispatch import kernels, load
from tecore.api.experts import Experts
from tecore.api.fp8 import Fp8Linear
from tecore.api.functional import (
    Quantized,
    dynamic_scaled_int8_quant,
    fused_add_rms_norm,
    fused_add_rms_norm_quant,
    rms_norm,
    rms_norm_quant,
    rotary_embedding,
    silu_and_mul,
    static_scaled_int8_quant,
)
from tecore.api.grouped import GroupedLinear
from tecore.api.kv_cache import AttentionPlan, KVCache, attention
from tecore.api.layers import Linear, QuantLinear
from tecore.api.recurrent import causal_conv, gated_delta_rule, mamba2_scan
from tecore.api.routing import route
from tecore.api.rowwise import (
    RowwiseOp,
    gelu,
    gelu_and_mul,
    gelu_quick,
    gelu_tanh,
    gelu_tanh_and_mul,
    gemma_rms_norm,
    layer_norm,
    rowwise,
)
from tecore.api.score import Score, score
from tecore.compiler.request import CompileError
from tecore.export.fleet import build
from tecore.models.decoder import Decoder
from tecore.models.family import Gguf, family
from tecore.runtime.dnnl_library import OneDnnUnavailable
from tecore.runtime.host import get_num_threads, set_num_threads
from tecore.runtime.kernel import KernelInfo
from tecore.runtime.library import Library
from tecore.runtime.manifest import LibraryError
from tecore.text.tokenizer import Tokenizer


def __getattr__(name: str) -> ModuleType:
    if name == "torch":  # on first use, since torch is optional and slow to import
        return importlib.import_module("tecore.torch")
    raise AttributeError(f"module 'tecore' has no attribute {name!r}")


__all__ = [
    "AttentionPlan",
    "CompileError",
    "Decoder",
    "Experts",
    "Fp8Linear",
    "Gguf",
    "GroupedLinear",
    "KVCache",
    "KernelInfo",
    "Library",
    "LibraryError",
    "Linear",
    "OneDnnUnavailable",
    "QuantLinear",
    "Quantized",
    "RowwiseOp",
    "Score",
    "Tokenizer",
    "__version__",
    "attention",
    "bfmmla",
    "build",
    "causal_conv",
    "dynamic_scaled_int8_quant",
    "family",
    "fused_add_rms_norm",
    "fused_add_rms_norm_quant",
    "gated_delta_rule",
    "gelu",
    "gelu_and_mul",
    "gelu_quick",
    "gelu_tanh",
    "gelu_tanh_and_mul",
    "gemma_rms_norm",
    "get_num_threads",
    "kernels",
    "layer_norm",
    "load",
    "mamba2_scan",
    "ops",
    "rms_norm",
    "rms_norm_quant",
    "rotary_embedding",
    "route",
    "rowwise",
    "score",
    "set_num_threads",
    "silu_and_mul",
    "static_scaled_int8_quant",
]
