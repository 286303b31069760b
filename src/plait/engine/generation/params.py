"""The options of `generate`, prepared by transformers as for each prompt alone, and how to run them on a batch."""

import inspect
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, GenerationMixin, LogitsProcessorList
from transformers.generation import MaxLengthCriteria, SequenceBiasLogitsProcessor, StopStringCriteria, logits_process

from plait.errors import Refusal, did_you_mean, first_line
from plait.models.structure import vocabulary_size
from plait.models.tiny import silence_transformers


class Batching(Enum):
    """How a logits processor can run on many prompts at once, and yet not notice their padding."""

    WITHOUT_TOKENS = auto()
    """It reads only the scores."""
    PADDED_WITH_OWN_TOKEN = auto()
    """It reads at most which tokens a row has, so one of those may be repeated."""
    PADDED_WITH_NO_TOKEN = auto()
    """It matches the end of a row with other tokens, and an id beyond the vocabulary matches none."""
    BY_LENGTH = auto()
    """It reads only how long a row is."""
    BY_PROMPT = auto()


ACTS_AT: dict[type, Callable[[Any, int], int]] = {
    logits_process.MinLengthLogitsProcessor: lambda own, length: length < own.min_length,
    logits_process.MinNewTokensLengthLogitsProcessor: lambda own, length: (
        length - own.prompt_length_to_skip < own.min_new_tokens
    ),
    logits_process.ForcedBOSTokenLogitsProcessor: lambda own, length: length == 1,
    logits_process.ForcedEOSTokenLogitsProcessor: lambda own, length: length == own.max_length - 1,
    logits_process.SuppressTokensAtBeginLogitsProcessor: lambda own, length: length == own.begin_index,
    logits_process.ExponentialDecayLengthPenalty: lambda own, length: max(0, length - own.regulation_start),
}
"""Whether a prompt's own processor changes the scores of a row of that length, or how strongly it does."""

_ONLY_SCORES = (
    logits_process.TemperatureLogitsWarper,
    logits_process.TopKLogitsWarper,
    logits_process.TopPLogitsWarper,
    logits_process.TopHLogitsWarper,
    logits_process.MinPLogitsWarper,
    logits_process.TypicalLogitsWarper,
    logits_process.EpsilonLogitsWarper,
    logits_process.EtaLogitsWarper,
    logits_process.InfNanRemoveLogitsProcessor,
    logits_process.LogitNormalization,
    logits_process.SuppressTokensLogitsProcessor,
)
_SUFFIX_MATCHING = (
    logits_process.NoRepeatNGramLogitsProcessor,
    logits_process.SequenceBiasLogitsProcessor,
    logits_process.NoBadWordsLogitsProcessor,
)


def batched(processor: Any) -> tuple[Batching, Any]:
    """Return how one of transformers' own processors runs on a batch, and the processor that runs in its place."""
    kind = type(processor)
    if kind is logits_process.RepetitionPenaltyLogitsProcessor:
        # The given one may hold how much padding each row has of the batch that it was made for.
        return Batching.PADDED_WITH_OWN_TOKEN, kind(processor.penalty)
    if kind in _ONLY_SCORES:
        return Batching.WITHOUT_TOKENS, processor
    if kind in _SUFFIX_MATCHING:
        return Batching.PADDED_WITH_NO_TOKEN, processor
    return Batching.BY_LENGTH if kind in ACTS_AT else Batching.BY_PROMPT, processor


log = logging.getLogger("plait")

_CALLABLES = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "tokenizer")
_UNSUPPORTED = (
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "token_healing", "low_memory"),
    *("penalty_alpha", "dola_layers", "constraints", "force_words_ids", "prompt_lookup_num_tokens", "use_mtp"),
    "assistant_early_exit",
)
_OFF_AT_ONE = ("guidance_scale", "num_beam_groups")
ONLY_IN_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_FLOATS = ("temperature", "repetition_penalty", "encoder_repetition_penalty", "length_penalty")
_IGNORED = ("synced_gpus",)
_ALIASES = {"max_tokens": "max_new_tokens", "stop": "stop_strings", "n": "num_return_sequences"}
"""The names that OpenAI's API and vLLM have for these options."""
_LEFT_TO_PLAIT = {"use_cache": False, "cache_implementation": None, "stop_strings": None}
_HOST = torch.device("cpu")
"""Preparing processors on a GPU would wait for it many times."""


