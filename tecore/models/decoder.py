"""A whole language model, from token ids to logits."""

from __future__ import annotations

import functools
import os
import traceback
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from tecore.api import dispatch, paged
from tecore.api.quantize import check_quantize
from tecore.catalog import sampling
from tecore.catalog.spec import Spec
from tecore.models.checkpoints import describe_checkpoint, naming, open_checkpoint
from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.config import MAX_LENGTH, has_own_family
from tecore.models.file_kinds import DamagedError
from tecore.models.graph import Options
from tecore.models.network import Network
from tecore.models.sequence import Sequence
from tecore.models.sources import Source, locate
from tecore.models.states import files
from tecore.models.states.store import Snapshot, Store
from tecore.models.step import MAX_TOKENS, Request, Step
from tecore.models.trace import Trace
from tecore.models.tracer import trace_model
from tecore.text import generation, scoring
from tecore.text.token_ids import token_ids
from tecore.text.tokenizer import Tokenizer, end_tokens, suppressed_tokens

_DEFAULT_KV = "scaled16"
_FIRST_LENGTH = 2048  # tokens, before a step's tables first grow


@dataclass
class _Job:
    """One sequence's share of a call."""

    sequence: Sequence
    new: array[int]
    wanted: int  # how many of the new tokens' results are returned
    snapshot: Snapshot  # as the call has left it so far


class _Piece(NamedTuple):
    job: _Job
    start: int
    stop: int


