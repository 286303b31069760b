"""Which of a wave's sequences have ended. Only a user's own criteria run on the device."""

import numpy as np
import torch
from transformers.generation import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria
from transformers.generation import StoppingCriteriaList as Criteria

from plait.engine.generation.rules import SamplingParams
from plait.engine.generation.sequences import Sequences

_NO_TOKEN = 2**31 - 1
"""Beyond any tokenizer's vocabulary, so it is no part of a stop string."""


class BatchedStopping:
    def __init__(self, rulebook: SamplingParams, device: torch.device) -> None:
        self._on_host, self._by_prompt, self._device = Criteria(), Criteria(), device
        for criterion in rulebook.criteria:
            if type(criterion) is MaxLengthCriteria:
                # Each prompt's rules have its limit. This one is left to warn of rows beyond the model's positions.
                self._on_host.append(MaxLengthCriteria(_NO_TOKEN, criterion.max_position_embeddings))
            elif type(criterion) in (EosTokenCriteria, MaxTimeCriteria, StopStringCriteria):
                self._on_host.append(criterion)
            else:
                self._by_prompt.append(criterion)

    def __call__(self, sequences: Sequences) -> np.ndarray:
        """`[requests, sequences of each]`."""
        stops = self._on_host(torch.from_numpy(sequences.padded_with(_NO_TOKEN)), None)
        if self._by_prompt:
            stops |= torch.cat([self._by_prompt(ids, None) for ids in sequences.unpadded(self._device)]).bool().cpu()
        is_full = sequences.lengths >= [request.rules.longest for request in sequences.requests]
        ended: np.ndarray = stops.numpy().reshape(len(is_full), -1) | is_full[:, None]
        return ended
