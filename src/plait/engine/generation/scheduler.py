"""Deciding which prompts share a KV cache, and when each begins."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from plait.engine.generation.processors import Request
from plait.engine.generation.search import TokenSearch
from plait.kernels.kv_cache import CacheShape
from plait.parallel.decoder import DecodeConfig, GenerationStep, Prefill

MAX_ROWS = 512
"""Each row has logits over the whole vocabulary."""
_PROMPTS_PER_GROUP = 3
"""A prompt stays until its last sample ends, which takes about three times as long as the average one of eight."""
_PREFILL_TOKENS = {"cpu": 2048, "cuda": 16384}
_PREFILL_PADDING = {"cpu": 64, "cuda": 2048}
"""A further pass costs about as much as so many tokens."""


@dataclass(frozen=True)
class KVBudget:
    """Decides which requests can share a batch."""

    tokens: int
    """The size of the KV cache, padding included. A prompt that needs more runs alone."""
    positions: int | None
    """Some models slice their masks from a table of this length, in which padding counts."""
    config: DecodeConfig

    def fits(self, requests: list[Request]) -> bool:
        """Return whether they can be a static batch, in transformers' cache."""
        rows, lengths = len(requests) * requests[0].width, {len(request.prompt) for request in requests}
        width = max(lengths) + max(request.new_tokens for request in requests)
        return (
            self.config.cache is not None
            and (self.config.pads or len(lengths) == 1)
            and all(map(self._keeps_its_keys, requests))
            and width <= (self.positions or width)
            and rows <= MAX_ROWS
            and rows * width <= self.tokens
        )

    def takes_slots(self, request: Request) -> bool:
        return self.config.has_slots and self._keeps_its_keys(request)

    def continuous_batch(self, requests: list[Request]) -> tuple[CacheShape, list[Request]]:
        """Shape a cache for the longest of the requests, which come first, and return it with those that it serves."""
        width, longest = requests[0].width, len(requests[0].prompt)
        new = max(1, max(request.new_tokens for request in requests) - 1)  # the last token is never read
        own = width * new
        groups = prompts = len(requests)
        if groups * width > MAX_ROWS or groups * (longest + own) > self.tokens:
            per_group = min(width, _PROMPTS_PER_GROUP, max(1, own // longest))
            groups = max(1, min(MAX_ROWS // width, self.tokens // (per_group * longest + own)))
            prompts = groups * per_group
        # Much shorter prompts wait for a cache of their own, which has more rows or less padding.
        served = [
            request
            for place, request in enumerate(requests)
            if place < groups or 2 * (len(request.prompt) + own) > longest + own
        ]
        return CacheShape(min(prompts, len(served)), longest, groups * width, width, new), served

    def _keeps_its_keys(self, request: Request) -> bool:
        return request.params.longest <= (self.config.rotary_threshold or request.params.longest)


class Scheduler:
    """Runs requests in batches, longest prompts first.

    In a continuous batch a prompt begins as soon as there are slots for its rows. A static batch takes none later.
    """

    def __init__(
        self, requests: Iterable[Request], budget: KVBudget, start_search: Callable[[], TokenSearch], device: str
    ) -> None:
        self.results: dict[int, list[list[int]]] = {}
        """The new tokens of the finished batches, by the prompt's number."""
        self._budget, self._start_search, self._device = budget, start_search, device
        self._waiting = sorted(requests, key=lambda each: len(each.prompt))
        self._queue: list[Request] = []
        """Those that wait for slots in this batch. As in `_waiting`, the last is next."""
        self._shape: CacheShape | None = None
        self._search: TokenSearch | None = None
        self._logits: list[torch.Tensor] = []

    @property
    def waiting(self) -> list[Request]:
        return self._waiting + self._queue

    @property
    def has_work(self) -> bool:
        return bool(self._search or self._waiting)

    @torch.no_grad()
    def next_step(self, logits: torch.Tensor | None) -> GenerationStep | None:
        """Take the last step's logits, and return the next step, or `None` once all prompts have ended."""
        if (search := self._search) is not None:
            assert logits is not None
            self._logits.append(logits)
            if joining := self._admitted(search):
                return self._prefill(search, joining)
            parts, self._logits = self._logits, []
            if (step := search.advance(torch.cat(parts) if parts[1:] else parts[0])) is not None:
                return step
            if self._queue:
                return self._prefill(search, self._admitted(search))
            self.results |= search.results
        return self._next_batch()

    def _next_batch(self) -> Prefill | None:
        self._search, self._shape, waiting = None, None, self._waiting
        if not waiting:
            return None
        self._search = search = self._start_search()
        if self._budget.takes_slots(waiting[-1]):
            self._shape, served = self._budget.continuous_batch([*filter(self._budget.takes_slots, waiting[::-1])])
            numbers = {request.number for request in served}
            self._queue, self._waiting = served[::-1], [each for each in waiting if each.number not in numbers]
            return self._prefill(search, self._admitted(search))
        requests = [waiting.pop()]
        while waiting and self._budget.fits([*requests, waiting[-1]]):
            requests.append(waiting.pop())
        return self._prefill(search, requests)

    def _admitted(self, search: TokenSearch) -> list[Request]:
        """Take the next prompts that have room in the cache, as many as are worth one prefill."""
        if not (self._queue and (shape := self._shape)):
            return []
        room = min(shape.prompts - search.prompts, (shape.rows - search.running) // shape.rows_per_prompt)
        requests, width, padding = list[Request](), len(self._queue[-1].prompt), 0
        while self._queue and len(requests) < room:
            padding += width - len(self._queue[-1].prompt)
            is_full = (len(requests) + 1) * width > _PREFILL_TOKENS[self._device]
            if requests and (is_full or padding > _PREFILL_PADDING[self._device]):
                break
            requests.append(self._queue.pop())
        return requests

    def _prefill(self, search: TokenSearch, requests: list[Request]) -> Prefill:
        joins = search.running > 0
        search.add(requests)
        return Prefill([each.prompt for each in requests], [each.number for each in requests], self._shape, joins)