@dataclass(frozen=True)
class PromptParams:
    """The settings and logits processors of one prompt."""

    config: Any
    """A `GenerationConfig` with every default filled in, whose `max_length` is this prompt's."""
    processors: Any
    longest: int
    """The most tokens that a row can come to, with its prompt."""


class SamplingParams:
    """The checked options of one call of `generate`.

    `model` is the Hugging Face model, and may be on the meta device. `positions` is the length of its table of position
    embeddings, if it has one.
    """

    def __init__(self, model: Any, options: Mapping[str, Any], positions: int | None, device: torch.device) -> None:
        self._model, self._positions, self._device = model, positions, device
        self._options = options = _checked(options)
        self._settings = model.generation_config.to_dict() | options
        if isinstance(ends := self._settings.get("eos_token_id"), list | tuple) and not ends:
            options["eos_token_id"] = None  # transformers would pad with the first of them
        if unsupported := [
            *(key for key in _UNSUPPORTED if self._settings.get(key)),
            *(key for key in _OFF_AT_ONE if self._settings.get(key) not in (None, 1)),
        ]:
            raise Refusal(
                f"plait generates greedily, by sampling or with beams, and has no {unsupported[0]}. "
                f"Set generate.{unsupported[0]}=null (None in Python)."
            )
        self._given_criteria = list(options.get("stopping_criteria") or ())
        if strings := self._settings.get("stop_strings"):
            if options.get("tokenizer") is None:
                raise Refusal("stop_strings needs the model's tokenizer. Pass tokenizer= too.")
            self._given_criteria.append(StopStringCriteria(options["tokenizer"], strings))
        sample, self.criteria = self._prepared([0], 0, _HOST)
        self.config = sample.config
        self._try_processors(sample.processors)
        self.processors = [
            (Batching.BY_PROMPT, each) if self._is_users(each) else batched(each) for each in sample.processors
        ]
        """The shared processors, in the order in which each prompt's own stand."""
        self._differs_by_prompt = any(
            batching is Batching.BY_PROMPT and not self._is_users(each) for batching, each in self.processors
        )
        self._by_length: dict[tuple[int, int | None], PromptParams] = {}
        if not self.config.do_sample and (
            idle := [key for key in ONLY_IN_SAMPLING if options.get(key) not in (None, 0, 1)]
        ):
            log.warning("%s has no effect without do_sample=true.", idle[0])

    @property
    def padding(self) -> int:
        given = (self.config.pad_token_id, self.config.eos_token_id, 0)
        return int(torch.as_tensor(next(token for token in given if token is not None)).flatten()[0])

    def check_lengths(self, prompts: Mapping[int, list[int]]) -> None:
        for number, prompt in prompts.items():
            self.check_length(len(prompt), f"Prompt {number}")

    def check_length(self, length: int, name: str) -> None:
        if not length:
            raise Refusal(f"{name} has no tokens. Give it at least one, such as the tokenizer's BOS.")
        if self._positions and length >= self._positions:
            raise Refusal(
                f"{name} has {length} tokens, which leaves no room for new ones in the model's "
                f"{self._positions} positions. Shorten it, or raise model.config.max_position_embeddings."
            )
        if self._settings.get("max_new_tokens") is None and length >= (self._settings.get("max_length") or length + 1):
            raise Refusal(
                f"{name} has {length} tokens, which leaves no room for new ones within "
                f"max_length={self._settings['max_length']}. Set max_new_tokens, which counts only those."
            )

    def for_prompt(self, prompt: list[int], number: int, limit: int | None) -> PromptParams:
        """`limit` is the prompt's own `max_new_tokens`, if it has one."""
        if self._differs_by_prompt:
            return self._prepared(prompt, number, self._device, limit)[0]
        if (key := (len(prompt), limit)) not in self._by_length:
            self._by_length[key] = self._prepared(prompt, number, _HOST, limit)[0]
        return self._by_length[key]

    def _is_users(self, processor: Any) -> bool:
        return any(processor is own for own in self._options.get("logits_processor") or ())

    def _try_processors(self, processors: Any) -> None:
        """transformers' own hold their token ids against the vocabulary only when they are first called."""
        for processor in processors:
            if isinstance(processor, SequenceBiasLogitsProcessor):
                device = self._device if self._is_users(processor) else _HOST  # its tables stay there
                scores = torch.zeros((1, vocabulary_size(self._model)), device=device)
                with _refusing():
                    processor(scores[:, :1].long(), scores)

    def _prepared(
        self, prompt: list[int], number: int, device: torch.device, limit: int | None = None
    ) -> tuple[PromptParams, list[Any]]:
        """Let transformers prepare one prompt's processors and stopping criteria, and stop it before it generates."""

        def capture(_: Any, ids: Any, logits_processor: Any, stopping_criteria: Any, **rest: Any) -> Any:
            return rest["generation_config"], logits_processor, [*stopping_criteria, *self._given_criteria]

        options = {key: value for key, value in self._options.items() if key not in _CALLABLES} | _LEFT_TO_PLAIT
        options["logits_processor"] = LogitsProcessorList(self._options.get("logits_processor") or ())
        if limit is not None:
            options["max_new_tokens"] = limit
        if allowed := self._options.get("prefix_allowed_tokens_fn"):
            options["prefix_allowed_tokens_fn"] = lambda _, ids: allowed(number, ids)
        ids = torch.tensor([prompt], device=device)
        with _refusing(), silence_transformers():
            config, processors, criteria = GenerationMixin.generate(
                self._model, ids, attention_mask=torch.ones_like(ids), custom_generate=capture, **options
            )
        limits = [criterion.max_length for criterion in criteria if type(criterion) is MaxLengthCriteria]
        longest = min(config.max_length, self._positions or config.max_length, *limits)
        return PromptParams(config, processors, max(longest, len(prompt) + 1)), criteria


