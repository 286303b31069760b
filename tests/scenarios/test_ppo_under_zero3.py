"""PPO on GPT-2 with a value head and tied embeddings under ZeRO-3, with ten beams first and between steps."""

from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.ppo_by_hand import PROMPTS, train
from tests.support.parity import on_ranks


@pytest.mark.slow
def test_it_gives_the_texts_and_weights_of_one_process(gpt2_folder):
    run = partial(train, gpt2_folder, precision="fp64", device="cpu")
    (texts, weights), (expected_texts, expected_weights) = on_ranks(2, run), run()
    assert texts == expected_texts
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=1e-10)

    model = AutoModelForCausalLM.from_pretrained(gpt2_folder, dtype=torch.float64)
    assert not torch.equal(weights["lm_head.weight"], model.lm_head.weight)
    tokenizer = AutoTokenizer.from_pretrained(gpt2_folder)
    alone = [
        model.generate(tokenizer.encode(prompt, return_tensors="pt"), max_new_tokens=8, num_beams=10)
        for prompt in PROMPTS
    ]
    assert texts[0] == [tokenizer.decode(ids[0], skip_special_tokens=True) for ids in alone]
