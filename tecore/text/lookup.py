"""Guessing the next tokens from earlier places in the text."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator

LONGEST = 16  # matches of this many tokens or more are trusted alike
_PLACES = 16  # how many places are followed at once
_COPY = 3  # a match of this length is taken for a copy
_EDIT = 6  # the most tokens that an edit of a copy is expected to add or drop


class Lookup:
    """Follows the earlier place whose tokens best match the last ones.

    An edit breaks the match, so a place just ahead of where a copy was left counts as longer.
    """

    def __init__(self, text: Iterable[int]) -> None:
        tokens = list(text)
        self._tokens = tokens[:-LONGEST]
        self._after: defaultdict[int, list[int]] = defaultdict(list)  # the places after a token
        for place, token in enumerate(self._tokens, 1):
            self._after[token].append(place)
        self._matches: list[tuple[int, int]] = []  # length and place; the best first
        self._left_at = 0  # the place that a copy last reached
        self._since_copy = _EDIT
        for token in tokens[-LONGEST:]:
            self.append(token)

    def append(self, token: int) -> None:
        tokens, after = self._tokens, self._after[token]
        lengths = dict.fromkeys(after[-_PLACES:], 1)
        ahead = tokens[self._left_at : self._left_at + _EDIT]
        if self._since_copy < _EDIT and token in ahead:
            lengths[self._left_at + ahead.index(token) + 1] = 2
        for length, place in self._matches:
            if tokens[place] == token:
                lengths[place + 1] = length + 1
        tokens.append(token)
        after.append(len(tokens))
        self._matches = heapq.nlargest(_PLACES, zip(lengths.values(), lengths, strict=True))
        self._since_copy += 1
        if self._matches and self._matches[0][0] >= _COPY:
            self._left_at, self._since_copy = self._matches[0][1], 0

    def guesses(self) -> Iterator[tuple[int, int]]:
        """Each next token, with the length of the match that it would continue."""
        for length, place in self._matches[:1]:
            period = len(self._tokens) - place  # a copy that reaches the end goes on with itself
            for ahead in itertools.count():
                yield self._tokens[place + ahead % period], min(length + ahead, LONGEST)
