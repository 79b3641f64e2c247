"""The choices of the product with grouped weights, and the panels that follow from them."""

from __future__ import annotations

from tecore import intrinsics
from tecore.catalog.spec import Config, Spec
from tecore.formats.panels import Panels
from tecore.formats.weights import weight_format
from tecore.intrinsics import MicroKernel
from tecore.schedules.context import Context, Knob, Space, register_conflict
from tecore.schedules.gemm.activations import centre_of
from tecore.schedules.gemm.knobs import common_knobs
from tecore.targets import Target

_NARROWEST_PANEL = 8
_NEVER = 1 << 20


def _kernels(spec: Spec, target: Target) -> dict[str, MicroKernel]:
    form = weight_format(spec.choice("weights"))
    kernels = intrinsics.grouped_kernels(target, form.largest_level, centre_of(form))
    return {each.name: each for each in kernels}


def _panel_columns(kernel: MicroKernel) -> int:
    return max(kernel.instruction.columns, _NARROWEST_PANEL)


def _unpack_tiles(spec: Spec, kernel: MicroKernel) -> int:
    """The dearer the unpacking, the sooner it is worth doing only once."""
    form = weight_format(spec.choice("weights"))
    if form.grid:
        return 2
    if kernel.accumulators < 16:
        # With 16 registers, two planes cost as much as two rows. So does looking levels up
        # and widening them.
        is_dear = form.bits in (3, 5, 6) or (form.levels and kernel.instruction.depth < 4)
        return 2 if is_dear else 4
    return 5


def _knobs(spec: Spec, target: Target) -> list[Knob]:
    kernels = _kernels(spec, target)
    best = next(iter(kernels.values()))
    heights, widths = (2, 3, 4, 5, 6, 8, 12), (8, 16, 32, 64)
    rows, columns = best.scaling_tile or (best.rows, best.columns)
    chunks = 32 * best.columns // columns  # a narrower tile takes a deeper block
    return [
        Knob("micro_kernel", tuple(kernels), best.name),
        Knob("tile_rows", heights, rows, "prefill"),
        Knob("tile_columns", widths, columns, "prefill"),
        Knob("decode_rows", heights, best.unpacking_tile[0], "decode"),
        Knob("decode_columns", widths, best.unpacking_tile[1], "decode"),
        # From this many tiles of rows, each block of weights is unpacked once for all of them.
        Knob("unpack_tiles", (2, 3, 4, 5, 6, 8, 12, _NEVER), _unpack_tiles(spec, best)),
        Knob("streams", (1, 2, 4, 8), 4, "decode"),  # panels that a single row reads at once
        Knob("block_chunks", (8, 16, 32, 48, 64, 128), chunks, "prefill", live=True),
        Knob(
            "prefetch_bytes",
            (256, 512, 1024, 2048, 4096),
            128 * _panel_columns(best),
            "decode",
            live=True,
        ),
        # A second prefetch, into L1. Beside AVX-512's few instructions, a load from L2 is a stall.
        Knob("near_chunks", (0, 1, 2, 4), int("avx512" in target.features), "decode"),
        *common_knobs(pack_cost=128),  # a row is quantised, not copied
    ]


def _conflict(spec: Spec, target: Target, config: Config) -> str:
    kernel = _kernels(spec, target)[str(config["micro_kernel"])]
    for tile in "tile", "decode":
        rows, columns = int(config[f"{tile}_rows"]), int(config[f"{tile}_columns"])
        if columns % _panel_columns(kernel):
            return f"{columns} columns are not whole panels of {kernel.name}"
        if reason := register_conflict(kernel, rows, columns):
            return reason
    return ""


SPACE = Space(_knobs, _conflict)


def grouped_panels(context: Context) -> tuple[MicroKernel, Panels]:
    kernel = _kernels(context.spec, context.target)[str(context.config["micro_kernel"])]
    form = weight_format(context.spec.choice("weights"))
    # A wide register's levels are looked up at once, though a step may take only half of them.
    depth = 4 if form.levels and context.unit.lanes > 4 else kernel.instruction.depth
    panels = Panels(form, _panel_columns(kernel), depth)
    context.micro_kernel, context.layout = kernel.name, panels.layout
    return kernel, panels
