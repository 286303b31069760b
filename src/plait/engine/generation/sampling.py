"""Drawing a token for each row of a batch, each from a random stream of its own.

Of weights that are each divided by an exponential number, the largest is a draw in proportion to them: the Gumbel-max
trick. Rounding changes that far more rarely than a draw from a running sum. It is used twice, for a block of the
vocabulary and then for a token in it. So a row needs only about twice the square root of the vocabulary in random
numbers, which the host can make, and which are the same for every device.
"""

from collections.abc import Sequence
from math import isqrt

import numpy as np
import torch
from torch import nn

from plait.kernels.uploads import upload

_LEAST_NOISE = 1e-20
"""With a zero, a token that is ruled out would get 0 / 0."""


def sample_tokens(scores: torch.Tensor, streams: Sequence[np.random.Generator]) -> tuple[torch.Tensor, torch.Tensor]:
    """As `scores.max(-1)` gives them: a value that is NaN where a row has no distribution, and the token."""
    rows, vocabulary = scores.shape
    size = isqrt(vocabulary - 1) + 1
    noise = np.empty((rows, 2, size))
    for own, stream in zip(noise, streams, strict=True):
        stream.standard_exponential(out=own)
    of_blocks, of_tokens = upload(noise.astype(np.float32).clip(_LEAST_NOISE), scores.device).unbind(1)

    odds = nn.functional.pad(scores.float().softmax(-1), (0, size * size - vocabulary)).reshape(rows, size, size)
    blocks = (odds.sum(-1) / of_blocks).argmax(-1)
    within = odds.gather(1, blocks[:, None, None].expand(rows, 1, size))[:, 0]
    best, places = (within / of_tokens).max(-1)
    return best, places.add_(blocks, alpha=size)


def with_gumbel_noise(scores: torch.Tensor, generators: Sequence[torch.Generator]) -> torch.Tensor:
    """The best few of a row are then a draw without replacement, as beams need. Each row takes a kernel launch."""
    noise = torch.empty_like(scores)
    for own, generator in zip(noise, generators, strict=True):
        own.uniform_(generator=generator)
    return noise.log_().neg_().log_().neg_().add_(scores)
