"""The kinds of node in a trace. Each names its kernels, and records its calls into a step."""
