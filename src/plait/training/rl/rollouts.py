"""Completes a batch of prompts and rewards the completions, which gives a batch to train on."""

import json
from collections.abc import Iterable, Mapping
from math import nan
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from plait import seeds
from plait.data.batch import NO_TARGET
from plait.data.batch_column import Column
from plait.data.dataset import decode_completion, pad_left
from plait.distributed.sync import run_on_rank0
from plait.training.monitor.samples import PROMPT_NUMBER
from plait.training.rl.episodes import Episode, OnRank0, Player
from plait.training.rl.rewards.rewards import Completions, Rewards
from plait.training.rl.sampler import Sampler, SamplingOptions
from plait.training.rl.tools import ToolUse
from plait.training.state import StepState

_SAMPLES_LOGGED = 4
_OWN_KEYS = ("step", "images", "reward", "rewards", "completion_messages", PROMPT_NUMBER)
"""These keys of `samples.jsonl` are plait's even in a line that lacks them."""
_TOOL_COUNTS = ("turns", "tool_calls", "tool_failures", "tool_overflow")
"""The fields of an episode that a batch has in a run with tools."""


class Rollouts:
    def __init__(
        self,
        sampler: Sampler,
        options: SamplingOptions,
        rewards: Rewards | None,
        seed: int,
        step_state: StepState,
        tools: ToolUse | None = None,
    ) -> None:
        self._sampler, self._options, self._rewards = sampler, options, rewards
        self._seed, self._step_state, self._tools = seed, step_state, tools
        self.temperature, self.max_new_tokens = options.temperature, options.max_new_tokens

    def __call__(self, batch: dict[str, Any], per_prompt: int = 1, for_evaluation: bool = False) -> dict[str, Any]:
        """Returns a batch with `input_ids`, `attention_mask`, `labels`, `completion_mask` and `truncated`.

        With a reward it has `rewards` and each `reward/NAME` in fp64, with NaN where one gave `None`.
        With a sampler that gives them it has `sampler_logprobs`. If the prompts
        have `image_inputs`, so has the batch. A prompt's rows follow each other. An evaluation always draws the same
        noise, and leaves that of training alone.
        """
        return self.to_batch(batch, self.play(batch, per_prompt, self._next_seed(for_evaluation)), for_evaluation)

    def _next_seed(self, for_evaluation: bool) -> int:
        """Counts a call of this step and returns its seed. An evaluation is not counted."""
        if for_evaluation:
            return self._seed
        self._step_state.num_rollouts += 1
        return seeds.derive(self._seed, self._step_state.step, self._step_state.num_rollouts)

    def correct(
        self, losses: torch.Tensor, logprobs: torch.Tensor, rows: Mapping[str, Any], mask: torch.Tensor
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """Weighs each token's loss by how the sampler differs from the policy, and adds metrics. Only a server does.

        `logprobs` are the policy's before the step's first update.
        """
        return losses, {}

    def play(
        self, batch: dict[str, Any], per_prompt: int, seed: int, on_rank0: OnRank0 = run_on_rank0
    ) -> list[Episode]:
        """Only the sampler and `on_rank0` may involve other ranks."""
        return Player(self._sampler, self._options, self._tools, on_rank0).play(batch, per_prompt, seed)

    def to_batch(self, batch: Mapping[str, Any], episodes: list[Episode], for_evaluation: bool) -> dict[str, Any]:
        """Rewards the episodes of a batch of prompts. All ranks call it."""
        per_prompt, tokenizer = len(episodes) // len(batch["prompts"]), self._options.tokenizer
        rollout = _collate(episodes, padding=next(iter(self._options.generate["eos_token_id"]), 0))
        toolbox = self._tools.toolbox if self._tools else None
        numbers = [own.environment for own in episodes if own.environment is not None]
        if toolbox:
            rollout |= {key: torch.tensor([getattr(own, key) for own in episodes]) for key in _TOOL_COUNTS}
        for key, values in batch.items():  # the images, and the data's columns
            if isinstance(values, list) and len(values) == len(batch["prompts"]) and key not in (*rollout, "prompts"):
                rollout[key] = Column(own for own in values for _ in range(per_prompt))
        completions = Completions(
            rows=[own.row for own in episodes],
            texts=[decode_completion(tokenizer, own.row.text, own.prompt, own.tokens) for own in episodes],
            ids=[own.tokens for own in episodes],
            messages=[own.messages for own in episodes if own.messages],
            environments=[toolbox.environment(number) for number in numbers] if toolbox else [],
        )
        scores: list[dict[str, Any]] = [{} for _ in episodes]
        if self._rewards:
            rewards = self._rewards(completions)
            rollout["rewards"] = torch.tensor(rewards, dtype=torch.float64)
            for name, own in rewards.by_name.items():
                rollout[f"reward/{name}"] = torch.tensor([nan if x is None else x for x in own], dtype=torch.float64)
            scores = [
                {"reward": total, "rewards": {name: own[index] for name, own in rewards.by_name.items()}}
                for index, total in enumerate(rewards)
            ]
        if toolbox:
            toolbox.release(numbers)
        if not for_evaluation:
            shown = range(0, len(episodes), -(-len(episodes) // _SAMPLES_LOGGED))
            self._step_state.samples += [
                with_columns(_sample_line(completions, index) | scores[index], completions.rows[index].columns)
                for index in shown
            ]
        return rollout


def _sample_line(completions: Completions, index: int) -> dict[str, Any]:
    row = completions.rows[index]
    images = {"images": [ref.name for ref in row.images]} if row.images else {}
    turns = {"completion_messages": completions.messages[index]} if completions.messages else {}
    return {"prompt": row.text, "completion": completions.texts[index]} | images | turns


def with_columns(line: Mapping[str, Any], columns: Mapping[str, Any]) -> dict[str, Any]:
    """Adds a row's columns. One that has the name of a key of plait's becomes `column/NAME`, unless it is the same."""
    whole = dict(line)
    for name, value in columns.items():
        if name in line or name in _OWN_KEYS:
            if value is None or (name in line and value == line[name]):
                continue
            name = f"column/{name}"
            while name in whole or name in columns:
                name = f"column/{name}"
        whole[name] = value
    return json.loads(json.dumps(whole, default=str), parse_constant=lambda _: None)  # JSON has no NaN or infinity


def _collate(episodes: list[Episode], padding: int) -> dict[str, Any]:
    """Prompts are padded on the left, and what follows them on the right."""
    prompts = pad_left([own.prompt for own in episodes])

    def after(start: torch.Tensor, rows: Iterable[Any], padding: int = 0) -> torch.Tensor:
        ends = pad_sequence([torch.tensor(row, dtype=start.dtype) for row in rows], True, padding)
        return torch.cat([start, ends], dim=1)

    shape = prompts["input_ids"].shape
    ids = after(prompts["input_ids"], (own.tokens for own in episodes), padding)
    mask = after(torch.zeros(shape, dtype=torch.bool), (own.is_sampled for own in episodes))
    rollout = {
        "input_ids": ids,
        "attention_mask": after(prompts["attention_mask"], ([1] * len(own.tokens) for own in episodes)),
        "labels": ids.masked_fill(~mask, NO_TARGET),
        "completion_mask": mask,
        "truncated": torch.tensor([own.truncated for own in episodes]),
    }
    if episodes[0].logprobs is not None:
        rollout["sampler_logprobs"] = after(torch.zeros(shape), (own.logprobs for own in episodes))
    return rollout
