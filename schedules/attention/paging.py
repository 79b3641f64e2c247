"""Addresses in the KV cache, whose `PageLayout` follows from the micro-kernel.

Attention works on groups of 16 tokens, so the block size is a run-time value.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tecore import intrinsics, ir
from tecore.catalog.paged import format_of
from tecore.catalog.spec import MAX_BLOCK_SIZE, Spec
from tecore.formats.kv import GROUP, PageLayout
from tecore.intrinsics import MicroKernel
from tecore.intrinsics.fp8 import Fp8
from tecore.intrinsics.portable import cast, top_halves
from tecore.ir import Expr, Pointer
from tecore.ir.entry import Arguments, Operand, Parameter, Scalar
from tecore.ir.views import View
from tecore.schedules.context import Context
from tecore.targets import Target
from tecore.targets.amx import AMX_FORMS


def micro_kernels(spec: Spec, target: Target) -> list[MicroKernel]:
    """The float ones that round neither the queries nor the cache, best first."""
    stored, kernels = format_of(spec).storage, []
    # Every 8-bit code is exact in bfloat16.
    if spec.dtype == "bfloat16" and (stored == "bfloat16" or ir.ITEM_BYTES[stored] == 1):
        found = intrinsics.micro_kernels(target, "bfloat16")
        kernels = [each for each in found if each.instruction.a_dtype == "bfloat16"]
    # Widening bfloat16 in each strip costs little, but for AVX-512's two vector ports.
    widens = stored == "bfloat16" and "avx512" not in target.features
    return kernels + [
        each
        for each in intrinsics.micro_kernels(target, stored if widens else "float32")
        if each.instruction.a_dtype == "float32" and each.instruction.columns <= GROUP
    ]


def key_kernel(spec: Spec, target: Target, value_kernel: MicroKernel) -> MicroKernel:
    if not format_of(spec).own_scales:
        return value_kernel
    kernel = intrinsics.grouped_kernels(target, 255)[0]
    return replace(kernel, key_panel=min(kernel.columns, GROUP))


def chosen_kernel(spec: Spec, target: Target, name: int | str) -> MicroKernel:
    return next(kernel for kernel in micro_kernels(spec, target) if kernel.name == name)


class Pages:
    def __init__(self, context: Context) -> None:
        spec, target, self._unit = context.spec, context.target, context.unit
        self.format, self.head_dim = format_of(spec), spec["head_dim"]
        self.dtype, self.item_bytes = self.format.storage, ir.ITEM_BYTES[self.format.storage]
        self.fp8 = Fp8.of(self.format.fp8) if self.format.fp8 else None
        self.value_kernel = values = chosen_kernel(spec, target, context.config["micro_kernel"])
        self.key_kernel = keys = key_kernel(spec, target, values)
        self.key_depth, self.value_depth = keys.instruction.depth, values.instruction.depth
        self.key_panel, self.value_panel = keys.key_panel, values.value_panel
        self.key_offset = 128 if keys.instruction.b_dtype == "uint8" else 0
        self.amx = bool(context.config.get("amx")) and values.name in AMX_FORMS
        layout = PageLayout(
            *(self.value_depth, self.key_panel, self.value_panel, int(values.value_spans_block)),
            *(self.key_depth * self.format.own_scales, self.key_offset),
        )
        context.layout = layout.record()
        context.micro_kernel = "+".join(dict.fromkeys([keys.name, values.name]))

    def parameters(self, written: bool) -> list[Operand]:
        shape = ("blocks", "kv_heads", "block_size", self.format.row_length(self.head_dim))
        names = "key_cache", "value_cache"
        return [Operand(name, self.dtype, shape, written, dense_axes=2) for name in names]

    def scale_parameters(self) -> list[Parameter]:
        return [Scalar(name, "float32") for name in ("k_scale", "v_scale") if self.fp8]

    def check(self, call: Arguments) -> None:
        self.block_size = size = call["block_size"]
        message = (
            "key_cache has block size {}; "
            f"wanted a multiple of {GROUP} from {GROUP} to {MAX_BLOCK_SIZE}"
        )
        call.require(tirx.all(size % GROUP == 0, size > 0, size <= MAX_BLOCK_SIZE), message, size)
        for each in self.scale_parameters():
            scale = getattr(call, each.name)
            message = f"{each.name} is out of range; wanted a number from 1e-30 to 1e30"
            call.require(tirx.all(scale >= 1e-30, scale <= 1e30), message)

    def operand(self, stored: Expr) -> Expr:
        """Stored elements as the float instruction takes them. This is exact, but that fp8 comes
        out smaller by its `shortfall`."""
        narrow = self.value_kernel.instruction.b_dtype == "bfloat16"
        if self.fp8 and narrow:
            return self._unit.fp8_to_bfloat16(stored, self.fp8)
        if self.dtype == "int8":
            value = cast(cast(stored, "int32"), "float32")
        elif self.fp8:
            value = self._unit.widen(self.fp8.as_float16(stored), "float16")
        else:
            value = self._unit.widen(stored, self.dtype)
        return top_halves(value) if narrow else value

    def scales(self, slab: Pointer) -> Pointer:
        return (slab + self.block_size * self.head_dim).view("float32")

    def slab(self, cache: View, block: Expr, head: Expr) -> Pointer:
        return (cache.data + (block * cache.stride(0) + head * cache.stride(1))).fixed()

    def key_group(self, token: Expr) -> Expr:
        """Where the key panel starts whose first token is `token` of a block."""
        return token * self.head_dim

    def value_group(self, token: Expr) -> Expr:
        return token * (self.value_panel if self.value_kernel.value_spans_block else self.head_dim)

    @property
    def value_span(self) -> Expr:
        """Tokens in a V panel: the panel of dimension d starts d times this after its group."""
        return self.block_size if self.value_kernel.value_spans_block else GROUP

    def value_panels(self) -> list[tuple[int, int, int]]:
        """Runs of equal V panels, as (first dimension, last, width). The last may be narrow."""
        whole = self.head_dim // self.value_panel * self.value_panel
        runs = [(0, whole, self.value_panel), (whole, self.head_dim, self.head_dim - whole)]
        return [run for run in runs if run[0] < run[1]]

    def copy_values(self, source: Pointer, copy: Pointer, low: Expr, high: Expr) -> None:
        """Copy a group of V with zeros outside tokens [low, high), since 0 times NaN is NaN."""
        for first, last, width in self.value_panels():
            lanes = width * self.value_depth
            token = ir.pick(
                tirx.Ramp(0, 1, lanes), (lane % self.value_depth for lane in range(lanes))
            )
            with ir.loop(0, GROUP, self.value_depth) as step:
                bounds = [ir.splat((each - step).astype("int32"), lanes) for each in (low, high)]
                used = ir.let(tirx.And(token >= bounds[0], token < bounds[1]))
                with ir.loop(first, last, width) as dim:
                    at = ir.let(dim * self.value_span + step * width)
                    zeros = ir.splat(0, lanes, ir.storage_dtype(self.dtype))
                    copy.store(at, ir.select(used, source.load(at, lanes), zeros))
