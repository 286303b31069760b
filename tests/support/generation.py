"""Comparing generation with transformers' `generate` on each prompt alone."""

import torch

from tests.support.batches import ragged

EOS_TOKENS = [2, 5, 11, 23, 42, 60, 77, 90]
"""With so many, rows of a tiny model end at different times."""
GREEDY = {"max_new_tokens": 9, "eos_token_id": EOS_TOKENS, "repetition_penalty": 1.3}
BEAMS = {"max_new_tokens": 7, "eos_token_id": EOS_TOKENS, "num_beams": 3, "num_return_sequences": 2}
BATCHED_PROCESSORS = {
    **{"eos_token_id": EOS_TOKENS, "min_length": 7, "forced_bos_token_id": 8, "forced_eos_token_id": 2},
    **{"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "renormalize_logits": True},
    **{"suppress_tokens": [30, 31], "begin_suppress_tokens": list(range(32, 80)), "bad_words_ids": [[7], [9]]},
}
"""Options whose processors run on all prompts at once, though most read a row's tokens or its length."""


def prompts(lengths=(9, 2, 12, 5, 1), seed=0, left=True):
    batch = ragged(lengths, seed, left=left)
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


def reference_tokens(model, batch, **options):
    """The new tokens of each sequence, up to its EOS."""
    ends, found = torch.as_tensor(options.get("eos_token_id", 2)).flatten().tolist(), []
    for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True):
        prompt = ids[mask == 1][None]
        for new in model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist():
            new = new[prompt.shape[1] :]
            found.append(new[: next((place + 1 for place, token in enumerate(new) if token in ends), None)])
    return found


def new_tokens(engine, batch, **options):
    generated = engine.generate(**batch, return_dict_in_generate=True, **options)
    new = generated.sequences[:, batch["input_ids"].shape[1] :]
    return [row[:length].tolist() for row, length in zip(new, generated.lengths, strict=True)]
