"""Running logits processors on a whole wave at once, so that each prompt gets what it would get alone."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import LogitsProcessorList, SequenceBiasLogitsProcessor

from plait.engine.generation.batching import ACTS_AT, Batching
from plait.engine.generation.rules import SamplingParams
from plait.engine.generation.sequences import Sequences
from plait.kernels.uploads import upload, upload_attributes


class BatchedProcessors:
    def __init__(self, rulebook: SamplingParams, device: torch.device) -> None:
        self._shared, self._device = rulebook.processors, device
        for batching, processor in self._shared:
            if batching in (Batching.PADDED_WITH_OWN_TOKEN, Batching.PADDED_WITH_NO_TOKEN):
                upload_attributes(processor, device)

    def __call__(self, sequences: Sequences, scores: torch.Tensor) -> torch.Tensor:
        """`scores` has a row for each sequence."""
        padded = cache(lambda token: upload(sequences.padded_with(token), self._device))
        unpadded = cache(lambda: sequences.unpadded(self._device))
        for place, (batching, shared) in enumerate(self._shared):
            own = [request.rules.processors[place] for request in sequences.requests]
            if batching is Batching.BY_PROMPT:
                parts = zip(own, unpadded(), scores.chunk(len(own)), strict=True)
                scores = torch.cat([LogitsProcessorList([each])(ids, part) for each, ids, part in parts])
            elif batching is Batching.BY_LENGTH:
                scores = self._by_length(own, sequences.lengths, padded, scores)
            elif batching is Batching.PADDED_WITH_NO_TOKEN:
                scores = self._by_endings(shared, sequences.lengths, padded(scores.shape[1]), scores)
            else:
                scores = shared(padded(None), scores)
        return scores

    def _by_length(
        self, own: list[Any], lengths: np.ndarray, padded: Callable[[None], torch.Tensor], scores: torch.Tensor
    ) -> torch.Tensor:
        """Any one of the prompts' processors that acts now stands for all that do."""
        acts = np.array([ACTS_AT[type(each)](each, length) for each, length in zip(own, lengths.tolist(), strict=True)])
        if not acts.any():
            return scores
        first = acts.argmax()
        upload_attributes(own[first], self._device)
        return self._where(acts, own[first](padded(None)[:, -lengths[first] :], scores), scores)

    def _by_endings(self, shared: Any, lengths: np.ndarray, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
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
