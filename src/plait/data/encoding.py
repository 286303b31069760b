"""Texts as a tokenizer's ids, at little memory.

The tokenizer takes about 150 bytes for each character of a text. So it is given a long one in overlapping windows,
which are joined where both have the same tokens. These are the ids that it would give the whole.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from tokenizers.models import BPE

WINDOW, OVERLAP = 2**17, 2**11
_SHIFTS = 64
_WORD = re.compile(r"\S")


class Encoding(NamedTuple):
    """As much of the tokenizer's own as plait reads."""

    ids: Any
    offsets: Any
    """Each token's start and end in the text. Both are 0 for a mark that the tokenizer has put around it."""


class Encodings:
    def __init__(self, backend: Any) -> None:
        self._backend, self._is_bpe = backend, isinstance(backend.model, BPE)

    def __call__(self, texts: Sequence[str], is_framed: bool) -> Iterator[Encoding]:
        """If they are framed, the tokenizer puts its own marks around them, such as a BOS."""
        short = [text for text in texts if len(text) <= WINDOW]
        encodings = iter(self._backend.encode_batch(short, add_special_tokens=is_framed))
        return (next(encodings) if len(text) <= WINDOW else self._long(text, is_framed) for text in texts)

    def _long(self, text: str, is_framed: bool) -> Encoding:
        start, first, end = 0, 0, _window_end(text, WINDOW)
        done, tokens = [], self._tokens(text, start, end)
        while end < len(text):
            further = _window_end(text, end + WINDOW)
            if join := self._joined(text, tokens[first:], end, further):
                start, following, last, next_first = join
                done.append(tokens[first : first + last, :3].copy())
                tokens, first, end = following, next_first, further
            else:  # inside a long word that the tokenizer must see whole
                end = _window_end(text, 2 * end - start)
                tokens = self._tokens(text, start, end)
        before, after = self._frame if is_framed else (tokens[:0, :3], tokens[:0, :3])
        whole = np.concatenate([before, *done, tokens[first:, :3], after])
        return Encoding(whole[:, 0], whole[:, 1:])

    def _joined(self, text: str, tokens: np.ndarray, end: int, further: int) -> tuple[int, np.ndarray, int, int] | None:
        """The next window's start and tokens, and the place in each of the two at which one follows the other."""
        if (near := np.searchsorted(tokens[:, 1], end - OVERLAP)) == len(tokens):
            return None
        low, high = end - OVERLAP * 3 // 4, end - OVERLAP // 4
        last, stop = np.searchsorted(tokens[:, 1], (low, high))
        # BPE decides each token by its neighbours, but other models by the whole word.
        if stop == last or not (self._is_bpe or tokens[last, 3] != tokens[stop - 1, 3]):
            return None
        # In a run of one letter, tokens are counted from its start. Some shift puts the next window in step.
        for start in range(tokens[near, 1], min(tokens[near, 1] + _SHIFTS, low)):
            for reach in (end, further):
                following = self._tokens(text, start, reach)
                first = np.searchsorted(following[:, 1], low)
                if not np.array_equal(following[first : first + stop - last, :3], tokens[last:stop, :3]):
                    break
            else:
                return start, following, int(last), int(first)
        return None

    def _tokens(self, text: str, start: int, end: int) -> np.ndarray:
        """`[count, 4]`: each token's id, start, end and word."""
        encoding = self._backend.encode(text[start:end], add_special_tokens=False)
        offsets = np.array(encoding.offsets, "<i4").reshape(-1, 2) + np.int32(start)
        return np.column_stack([np.array(encoding.ids, "<i4"), offsets, np.array(encoding.word_ids, "<i4")])

    @cached_property
    def _frame(self) -> tuple[np.ndarray, np.ndarray]:
        encoding = self._backend.encode("a", add_special_tokens=True)
        own = [place for place, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        marks = np.array([(mark, 0, 0) for mark in encoding.ids], "<i4")
        return marks[: own[0]], marks[own[-1] + 1 :]


def _window_end(text: str, wanted: int) -> int:
    """Past a run of spaces, whose tokens depend on how it ends."""
    word = _WORD.search(text, wanted, wanted + WINDOW)
    return min(word.end() if word else wanted, len(text))
