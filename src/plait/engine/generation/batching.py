"""How each of transformers' logits processors can run on many prompts at once and yet not notice their padding."""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any

from transformers.generation import logits_process as stock


class Batching(Enum):
    PADDED_WITH_OWN_TOKEN = auto()
    """It reads at most which tokens a row has, so one of those may be repeated."""
    PADDED_WITH_NO_TOKEN = auto()
    """It matches the end of a row with other tokens, and an id beyond the vocabulary matches none."""
    BY_LENGTH = auto()
    """It does one thing to rows of certain lengths, and nothing to the others."""
    BY_PROMPT = auto()


ACTS_AT: dict[type, Callable[[Any, int], bool]] = {
    stock.MinLengthLogitsProcessor: lambda own, length: length < own.min_length,
    stock.MinNewTokensLengthLogitsProcessor: lambda own, length: (
        length - own.prompt_length_to_skip < own.min_new_tokens
    ),
    stock.ForcedBOSTokenLogitsProcessor: lambda own, length: length == 1,
    stock.ForcedEOSTokenLogitsProcessor: lambda own, length: length == own.max_length - 1,
    stock.SuppressTokensAtBeginLogitsProcessor: lambda own, length: length == own.begin_index,
    # Its strength follows from the number of new tokens, which a wave's rows have in common.
    stock.ExponentialDecayLengthPenalty: lambda own, length: length > own.regulation_start,
}
"""Whether a prompt's own processor changes the scores of a row of that length."""

_READ_NO_ORDER = (
    stock.TemperatureLogitsWarper,
    stock.TopKLogitsWarper,
    stock.TopPLogitsWarper,
    stock.TopHLogitsWarper,
    stock.MinPLogitsWarper,
    stock.TypicalLogitsWarper,
    stock.EpsilonLogitsWarper,
    stock.EtaLogitsWarper,
    stock.InfNanRemoveLogitsProcessor,
    stock.LogitNormalization,
    stock.SuppressTokensLogitsProcessor,
)
_MATCH_ENDINGS = (
    stock.NoRepeatNGramLogitsProcessor,
    stock.SequenceBiasLogitsProcessor,
    stock.NoBadWordsLogitsProcessor,
)


def batched(processor: Any) -> tuple[Batching, Any]:
    """For one that transformers has made from the options: how it runs, and what runs in its place."""
    kind = type(processor)
    if kind is stock.RepetitionPenaltyLogitsProcessor:
        # The given one may hold how much padding each row has of the batch that it was made for.
        return Batching.PADDED_WITH_OWN_TOKEN, kind(processor.penalty)
    if kind in _READ_NO_ORDER:
        return Batching.PADDED_WITH_OWN_TOKEN, processor
    if kind in _MATCH_ENDINGS:
        return Batching.PADDED_WITH_NO_TOKEN, processor
    return Batching.BY_LENGTH if kind in ACTS_AT else Batching.BY_PROMPT, processor
