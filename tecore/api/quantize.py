"""What each `quantize` word means, for `Experts`, `Decoder`, `accelerate` and the commands alike.

"int8"          W8A8: a scale for each row of weights; a scale and zero point for each token
"int8-grouped"  8 bits, and a scale for each 32 weights
"int4"          4 bits, and a scale and zero point for each 32 weights
"""

from __future__ import annotations

from typing import Any

from tecore.api.grouped import GroupedLinear
from tecore.api.layers import Layer, Linear, QuantLinear
from tecore.catalog.grouped import quantiser_of
from tecore.catalog.spec import Spec
from tecore.formats.weights import weight_format
from tecore.runtime.arrays import Array

QUANTIZE = ("int8", "int8-grouped", "int4")
GROUP_SIZE = 32


def check_quantize(quantize: Any) -> str | None:
    if quantize is not None and not (isinstance(quantize, str) and quantize in QUANTIZE):
        raise ValueError(f'quantize is {quantize!r}; wanted None, "int8", "int8-grouped" or "int4"')
    return quantize


def quantized_layer(
    weight: Array, quantize: str | None, bias: Array | None = None, backend: str = "te"
) -> Layer:
    """The layer that a word makes of a float `weight` [N, K]. None keeps the floats."""
    if check_quantize(quantize) is None:
        return Linear(weight, bias, backend)
    if quantize == "int8":
        # Activations after SiLU are lopsided, so a zero point buys accuracy.
        return QuantLinear(weight, None, bias, backend, symmetric=False)
    return GroupedLinear(weight, bias, bits=4 if quantize == "int4" else 8, group_size=GROUP_SIZE)


def quantiser_specs(quantize: str | None, dtype: str) -> list[Spec]:
    """The kernel with which `quantized_layer` quantises weights of `dtype`, if it does."""
    if quantize is None:
        return []
    if quantize == "int8":
        return [Spec("dynamic_quant", dtype)]
    return [quantiser_of(weight_format(quantize).name, dtype)]


def for_head(quantize: str | None) -> str | None:
    """The word for a model's head and embedding, whose errors go straight into the logits."""
    return None if quantize in (None, "int8") else "int8-grouped"
