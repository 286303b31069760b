"""Running logits processors and stopping criteria on a batch, so that each prompt gets what it would get alone."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import compress
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, SequenceBiasLogitsProcessor
from transformers.generation import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria
from transformers.generation import StoppingCriteriaList as Criteria

from plait.engine.generation.params import ACTS_AT, Batching, PromptParams, SamplingParams
from plait.kernels.uploads import upload, upload_attributes, upload_batched

_PADDING = -1
_SPARE_TOKENS = 256


@dataclass(frozen=True)
class Request:
    """One prompt to complete. `number` is its index in the whole call."""

    number: int
    prompt: list[int]
    params: PromptParams
    seed: int

    @property
    def width(self) -> int:
        """How many sequences it has at a time."""
        return int(max(self.params.config.num_beams, self.params.config.num_return_sequences))

    @property
    def new_tokens(self) -> int:
        """The most that a sequence can get."""
        return self.params.longest - len(self.prompt)


@dataclass(frozen=True)
class Sequences:
    """The tokens of a batch's sequences so far, which the host keeps."""

    requests: list[Request]
    ids: np.ndarray
    """`[requests, sequences of each, tokens]`, padded on the left."""
    new: np.ndarray
    """How many tokens each request's sequences have after its prompt."""
    buffer: np.ndarray | None = None
    """The array that begins with `ids`, and has room for further tokens."""

    @classmethod
    def empty(cls, width: int) -> "Sequences":
        return cls([], np.zeros((0, width, 0), dtype=np.int64), np.zeros(0, dtype=np.int64))

    def with_prompts(self, requests: list[Request]) -> "Sequences":
        count, width, length = self.ids.shape
        longest = max(length, *(len(request.prompt) for request in requests))
        ids = np.full((count + len(requests), width, longest), _PADDING, dtype=np.int64)
        ids[:count, :, longest - length :] = self.ids
        for own, request in zip(ids[count:], requests, strict=True):
            own[:, -len(request.prompt) :] = request.prompt
        return Sequences(self.requests + requests, ids, np.pad(self.new, (0, len(requests))))

    @cached_property
    def lengths(self) -> np.ndarray:
        """The length of each request's sequences, without padding."""
        return np.array([len(request.prompt) for request in self.requests], dtype=np.int64) + self.new

    def padded_with(self, token: int | None) -> np.ndarray:
        """Return the ids as `[sequences, tokens]`. With `None`, each is padded with its own last token."""
        rows = self.ids.reshape(-1, self.ids.shape[2])
        return np.where(rows == _PADDING, rows[:, -1:] if token is None else token, rows)

    def unpadded(self, device: torch.device) -> list[torch.Tensor]:
        """Return each request's `input_ids`, as transformers' `generate` has them when it runs alone."""
        return upload_batched([own[:, -length:] for own, length in zip(self.ids, self.lengths, strict=True)], device)

    def new_tokens(self, request: int, sequence: int) -> list[int]:
        tokens: list[int] = self.ids[request, sequence, -self.new[request] :].tolist()
        return tokens

    def extended(self, tokens: np.ndarray) -> "Sequences":
        """Append a token to each. The result may share this one's buffer, so it can be called only once."""
        buffer, length = self.buffer, self.ids.shape[2]
        if buffer is None or buffer.shape[2] == length:
            buffer = np.empty((*self.ids.shape[:2], length + _SPARE_TOKENS), dtype=np.int64)
            buffer[..., :length] = self.ids
        buffer[..., length] = tokens
        return Sequences(self.requests, buffer[..., : length + 1], self.new + 1, buffer)

    def select(self, sequences: np.ndarray) -> "Sequences":
        """Keep for each request the sequences that its row of `sequences` names."""
        return Sequences(self.requests, self.ids[np.arange(len(sequences))[:, None], sequences], self.new)

    def filter(self, is_kept: np.ndarray) -> "Sequences":
        """Keep some of the requests, and drop the padding that they no longer need."""
        if is_kept.all():
            return self
        needless = self.ids.shape[2] - self.lengths[is_kept].max(initial=0)
        return Sequences(list(compress(self.requests, is_kept)), self.ids[is_kept, :, needless:], self.new[is_kept])


