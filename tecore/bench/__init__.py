"""Checked timings of the kernels, beside the machine's limits and other libraries."""
