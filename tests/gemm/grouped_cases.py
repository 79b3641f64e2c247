"""Random GGUF tensors, and their values according to the `gguf` package."""

import gguf
import numpy as np

from tecore.formats.gguf_types import GGUF_TYPES
from tecore.reference import grouped as reference
from tecore.reference.gguf_values import gguf_values as values_of

__all__ = ["KINDS", "block_of", "check_product", "random_tensor", "values_of"]

KINDS = [each.name for each in GGUF_TYPES]
# Where each type's float16 scales lie in a block, unless there is one at its start.
_HALVES = {
    **dict.fromkeys(("Q4_1", "Q5_1", "Q4_K", "Q5_K"), (0, 2)),
    **dict.fromkeys(("MXFP4", "NVFP4", "IQ1_M"), ()),
    "Q2_K": (80, 82),
    "Q3_K": (108,),
    "Q6_K": (208,),
    "TQ1_0": (52,),
    "TQ2_0": (64,),
}


def block_of(kind):
    """The weights and the bytes of one block."""
    return (64, 18) if kind == "Q2_0" else gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]


def random_tensor(rng, kind, n, blocks, fill=None):
    """Every code occurs, or all bytes are `fill`. Some scales are zero, negative or denormal."""
    data = rng.integers(0, 256, (n * blocks, block_of(kind)[1]), np.uint8)
    if fill is not None:
        data[...] = fill
    if kind == "MXFP4":
        data[:, 0] = rng.choice([0, 1, 118, 119, 120, 121], len(data))
    if kind == "NVFP4":
        data[:, :4] = rng.choice([0, 1, 7, 8, 13, 30, 0x8D], (len(data), 4))
    if kind == "IQ1_M":  # this clears the top bit of its scale's exponent
        data[:, 55] &= 0x9F
    for at in _HALVES.get(kind, (0,)):
        sizes = rng.choice([0, 1e-7, 1e-3, 1e-3, 1e-3], len(data))
        halves = (rng.standard_normal(len(data)) * sizes).astype(np.float16)
        data[:, at : at + 2] = halves.view(np.uint8).reshape(-1, 2)
    return data.reshape(n, -1)


def check_product(got, x, weight, bias=None, kind=None):
    """As in llama.cpp, types with blocks of 256 meet activations with a scale for each 256."""
    span = 256 if kind and block_of(kind)[0] == 256 else 32
    bound = 762 if kind and kind.startswith("IQ2") else 0
    reference.grouped_linear(x, *reference.terms_of(weight), bias, span, bound).check(got)
