"""Another machine, through TVM's RPC. It needs TVM's server and nothing of tecore."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tvm
from tvm import rpc

from tecore.bench.calls import in_order
from tecore.compiler.request import IN_TURN
from tecore.targets import Target, llvm_names, parse_target
from tecore.tuning.candidates import Built
from tecore.tuning.device import Arguments, Device, Identity, Timer
from tecore.tuning.machine import LEASE_SECONDS, Address

_COLD_BYTES = 256 << 20
_COLD_BYTES_A_THREAD = 16 << 20


def lacking_on(cpu: str, best: Target, target: Target) -> list[str]:
    """A CPU may have features that its best target does not use, as AVX-VNNI beside AVX-512."""
    unused = llvm_names.CPUS[best.arch].get(cpu, ())
    return [feature for feature in target.missing_on(best) if feature not in unused]


class RemoteDevice(Device):
    def __init__(self, address: Address, target: Target | None, threads: int | None) -> None:
        # The server ends a session that outlives its lease, which frees it from a hung kernel.
        if address.tracker:
            tracker = rpc.connect_tracker(address.host, address.port)
            self._session = tracker.request(address.key, session_timeout=LEASE_SECONDS)
        else:
            self._session = rpc.connect(address.host, address.port, address.key, LEASE_SECONDS)
        self._cpu = self._session.cpu()
        self._modules: dict[str, Any] = {}
        name, own = self._describe()
        if target is None and own is None:
            raise ValueError(
                f"the CPU at {address} ({name}) is not one tecore knows; give --target"
            )
        if target and own and (missing := lacking_on(name, own, target)):
            raise ValueError(
                f"kernels for {target.name} cannot run at {address}: "
                f"its CPU ({name}) lacks {', '.join(missing)}"
            )
        most = self._ask("runtime.NumThreads")
        if threads and threads > most:
            raise ValueError(
                f"the server at {address} has {most} threads, not {threads}; "
                f"start it with TVM_NUM_THREADS={threads}"
            )
        threads, target = threads or most, target or own
        assert target is not None
        cold = min(max(_COLD_BYTES, _COLD_BYTES_A_THREAD * threads), 1 << 30)
        self.identity = Identity(f"{name} over RPC", target, threads, cold, amx="rapids" in name)

    def _ask(self, function: str) -> Any:
        return self._session.get_function(function)()

    def _describe(self) -> tuple[str, Target | None]:
        """LLVM's name for the server's CPU, and the best target that such a CPU runs."""
        try:
            name = str(self._ask("target.llvm_get_system_cpu"))
            arch = str(self._ask("target.llvm_get_system_triple")).partition("-")[0]
        except AttributeError:  # a server with TVM's runtime alone
            return "unknown CPU", None
        try:
            known = name != "generic"
            return name, parse_target({"mtriple": arch, "mcpu": name}) if known else None
        except ValueError:
            return name, None

    def put(self, array: np.ndarray) -> Any:
        return tvm.runtime.tensor(np.ascontiguousarray(array), self._cpu)

    def overwrite(self, held: Any, array: np.ndarray) -> None:
        held.copyfrom(np.ascontiguousarray(array))

    def get(self, held: Any) -> np.ndarray:
        return held.numpy()

    def clone(self, held: Any) -> Any:
        return held.copyto(self._cpu)

    def call(self, kernel: Built, arguments: Arguments) -> None:
        self._module(kernel)[kernel.record.symbol](*self._values(kernel, arguments))

    def timer(self, kernel: Built, sets: Sequence[Arguments], turn: Any) -> Timer:
        module = self._module(kernel)
        values = [value for arguments in sets for value in self._values(kernel, arguments)]

        def timer(count: int) -> float:
            evaluate = module.time_evaluator(IN_TURN, self._cpu, number=count)
            return evaluate(turn, len(sets), *values).mean

        return timer

    def _values(self, kernel: Built, arguments: Arguments) -> list[Any]:
        return [*in_order(kernel.record, arguments), self.identity.threads]

    def _module(self, kernel: Built) -> Any:
        if kernel.name not in self._modules:
            self._session.upload(bytearray(kernel.library), kernel.name)
            self._modules[kernel.name] = self._session.load_module(kernel.name)
        return self._modules[kernel.name]
