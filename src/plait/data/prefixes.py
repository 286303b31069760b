"""Finding the rows of a batch that begin with the same untargeted tokens, such as the samples of one prompt."""

from dataclasses import replace

import numpy as np

from plait.data.batch import NO_TARGET, Batch, Prefix, Segment
from plait.models.vision import TOKEN_TYPES

MIN_SAVING = 0.05
"""Sharing must save this fraction of a batch's tokens, since attention then copies keys and values."""


def why_rows_cannot_share(batch: Batch) -> str | None:
    if any(row.images for row in batch.rows):
        return "the batch has images"
    types = {key: batch.per_token[key] for key in TOKEN_TYPES if key in batch.per_token}
    if any(map(np.any, types.values())) or ("token_type_ids" in types and not batch.limits.ignores_zero_token_types):
        return "the batch has token types"
    return None if batch.has_plain_positions else "the batch has positions of its own"


def with_prefixes(batch: Batch, longest: int | None = None) -> list[Segment] | None:
    """Return the batch's rows with the prefixes that they share, or `None` if those would save too little.

    Rows with the same prompt share all of it. The others share what they have in common with their neighbours in
    sorted order, if that is at least half of each prompt. A row of more than `longest` tokens shares nothing.
    """
    rows = list(batch.rows)
    prompts = {n: _prompt(batch, row) for n, row in enumerate(rows) if longest is None or len(row) <= longest}
    by_prompt: dict[bytes, list[int]] = {}
    for number, prompt in prompts.items():
        by_prompt.setdefault(prompt.tobytes(), []).append(number)
    found = [(len(prompts[own[0]]), own) for own in by_prompt.values() if own[1:]]
    found += _alike(prompts, [own[0] for _, own in sorted(by_prompt.items()) if not own[1:]])
    if sum(length * (len(own) - 1) for length, own in found) <= MIN_SAVING * sum(map(len, rows)):
        return None
    for length, own in found:
        for number in own if length and own[1:] else ():
            rows[number] = replace(rows[number], prefix=Prefix(own[0], length))
    return rows


def _prompt(batch: Batch, row: Segment) -> np.ndarray:
    """The token before the first target stays with its row, so that each target has a predictor of its own."""
    is_target = batch.labels[row.index, row.columns[1:]] != NO_TARGET
    return batch.input_ids[row.index, row.columns[: is_target.argmax() if row.targets else -1]]


def _alike(prompts: dict[int, np.ndarray], in_order: list[int]) -> list[tuple[int, list[int]]]:
    """Return runs of rows, each with the length of its common prefix."""
    runs: list[tuple[int, list[int]]] = []
    longest = 0
    for number in in_order:
        prompt, (length, own) = prompts[number], runs[-1] if runs else (0, [number])
        length, longest = min(length, len(prompt)), max(longest, len(prompt))
        common = int(np.cumprod(prompt[:length] == prompts[own[0]][:length]).sum())
        if common and 2 * common >= longest:
            own.append(number)
            runs[-1] = common, own
        else:
            longest = len(prompt)
            runs.append((longest, [number]))
    return runs
