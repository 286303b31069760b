"""The tokens of a wave's sequences so far, which the host keeps."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np
import torch

from plait.engine.generation.rules import PromptParams
from plait.kernels.uploads import upload_batched

_PADDING = -1


@dataclass(frozen=True)
class Request:
    number: int
    prompt: list[int]
    rules: PromptParams
    seed: int

    @property
    def width(self) -> int:
        """How many sequences it has at a time."""
        return int(max(self.rules.config.num_beams, self.rules.config.num_return_sequences))


@dataclass(frozen=True)
class Sequences:
    requests: list[Request]
    ids: np.ndarray
    """`[requests, sequences of each, tokens]`, padded on the left."""
    new: int
    """How many tokens each has after its prompt."""

    @classmethod
    def of(cls, requests: list[Request]) -> "Sequences":
        longest = max(len(request.prompt) for request in requests)
        ids = np.full((len(requests), requests[0].width, longest), _PADDING, dtype=np.int64)
        for own, request in zip(ids, requests, strict=True):
            own[:, -len(request.prompt) :] = request.prompt
        return cls(requests, ids, 0)

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of each request's sequences, without padding."""
        return np.array([len(request.prompt) + self.new for request in self.requests], dtype=np.int64)

    def padded_with(self, token: int | None) -> np.ndarray:
        """`[sequences, tokens]`. With `None`, each is padded with its own last token."""
        rows = self.ids.reshape(-1, self.ids.shape[2])
        return np.where(rows == _PADDING, rows[:, -1:] if token is None else token, rows)

    def unpadded(self, device: torch.device) -> list[torch.Tensor]:
        """For each request, the `input_ids` that stock `generate` has when it runs alone."""
        return upload_batched([own[:, -length:] for own, length in zip(self.ids, self.lengths, strict=True)], device)

    def new_tokens(self, request: int, sequence: int) -> list[int]:
        tokens: list[int] = self.ids[request, sequence, -self.new :].tolist()
        return tokens

    def extended(self, tokens: np.ndarray) -> "Sequences":
        return Sequences(self.requests, np.concatenate([self.ids, tokens[..., None]], axis=2), self.new + 1)

    def picked(self, sequences: np.ndarray) -> "Sequences":
        """Each request with the sequences that its row of `sequences` names."""
        return Sequences(self.requests, self.ids[np.arange(len(sequences))[:, None], sequences], self.new)

    def only(self, is_kept: np.ndarray) -> "Sequences":
        """With some of the requests."""
        needless = self.ids.shape[2] - self.lengths[is_kept].max(initial=0)
        return Sequences(list(compress(self.requests, is_kept)), self.ids[is_kept, :, needless:], self.new)
