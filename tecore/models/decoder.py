"""A whole language model, from token ids to logits."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tecore.api import paged
from tecore.api.kv_cache import KVCache
from tecore.catalog.spec import Spec
from tecore.models.architecture import MAX_LENGTH
from tecore.models.checkpoints import describe_checkpoint, naming, open_checkpoint
from tecore.models.checkpoints.declared import DeclaredCheckpoint
from tecore.models.checkpoints.live import LiveCheckpoint, Parts
from tecore.models.matrices import check_quantize
from tecore.models.network import Network
from tecore.models.sequences import BLOCK, Pool, Sequence, Store
from tecore.models.sources import locate
from tecore.models.step import MAX_TOKENS, Piece, Step

_FIRST_LENGTH = 2048  # tokens, before the caches and the rotary tables first grow


class Decoder:
    """A model from a Hugging Face name, a folder of safetensors, or a GGUF file.

    `quantize` is "int4", "int8-grouped" or "int8", for a model that is stored as floats. Keys and
    values are kept as `kv_dtype`. With `deterministic`, a sequence's logits have the same bits in
    any batch and on any number of threads.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        quantize: str | None = None,
        kv_dtype: str = "auto",
        *,
        deterministic: bool = False,
        progress: bool = True,
    ) -> None:
        check_quantize(quantize)
        kv_dtype = _kv_dtype(kv_dtype)
        located = locate(source)
        with naming(located):
            network = Network(open_checkpoint(located), quantize)
            self._start(network, kv_dtype, deterministic, progress)

    @classmethod
    def _random(
        cls, source: str | os.PathLike[str], quantize: str | None = None, kv_dtype: str = "auto"
    ) -> Decoder:
        """A preset's or a config's model with random weights, for timing."""
        decoder = cls.__new__(cls)
        network = Network(DeclaredCheckpoint(locate(source).config()), quantize)
        decoder._start(network, _kv_dtype(kv_dtype))
        return decoder

    @classmethod
    def _from_parts(
        cls,
        config: Mapping[str, Any],
        parts: Parts,
        kv_dtype: str = "auto",
        free_windows: bool = True,
    ) -> Decoder:
        """A decoder over layers that somebody else has packed, and goes on using."""
        decoder = cls.__new__(cls)
        network = Network(LiveCheckpoint(config, parts), None)
        decoder._start(network, _kv_dtype(kv_dtype), free_windows=free_windows)
        return decoder

    def _start(
        self,
        network: Network,
        kv_dtype: str,
        deterministic: bool = False,
        progress: bool = False,
        free_windows: bool = True,
    ) -> None:
        shape = network.architecture.shape
        sizes = _FIRST_LENGTH // BLOCK, shape.num_kv_heads, shape.head_dim, BLOCK
        options: dict[str, Any] = {"kv_dtype": kv_dtype, "deterministic": deterministic}
        caches: dict[int | None, dict[int, KVCache]] = {}
        for index, kind in enumerate(network.architecture.layers):
            cache = KVCache(*sizes, "float32", **options, _heads=shape.num_heads)
            caches.setdefault(kind.window, {})[index] = cache
        network.pack(progress, any_order=not deterministic)
        self._network, self._long_after = network, network.architecture.long_after
        self._store = Store([Pool(*each, free_windows) for each in caches.items()])
        self._length = _FIRST_LENGTH
        self._step = Step(network, self._store.pools, self._length)

    @property
    def vocab_size(self) -> int:
        return self._network.architecture.shape.vocab_size

    @property
    def nbytes(self) -> int:
        """The size of the packed matrices, which are the only copy that it keeps."""
        return self._network.nbytes

    @property
    def _step_bytes(self) -> int:
        """The bytes of weights that one decoded token reads."""
        network = self._network
        return network.head.nbytes + sum(int(x.nbytes * x.share) for x in network.in_layers())

    @property
    def _token_weights(self) -> int:
        """How many weights a token is multiplied by, before the head."""
        return sum(int(each.size * each.share) for each in self._network.in_layers())

    def __repr__(self) -> str:
        layers = len(self._network.blocks)
        return f"<tecore.Decoder of {layers} layers, {self.nbytes / 1e6:,.0f} MB>"

    def __reduce__(self) -> Any:
        raise TypeError("a Decoder is packed for this process; open its source again instead")

    def sequence(self) -> Sequence:
        """An empty sequence. Its memory goes back to the decoder when it is dropped."""
        return Sequence(self._store)

    def extend(
        self, sequences: Iterable[Sequence], tokens: Iterable[Any], *, all_logits: bool = False
    ) -> np.ndarray:
        """Append tokens[i] to sequences[i], and return the float32 logits of what follows each.

        The result is [sequences, vocabulary], or with `all_logits` [all new tokens, vocabulary].
        If it raises, every sequence is as it was.
        """
        with self._store.lock:
            work = self._checked(sequences, tokens, all_logits)
            rows = sum(len(new) for _, _, new in work) if all_logits else len(work)
            logits = np.empty((rows, self.vocab_size), np.float32)
            self._store.collect()
            try:
                for sequence, _, new in work:
                    sequence._tokens.extend(new)
                    if sequence._long != (0 < self._long_after < len(sequence)):
                        sequence._keep(0)
                        sequence._long = not sequence._long
                done = 0
                for pieces in _steps(work, all_logits):
                    done += self._run(pieces, logits[done:])
            except BaseException:
                for sequence, before, _ in work:
                    sequence.truncate(before)
                raise
            return logits

    def _run(self, pieces: list[Piece], room: np.ndarray) -> int:
        """One step. Returns how many rows of `room` it filled."""
        wanted = longest = 0
        for sequence, start, stop, is_wanted in pieces:
            for pages in sequence._pages:
                pages.reserve(start, stop)
            wanted += (stop - start) * is_wanted
            longest = max(longest, stop)
        if not self._step.serves(longest):
            length = max(self._length, 1 << (longest - 1).bit_length())
            self._step, self._length = Step(self._network, self._store.pools, length), length
        self._step.run(sorted(pieces, key=lambda piece: not piece.wanted), room[:wanted])
        for sequence, _, stop, _ in pieces:
            sequence._cached = stop
            for pages in sequence._pages:
                pages.slide(stop)
        return wanted

    def _checked(
        self, sequences: Any, tokens: Any, may_be_empty: bool
    ) -> list[tuple[Sequence, int, array[int]]]:
        """Each sequence, with its present length and its new tokens."""
        if isinstance(sequences, Sequence):
            raise TypeError("sequences must be a list, as in extend([sequence], [tokens])")
        sequences, tokens = list(sequences), list(tokens)
        work = []
        for index, (sequence, given) in enumerate(zip(sequences, tokens, strict=False)):
            if not isinstance(sequence, Sequence):
                found = type(sequence).__name__
                raise TypeError(f"sequences[{index}] is of type {found}; wanted a sequence()")
            if sequence._store is not self._store:
                raise ValueError(f"sequences[{index}] belongs to another Decoder")
            new = _token_ids(given, index, self.vocab_size)
            if not (new or may_be_empty):
                raise ValueError(f"tokens[{index}] is empty, so there are no logits to return")
            if len(sequence) + len(new) > MAX_LENGTH:
                raise ValueError(f"sequences[{index}] would pass {MAX_LENGTH:,} tokens")
            work.append((sequence, len(sequence), new))
        if len(sequences) != len(tokens):
            raise ValueError(f"got {len(sequences)} sequences, but {len(tokens)} lists of tokens")
        if len(set(sequences)) != len(sequences):
            raise ValueError("a sequence is given twice; fork it to continue it in two ways")
        return work