class BatchedProcessors:
    """Runs the logits processors on the device, each as its `Batching` says."""

    def __init__(self, params: SamplingParams, device: torch.device) -> None:
        self._shared, self._device = params.processors, device
        self.runs_by_prompt = any(batching is Batching.BY_PROMPT for batching, _ in self._shared)
        for batching, processor in self._shared:
            if batching not in (Batching.BY_PROMPT, Batching.BY_LENGTH):
                upload_attributes(processor, device)

    def __call__(self, sequences: Sequences, scores: torch.Tensor) -> torch.Tensor:
        """`scores` has a row for each sequence."""
        padded = cache(lambda token: upload(sequences.padded_with(token), self._device))
        unpadded = cache(lambda: sequences.unpadded(self._device))
        for place, (batching, shared) in enumerate(self._shared):
            own = [request.params.processors[place] for request in sequences.requests]
            if batching is Batching.BY_PROMPT:
                parts = zip(own, unpadded(), scores.chunk(len(own)), strict=True)
                scores = torch.cat([LogitsProcessorList([each])(ids, part) for each, ids, part in parts])
            elif batching is Batching.BY_LENGTH:
                scores = self._by_length(own, sequences.lengths, padded, scores)
            elif batching is Batching.PADDED_WITH_NO_TOKEN:
                scores = self._by_suffix(shared, sequences.lengths, padded(scores.shape[1]), scores)
            elif batching is Batching.PADDED_WITH_OWN_TOKEN:
                scores = shared(padded(None), scores)
            else:
                scores = shared(scores.new_empty((len(scores), 0), dtype=torch.long), scores)
        return scores

    def _by_length(
        self, own: list[Any], lengths: np.ndarray, padded: Callable[[None], torch.Tensor], scores: torch.Tensor
    ) -> torch.Tensor:
        """Any one of the prompts' processors that acts now stands for all that act as strongly."""
        acts = np.array([ACTS_AT[type(each)](each, length) for each, length in zip(own, lengths.tolist(), strict=True)])
        processed = scores
        for strength, first in zip(*np.unique(acts, return_index=True), strict=True):
            if strength:
                upload_attributes(own[first], self._device)
                changed = own[first](padded(None)[:, -lengths[first] :], scores)
                processed = self._where(acts == strength, changed, processed)
        return processed

    def _by_suffix(self, shared: Any, lengths: np.ndarray, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        processed: torch.Tensor = shared(ids, scores)
        if isinstance(shared, SequenceBiasLogitsProcessor):
            # transformers 5.17 skips a phrase that is longer than the row, in which it would count the padding.
            for length in np.intersect1d(lengths, [len(phrase) - 1 for phrase in shared.sequence_bias]):
                processed = self._where(lengths == length, shared(ids[:, -length:], scores), processed)
        return processed

    def _where(self, is_chosen: np.ndarray, chosen: torch.Tensor, others: torch.Tensor) -> torch.Tensor:
        """`is_chosen` has an entry for each request."""
        if is_chosen.all():
            return chosen
        rows = is_chosen.repeat(len(others) // len(is_chosen))
        return chosen.where(upload(rows[:, None], self._device), others)


_NO_TOKEN = 2**31 - 1
"""Beyond any tokenizer's vocabulary, so it is no part of a stop string."""


class BatchedStopping:
    """Tells which sequences have ended. Only a user's own criteria run on the device."""

    def __init__(self, params: SamplingParams, device: torch.device) -> None:
        self._on_host, self._by_prompt, self._device = Criteria(), Criteria(), device
        for criterion in params.criteria:
            if type(criterion) is MaxLengthCriteria:
                # Each prompt's params have its limit. This one is left to warn of rows beyond the model's positions.
                self._on_host.append(MaxLengthCriteria(_NO_TOKEN, criterion.max_position_embeddings))
            elif type(criterion) in (EosTokenCriteria, MaxTimeCriteria, StopStringCriteria):
                self._on_host.append(criterion)
            else:
                self._by_prompt.append(criterion)
        self.runs_by_prompt = bool(self._by_prompt)
        self._reads_text = any(type(criterion) is StopStringCriteria for criterion in self._on_host)

    def __call__(self, sequences: Sequences) -> np.ndarray:
        """Return whether each has ended, as `[requests, sequences of each]`."""
        if self._reads_text:
            rows = torch.from_numpy(sequences.padded_with(_NO_TOKEN))
        else:  # the others read the last token and the length
            rows = torch.from_numpy(sequences.ids[..., -1].reshape(-1, 1)).expand(-1, sequences.ids.shape[2])
        stops = self._on_host(rows, None)
        if self._by_prompt:
            stops |= torch.cat([self._by_prompt(ids, None) for ids in sequences.unpadded(self._device)]).bool().cpu()
        is_full = sequences.lengths >= [request.params.longest for request in sequences.requests]
        ended: np.ndarray = stops.numpy().reshape(len(is_full), -1) | is_full[:, None]
        return ended
