"""Train a Llama on four pipeline stages, with masked prompts and each batch padded to its own longest sequence.

python examples/pipeline_with_masks.py [MODEL]
"""

import sys

import torch
from transformers import AutoTokenizer, DataCollatorForSeq2Seq

import plait

BATCHES = [
    [("How many strands has a plait?", " Three."), ("Name a knot.", " The bowline, which makes a fixed loop.")],
    [("Why whip a rope's end?", " So that it doesn't fray.")],
    [("Is a hitch a bend?", " No."), ("What joins two ropes?", " A bend."), ("What is a bight?", " A slack curve.")],
]


def encode(tokenizer, inputs, targets):
    prompt, answer = tokenizer.encode(inputs), tokenizer.encode(targets, add_special_tokens=False)
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def train(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    collate = DataCollatorForSeq2Seq(tokenizer)
    batches = [collate([encode(tokenizer, *row) for row in rows]) for rows in BATCHES]

    engine = plait.Engine(
        name,
        layout=plait.Layout(pipeline=4),
        optimizer=lambda named: torch.optim.AdamW(named, lr=1e-4),
        clip=1.0,
    )
    before = engine.evaluate(batches[0]).loss
    for batch in 2 * batches:
        engine.step(batch)
    return before, engine.evaluate(batches[0]).loss


if __name__ == "__main__":
    name = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M"
    device = "cuda" if torch.cuda.device_count() >= 4 else "cpu"
    print("loss {:.3f} -> {:.3f}".format(*plait.launch(train, 4, name, device=device)))
