"""Train a GPT-2 instance that has gradient checkpointing enabled, under ZeRO-3 with offload on two ranks.

python examples/checkpointing_under_zero3.py [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import plait

TEXTS = ["the cat sat on the mat.", "A plait has three strands, and each in turn crosses the middle one."]


def train(name):
    model = AutoModelForCausalLM.from_pretrained(name)
    model.gradient_checkpointing_enable()
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")

    engine = plait.Engine(
        model,
        layout=plait.Layout(data=2, zero=3, offload="parameters"),
        optimizer=lambda named: torch.optim.AdamW(named, lr=1e-4),
        clip=1.0,
    )
    before = engine.evaluate(batch).loss
    for _ in range(5):
        engine.step(batch)
    return before, engine.evaluate(batch).loss


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
    device = "cuda" if torch.cuda.device_count() >= 2 else "cpu"
    print("loss {:.3f} -> {:.3f}".format(*plait.launch(train, 2, name, device=device)))