def for_each_prompt(name: str, value: Any, prompts: int, least: int | None = None) -> list[int] | None:
    """Return an option as a checked list if it has a number for each prompt, and `None` if it is one for all."""
    values = value.tolist() if isinstance(value, torch.Tensor | np.ndarray) else value
    if not isinstance(values, list | tuple | range):
        return None
    if len(values) != prompts:
        raise Refusal(f"{name} has {len(values)} numbers for {prompts} prompts. Give one for each, or one for all.")
    for number, own in enumerate(values):
        if not isinstance(own, int | np.integer) or isinstance(own, bool) or (least is not None and own < least):
            bound = "" if least is None else f" from {least}"
            raise Refusal(f"{name} is {own!r} for prompt {number}; it takes a whole number{bound}.")
    return [*map(int, values)]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, RuntimeError, AttributeError) as error:
        raise Refusal(f"transformers refuses these options of generate: {first_line(error)}") from error


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in options.items() if key not in _IGNORED}
    if (config := own.pop("generation_config", None)) is not None:
        own = {key: value for key, value in vars(config).items() if value is not None and key in _fields()} | own
    for key in own.keys() - _fields() - set(_CALLABLES):
        if key in inspect.signature(GenerationMixin.generate).parameters:
            raise Refusal(f"plait's generate has no {key}. Leave it out.")
        guess = did_you_mean(_ALIASES.get(key, key), [*_fields(), *_CALLABLES])
        raise Refusal(f"{key} is not an option of generate.{guess or ' It takes those of a GenerationConfig.'}")
    for key in ("max_new_tokens", "max_length", "num_beams", "num_return_sequences"):
        if own.get(key) is not None and (type(own[key]) is not int or own[key] < 1):
            raise Refusal(f"{key} is {own[key]!r}; it takes a whole number from 1.")
    # transformers takes 2.0 for these, and refuses 2.
    return own | {key: float(own[key]) for key in _FLOATS if type(own.get(key)) is int}


def _fields() -> set[str]:
    return {key for key in vars(GenerationConfig()) if not key.startswith("_")} - {"transformers_version"}
