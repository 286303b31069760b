"""Batches with rows of unequal length and unequal numbers of targets."""

import torch

from tests.support.models import VOCABULARY

LENGTHS = (23, 4, 31, 9, 9, 17, 3)


def ragged(lengths=LENGTHS, seed=0, vocabulary=VOCABULARY, left=False):
    """The first third of each row is a prompt."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.tensor(lengths)[:, None]
    width = int(lengths.max())
    place = torch.arange(width)
    mask = place < lengths
    ids = torch.randint(3, vocabulary, mask.shape, generator=generator) * mask
    labels = ids.masked_fill(~mask | (place < (lengths // 3).clamp(min=1)), -100)
    batch = {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}
    return {key: value.gather(1, (place + lengths) % width) for key, value in batch.items()} if left else batch


def rows_of(batch, rows):
    return {key: value[rows] for key, value in batch.items()}
