"""Greedy decoding, sampling and beam search, which choose what transformers would choose for each prompt alone.

The device scores all rows at once, and the host reads its choice back in one copy and does the rest.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from math import isqrt
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from plait.engine.generation.processors import BatchedProcessors, BatchedStopping, Request, Sequences
from plait.errors import PlaitError
from plait.kernels.uploads import upload
from plait.parallel.decoder import Decode

_MIN_NOISE = 1e-20
"""With a zero, a token that is ruled out would get 0 / 0."""


def sample_tokens(scores: torch.Tensor, streams: Sequence[np.random.Generator]) -> tuple[torch.Tensor, torch.Tensor]:
    """Sample a token for each row, each from a random stream of its own, by the Gumbel-max trick.

    Of weights that are each divided by an exponential number, the largest is a draw in proportion to them. Rounding
    changes that far more rarely than a draw from a cumulative sum. The trick picks a block of the vocabulary and then a
    token in it, so a row needs only about twice the square root of the vocabulary in random numbers. The host makes
    those, so they are the same for every device.

    Like `scores.max(-1)`, it returns values and tokens. A value is NaN where a row has no distribution.
    """
    rows, vocabulary = scores.shape
    size = isqrt(vocabulary - 1) + 1
    noise = np.empty((rows, 2, size))
    for own, stream in zip(noise, streams, strict=True):
        stream.standard_exponential(out=own)
    of_blocks, of_tokens = upload(noise.astype(np.float32).clip(_MIN_NOISE), scores.device).unbind(1)

    probs = nn.functional.pad(scores.float().softmax(-1), (0, size * size - vocabulary)).reshape(rows, size, size)
    blocks = (probs.sum(-1) / of_blocks).argmax(-1)
    within = probs.gather(1, blocks[:, None, None].expand(rows, 1, size))[:, 0]
    best, places = (within / of_tokens).max(-1)
    return best, places.add_(blocks, alpha=size)


def with_gumbel_noise(scores: torch.Tensor, generators: Sequence[torch.Generator]) -> torch.Tensor:
    """Add noise so that a row's top k are a sample without replacement, as beams need. It takes a kernel a row."""
    noise = torch.empty_like(scores)
    for own, generator in zip(noise, generators, strict=True):
        own.uniform_(generator=generator)
    return noise.log_().neg_().log_().neg_().add_(scores)


_MASKED_SCORE = -1e9


class TokenSearch(ABC):
    """Chooses the tokens of a batch of requests, a forward pass at a time. Requests may join between two passes.

    `width` of a request's sequences are kept together, until the last of them ends.
    """

    def __init__(self, config: Any, width: int, processors: BatchedProcessors, stopping: BatchedStopping) -> None:
        self.results: dict[int, list[list[int]]] = {}
        """By its number, the new tokens of each sequence that is returned for a prompt that has ended."""
        self.running = 0
        """How many sequences need a row."""
        self._config, self._width, self._processors, self._stopping = config, width, processors, stopping
        self._sequences = Sequences.empty(width)
        self._rows = np.zeros((0, width), dtype=np.int64)
        """The row of the logits for each sequence. At first a prompt has only one."""

    @property
    def prompts(self) -> int:
        return len({request.number for request in self._sequences.requests})

    def add(self, requests: list[Request]) -> None:
        """Take further requests. In the next logits each has a row, after those of the others."""
        repeats = requests[0].width // self._width
        rows = self._rows.max(initial=-1) + 1 + np.arange(len(requests)).repeat(requests[0].width)
        self._rows = np.concatenate([self._rows, rows.reshape(-1, self._width)])
        self._sequences = self._sequences.with_prompts([request for request in requests for _ in range(repeats)])
        self.running += len(rows)

    @abstractmethod
    def advance(self, logits: torch.Tensor) -> Decode | None:
        """Take the logits of the last pass, and return the next decode step, or `None` if all rows have ended."""

    def _processed(self, scores: torch.Tensor) -> torch.Tensor:
        """Return the scores after the logits processors, with a row for each sequence."""
        if self._rows.size != len(scores):
            scores = scores.index_select(0, upload(self._rows.ravel(), scores.device))
        return self._processors(self._sequences, scores)

    def _next_step(self, sequences: Sequences, parents: np.ndarray, is_running: np.ndarray) -> Decode | None:
        """`parents` are rows of the last pass. A sequence that has ended borrows the logits of its prompt's first."""
        counts = is_running.sum(1, keepdims=True)
        rows = counts.cumsum(0) - counts + np.where(is_running, is_running.cumsum(1) - 1, 0)
        is_kept = counts[:, 0] > 0
        self._sequences, self._rows, self.running = sequences.filter(is_kept), rows[is_kept], int(counts.sum())
        tokens = sequences.ids[..., -1]
        return Decode(parents[is_running].tolist(), tokens[is_running].tolist()) if is_running.any() else None


