"""Prints how evenly a Decoder's step is shared among many threads, on any machine.

    python tests/models/step_shares.py

The real kernels are compiled with two changes. A stage runs its tasks one after another, and the
innermost loops report their work instead of doing it. So every cut is the kernels' own, and no
weight is touched. Items from a queue go to whichever thread has had least.

Work is counted in multiply-adds, with a weight's or a key's load priced as the kernels price it,
and each element of a row-wise sweep priced as a weight. What every thread repeats (a matmul's
prologue) is left out, as are barriers and the help that neighbours give in a prefill.
"""

import contextlib
import ctypes
import heapq
import importlib
import itertools
import json
import os
import tempfile
from array import array
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np

from tecore.compiler.worker import trim_imports

trim_imports()

import tecore  # noqa: E402
from tecore import ir  # noqa: E402
from tecore.api import dispatch  # noqa: E402
from tecore.compiler import lowering, pool  # noqa: E402
from tecore.formats.kv import GROUP  # noqa: E402
from tecore.formats.weights import weight_format  # noqa: E402
from tecore.models import mixture, projections  # noqa: E402
from tecore.models.checkpoints.declared import DeclaredCheckpoint  # noqa: E402
from tecore.models.decoder import options_of  # noqa: E402
from tecore.models.matrices import Blocks  # noqa: E402
from tecore.models.presets import PRESET_CONFIGS  # noqa: E402
from tecore.models.states.store import Snapshot  # noqa: E402
from tecore.models.tracer import trace_model  # noqa: E402
from tecore.runtime import arrays  # noqa: E402
from tecore.schedules.attention import item, plan  # noqa: E402
from tecore.schedules.gemm import driver, forms, grouped, packing, plain, routed, sharing  # noqa: E402
from tecore.schedules.rowwise.sweeps import RowSchedule  # noqa: E402

MODELS = {
    "llama-3-8b": PRESET_CONFIGS["llama-3-8b"],
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
}
# Sequences, their cached tokens, and their new ones.
STEPS = {"decode": (1, 2047, 1), "batch": (16, 127, 1), "prefill": (1, 0, 512)}
THREADS = 16, 64, 96
NODES, HEAD_DIM = 4, 128
STAGE, TASK, ITEM, READ, PACKED, END = range(6)
ELEMENT = 1 + sharing.FETCH_COST


@dataclass
class Stage:
    name: str
    loads: list[int]
    items: list[int] = field(default_factory=list)

    def settled(self):
        loads = sorted(self.loads)
        for work in self.items:
            heapq.heapreplace(loads, loads[0] + work)
        return max(loads), sum(loads) / len(loads)


