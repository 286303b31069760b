"""What draws the samples to learn from, and with which options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from transformers import MaxLengthCriteria

from plait.config.values import one_or_many
from plait.data.dataset import pad_left
from plait.data.images.rows import IMAGE_INPUTS, RowImages
from plait.engine.engine import Engine, eos_token_ids, with_placeholders_suppressed
from plait.errors import Refusal
from plait.training.inputs import Inputs

NEW_TOKENS = 256
_FIXED = {"do_sample": True, "num_beams": 1, "num_return_sequences": 1, "max_length": None}
_SAMPLING_DEFAULTS = {
    **{"max_new_tokens": NEW_TOKENS, "temperature": 1.0, "top_k": 0, "top_p": 1.0},
    **dict.fromkeys(("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")),
    **dict.fromkeys(("repetition_penalty", "no_repeat_ngram_size")),
}
"""These replace the model's own settings, under which samples wouldn't come from the distribution that is trained."""


class Sample(NamedTuple):
    tokens: list[int]
    """The new tokens, with the one that stopped them."""
    logprobs: list[float] | None = None
    """Those of its tokens at the sampling temperature, if the sampler isn't the policy itself."""


class Sampler(Protocol):
    def __call__(
        self,
        prompts: Sequence[list[int]],
        images: Sequence[RowImages | None],
        per_prompt: int,
        seed: int | Sequence[int],
        limits: Sequence[int],
    ) -> list[Sample]:
        """Returns `per_prompt` samples for each prompt in turn, none with more tokens than that prompt's limit.

        A prompt's samples follow from its own seed, or, if there is only one, from that and the prompt's index.
        """


@dataclass(frozen=True)
class SamplingOptions:
    generate: dict[str, Any]
    """The options of `generate`. `eos_token_id` is always a list."""
    max_length: int
    """The most tokens that a row may have, with its prompt."""
    tokenizer: Any

    @classmethod
    def of(cls, given: Mapping[str, Any], engine: Engine, inputs: Inputs) -> "SamplingOptions":
        """`given` is the recipe's `generate` section."""
        for key, required in _FIXED.items():
            if given.get(key, required) not in (required, None):
                raise Refusal(
                    f"generate.{key} can't be set for samples to learn from. Drop it. Their length is set by "
                    "generate.max_new_tokens and data.max_length, and their number by grpo.group_size."
                )
        options: dict[str, Any] = {**_SAMPLING_DEFAULTS, **given, **_FIXED}
        if inputs.has_images:  # a row can't be trained on if it has a placeholder that no image fills
            options["suppress_tokens"] = with_placeholders_suppressed(engine, given.get("suppress_tokens"))
        engine.generate([], seed=0, tokenizer=inputs.tokenizer, **options)  # it refuses bad options
        return cls(options | {"eos_token_id": stop_tokens(given, engine)}, inputs.max_length, inputs.tokenizer)

    @property
    def temperature(self) -> float:
        return self.generate["temperature"] or 1.0

    @property
    def max_new_tokens(self) -> int:
        return self.generate["max_new_tokens"] or self.max_length

    def has_stopped(self, tokens: list[int]) -> bool:
        return has_stopped(tokens, self.generate["eos_token_id"], self.generate.get("stop_strings"), self.tokenizer)


def stop_tokens(given: Mapping[str, Any], engine: Engine) -> list[int]:
    """Returns those of the recipe's `generate` section, or else the model's."""
    return one_or_many(given["eos_token_id"] if "eos_token_id" in given else eos_token_ids(engine))


def has_stopped(tokens: list[int], ends: Sequence[int], stop_strings: Any, tokenizer: Any) -> bool:
    """Tells whether a sample ends of its own accord: with an EOS or a stop string."""
    strings = one_or_many(stop_strings)
    text = tokenizer.decode(tokens) if strings else ""
    return any(last in ends for last in tokens[-1:]) or any(own in text for own in strings)


class EngineSampler:
    """Samples from the policy where it is. All ranks call it."""

    def __init__(self, engine: Engine, options: SamplingOptions) -> None:
        self._engine, self._options = engine, options

    def __call__(
        self,
        prompts: Sequence[list[int]],
        images: Sequence[RowImages | None],
        per_prompt: int,
        seed: int | Sequence[int],
        limits: Sequence[int],
    ) -> list[Sample]:
        own, batch = self._options, pad_left(prompts)
        # Where the row's room is the limit, the criterion applies it, and so forces no EOS on the last token.
        wanted = [
            limit if len(prompt) + limit < own.max_length else own.max_new_tokens
            for prompt, limit in zip(prompts, limits, strict=True)
        ]
        options: dict[str, Any] = own.generate | {
            "num_return_sequences": per_prompt,
            "max_new_tokens": wanted if len(set(wanted)) > 1 else wanted[0],
            "eos_token_id": own.generate["eos_token_id"] or None,
            "stopping_criteria": [MaxLengthCriteria(own.max_length)],
            "tokenizer": own.tokenizer,
        }
        options |= {IMAGE_INPUTS: list(images)} if any(entry is not None for entry in images) else {}
        ids, mask = batch["input_ids"], batch["attention_mask"]
        generated = self._engine.generate(ids, mask, seed=seed, return_dict_in_generate=True, **options)
        rows = generated.sequences[:, ids.shape[1] :].tolist()
        return [Sample(row[:length]) for row, length in zip(rows, generated.lengths.tolist(), strict=True)]
