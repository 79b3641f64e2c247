"""Lowering, linking and export. Only `lowering`, `bridge` and `worker` import TVM."""
