"""The knobs that attention, its plan and the cache's writers share."""

from __future__ import annotations

from tecore import ir
from tecore.catalog.paged import format_of, rows_of
from tecore.catalog.spec import Config, Spec
from tecore.intrinsics import amx
from tecore.schedules.attention.paging import chosen_kernel, key_kernel, micro_kernels
from tecore.schedules.context import Knob, Space, register_conflict
from tecore.targets import Target
from tecore.targets.amx import AMX_FORMS

TILE_KEYS = (64, 128, 256, 512, 1024)


def _knobs(spec: Spec, target: Target) -> list[Knob]:
    kernels = micro_kernels(spec, target)
    best = kernels[0]
    both = best, key_kernel(spec, target, best)
    unit = max(each.instruction.rows for each in both)
    rows = min(each.rows for each in both) // unit * unit
    # K and V of this tile and of the next should fit half of L2, which AVX-512 CPUs have more of.
    stored = rows_of(spec)
    row_bytes = (stored.key_dim + stored.value_dim) // 2 * ir.ITEM_BYTES[best.instruction.b_dtype]
    fitting = (128 << 10 if best.columns >= 64 else 64 << 10) // row_bytes
    fewest_keys = 64 if fitting < 64 else 128
    prefill_keys = max(each for each in TILE_KEYS[:-1] if each <= max(fitting, fewest_keys))
    # A trip of the inner loop should take at least a cache line from each panel.
    panel_bytes = 16 * best.instruction.depth * ir.ITEM_BYTES[format_of(spec).storage]
    key_bytes = spec["head_dim"] * ir.ITEM_BYTES[both[1].instruction.b_dtype]
    whole_tiles = key_bytes % amx.ROW_BYTES == 0 and stored.value_dim % (2 * amx.SIDE) == 0
    return [
        Knob("micro_kernel", tuple(kernel.name for kernel in kernels), best.name),
        Knob("tile_rows", (2, 4, 5, 6, 8, 10, 12), rows),
        Knob("tile_columns", (8, 16, 32, 48, 64), best.columns),
        Knob("unroll", (1, 2, 4, 8), 2 if best.columns >= 64 and panel_bytes >= 32 else 4),
        Knob("item_rows", (48, 96, 144, 192, 288, 384), 192, "prefill", live=True),
        Knob("prefill_keys", TILE_KEYS, prefill_keys, "prefill", live=True),
        Knob("decode_keys", TILE_KEYS, fewest_keys, "decode", live=True),
        Knob("split_keys", TILE_KEYS, 128, "decode", live=True),
        Knob("prefetch_level", (0, 1, 2), 2),
        *[Knob("amx", (0, 1), 1)] * (best.name in AMX_FORMS and whole_tiles),
    ]


def _conflict(spec: Spec, target: Target, config: Config) -> str:
    kernel = chosen_kernel(spec, target, config["micro_kernel"])
    rows, columns = int(config["tile_rows"]), int(config["tile_columns"])
    if columns % kernel.key_panel:
        return f"{columns} columns are not whole panels of the {kernel.name} cache layout"
    keys = key_kernel(spec, target, kernel)
    for_keys = "" if keys is kernel else register_conflict(keys, rows, keys.columns)
    return for_keys or register_conflict(kernel, rows, columns)


SPACE = Space(_knobs, _conflict)
