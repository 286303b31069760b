"""Completes a batch of prompts and rewards the completions, which gives a batch to train on."""

from typing import Any

import torch
from transformers import MaxLengthCriteria

from plait import seeds
from plait.data.batch import NO_TARGET
from plait.data.dataset import decode_completion
from plait.data.images.rows import IMAGE_INPUTS
from plait.engine.engine import Engine, with_placeholders_suppressed
from plait.errors import Refusal
from plait.training.inputs import Inputs
from plait.training.rl.rewards import Completions, Rewards
from plait.training.state import StepState

NEW_TOKENS = 256
_FIXED = {"do_sample": True, "num_beams": 1, "num_return_sequences": 1, "max_length": None}
_SAMPLING_DEFAULTS = {
    **{"max_new_tokens": NEW_TOKENS, "temperature": 1.0, "top_k": 0, "top_p": 1.0},
    **dict.fromkeys(("min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")),
    **dict.fromkeys(("repetition_penalty", "no_repeat_ngram_size")),
}
"""These replace the model's own settings, under which samples wouldn't come from the distribution that is trained."""
_SAMPLES_LOGGED = 4


class Rollouts:
    def __init__(
        self,
        engine: Engine,
        rewards: Rewards,
        inputs: Inputs,
        options: dict[str, Any],
        seed: int,
        step_state: StepState,
    ) -> None:
        self._engine, self._rewards, self._seed, self._step_state = engine, rewards, seed, step_state
        self._tokenizer, max_length = inputs.tokenizer, inputs.max_length

        for key, required in _FIXED.items():
            if options.get(key, required) not in (required, None):
                raise Refusal(
                    f"generate.{key} can't be set for samples to learn from. Drop it. Their length is set by "
                    "generate.max_new_tokens and data.max_length, and their number by grpo.group_size."
                )

        self._options: dict[str, Any] = _SAMPLING_DEFAULTS | options
        self._options |= _FIXED | {"stopping_criteria": [MaxLengthCriteria(max_length)], "tokenizer": self._tokenizer}
        if inputs.has_images:  # a row can't be trained on if it has a placeholder that no image fills
            self._options["suppress_tokens"] = with_placeholders_suppressed(engine, options.get("suppress_tokens"))
        self.temperature = self._options["temperature"] or 1.0
        engine.generate([], seed=seed, **self._options)  # so that bad options are refused before the run begins

    def __call__(self, batch: dict[str, Any], per_prompt: int = 1, for_evaluation: bool = False) -> dict[str, Any]:
        """Returns a batch with `input_ids`, `attention_mask`, `labels`, `completion_mask`, and `rewards` in fp64.

        If the prompts have `image_inputs`, so has the batch. A prompt's rows follow each other. An evaluation always
        draws the same noise, and leaves that of training alone.
        """
        options: dict[str, Any] = self._options | {"num_return_sequences": per_prompt}
        step_state = self._step_state
        step_state.num_rollouts += not for_evaluation
        images = {IMAGE_INPUTS: batch[IMAGE_INPUTS]} if IMAGE_INPUTS in batch else {}
        generated = self._engine.generate(
            batch["input_ids"],
            batch["attention_mask"],
            seed=self._seed if for_evaluation else seeds.derive(self._seed, step_state.step, step_state.num_rollouts),
            return_dict_in_generate=True,
            **images,
            **options,
        )
        ids, prompt_mask = generated.sequences, batch["attention_mask"].bool().repeat_interleave(per_prompt, dim=0)
        is_new = torch.arange(ids.shape[1] - prompt_mask.shape[1]) < generated.lengths[:, None]
        mask = torch.cat([torch.zeros_like(prompt_mask), is_new], dim=1)
        is_real = torch.cat([prompt_mask, is_new], dim=1)

        token_lists = [
            (row[real & ~new].tolist(), row[new].tolist()) for row, real, new in zip(ids, is_real, mask, strict=True)
        ]
        rows = [row for row in batch["prompts"] for _ in range(per_prompt)]
        completions = Completions(
            rows=rows,
            texts=[
                decode_completion(self._tokenizer, row.text, *tokens)
                for row, tokens in zip(rows, token_lists, strict=True)
            ],
            ids=[new for _, new in token_lists],
        )
        rewards = self._rewards(completions)
        if not for_evaluation:
            shown = range(0, len(ids), -(-len(ids) // _SAMPLES_LOGGED))
            step_state.samples += [
                {"prompt": completions.rows[row].text, "completion": completions.texts[row], "reward": rewards[row]}
                | ({"images": [ref.name for ref in rows[row].images]} if rows[row].images else {})
                for row in shown
            ]
        return {
            "input_ids": ids,
            "attention_mask": is_real.long(),
            "labels": ids.masked_fill(~mask, NO_TARGET),
            "completion_mask": mask,
            "rewards": torch.tensor(rewards, dtype=torch.float64),
        } | {key: [own for own in entries for _ in range(per_prompt)] for key, entries in images.items()}
