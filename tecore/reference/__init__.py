"""What each op should give, and how close a kernel must come, in NumPy alone.

Nothing here shares code with the kernels. A reference returns an object whose `check` raises
`MismatchError` for a result outside the op's bound:

    reference.rms_norm(x, weight, 1e-6).check(tecore.rms_norm(x, weight, 1e-6))
"""

from tecore.reference.attention import attention
from tecore.reference.bounds import FLOAT_DTYPES, Expected, MismatchError, check_equal, ulp
from tecore.reference.matmul import linear, quant_linear, scaled_mm
from tecore.reference.quant import check_norm_quant, dynamic_quant, static_quant
from tecore.reference.rowwise import fused_add_rms_norm, rms_norm, rotary_embedding, silu_and_mul

__all__ = [
    "FLOAT_DTYPES",
    "Expected",
    "MismatchError",
    "attention",
    "check_equal",
    "check_norm_quant",
    "dynamic_quant",
    "fused_add_rms_norm",
    "linear",
    "quant_linear",
    "rms_norm",
    "rotary_embedding",
    "scaled_mm",
    "silu_and_mul",
    "static_quant",
    "ulp",
]
