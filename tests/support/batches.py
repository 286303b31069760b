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


def grouped(groups=((12, (5, 1, 9, 3)), (4, (7, 2, 6)), (9, (4,)), (17, (2, 8))), seed=0, vocabulary=VOCABULARY):
    """Each group is a prompt's length and those of its completions. As in rollouts, prompts are padded on the left."""
    generator = torch.Generator().manual_seed(seed)
    middle = max(prompt for prompt, _ in groups)
    width, rows, masks = middle + max(max(own) for _, own in groups), [], []
    for prompt, completions in groups:
        ids = torch.randint(3, vocabulary, (len(completions), width), generator=generator)
        ids[:, :middle] = ids[0, :middle].clone()
        place = torch.arange(width)
        rows.append(ids)
        masks.append((place >= middle - prompt) & (place < middle + torch.tensor(completions)[:, None]))
    ids, mask = torch.cat(rows), torch.cat(masks)
    labels = ids.masked_fill(~mask | (torch.arange(width) < middle), -100)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": labels}


def padded_on_the_right(batch):
    """The stock model numbers positions from the first column, so a reference needs this form."""
    order = batch["attention_mask"].argsort(dim=1, descending=True, stable=True)
    return {key: value.gather(1, order) for key, value in batch.items()}
