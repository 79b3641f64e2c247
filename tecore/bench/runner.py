"""Verify and time one workload, for tecore and for each peer."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tecore.bench.peers import Peer
from tecore.bench.timing import time_in_turn
from tecore.bench.workloads import Call, Inputs, Workload
from tecore.reference import MismatchError

# After a reference's matrix product, the threads of NumPy's BLAS spin for about this long.
BLAS_SPIN_SECONDS = 0.12


@dataclass(frozen=True)
class Outcome:
    status: str  # "ok", "wrong", "failed", or "absent" when a peer has no such op
    seconds: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Result:
    workload: Workload
    own: Outcome
    info: Any = None  # a KernelInfo
    peers: dict[str, Outcome] = field(default_factory=dict)

    def ratio(self, peer: str) -> float | None:
        """How many times faster than the peer tecore is."""
        theirs = self.peers[peer].seconds if peer in self.peers else None
        return theirs / self.own.seconds if theirs and self.own.seconds else None


def failure(error: Exception) -> Outcome:
    line = str(error).strip().partition("\n")[0]
    if isinstance(error, MismatchError):
        return Outcome("wrong", detail=line)
    return Outcome("failed", detail=line or type(error).__name__)


def measure(workload: Workload, peers: Sequence[Peer] = ()) -> Result:
    """Only right answers are timed. A peer with several ways to run counts with its fastest."""
    inputs = workload.inputs()
    try:
        own = workload.bind(inputs)
        workload.verify(inputs, own.results())
    except Exception as error:
        return Result(workload, failure(error))

    outcomes: dict[str, Outcome] = {}
    rivals: list[tuple[str, Call]] = []
    for peer in peers:
        calls, outcomes[peer.name] = _working_calls(peer, workload, inputs)
        rivals += [(peer.name, call) for call in calls]
    if workload.flops:
        time.sleep(BLAS_SPIN_SECONDS)

    seconds, *others = time_in_turn([own, *(call for _, call in rivals)])
    for (name, _), taken in zip(rivals, others, strict=True):
        outcomes[name] = Outcome("ok", min(taken, outcomes[name].seconds or taken))
    return Result(workload, Outcome("ok", seconds), workload.info(own), outcomes)


def _working_calls(peer: Peer, workload: Workload, inputs: Inputs) -> tuple[list[Call], Outcome]:
    """The peer's calls that give the right answer, and what to report if there are none."""
    calls, otherwise = [], Outcome("absent")
    for setup in peer.setups(workload):
        try:
            call = setup(workload, inputs)
            workload.verify_roughly(inputs, call.results())
            calls.append(call)
        except Exception as error:  # whatever a peer raises, the other rows still count
            otherwise = failure(error)
    return calls, otherwise
