"""Other libraries' kernels for the same samples. None of them is a dependency."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tecore.bench.calls import Contender
from tecore.catalog.case import Case

# The package that each peer needs, and the module here whose `load()` returns the peer.
PEERS = {"vllm": "vllm_ops", "zentorch": "zentorch_ops", "torch": "torch_ops"}


@dataclass(frozen=True)
class Work:
    """A case and its sample's arguments. Calls take turns on `copies` of the weights."""

    case: Case
    arguments: Mapping[str, Any]
    copies: int

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)


Setup = Callable[[Work], Contender]


@dataclass(frozen=True)
class Peer:
    name: str
    version: str
    ways: dict[str, Sequence[Setup]]  # for each op, every set-up that might be the fastest


def start_torch() -> None:
    """Whoever loads OpenMP first sets how it waits, and the peers must have their own setting."""
    with contextlib.suppress(Exception):  # `find_peers` reports a torch that does not load
        importlib.import_module("torch")


def find_peers(packages: Sequence[str], threads: int) -> tuple[list[Peer], dict[str, str]]:
    """The installed peers, set to use `threads`, and the reason for each that would not load."""
    peers, unusable = [], {}
    for package in packages:
        try:
            if importlib.util.find_spec(package) is not None:
                importlib.import_module("torch").set_num_threads(threads)
                peers.append(importlib.import_module(f"{__name__}.{PEERS[package]}").load())
        except Exception as error:  # a missing system library, or a build for another torch
            unusable[package] = str(error).strip().partition("\n")[0]
    return peers, unusable
