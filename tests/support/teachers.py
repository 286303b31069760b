"""A student's step under a teacher, and the same from both unmodified models' whole logits."""

import torch

import plait
from plait.kernels.fp64 import force_fp64
from tests.support.parity import GradientsAsWeights, Measured, measure_reference


def whole_divergence(student_logits, teacher_logits, beta):
    """By its definition, over the tokens that both have."""
    size = min(student_logits.shape[-1], teacher_logits.shape[-1])
    p, q = (logits[..., :size].softmax(-1) for logits in (student_logits, teacher_logits))
    if beta in (0, 1):
        return (p * (p / q).log() if beta else q * (q / p).log()).sum(-1)
    m = (1 - beta) * p + beta * q
    return (beta * q * (q / m).log() + (1 - beta) * p * (p / m).log()).sum(-1)


def logits_of(model, batch):
    with torch.no_grad(), force_fp64(model.dtype):
        return model.eval()(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits


def measure_whole(student, teacher, batch, beta, temperature=1.0):
    theirs = logits_of(teacher, batch) / temperature

    def loss(out, rows):
        losses = whole_divergence(out.logits / temperature, theirs, beta).roll(1, dims=1)
        return plait.Loss((losses * out.mask).sum(), out.mask.sum())

    return measure_reference(student, batch, loss)


def divergence_loss(beta, temperature=1.0):
    def loss(out, rows):
        losses, kl = out.at_temperature(temperature).divergence(beta)
        return plait.Loss(losses.sum(), out.mask.sum(), {"kl": kl.sum()})

    return loss


def measure_taught(student, teacher, layout, batch, loss, precision="fp64", **options):
    """An evaluation comes first, so that the step finds the teacher as an earlier call has left it."""
    engine = plait.Engine(student, layout=layout, optimizer=GradientsAsWeights, precision=precision, **options)
    frozen = plait.Engine(teacher, layout=engine.layout, freeze="*", precision=precision)
    before, result = engine.evaluate(batch, loss, teacher=frozen), engine.step(batch, loss, teacher=frozen)
    assert abs(before.loss / result.loss - 1) < 1e-2
    return Measured(result.loss, result.grad_norm, engine.full_state_dict())
