"""One model's prompts, taken in waves that fit in memory. A wave's rows share each forward pass until they end."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from plait.engine.generation.decoder import Decoding, Extend, Move, Prefill
from plait.engine.generation.search import Search

_MOST_ROWS = 512
"""Each has logits over the whole vocabulary."""


@dataclass(frozen=True)
class Room:
    tokens: int
    """Of the cache, padding included. A prompt that needs more goes alone."""
    positions: int | None
    """Some models cut their masks from a table of this length, in which padding counts."""
    decoding: Decoding

    def fits(self, searches: list[Search]) -> bool:
        rows, lengths = sum(search.width for search in searches), {len(search.prompt) for search in searches}
        width = max(lengths) + max(search.rules.longest - len(search.prompt) for search in searches)
        longest = max(search.rules.longest for search in searches)
        return (
            self.decoding.cache is not None
            and (self.decoding.pads or len(lengths) == 1)
            and longest <= (self.decoding.rotary_threshold or longest)
            and width <= (self.positions or width)
            and rows <= _MOST_ROWS
            and rows * width <= self.tokens
        )


class Waves:
    def __init__(self, searches: Iterable[Search], room: Room) -> None:
        self._waiting, self._room = sorted(searches, key=lambda search: len(search.prompt)), room
        self._running: list[tuple[Search, int]] = []
        """Each with the number of its rows."""

    def next_move(self, logits: torch.Tensor | None) -> Move | None:
        """`logits` are those of the last move. `None` comes once all prompts have ended."""
        running, self._running = self._running, []
        parents, tokens, first = [], [], 0
        for search, rows in running:
            assert logits is not None
            if going := search.advance(logits[first : first + rows]):
                self._running.append((search, len(going)))
                parents += [first + row for row, _ in going]
                tokens += [token for _, token in going]
            first += rows
        return Extend(parents, tokens) if self._running else self._next_wave()

    def _next_wave(self) -> Prefill | None:
        wave: list[Search] = []
        while self._waiting and (not wave or self._room.fits([*wave, self._waiting[-1]])):
            wave.append(self._waiting.pop())
        self._running = [(search, 1) for search in wave]
        return Prefill([search.prompt for search in wave]) if wave else None