class Decoder:
    """A model from a Hugging Face name, a folder of safetensors, or a GGUF file.

    `quantize` is "int4", "int8-grouped" or "int8", for a model that is stored as floats. Keys and
    values are kept as `kv_dtype`, and all sequences together hold at most `max_cache_bytes`. With
    `deterministic`, a sequence's logits have the same bits in any batch and on any number of
    threads. `adapter` is a LoRA adapter: a PEFT folder, a GGUF file or a Hugging Face name.
    """

    _source: Source | None = None

    def __init__(
        self,
        source: str | os.PathLike[str],
        quantize: str | None = None,
        kv_dtype: str = "auto",
        *,
        deterministic: bool = False,
        progress: bool = True,
        max_cache_bytes: int | None = None,
        adapter: str | os.PathLike[str] | None = None,
    ) -> None:
        check_quantize(quantize)
        options = options_of(kv_dtype, deterministic)
        if max_cache_bytes is not None and paged.integer(max_cache_bytes, "max_cache_bytes") < 1:
            raise ValueError(f"max_cache_bytes is {max_cache_bytes}; wanted 1 or more, or None")
        located = locate(source)
        # The tokenizer is read later, perhaps from another working directory.
        is_local = located.main and not located.repository
        self._source = replace(located, main=os.path.abspath(located.main)) if is_local else located
        with naming(located):
            trace = trace_model(open_checkpoint(located, adapter), quantize)
            self._start(trace, options, Store(max_cache_bytes), progress)

    @classmethod
    def _of(cls, trace: Trace, options: Options, store: Store | None = None) -> Decoder:
        decoder = cls.__new__(cls)
        decoder._start(trace, options, store or Store())
        return decoder

    @classmethod
    def _random(
        cls, source: str | os.PathLike[str], quantize: str | None = None, kv_dtype: str = "auto"
    ) -> Decoder:
        """A preset's or a config's model with random weights, for timing."""
        checkpoint = DeclaredCheckpoint(locate(source).config())
        return cls._of(trace_model(checkpoint, quantize), options_of(kv_dtype))

    def _start(self, trace: Trace, options: Options, store: Store, progress: bool = False) -> None:
        self._network, self._store = Network(trace), store
        options = _as_loaded(self._network, options)
        self._is_deterministic = options.deterministic
        self._steps: dict[bool, Step] = {}  # by whether it ends in the hidden states
        specs = [*self._network.specs(options, hidden=False), sampling.SAMPLE]
        with dispatch.compiling(specs, progress):
            self._network.pack(progress, any_order=not options.deterministic)
            for node in self._network.nodes:
                node.attach(store, options)
            self._step_for(0, hidden=self._network.head is None)
        settings = {"quantize": trace.quantize, "kv_dtype": options.kv_dtype}
        facts = {
            **trace.config.fields_read(),
            "weights": trace.checkpoint.fingerprint(),
            **settings,
        }
        store.identity = {name: repr(each) for name, each in facts.items()}

    @property
    def vocab_size(self) -> int:
        return self._network.config.vocab_size

    @property
    def nbytes(self) -> int:
        """The size of the packed matrices, which are the only copy that it keeps."""
        return self._network.nbytes

    @property
    def cache_bytes(self) -> int:
        """What its sequences hold now. Memory that they share counts once."""
        return self._store.nbytes

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The model's own, which is read on first use."""
        if self._source is None:
            raise ValueError("this decoder was not opened from files, so it has no tokenizer")
        return Tokenizer(self._source)

    @functools.cached_property
    def _end_tokens(self) -> frozenset[int]:
        return end_tokens(self._source) if self._source else frozenset()

    @functools.cached_property
    def _suppressed_tokens(self) -> list[int]:
        return suppressed_tokens(self._source) if self._source else []

    generate = generation.generate
    log_probs = scoring.log_probs

    def __repr__(self) -> str:
        layers = self._network.config.num_hidden_layers
        return f"<tecore.Decoder of {layers} layers, {self.nbytes / 1e6:,.0f} MB>"

    def __reduce__(self) -> Any:
        raise TypeError("a Decoder is packed for this process; open its source again instead")

    def sequence(self) -> Sequence:
        """An empty sequence. Its memory goes back to the decoder when it is dropped."""
        return Sequence(self._store, self._store.empty())

    def restore(self, path: str | os.PathLike[str]) -> Sequence:
        """A sequence from its `save`. A damaged file, or another model's, raises ValueError."""
        return Sequence(self._store, files.read(path, self._store))

    def extend(
        self,
        sequences: Iterable[Sequence],
        tokens: Iterable[Any],
        *,
        all_logits: bool = False,
        last: int = 1,
        hidden: bool = False,
    ) -> np.ndarray:
        """Append tokens[i] to sequences[i], and return the float32 logits of what follows each.

        Each sequence gives a row for each of its `last` new tokens, or with `all_logits` for all of
        them. With `hidden`, the rows are the final hidden states instead. If it raises, every
        sequence is as it was.
        """
        if not (hidden or self._network.head):
            raise ValueError("this checkpoint has no head, and so no logits; pass hidden=True")
        jobs = self._jobs(sequences, tokens, None if all_logits else last)
        replaced: list[tuple[Sequence, Snapshot]] = []
        try:
            claimed = [job.sequence for job in jobs]
            return self._store.turns.claim(claimed, self._extend, jobs, bool(hidden), replaced)
        except BaseException as error:
            for sequence, snapshot in replaced:
                sequence._snapshot = snapshot
            # Whoever keeps the exception must not keep this call's blocks with it.
            jobs.clear()
            traceback.clear_frames(error.__traceback__)
            raise

    def _extend(
        self, jobs: list[_Job], hidden: bool, replaced: list[tuple[Sequence, Snapshot]]
    ) -> np.ndarray:
        for job in jobs:
            # Even a call that fails may write over the tokens that were ahead.
            job.sequence._snapshot = job.sequence._snapshot.settled()
            job.snapshot = self._with_tokens(job.sequence._snapshot, job.new)
        nodes = self._network.hidden_nodes if hidden else self._network.nodes
        out = np.empty((sum(job.wanted for job in jobs), nodes[-1].result.width), np.float32)
        done = 0
        for pieces in _steps(jobs):
            done += self._store.turns.take(self._run, pieces, out[done:], hidden)
        replaced += [(job.sequence, job.sequence._snapshot) for job in jobs]
        for job in jobs:
            job.sequence._snapshot = job.snapshot
        return out

    def _with_tokens(self, snapshot: Snapshot, new: array[int]) -> Snapshot:
        if (length := len(snapshot.tokens) + len(new)) > MAX_LENGTH:
            raise ValueError(f"a sequence would pass {MAX_LENGTH:,} tokens")
        is_long = 0 < self._network.long_after < length
        _, cached, states, *_ = snapshot if is_long == snapshot.is_long else snapshot.cut(0)
        return Snapshot(snapshot.tokens + new, cached, states, is_long)

    def _run(self, pieces: list[_Piece], out: np.ndarray, hidden: bool) -> int:
        """One step. Returns how many rows of `out` it filled."""
        store, requests = self._store, list[Request]()
        for job, start, stop in pieces:
            tokens, _, states, is_long, _ = job.snapshot
            wanted = max(stop - max(start, len(tokens) - job.wanted), 0)
            states = store.reserved(states, start, stop)
            requests.append(Request(tokens[start:stop], start, wanted, states, is_long))
        count = sum(each.wanted for each in requests)
        self._step_for(max(each.stop for each in pieces), hidden).run(requests, out[:count])
        for (job, _, stop), request in zip(pieces, requests, strict=True):
            states = tuple(each.advanced(stop, store.history) for each in request.states)
            job.snapshot = job.snapshot._replace(cached=stop, states=states)
        return count

    def _step_for(self, length: int, hidden: bool) -> Step:
        step = self._steps.get(hidden)
        if step is None or not step.serves(length):
            least = step.length if step else _FIRST_LENGTH
            # The others hold the caches from before they grew.
            self._steps = {key: each for key, each in self._steps.items() if each.serves(length)}
            step = self._new_step(max(least, 1 << (length - 1).bit_length()), hidden)
            self._steps[hidden] = step
        return step

    def _new_step(self, length: int, hidden: bool = False) -> Step:
        network = self._network
        nodes = network.hidden_nodes if hidden else network.nodes
        return Step(nodes, self._store.pools, length, 2 if network.long_after else 1)

    def _jobs(self, sequences: Any, tokens: Any, last: int | None) -> list[_Job]:
        if isinstance(sequences, Sequence):
            raise TypeError("sequences must be a list, as in extend([sequence], [tokens])")
        if last is not None and (last := paged.integer(last, "last")) < 0:
            raise ValueError(f"last is {last}; wanted 0 or more")
        sequences, tokens = list(sequences), list(tokens)
        jobs = []
        for index, (sequence, given) in enumerate(zip(sequences, tokens, strict=False)):
            if not isinstance(sequence, Sequence):
                found = type(sequence).__name__
                raise TypeError(f"sequences[{index}] is of type {found}; wanted a sequence()")
            if sequence._store is not self._store:
                raise ValueError(f"sequences[{index}] belongs to another Decoder")
            new = token_ids(given, f"tokens[{index}]", self.vocab_size)
            if last and not new:
                raise ValueError(f"tokens[{index}] is empty, so there are no logits to return")
            if last and last > len(new):
                raise ValueError(f"last is {last}, but tokens[{index}] has only {len(new)}")
            jobs.append(_Job(sequence, new, len(new) if last is None else last, sequence._snapshot))
        if len(sequences) != len(tokens):
            raise ValueError(f"got {len(sequences)} sequences, but {len(tokens)} lists of tokens")
        if len(set(sequences)) != len(sequences):
            raise ValueError("a sequence is given twice; fork it to continue it in two ways")
        return jobs


