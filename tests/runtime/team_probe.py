"""A kernel of many small stages, which shows what the runtime does with them."""

import sys
from pathlib import Path

import numpy as np

import tecore
from tecore.api import dispatch
from tecore.catalog.spec import Spec

SPEC = Spec("stages", "float32")


def build(path):
    """Each task adds 1 to what its neighbour wrote in the stage before, and notes its thread."""
    sys.modules["torch"] = None  # tvm_ffi would import it
    from tecore import ir
    from tecore.compiler import export, link, lowering, support
    from tecore.ir.entry import Operand, Scalar, entry
    from tecore.runtime.manifest import KernelRecord

    target = dispatch.default_target()
    module = lowering.new_module(target)
    parameters = [
        Operand("sums", "int64", ("stages", "tasks"), written=True, dense_axes=2),
        Operand("who", "int64", ("stages", "tasks"), written=True, dense_axes=2),
        Operand("scratch_bytes", "int64", ("tasks",)),
        Scalar("standing", "int64"),
    ]
    with entry(module, SPEC.name, parameters) as call:
        tasks, led = call["tasks"], ir.Cell(0)
        with ir.team(ir.select(call.standing != 0, tasks, 1)), ir.loop(1, call["stages"]) as stage:
            led.add(1)
            with ir.parallel(tasks) as task:
                size = call.scratch_bytes.data[task]
                with ir.scratch(("uint8", size)) as (spare,):
                    spare.clear(size)
                    earlier = call.sums.data[(stage - 1) * tasks + (task + 1) % tasks]
                    call.sums.data[stage * tasks + task] = earlier + 1
                    call.who.data[stage * tasks + task] = ir.wrapper("pthread_self", "int64")
                    ir.finish()
        call.who.data[0] = led.get()
    described = [
        {"name": each.name, "dtype": each.dtype}
        | ({"shape": list(each.shape), "written": each.written} if hasattr(each, "shape") else {})
        for each in parameters
    ]
    manifest = export.manifest_of(target, [KernelRecord(SPEC, SPEC.name, "", {}, {}, described)])
    code = lowering.object_code(lowering.generate_code(module, target))
    Path(path).write_bytes(link.link([support.compile_support(target)[1], code], manifest))


def load(path):

    library = tecore.load(path)
    return library._kernel(library._manifest.kernels[0]).caller()


def arguments(stages, tasks, scratch_bytes=64):
    sums, who = np.zeros((2, stages, tasks), np.int64)
    sums[0] = np.arange(tasks) * 1000
    return sums, who, np.full(tasks, scratch_bytes)


def check(sums, who, team_size):
    stages, tasks = sums.shape
    stage, task = np.ogrid[:stages, :tasks]
    np.testing.assert_array_equal(sums, (task + stage) % tasks * 1000 + stage)
    assert who[0, 0] == stages - 1
    assert len(set(who[1:].flat)) == min(team_size, tasks)
    np.testing.assert_array_equal(who[1:], who[1:, np.arange(tasks) % team_size])


if __name__ == "__main__":
    build(sys.argv[1])
