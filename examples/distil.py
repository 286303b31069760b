"""An objective of your own: a student learns a teacher's odds on its likeliest tokens. They need one vocabulary.

plait train model.name=distilbert/distilgpt2 data.train=examples/ropework.jsonl \
    train.objective=examples/distil.py:Distil objective.teacher=openai-community/gpt2
"""

import torch

import plait


class Distil(plait.Objective):
    def __init__(self, setup, teacher, top_k=32):
        self.engine = setup.policy()
        self.teacher, self.top_k = setup.frozen(teacher), top_k

    def prepare(self, batch):
        best, tokens = self.teacher.score(batch, lambda out, rows: tuple(before_targets(out).topk(self.top_k)))
        return batch | {"odds": best.softmax(-1), "tokens": tokens}

    def loss(self, out, rows):
        odds = rows["odds"] * out.mask[..., None]
        student = before_targets(out).gather(-1, rows["tokens"])
        agrees = (student.argmax(-1) == 0) & out.mask
        return plait.Loss(
            sum=(odds.xlogy(odds) - odds * student).sum(), count=out.mask.sum(), metrics={"agreement": agrees.sum()}
        )


def before_targets(out):
    """Place t gets the log-probabilities from which token t is drawn."""
    return out.logits.roll(1, dims=1).log_softmax(-1, dtype=torch.promote_types(out.logits.dtype, torch.float32))
