"""Train GPT-2 under 3D tensor parallel on eight ranks, in fp16 with activation checkpointing.

The batch has a single row of `position_ids`, which is broadcast to all sequences.

python examples/cube_in_fp16.py [MODEL]
"""

import sys

import torch
from transformers import AutoTokenizer

import plait

TEXTS = ["the cat sat on the mat.", "A plait has three strands.", "Each crosses the middle one in turn."]


def train(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    batch["position_ids"] = torch.arange(batch["input_ids"].shape[1])[None]

    engine = plait.Engine(
        name,
        layout=plait.Layout(tensor=8, tensor_mode="3d", recompute=1),
        precision="fp16",
        optimizer=lambda named: torch.optim.AdamW(named, lr=1e-4),
        clip=1.0,
    )
    before, updates = engine.evaluate(batch).loss, 0
    while updates < 2:
        updates += not engine.step(batch).skipped  # fp16 skips steps until its loss scale is low enough
    return before, engine.evaluate(batch).loss


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"
    device = "cuda" if torch.cuda.device_count() >= 8 else "cpu"
    print("loss {:.3f} -> {:.3f}".format(*plait.launch(train, 8, name, device=device)))
