"""Verify and time one case, for tecore and for each peer."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tecore.bench import calls, suite
from tecore.bench.calls import Contender
from tecore.bench.peers import Peer, Work
from tecore.bench.timing import time_in_turn
from tecore.catalog.case import Case
from tecore.reference import MismatchError
from tecore.reference.bounds import Array

# After a reference's matrix product, the threads of NumPy's BLAS spin for about this long.
BLAS_SPIN_SECONDS = 0.12
# Other libraries round more often, or quantise a little differently, and are not wrong for it.
ROUGH_ERROR = 0.03


@dataclass(frozen=True)
class Outcome:
    status: str  # "ok", "wrong", "failed", or "absent" when a peer has no such op
    seconds: float | None = None
    detail: str = ""


@dataclass(frozen=True)
class Measurement:
    case: Case
    name: str
    flops: int
    nbytes: int
    own: Outcome = Outcome("absent")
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


def measure(case: Case, peers: Sequence[Peer] = ()) -> Measurement:
    """Only right answers are timed. A peer with several ways to run counts with its fastest."""
    sample = case.sample()
    # In decoding, no layer's weights are still in a cache.
    cold = suite.cold_bytes() if case.regime == "decode" and sample.weight_bytes else 0
    name = " ".join(filter(None, [case.name, sample.title, "cold" * bool(cold)]))
    result = Measurement(case, name, sample.flops, sample.nbytes)
    copies = calls.copies_for(cold, sample.weight_bytes)
    try:
        backend = "auto" if case.op.backend == "te" else case.op.backend
        own = calls.bind(case.spec, sample, backend, copies)
        sample.verify(*(right := own.results()))
    except Exception as error:
        return replace(result, own=failure(error))

    outcomes: dict[str, Outcome] = {}
    rivals: list[tuple[str, Contender]] = []
    for peer in peers:
        working, outcomes[peer.name] = _working_calls(peer, case, copies, right)
        rivals += [(peer.name, call) for call in working]
    if sample.flops:
        time.sleep(BLAS_SPIN_SECONDS)

    seconds, *others = time_in_turn([own, *(call for _, call in rivals)])
    for (name, _), taken in zip(rivals, others, strict=True):
        outcomes[name] = Outcome("ok", min(taken, outcomes[name].seconds or taken))
    info = calls.info_of(case.spec, own)
    return replace(result, own=Outcome("ok", seconds), info=info, peers=outcomes)


def _working_calls(
    peer: Peer, case: Case, copies: int, right: Sequence[Array]
) -> tuple[list[Contender], Outcome]:
    """The peer's calls that give the right answer, and what to report if there are none."""
    working, otherwise = [], Outcome("absent")
    for setup in peer.ways.get(case.peer_op, ()):
        try:
            call = setup(Work(case, case.sample().arguments, copies))
            # Zero points, which come third, are too near zero for a relative error.
            for got, wanted in zip(call.results()[:2], right, strict=False):
                _compare(*(call.comparable(each.astype(np.float32)) for each in (got, wanted)))
            working.append(call)
        except Exception as error:  # whatever a peer raises, the other rows still count
            otherwise = failure(error)
    return working, otherwise


def _compare(got: Array, wanted: Array) -> None:
    with np.errstate(all="ignore"):
        error = np.sqrt(np.square(got - wanted).sum() / np.square(wanted).sum())
    if not error <= ROUGH_ERROR:
        raise MismatchError(f"off by {error:.0%}")