def search_for(config: Any, processors: BatchedProcessors, stopping: BatchedStopping) -> TokenSearch:
    return (BeamSearch if config.num_beams > 1 else SampleSearch)(config, processors, stopping)


class _Sample(NamedTuple):
    tokens: list[int]
    """Its entry in the results, which is filled when it ends."""
    stream: np.random.Generator


class SampleSearch(TokenSearch):
    """Greedy decoding or sampling. What runs for each prompt sees all of its sequences until the last ends."""

    def __init__(self, config: Any, processors: BatchedProcessors, stopping: BatchedStopping) -> None:
        width = config.num_return_sequences if processors.runs_by_prompt or stopping.runs_by_prompt else 1
        super().__init__(config, width, processors, stopping)
        self._is_running = np.ones(self._rows.shape, dtype=bool)
        self._samples: list[_Sample] = []

    def add(self, requests: list[Request]) -> None:
        super().add(requests)
        added = len(self._rows) - len(self._is_running)
        self._is_running = np.pad(self._is_running, ((0, added), (0, 0)), constant_values=True)
        for request in requests:
            samples = [_Sample([], np.random.default_rng([request.seed, number])) for number in range(request.width)]
            self.results[request.number] = [sample.tokens for sample in samples]
            self._samples += samples

    def advance(self, logits: torch.Tensor) -> Decode | None:
        scores = self._processed(logits.float())
        if self._config.do_sample:
            best, chosen = sample_tokens(scores, [sample.stream for sample in self._samples])
        else:
            best, chosen = scores.max(-1)
        tokens = chosen.masked_fill(best.isnan(), -1).cpu().numpy().reshape(self._rows.shape)
        _raise_if_nan((tokens[self._is_running] < 0).any())
        sequences = self._sequences.extended(tokens.clip(0))
        stops = self._stopping(sequences)
        for place, sequence in np.argwhere(self._is_running & stops):
            self._samples[place * self._width + sequence].tokens.extend(sequences.new_tokens(place, sequence))
        is_running = self._is_running & ~stops
        self._is_running = is_running[is_kept := is_running.any(1)]
        self._samples = list(compress(self._samples, is_kept.repeat(self._width)))
        return self._next_step(sequences, self._rows, is_running)