def options_of(kv_dtype: Any = "auto", deterministic: bool = False) -> Options:
    return Options(paged.kv_format(kv_dtype, _DEFAULT_KV).name, bool(deterministic))


def _as_loaded(network: Network, options: Options) -> Options:
    """A library of release 0.2.0 was built for a cache in float16, and holds no other."""
    older = replace(options, kv_dtype="float16")

    def is_served(each: Options) -> bool:
        attention = (x for x in network.specs(each, hidden=False) if x.op == "attention")
        return any(map(dispatch.is_loaded, attention))

    is_default = options.kv_dtype == _DEFAULT_KV
    return older if is_default and is_served(older) and not is_served(options) else options


def _steps(jobs: list[_Job]) -> Iterator[list[_Piece]]:
    """Where a sequence is cut does not depend on the others, so neither do its logits.

    Only a sequence's last piece can share a step, so none is in a step twice.
    """
    pieces: list[_Piece] = []
    room = MAX_TOKENS
    for job in (each for each in jobs if each.new):
        end = len(job.snapshot.tokens)
        for start in range(job.snapshot.cached, end, MAX_TOKENS):
            stop = min(start + MAX_TOKENS, end)
            if stop - start > room:
                yield pieces
                pieces, room = [], MAX_TOKENS
            pieces.append(_Piece(job, start, stop))
            room -= stop - start
    if pieces:
        yield pieces


def network_of(source: str | os.PathLike[str], quantize: str | None = None) -> Network:
    """What such a Decoder runs. It needs no weights, unless they are a GGUF file.

    Raises ValueError for a model that Decoder does not run.
    """
    located = locate(source)
    with naming(located):
        return Network(trace_model(describe_checkpoint(located), check_quantize(quantize)))


def refusal(source: str | os.PathLike[str]) -> str:
    """Why Decoder does not run a model that torch or vLLM may run, or "" if it does.

    Raises ValueError if nothing else would: for damaged weights, a GGUF file or a user's family.
    """
    try:
        network_of(source)
    except ValueError as error:
        located = locate(source)
        if isinstance(error, DamagedError) or located.is_gguf or has_own_family(located.config()):
            raise
        return str(error)
    return ""


def decoder_specs(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    kv_dtype: str = "auto",
    deterministic: bool = False,
) -> list[Spec]:
    """Every kernel that such a Decoder calls."""
    own = network_of(source, quantize).specs(options_of(kv_dtype, deterministic))
    return [*own, *sampling.SPECS]