class Trace:
    """What the kernels report."""

    def __init__(self):
        self.names, self.packers, self.work = [], {}, ctypes.c_int64()
        self.start(1)

    def start(self, threads):
        self.threads, self.stages, self.reads = threads, [], []
        self._task = self._queued = None

    def hear(self, event, a, b, c):
        work, self.work.value = self.work.value, 0
        if self._queued:
            self.stages[-1].items[-1] += work
        elif self._task is not None:
            self.stages[-1].loads[self._task] += work
        else:
            assert not work, "work was done outside any stage"
        if event == STAGE:
            self.stages.append(Stage(self.names[a], [0] * self.threads))
        elif event in (TASK, END):
            self._task, self._queued = a if event == TASK else None, False
        elif event == ITEM:
            self._queued = True
            self.stages[-1].items.append(0)
        elif event == PACKED:
            self.packers[a] = self._task
        elif event == READ:
            self.reads += [(a + nth * b, self._task) for nth in range(c)]
        return 0

    def local_share(self):
        """Of the panels read, those that were packed on the reader's node."""
        starts = np.array(sorted(self.packers))
        addresses, readers = np.array(self.reads).T
        panels = starts[np.searchsorted(starts, addresses, "right") - 1]
        packers = np.array([self.packers[each] for each in panels.tolist()])
        return np.mean(packers * NODES // self.threads == readers * NODES // self.threads)


TRACE = Trace()
_CALLBACK = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(TRACE.hear)


def report(event, *values):
    ir.invoke(ir.index(ctypes.cast(_CALLBACK, ctypes.c_void_p).value), event, *values)


def count(work):
    total = ir.Pointer(ir.index(ctypes.addressof(TRACE.work)), "int64")
    total[0] += work


def instrument():
    def after(owner, name, extra):
        original = getattr(owner, name)
        setattr(owner, name, lambda *a, **k: (original(*a, **k), extra(*a, **k))[0])

    def nothing(*_, **__):
        pass

    @contextlib.contextmanager
    def in_turn(tasks):
        report(STAGE, len(TRACE.names) - 1)
        with ir.loop(tasks) as task:
            report(TASK, task)
            yield task
        report(END)

    @contextlib.contextmanager
    def each_panel(*arguments, real=packing.each_panel, **options):
        with real(*arguments, **options) as found:
            report(PACKED, found[0].address)
            with ir.captured():
                yield found

    def multiply(product, rows, weights, panels):
        columns = panels * product.panels.columns
        count((rows + sharing.FETCH_COST) * columns * product.k)
        if not TRACE.names[-1].startswith("routed"):
            report(READ, weights.address, product.scratch.panel_bytes, panels)

    def merge(section, results, stride, rows, panel, columns, lanes, real=sharing.Section.merge):
        whole = real(section, results, stride, rows, panel, columns, lanes)
        with ir.when(ir.select(whole, section.count, 0) > 1):
            count(section.count * rows * (columns[1] - columns[0]) * sharing.MERGE_COST)
        return whole

    def attend(schedule, groups, *_):
        keys = (groups.stop - groups.start) * GROUP
        report(ITEM)
        count((schedule.traced_rows + plan.KEY_COST) * keys * 2 * HEAD_DIM)

    def run_slice(self, *arguments, real=routed._Routed._run_slice):
        report(ITEM)
        real(self, *arguments)

    def compile_kernel(request):
        TRACE.names.append(request.spec.op)
        context, record = lowering.schedule(request)
        unoptimised = SimpleNamespace(llvm=request.target.llvm | {"opt-level": 0})
        return record, lowering.object_code(lowering.generate_code(context.module, unoptimised))

    ir.parallel, packing.each_panel, lowering.compile_kernel = in_turn, each_panel, compile_kernel
    plain.PlainProduct.multiply = grouped.GroupedProduct.multiply = multiply
    sharing.Section.merge, item.ItemSchedule.run = merge, attend
    routed._Routed._run_slice = run_slice
    forms.FloatForm.prologue = forms.FloatForm.epilogue = nothing
    grouped.Activations.quantise = nothing
    driver._NEIGHBOURS = 0
    after(item.ItemSchedule, "open", lambda self, opened: setattr(self, "traced_rows", opened.rows))
    after(RowSchedule, "_sweep", lambda self, *_, **__: count(self.length * ELEMENT))
    dispatch.compiling = lambda *_: contextlib.nullcontext()  # one kernel at a time, for its name
    pool.run = lambda module, name, *args: getattr(importlib.import_module(module), name)(*args)


class Hollow(DeclaredCheckpoint):
    """With `kind`, every matrix but the routers has that GGUF type."""

    def __init__(self, config, kind):
        super().__init__(config)
        self.kind = kind

    def _matrix(self, module, *sizes):
        matrix, is_router = super()._matrix(module, *sizes), module.endswith(".gate")
        return replace(matrix, form=Blocks(self.kind)) if self.kind and not is_router else matrix


def hollow_layer(matrix):
    form = weight_format(matrix.format)
    row = np.zeros(matrix.k // form.block * form.file_bytes, np.uint8) if form.grouped else None
    row = np.zeros(matrix.k, arrays.NUMPY_DTYPES["bfloat16"]) if row is None else row
    rows = np.broadcast_to(row, (matrix.n, len(row)))
    return matrix.form.layer({"data": rows, "weight": rows})._fused()


def traced_steps(config, kind, threads, layers):
    """Each step's stages, and the share of a decode's weights that are read where they lie."""
    tecore.set_num_threads(threads)
    TRACE.packers.clear()
    TRACE.start(threads)
    checkpoint = Hollow(config | {"num_hidden_layers": layers}, kind)
    decoder = tecore.Decoder._of(trace_model(checkpoint), options_of("float16"))
    for scores in decoder._steps[False].memory.values():
        if scores.shape[1] == config.get("num_experts"):  # which no matmul will overwrite
            scores[...] = np.random.default_rng(0).standard_normal(scores.shape)
    steps = {}
    for name, (batch, cached, new) in STEPS.items():
        sequences = [decoder.sequence() for _ in range(batch)]
        for sequence in sequences:
            states = decoder._store.reserved(sequence._snapshot.states, 0, cached)
            sequence._snapshot = Snapshot(array("i", [0] * cached), cached, states)
        TRACE.start(threads)
        decoder.extend(sequences, [[0] * new] * batch)
        steps[name] = TRACE.stages, TRACE.local_share()
        del sequences, sequence, states
    return steps


def measure(model, kind, threads):
    config = MODELS[model]
    one, two = (traced_steps(config, kind, threads, layers) for layers in (1, 2))
    for step in STEPS:
        (stages, local), shorter = two[step], one[step][0]
        whole, last = (np.sum([each.settled() for each in run], 0) for run in (stages, shorter))
        busiest, mean = last + (whole - last) * (config["num_hidden_layers"] - 1)
        layer = [*stages[: 1 + len(stages) - len(shorter)], stages[-1]]
        yield {
            "case": f"{model} {kind or 'bfloat16'} {step} {threads}",
            "busiest": busiest / mean,
            "work": mean * threads,
            "local": local,
            "stages": [(each.name, *each.settled()) for each in layer],
        }


if __name__ == "__main__":
    instrument()
    projections.packed = mixture.packed = hollow_layer
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TECORE_CACHE_DIR"] = folder  # these kernels must not enter a real cache
        for case in itertools.product(MODELS, (None, "Q4_K"), THREADS):
            for result in measure(*case):
                print(json.dumps(result))
