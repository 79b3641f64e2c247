"""Checks that a library's grouped products give a row the same bits whatever rows are beside it.

Usage: python row_independence.py LIBRARY TYPE...
"""

import sys

import numpy as np

import tecore
from tecore.formats.weights import FORMATS

tecore.load(sys.argv[1])
rng = np.random.default_rng(0)
for kind in sys.argv[2:]:
    form = FORMATS[kind]
    size = 40, 768 // form.block * form.file_bytes
    data = rng.integers(0, 256, size, np.uint8) & 0xBB  # so that every scale is finite
    layer = tecore.GroupedLinear.from_gguf(data, kind)
    x = rng.standard_normal((43, 768), np.float32)
    whole = layer(x)
    for rows in 1, 2, 3, 9:
        np.testing.assert_array_equal(layer(x[-rows:]), whole[-rows:], f"{kind}, {rows} rows")
