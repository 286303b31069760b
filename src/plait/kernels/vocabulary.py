"""Softmax over a vocabulary of which each rank may have only some logits."""

from dataclasses import dataclass

import torch
from torch import nn

from plait.distributed.differentiable import reduce_from_tp_region
from plait.distributed.group import Group
from plait.kernels.fp64 import at_least_fp32


@dataclass(frozen=True)
class VocabShard:
    size: int
    own: range
    """The tokens whose logits this rank has."""
    group: Group

    @classmethod
    def whole(cls, size: int) -> "VocabShard":
        return cls(size, range(size), Group())

    def locate(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's place among this rank's, and whether it is one of them. The others get place 0."""
        is_here = (tokens >= self.own.start) & (tokens < self.own.stop)
        return (tokens - self.own.start).where(is_here, 0), is_here

    def log_softmax(self, logits: torch.Tensor, is_spare: bool = False) -> torch.Tensor:
        """Only one number a token crosses the ranks. Spare logits may be overwritten."""
        largest = logits.amax(-1, keepdim=True) if self.group.size > 1 else None
        if is_spare and logits.is_cpu and logits.dtype == at_least_fp32(logits.dtype):
            logprobs = torch.log_softmax(logits, -1, out=logits)
        else:
            logprobs = logits.log_softmax(-1, dtype=at_least_fp32(logits.dtype))
        if largest is None:
            return logprobs
        own_log_sum = largest - logprobs.amax(-1, keepdim=True)
        return logprobs.add_(self.group.gather(own_log_sum).log_softmax(0)[self.group.rank])

    def entropy(self, logprobs: torch.Tensor) -> torch.Tensor:
        return self.group.sum(torch.special.entr(logprobs.exp()).sum(-1))

    def joined(self, logits: torch.Tensor) -> torch.Tensor:
        """All ranks' logits side by side."""
        if self.group.size == 1:
            return logits
        return reduce_from_tp_region(nn.functional.pad(logits, (self.own.start, self.size - self.own.stop)), self.group)
