"""The knobs that the GEMM has whatever its weights."""

from __future__ import annotations

from tecore.schedules.context import Knob

_COLUMNS = 64, 128, 256, 512, 1024


def common_knobs(pack_cost: int) -> list[Knob]:
    return [
        Knob("block_rows", (48, 96, 144, 192, 288, 384, 576), 192, "prefill", live=True),
        Knob("block_columns", _COLUMNS, 256, live=True),
        # The block for rows that fit one tile.
        Knob("stream_columns", (*_COLUMNS, 2048, 4096), 2048, "decode", live=True),
        Knob("prefetch_level", (1, 2), 2),
        # Multiply-adds that are worth waking one more thread for.
        Knob("grain", (1 << 17, 1 << 18, 1 << 19, 1 << 20, 1 << 21), 1 << 19, "decode", live=True),
        # What packing a row costs, counted in columns. Threads that share a row each pack it, so
        # a higher cost splits the rows among them, and a lower one the columns.
        Knob("pack_cost", (0, 32, 128, 512, 2048), pack_cost, "prefill", live=True),
    ]
