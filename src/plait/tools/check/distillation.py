"""A step under a teacher, and the same from both models' whole logits. The teacher is a second tiny model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from plait import seeds
from plait.engine.loss import Loss
from plait.models.tiny import perturb
from plait.parallel.output import Output
from plait.tools.check.compare import Reference
from plait.tools.check.models import FullModel, TinyModel

_BETAS = (0.0, 0.3, 1.0)
"""Each has a gradient of its own form, so the loss is the sum of all three."""
_TEMPERATURE = 2.0


def make_teacher(full: FullModel, shrunken: Any, folder: Path) -> TinyModel:
    """Give `shrunken` other weights than the student's."""
    folder.mkdir()
    with seeds.keyed("check", "teacher"), torch.no_grad():
        perturb(shrunken.parameters())
    return TinyModel.of(full, shrunken, folder)


def divergence_loss(out: Output, rows: dict[str, Any]) -> Loss:
    tempered = out.at_temperature(_TEMPERATURE)
    return Loss(sum((tempered.divergence(beta).loss for beta in _BETAS), out.balancing_loss).sum(), out.mask.sum())


class ReferenceStudent(Reference):
    def __init__(self, teacher: Reference, *args: Any) -> None:
        super().__init__(*args)
        self._teacher = teacher.model.eval().requires_grad_(False)

    def _token_losses(self, predict: Callable[[nn.Module], torch.Tensor], targets: torch.Tensor) -> torch.Tensor:
        p, q = ((predict(model) / _TEMPERATURE).softmax(-1) for model in (self.model, self._teacher))
        return torch.stack([_by_definition(p, q, beta) for beta in _BETAS]).sum(0)


def _by_definition(student: torch.Tensor, teacher: torch.Tensor, beta: float) -> torch.Tensor:
    if beta in (0, 1):
        return _kl(student, teacher) if beta else _kl(teacher, student)
    mixture = torch.lerp(student, teacher, beta)
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(p: torch.Tensor, q: torch.Tensor) -> torch.Tensor:
    """A token that the model bans has no probability in either."""
    least = torch.finfo(p.dtype).tiny
    return (p * (p.clamp(min=least).log() - q.clamp(min=least).log())).sum(-1)
