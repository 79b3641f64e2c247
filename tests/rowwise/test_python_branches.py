"""Python's own conditions in a traced function."""

import numpy as np
import pytest
from tvm import te

import tecore


def test_a_branch_on_the_index_is_refused():
    @tecore.rowwise
    def negate_first(x):
        return te.compute(x.shape, lambda j: -x[j] if j == 0 else x[j])

    with pytest.raises(tecore.CompileError, match="`j == 0`: Python cannot branch"):
        negate_first(np.ones(8, np.float32))


def test_comparisons_that_python_can_decide_are_left_alone():
    @tecore.rowwise
    def weighted(x, weight, gain: float):
        assert x.shape[0] == weight.shape[0] and gain != None  # noqa: E711
        return te.compute(x.shape, lambda j: x[j] * weight[j] * gain)

    assert weighted.elementwise
    assert te.var("a") != te.var("b")  # as TVM has it, outside a trace
