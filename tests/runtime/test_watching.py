"""A trace follows whatever its function reads, and is not repeated while that stays the same."""

import gc
import types
import weakref

import numpy as np
import pytest
from tvm import te

import tecore
from tecore.api.program import Program
from tecore.runtime.watching import Traces

PRELUDE = """
import collections, dataclasses, functools, math, os, types
import numpy as np

@dataclasses.dataclass
class Config:
    cap: float = 1.0
    shared = 1.0
    def get(self): return self.cap
    def __call__(self): return self.get()
    @property
    def twice(self): return 2 * self.cap
    @classmethod
    def of_class(cls): return cls.shared

class Slots:
    __slots__ = "cap", "unset"

def helper(given): return given.cap
def with_default(given=[1.0]): return given[0]

config, slots, key = Config(), Slots(), "cap"
slots.cap = 1.0
limits, nested, row = {"cap": 1.0}, {"a": [types.SimpleNamespace(cap=1.0)]}, np.ones(3)
module = types.ModuleType("settings")
exec("CAP = 1.0\\ndef cap(): return CAP", vars(module))
bound, queue = functools.partial(helper, config), collections.deque([1.0])
view = limits.values()
"""
# What the function returns, and a change to it.
WATCHED = [
    ("config.cap", "config.cap = 50"),
    ("config.cap", "config = Config(3.0)"),
    ("config.cap", "config.cap = 1"),
    ("config.shared", "Config.shared = 2"),
    ("config.get()", "config.cap = 50"),
    ("config.get()", "Config.get = lambda self: 7"),
    ("config()", "config.cap = 50"),
    ("config.twice", "config.cap = 50"),
    ("Config.of_class()", "Config.shared = 2"),
    ("Config().shared", "Config.shared = 2"),
    ("helper(config)", "config.cap = 50"),
    ("helper(slots)", "slots.cap = 50"),
    ("getattr(config, key)", "config.cap = 50"),
    ("getattr(config, 'new', 0)", "config.new = 50"),
    ("config.new if hasattr(config, 'new') else 0", "config.new = 50"),
    ("(lambda: [config.cap for _ in 'a'])()", "config.cap = 50"),
    ("bound()", "config.cap = 50"),
    ("limits['cap']", "limits['cap'] = 50"),
    ("limits[key]", "limits['cap'] = 50"),
    ("limits.get('new', 0)", "limits['new'] = 50"),
    ("sum(limits.values())", "limits['new'] = 50"),
    ("nested['a'][0].cap", "nested['a'][0].cap = 50"),
    ("[each.cap for each in nested['a']]", "nested['a'][0].cap = 50"),
    ("with_default()", "with_default.__defaults__[0][0] = 50"),
    ("row[1]", "row[1] = 50"),
    ("math.sqrt(np.sum(row))", "row[1] = 50"),
    ("row.max()", "row[1] = 50"),
    ("module.CAP", "module.CAP = 50"),
    ("module.cap()", "module.CAP = 50"),
    ("abs(-1)", "abs = lambda value: 50"),
]
UNWATCHABLE = [
    ("getattr(module, key.upper())", "module.CAP = 50"),
    ("globals()[key + '_'] if key + '_' in globals() else 0", "cap_ = 50"),
    ("max(queue)", "queue.append(50)"),
    ("max(view)", "limits['cap'] = 50"),
]


def traced(expression):
    scope, runs = {"__name__": __name__}, []
    exec(f"{PRELUDE}\ndef function(): return {expression}", scope)

    def trace(form):
        runs.append(form)
        return scope["function"]()

    return Traces(scope["function"], trace), scope, runs


@pytest.mark.parametrize(("expression", "change"), WATCHED + UNWATCHABLE)
def test_a_change_is_noticed(expression, change):
    traces, scope, _ = traced(expression)
    before, version = repr(traces.get()), traces.version()
    assert traces.version() is version
    reads = traces.reads(version)
    assert all(read() is value for read, value in reads or ())
    exec(change, scope)
    assert reads is None or any(read() is not value for read, value in reads)
    assert traces.version() is not version
    assert repr(traces.get()) == repr(scope["function"]()) != before


@pytest.mark.parametrize("expression", dict(WATCHED))
def test_nothing_is_traced_twice_without_a_change(expression):
    traces, _, runs = traced(expression)
    for _ in range(3):
        traces.get()
    assert len(runs) == 1


def test_a_failed_trace_leaves_nothing_stale():
    traces, scope, _ = traced("1 / config.cap")
    version = traces.get() and traces.version()
    scope["config"].cap = 0
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            traces.get()
    assert traces.version() is not version
    scope["config"].cap = 4
    assert traces.get() == 0.25


def test_an_op_and_an_epilogue_follow_an_attribute():
    config, x = types.SimpleNamespace(cap=2.0), np.float32([[1, 10, 100]])
    op = tecore.rowwise(lambda x: te.compute(x.shape, lambda j: te.min(x[j], config.cap)))
    layer = tecore.Linear(np.eye(3, dtype=np.float32), backend="te", epilogue=op)
    for config.cap in 2.0, 50.0, 2.0:
        assert op(x).tolist() == layer(x).tolist() == np.minimum(x, config.cap).tolist()


def test_repeated_calls_follow_the_values_the_dtype_and_a_program():
    config, x = types.SimpleNamespace(cap=2.0), np.float32([[1, 10, 100]])
    op = tecore.rowwise(lambda kind: te.compute(kind.shape, lambda j: te.min(kind[j], config.cap)))
    for config.cap, dtype in (2.0, "f4"), (50.0, "f4"), (50.0, "f2"), (2.0, "f4"):
        given, wanted = x.astype(dtype), np.minimum(x, config.cap).tolist()
        for _ in range(3):
            assert op(given).dtype == dtype
            assert op(kind=given, out=np.zeros_like(given)).tolist() == wanted
    assert op(np.repeat(x, 2)[::2]).tolist() == wanted[0]
    with pytest.raises(TypeError, match="needs the argument 'kind'"):
        op()
    program, out = Program(), np.zeros_like(x)
    program.add(op, x, out=out)
    assert not out.any()
    program.run()
    assert out.tolist() == wanted


def test_a_dropped_op_keeps_nothing_that_it_read():
    class Model:
        def __init__(self):
            self.cap = 2.0
            self.op = tecore.rowwise(
                lambda x: te.compute(x.shape, lambda j: te.min(x[j], self.cap))
            )

    model = Model()
    for _ in range(2):
        assert model.op(np.float32([1, 10])).tolist() == [1, 2]
    model = weakref.ref(model)
    gc.collect()
    assert model() is None
