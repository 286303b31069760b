"""Plays episodes: what follows a prompt, up to the model's last reply. Between replies stand the results of tools."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from plait import seeds
from plait.data.chats.messages import Message
from plait.data.dataset import Prompt
from plait.data.images.rows import IMAGE_INPUTS, RowImages
from plait.errors import PlaitError
from plait.training.rl.sampler import Sample, Sampler, SamplingOptions
from plait.training.rl.tools import Call, ToolResult, ToolUse

OnRank0 = Callable[[str, Callable[[], Any]], Any]
"""Like `run_on_rank0`. Where only rank 0 plays, it just calls the function."""


@dataclass
class Episode:
    row: Prompt
    prompt: list[int]
    environment: int | None = None
    """The number of its environment in the toolbox."""
    tokens: list[int] = field(default_factory=list)
    """All that follows the prompt."""
    is_sampled: list[bool] = field(default_factory=list)
    logprobs: list[float] | None = None
    """The sampler's, if it gives them, with 0 for the tokens that it didn't sample."""
    truncated: bool = False
    """Whether it has run out of tokens."""
    messages: list[Message] = field(default_factory=list)
    """The replies and results, in a run with tools."""
    turns: int = 0
    tool_calls: int = 0
    tool_failures: int = 0
    tool_overflow: bool = False
    """Whether it has ended because results didn't fit."""

    def add_sample(self, sample: Sample) -> None:
        self.turns += 1
        self.tokens += sample.tokens
        self.is_sampled += [True] * len(sample.tokens)
        if sample.logprobs is not None:
            self.logprobs = [*(self.logprobs or ()), *sample.logprobs]

    def add_given(self, tokens: list[int]) -> None:
        self.tokens += tokens
        self.is_sampled += [False] * len(tokens)
        if self.logprobs is not None:
            self.logprobs += [0.0] * len(tokens)


@dataclass(frozen=True)
class Player:
    """Only `sampler` and `on_rank0` may involve other ranks."""

    sampler: Sampler
    options: SamplingOptions
    tools: ToolUse | None
    on_rank0: OnRank0

    def play(self, batch: Mapping[str, Any], per_prompt: int, seed: int) -> list[Episode]:
        """Returns `per_prompt` episodes for each prompt in turn."""
        episodes = self._begin(batch, per_prompt)
        images = [own for own in batch.get(IMAGE_INPUTS) or [None] * len(batch["prompts"]) for _ in range(per_prompt)]
        # Environments may have given a prompt's episodes different observations.
        is_shared = all(own.prompt == episodes[at - at % per_prompt].prompt for at, own in enumerate(episodes))
        width = per_prompt if is_shared else 1
        active = dict(enumerate(episodes))
        samples = self._sample(episodes[::width], images[::width], width, seed)
        while active := self._advance(active, samples):
            own_seeds = [seeds.derive(seed, "turn", index, own.turns) for index, own in active.items()]
            samples = self._sample(list(active.values()), [images[index] for index in active], 1, own_seeds)
        return episodes

    def _begin(self, batch: Mapping[str, Any], per_prompt: int) -> list[Episode]:
        rows: list[Prompt] = batch["prompts"]
        if self.tools is None:
            masks = batch["attention_mask"].bool()
            prompts = [
                (row, ids[mask].tolist()) for row, ids, mask in zip(rows, batch["input_ids"], masks, strict=True)
            ]
            return [Episode(*prompt) for prompt in prompts for _ in range(per_prompt)]
        rows, toolbox = [row for row in rows for _ in range(per_prompt)], self.tools.toolbox
        starts = self.on_rank0("tools", partial(toolbox.reset, rows)) if toolbox.has_environment else None
        episodes, rendered = [], {}
        for row, (environment, observation) in zip(rows, starts or [(None, "")] * len(rows), strict=True):
            if (key := (id(row), observation)) not in rendered:
                rendered[key] = self.tools.prompt_for(row, observation)
            episodes.append(episode := Episode(*rendered[key], environment))
            if self._room(episode) < 1:
                raise PlaitError(
                    f"{row.place}: with its tools and its observation, the prompt has {len(episode.prompt)} "
                    f"tokens, which leaves no room for new ones within {self.options.max_length}. "
                    "Shorten the observation, or raise data.max_length."
                )
        return episodes

    def _room(self, episode: Episode) -> int:
        """As in TRL, the limit on new tokens is for the whole episode, with its results."""
        return min(self.options.max_new_tokens, self.options.max_length - len(episode.prompt)) - len(episode.tokens)

    def _sample(
        self, episodes: list[Episode], images: list[RowImages | None], width: int, seed: int | list[int]
    ) -> list[Sample]:
        prompts = [own.prompt + own.tokens for own in episodes]
        return self.sampler(prompts, images, width, seed, list(map(self._room, episodes)))

    def _advance(self, active: dict[int, Episode], samples: list[Sample]) -> dict[int, Episode]:
        """Adds each episode's reply, and the results of its calls. Returns those that go on."""
        calling = {
            index: episode
            for (index, episode), sample in zip(active.items(), samples, strict=True)
            if self._add_reply(episode, sample)
        }
        if not (calling and self.tools):
            return {}
        calls = [(own.environment, _calls_in(own.messages[-1])) for own in calling.values()]
        results = self.on_rank0("tools", partial(self.tools.toolbox.run, calls))
        pairs = zip(calling.items(), results, strict=True)
        return {index: episode for (index, episode), own in pairs if self._add_results(episode, own)}

    def _add_reply(self, episode: Episode, sample: Sample) -> bool:
        """Tells whether the reply has calls to run."""
        before = episode.prompt + episode.tokens
        episode.add_sample(sample)
        episode.truncated = not self.options.has_stopped(sample.tokens)
        if not (self.tools and self.tools.format):
            return False
        episode.messages.append(reply := self.tools.format.parse(before, sample.tokens, self._has_eos(episode)))
        is_last = episode.truncated or episode.turns == self.tools.toolbox.settings.max_turns
        return "tool_calls" in reply and not is_last

    def _add_results(self, episode: Episode, results: list[ToolResult]) -> bool:
        """Tells whether they leave room for a reply. If they don't, the episode ends without them, as in TRL."""
        assert self.tools
        assert self.tools.format
        reply = episode.messages[-1]
        messages = [
            {"role": "tool", "name": call.name, "content": result.content}
            for call, result in zip(_calls_in(reply), results, strict=True)
        ]
        episode.tool_calls += len(results)
        episode.tool_failures += sum(result.has_failed for result in results)
        tokens = self.tools.format.tokens_after(reply, messages, episode.row.options, self._has_eos(episode))
        if len(tokens) >= self._room(episode):
            episode.truncated = episode.tool_overflow = True
            return False
        episode.add_given(tokens)
        episode.messages += messages
        return True

    def _has_eos(self, episode: Episode) -> bool:
        return episode.tokens[-1] in self.options.generate["eos_token_id"]


def _calls_in(reply: Message) -> list[Call]:
    return [Call(call["function"]["name"], call["function"]["arguments"]) for call in reply["tool_calls"]]