class BeamSearch(TokenSearch):
    """Beam search, with or without sampling."""

    def __init__(self, config: Any, processors: BatchedProcessors, stopping: BatchedStopping) -> None:
        super().__init__(config, config.num_beams, processors, stopping)
        self._scores = torch.zeros(self._rows.shape, dtype=torch.float32, device="cpu")
        self._finished: dict[int, list[tuple[float, list[int]]]] = defaultdict(list)
        """For each prompt, the best finished hypotheses so far, best first."""
        self._generators: dict[int, torch.Generator] = {}
        ends = self._config.eos_token_id
        # So many that enough run on even if each beam's best are all ends.
        self._candidates = self._width * (1 + (max(1, len(ends)) if isinstance(ends, list | tuple) else 1))

    def add(self, requests: list[Request]) -> None:
        super().add(requests)
        first = self._scores.new_full((len(requests), self._width), _MASKED_SCORE)
        first[:, 0] = 0
        self._scores = torch.cat([self._scores, first])

    def advance(self, logits: torch.Tensor) -> Decode | None:
        scores, beams, tokens = self._best_candidates(logits)
        candidates = self._sequences.select(beams).extended(tokens)
        stops = self._stopping(candidates)
        self._add_finished(candidates, scores[:, : self._width], stops[:, : self._width])
        scores, kept = (scores + torch.from_numpy(stops) * _MASKED_SCORE).topk(self._width)
        has_ended = stops.all(1) | self._are_done(candidates, scores[:, 0])
        for place in np.flatnonzero(has_ended):
            number = candidates.requests[place].number
            self.results[number] = [new for _, new in self._finished[number][: self._config.num_return_sequences]]
        self._scores = scores[torch.from_numpy(~has_ended)]
        parents = np.take_along_axis(self._rows, np.take_along_axis(beams, kept.numpy(), 1), 1)
        return self._next_step(
            candidates.select(kept.numpy()), parents, ~has_ended[:, None].repeat(self._width, axis=1)
        )

    def _best_candidates(self, logits: torch.Tensor) -> tuple[torch.Tensor, np.ndarray, np.ndarray]:
        """Return the scores, beams and tokens of each prompt's best continuations, best first and on the host."""
        device, logprobs = logits.device, self._processed(logits.float().log_softmax(-1))
        totals = (logprobs + upload(self._scores.reshape(-1, 1), device)).reshape(len(self._scores), -1)
        keys = with_gumbel_noise(totals, self._generators_on(device)) if self._config.do_sample else totals
        places = keys.topk(self._candidates).indices
        # fp64 holds both exactly, so one copy brings them.
        found, places = torch.stack([totals.gather(1, places).double(), places.double()]).cpu()
        scores, order = found.to(totals.dtype).sort(descending=True, stable=True)
        beams, tokens = np.divmod(places.long().gather(1, order).numpy(), logprobs.shape[1])
        return scores, beams, tokens

    def _generators_on(self, device: torch.device) -> list[torch.Generator]:
        self._generators = {
            request.number: self._generators.get(request.number) or torch.Generator(device).manual_seed(request.seed)
            for request in self._sequences.requests
        }
        return list(self._generators.values())

    def _add_finished(self, candidates: Sequences, scores: torch.Tensor, stops: np.ndarray) -> None:
        per_token = scores.numpy() / (candidates.new[:, None] ** float(self._config.length_penalty)).astype(np.float32)
        _raise_if_nan(np.isnan(per_token).any())
        for place, candidate in np.argwhere(stops):
            ended = self._finished[candidates.requests[place].number]
            ended.append((float(per_token[place, candidate]), candidates.new_tokens(place, candidate)))
            ended[:] = sorted(ended, key=lambda each: -each[0])[: self._width]

    def _are_done(self, sequences: Sequences, best: torch.Tensor) -> np.ndarray:
        """For each prompt, whether its best beam can no longer beat those that have ended."""
        config = self._config
        may_gain_by_length = config.early_stopping == "never" and config.length_penalty > 0

        def is_done(place: int, request: Request) -> bool:
            if len(ended := self._finished[request.number]) < self._width:
                return False
            most = request.params.config.max_length - len(request.prompt)
            length = most if may_gain_by_length else int(sequences.new[place])
            return config.early_stopping is True or float(best[place] / length**config.length_penalty) <= ended[-1][0]

        return np.array([is_done(*each) for each in enumerate(sequences.requests)])


def _raise_if_nan(has_nan: bool | np.bool_) -> None:
    if has_nan:
        raise PlaitError(
            "The scores of the next token hold NaN, or leave no token to draw. Check the model's weights and the "
            "logits processors, or use bf16 in place of fp16."
        )
