"""Run a PPO loop on GPT-2 with a value head, under ZeRO-3.

`generate` is called before the first step and between steps. It needs no warm-up step and no special flag.

python examples/ppo_by_hand.py [MODEL]
"""

import sys

import torch
from transformers import AutoConfig, AutoTokenizer

import plait

PROMPTS = ["the cat sat", "A plait has three strands, and", "Each"]


def values(out):
    return out.heads["value"][..., 0].roll(1, dims=1) * out.mask


def loss(out, rows):
    ratio, advantage = (out.logprobs - rows["drawn"]).exp(), rows["returns"] - rows["values"]
    of_policy = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    of_values = (values(out) - rows["returns"]).square()
    return plait.Loss(sum=(of_policy + 0.1 * of_values).sum(), count=out.mask.sum())


def train(name, **options):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(PROMPTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    width = prompts["input_ids"].shape[1]
    torch.manual_seed(0)
    engine = plait.Engine(
        name,
        layout=plait.Layout(zero=3),
        heads={"value": torch.nn.Linear(AutoConfig.from_pretrained(name).hidden_size, 1)},
        optimizer=lambda named: torch.optim.AdamW(named, lr=1e-5),
        dropout=False,
        **options,
    )
    beams = [engine.generate(**prompts, max_new_tokens=8, num_beams=10)]
    for _ in range(2):
        drawn = engine.generate(**prompts, max_new_tokens=8, do_sample=True, top_k=0, return_dict_in_generate=True)
        ids = drawn.sequences
        is_new = (torch.arange(ids.shape[1]) >= width) & (torch.arange(ids.shape[1]) < width + drawn.lengths[:, None])
        mask = torch.cat([prompts["attention_mask"], is_new[:, width:]], dim=1)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~is_new, -100)}
        rewards = torch.tensor([text.count("e") / 8 for text in tokenizer.batch_decode(ids[:, width:])])
        batch["drawn"], batch["values"] = engine.score(batch, lambda out, rows: (out.logprobs, values(out)))
        batch["returns"] = rewards[:, None] * is_new
        for _ in range(2):
            engine.step(batch, loss)
        beams.append(engine.generate(**prompts, max_new_tokens=8, num_beams=10))
    return [tokenizer.batch_decode(each, skip_special_tokens=True) for each in beams], engine.full_state_dict()


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
    texts, _ = plait.launch(train, 2, name, device="cuda" if torch.cuda.device_count() >= 2 else "cpu")
    print(*texts, sep="\n")
