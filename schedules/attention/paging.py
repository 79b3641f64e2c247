"""Addresses in the KV cache, whose `PageLayout` follows from the micro-kernel.

Attention works on groups of 16 tokens, so the block size is a run-time value. A latent cache holds
plain rows, and attention lays each tile of them out as such groups, in the products' own dtype.
"""

from __future__ import annotations

from dataclasses import replace

from tvm import tirx

from tecore import intrinsics, ir
from tecore.catalog.paged import format_of, rows_of
from tecore.catalog.spec import MAX_BLOCK_SIZE, Spec
from tecore.formats.kv import GROUP, KV_FORMATS, PageLayout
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
    if not format_of(spec).integer or spec.choice("latent"):
        return value_kernel
    kernel = intrinsics.grouped_kernels(target, 255)[0]
    return replace(kernel, key_panel=min(kernel.columns, GROUP))


def chosen_kernel(spec: Spec, target: Target, name: int | str) -> MicroKernel:
    return next(kernel for kernel in micro_kernels(spec, target) if kernel.name == name)


class Pages:
    """`rows` says what the cache holds. `format` and `dtype` are those of the groups that the
    products read."""

    def __init__(self, context: Context) -> None:
        spec, target, self._unit = context.spec, context.target, context.unit
        self.rows = rows = rows_of(spec)
        self.key_dim, self.value_dim = rows.key_dim, rows.value_dim
        self.value_kernel = values = chosen_kernel(spec, target, context.config["micro_kernel"])
        self.key_kernel = keys = key_kernel(spec, target, values)
        self.format = KV_FORMATS[values.instruction.b_dtype] if rows.latent else rows.format
        self.dtype, self.item_bytes = self.format.storage, ir.ITEM_BYTES[self.format.storage]
        self.fp8 = Fp8.of(rows.format.fp8) if rows.format.fp8 else None
        self.spans_block = values.value_spans_block and not rows.latent
        self.key_depth, self.value_depth = keys.instruction.depth, values.instruction.depth
        self.key_panel, self.value_panel = keys.key_panel, values.value_panel
        self.key_offset = 128 if keys.instruction.b_dtype == "uint8" else 0
        self.amx = bool(context.config.get("amx")) and values.name in AMX_FORMS
        layout = PageLayout(
            *(self.value_depth, self.key_panel, self.value_panel, int(values.value_spans_block)),
            *(self.key_depth * self.format.integer, self.key_offset),
        )
        context.layout = layout.record()
        context.micro_kernel = "+".join(dict.fromkeys([keys.name, values.name]))

    def parameters(self, written: bool) -> list[Operand]:
        stored, blocks = self.rows.format.storage, ("blocks", "kv_heads", "block_size")
        return [
            Operand(name, stored, (*blocks, length), written, dense_axes=2)
            for name, length in zip(("key_cache", "value_cache"), self.rows.lengths, strict=True)
            if length
        ]

    def scale_parameters(self) -> list[Parameter]:
        names = ["k_scale"] if self.rows.latent else ["k_scale", "v_scale"]
        return [Scalar(name, "float32") for name in names if self.fp8]

    def cache_scale(self, call: Arguments, of_keys: bool) -> Expr:
        """What an fp8 cache's rows were divided by."""
        return call.k_scale if of_keys or self.rows.latent else call.v_scale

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
        if self.value_kernel.instruction.b_dtype != "bfloat16":
            return self.widened(stored)
        if self.fp8:
            return self._unit.fp8_to_bfloat16(stored, self.fp8)
        return top_halves(self.widened(stored))

    def widened(self, stored: Expr) -> Expr:
        """The same in float32."""
        if self.rows.format.integer:
            return cast(cast(stored, "int32"), "float32")
        if self.fp8:
            return self._unit.widen(self.fp8.as_float16(stored), "float16")
        return self._unit.widen(stored, self.rows.format.storage)

    def scales(self, slab: Pointer, dim: int) -> Pointer:
        return (slab + self.block_size * dim).view("float32")

    def slab(self, cache: View, block: Expr, head: Expr) -> Pointer:
        return (cache.data + (block * cache.stride(0) + head * cache.stride(1))).fixed()

    @property
    def slab_bytes(self) -> Expr:
        """Of one head's keys in one block."""
        return self.block_size * (self.rows.lengths[0] * self.item_bytes)

    def key_group(self, token: Expr) -> Expr:
        """Where the key panel starts whose first token is `token` of a block."""
        return token * self.key_dim

    def value_group(self, token: Expr) -> Expr:
        return token * (self.value_panel if self.spans_block else self.value_dim)

    @property
    def value_span(self) -> Expr:
        """Tokens in a V panel: the panel of dimension d starts d times this after its group."""
        return self.block_size if self.spans_block else GROUP

    def value_panels(self) -> list[tuple[int, int, int]]:
        """Runs of equal V panels, as (first dimension, last, width). The last may be narrow."""
        whole = self.value_dim // self.value_panel * self.value_panel
        runs = [(0, whole, self.value_panel), (whole, self.value_dim, self.value_dim - whole)]
        return [run for run in runs if run[0] < run[1]]
