"""Ops at given sizes: their inputs, the call, its verification, and the work that it does.

Nothing here knows of peers, clocks or reports, so benchmarks, checks and tuning share it:

    inputs = workload.inputs()
    call = workload.bind(inputs)
    workload.verify(inputs, call.results())
"""

from tecore.bench.workloads.attention import Attention, CacheWrite
from tecore.bench.workloads.base import Call, Inputs, Workload
from tecore.bench.workloads.matmul import Matmul
from tecore.bench.workloads.rowwise import Norm, NormQuant, Quant, Rotary, SiluAndMul

__all__ = [
    "Attention",
    "CacheWrite",
    "Call",
    "Inputs",
    "Matmul",
    "Norm",
    "NormQuant",
    "Quant",
    "Rotary",
    "SiluAndMul",
    "Workload",
]
