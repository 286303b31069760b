"""Plays episodes: what follows a prompt, up to the model's last reply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from plait.data.dataset import Prompt
from plait.data.images.rows import IMAGE_INPUTS
from plait.training.rl.sampler import Sample, Sampler, SamplingOptions

OnRank0 = Callable[[str, Callable[[], Any]], Any]
"""Like `run_on_rank0`. Where only rank 0 plays, it just calls the function."""


@dataclass
class Episode:
    row: Prompt
    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    """All that follows the prompt."""
    is_sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] | None = None
    """The sampler's, if it gives them, with 0 for the tokens that it didn't sample."""
    truncated: bool = False
    """Whether a limit has ended it, rather than the model."""

    def add_sample(self, sample: Sample) -> None:
        self.tokens += sample.tokens
        self.is_sampled += [True] * len(sample.tokens)
        if sample.logprobs is not None:
            self.logprobs = [*(self.logprobs or ()), *sample.logprobs]


def play(
    batch: Mapping[str, Any], per_prompt: int, seed: int, sampler: Sampler, options: SamplingOptions, on_rank0: OnRank0
) -> list[Episode]:
    """Returns `per_prompt` episodes for each prompt in turn. Only `sampler` and `on_rank0` may involve other ranks."""
    prompts = [ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]
    limits = [min(options.max_new_tokens, options.max_length - len(prompt)) for prompt in prompts]
    episodes = [
        Episode(row, ids) for row, ids in zip(batch["prompts"], prompts, strict=True) for _ in range(per_prompt)
    ]
    samples = sampler(prompts, batch.get(IMAGE_INPUTS) or [None] * len(prompts), per_prompt, seed, limits)
    for episode, sample in zip(episodes, samples, strict=True):
        episode.add_sample(sample)
        episode.truncated = not options.has_stopped(sample.tokens)
    return episodes