def _kv_dtype(given: Any) -> str:
    return paged.kv_format(given, "float16").name


def _token_ids(given: Any, index: int, vocabulary: int) -> array[int]:
    try:
        if isinstance(given, str | bytes):
            raise TypeError("it is text, which a tokenizer must encode first")
        ids = list(given.tolist() if hasattr(given, "tolist") else given)
        if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
            bad = next(each for each in ids if not 0 <= each < vocabulary)
            raise ValueError(f"tokens[{index}] holds {bad}; wanted ids from 0 to {vocabulary - 1}")
        return array("i", ids)
    except TypeError as error:
        raise TypeError(f"tokens[{index}] must be a flat list of integers: {error}") from None


def _steps(work: list[tuple[Sequence, int, array[int]]], all_logits: bool) -> Iterator[list[Piece]]:
    """Where a sequence is cut does not depend on the others, so neither do its logits."""
    pieces: list[Piece] = []
    room = MAX_TOKENS
    for sequence, before, new in work:
        end = len(sequence)
        first_wanted = before if all_logits else end - 1
        start = sequence._cached if new else end
        while start < end:
            wanted = start >= first_wanted
            stop = min(start + MAX_TOKENS, end if wanted else first_wanted)
            if stop - start > room:
                yield pieces
                pieces, room = [], MAX_TOKENS
            pieces.append(Piece(sequence, start, stop, wanted))
            start, room = stop, room - (stop - start)
    if pieces:
        yield pieces


def decoder_specs(
    source: str | os.PathLike[str],
    quantize: str | None = None,
    kv_dtype: str = "auto",
    deterministic: bool = False,
) -> list[Spec]:
    """Every kernel that such a Decoder calls. It needs no weights, unless they are a GGUF file.

    Raises ValueError for a model that Decoder does not run.
    """
    located = locate(source)
    with naming(located):
        network = Network(describe_checkpoint(located), check_quantize(quantize))
        own = list(network.specs())
    head_dim = network.architecture.shape.head_dim
    attention = paged.specs("float32", head_dim, _kv_dtype(kv_dtype), deterministic)
    return list(dict.fromkeys([*own, *attention]))
