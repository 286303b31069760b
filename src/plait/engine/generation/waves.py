"""One model's prompts, taken in waves that fit in memory. A wave's rows share each forward pass until they end."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from plait.engine.generation.decoder import DecodeConfig, GenerationStep, Prefill
from plait.engine.generation.search import TokenSearch
from plait.engine.generation.sequences import Request

_MOST_ROWS = 512
"""Each has logits over the whole vocabulary."""


@dataclass(frozen=True)
class KVBudget:
    tokens: int
    """Of the cache, padding included. A prompt that needs more goes alone."""
    positions: int | None
    """Some models cut their masks from a table of this length, in which padding counts."""
    decoding: DecodeConfig

    def fits(self, requests: list[Request]) -> bool:
        rows, lengths = len(requests) * requests[0].width, {len(request.prompt) for request in requests}
        width = max(lengths) + max(request.rules.longest - len(request.prompt) for request in requests)
        longest = max(request.rules.longest for request in requests)
        return (
            self.decoding.cache is not None
            and (self.decoding.pads or len(lengths) == 1)
            and longest <= (self.decoding.rotary_threshold or longest)
            and width <= (self.positions or width)
            and rows <= _MOST_ROWS
            and rows * width <= self.tokens
        )


class BatchScheduler:
    def __init__(
        self, requests: Iterable[Request], room: KVBudget, begin: Callable[[list[Request]], TokenSearch]
    ) -> None:
        self.results: dict[int, list[list[int]]] = {}
        """Those of the waves that have ended."""
        self._waiting, self._room, self._begin = sorted(requests, key=lambda each: len(each.prompt)), room, begin
        self._search: TokenSearch | None = None

    @torch.no_grad()
    def next_move(self, logits: torch.Tensor | None) -> GenerationStep | None:
        """`logits` are those of the last move. `None` comes once all prompts have ended."""
        if self._search is not None:
            assert logits is not None
            if (move := self._search.advance(logits)) is not None:
                return move
            self.results |= self._search.results
        return self._next_wave()

    def _next_wave(self) -> Prefill | None:
        wave: list[Request] = []
        while self._waiting and (not wave or self._room.fits([*wave, self._waiting[-1]])):
            wave.append(self._waiting.pop())
        self._search = self._begin(wave) if wave else None
        return Prefill([request.prompt for request in wave]) if wave else None
