"""From a request to TIR, LLVM IR and machine code."""

from __future__ import annotations

import functools
import importlib.metadata
import tempfile
import zlib
from pathlib import Path
from typing import Any

import tvm
from tvm import te, tirx

from tecore import intrinsics, ir
from tecore.compiler import routines, trials
from tecore.compiler.request import TVM_FFI_VERSION, TVM_VERSION, CompileError, Request
from tecore.ir.entry import Operand
from tecore.schedules import Context, build, space_of
from tecore.targets import Target

# TVM always describes its variables for a debugger, and the linker strips that. Following them
# through registers would take a seventh of the back end's time. (-live-debug-variables=0 would
# save more, but crashes LLVM for Arm.)
_NO_DEBUG_LOCATIONS = [
    "-livedebugvalues-input-bb-limit:uint=0",
    "-livedebugvalues-input-dbg-value-limit:uint=0",
]


@functools.cache
def _check_versions() -> None:
    for package, wanted in ("apache-tvm", TVM_VERSION), ("apache-tvm-ffi", TVM_FFI_VERSION):
        if (found := importlib.metadata.version(package)) != wanted:
            raise CompileError(
                f"tecore compiles with {package} {wanted}, but {found} is installed, and other "
                f"pairs of TVM and tvm-ffi crash. Run: pip install {package}=={wanted}"
            )


def new_module(target: Target) -> ir.Module:
    _check_versions()
    common = (Path(ir.__file__).parent / "wrappers.ll").read_text()
    return ir.Module(f"{common}\n{intrinsics.wrappers(target)}")


def schedule(request: Request, linked: bool = True) -> tuple[Context, dict[str, Any]]:
    """The kernel as TIR, and its record for a manifest. `linked` is with the support code."""
    spec, target = request.spec.compiled, request.layouts_of or request.target
    space, refusals = space_of(spec), []
    config = defaults = space.resolve(spec.tuned, target, {})
    for choice in request.choices:
        try:
            config = space.resolve(spec.tuned, target, choice.config)
            break
        except ValueError as error:
            refusals.append(str(error))
    symbol = spec.name
    if config != defaults:
        symbol += f"_{zlib.crc32(repr(config).encode()):08x}"
    knobs = space.knobs(spec.tuned, target) if request.trial == "live" else []
    live = [knob.name for knob in knobs if knob.live]
    context = Context(
        spec, target, config, new_module(request.target), symbol, live, request.target
    )
    if linked:
        routines.borrow(context.module)
    build(context)
    if request.trial:
        trials.export_in_turn(context)
    record = {
        "symbol": symbol,
        "micro_kernel": context.micro_kernel,
        "config": config,
        "refusals": refusals,
        "layout": context.layout,
        "parameters": [_describe(parameter) for parameter in context.parameters],
    }
    return context, record


def _describe(parameter: Any) -> dict[str, Any]:
    described = {"name": parameter.name, "dtype": parameter.dtype}
    if isinstance(parameter, Operand):
        described |= {name: getattr(parameter, name) for name in ("written", "optional", "may_be")}
        described["shape"] = list(parameter.shape)
    return described


def generate_code(module: ir.Module, target: Target) -> Any:
    """An LLVM module. The schedules leave nothing for TVM's usual pipeline to do, and some of its
    passes (32-bit indices, bfloat16 widening) would do harm."""
    machine = tvm.target.Target({**target.llvm, "cl-opt": _NO_DEBUG_LOCATIONS})
    functions = {name: body.with_attr("target", machine) for name, body in module.functions.items()}
    lowered = tirx.transform.LowerIntrin()(tvm.IRModule(functions))
    return tvm.get_global_func("target.build.llvm")(lowered, machine)


def object_code(llvm_module: Any) -> bytes:
    with tempfile.TemporaryDirectory(prefix="tecore-") as folder:
        path = Path(folder) / "kernel.o"
        llvm_module.write_to_file(str(path), "o")
        return path.read_bytes()


def compile_kernel(request: Request) -> tuple[dict[str, Any], bytes]:
    context, record = schedule(request)
    return record, object_code(generate_code(context.module, request.target))


def show(request: Request, stage: str) -> tuple[dict[str, Any], str]:
    """The kernel's record, and its text at one stage: te, tir, llvm or asm."""
    context, record = schedule(request)
    if stage == "te":
        texts = (_definition_text(tensors) for tensors, _ in context.module.definitions)
        return record, "\n\n".join(dict.fromkeys(texts))
    if stage == "tir":
        tiles = [each.script() for _, each in context.module.definitions if each is not None]
        whole = tvm.IRModule(context.module.functions).script()
        return record, "\n\n".join([*dict.fromkeys(tiles), whole])
    code = generate_code(context.module, request.target)
    return record, code.inspect_source("ll" if stage == "llvm" else "asm")


def _definition_text(definition: Any) -> str:
    inputs: dict[Any, Any] = {}
    pending = list(definition)
    while pending:
        tensor = pending.pop()
        if isinstance(tensor.op, te.PlaceholderOp):
            inputs[tensor.op] = tensor
        pending.extend(tensor.op.input_tensors)
    return str(te.create_prim_func([*inputs.values(), *definition]).script())
