"""A recipe's optimizer and learning-rate schedule."""

from math import ceil, cos, pi

from torch import nn, optim

from plait.training.recipe import OptimizerSection

_WSD_DECAY_SHARE = 0.2


def make_optimizer(settings: OptimizerSection, named: list[tuple[str, nn.Parameter]]) -> optim.Optimizer:
    matrices = [(name, piece) for name, piece in named if piece.ndim > 1]
    vectors = [(name, piece) for name, piece in named if piece.ndim <= 1]
    groups = [
        {"params": pieces, "weight_decay": decay}
        for pieces, decay in ((matrices, settings.weight_decay), (vectors, 0.0))
        if pieces
    ]
    if settings.name == "sgd":
        return optim.SGD(groups, lr=settings.lr, momentum=settings.momentum)
    kind = optim.AdamW if settings.name == "adamw" else optim.Adam
    return kind(groups, lr=settings.lr, betas=(settings.betas[0], settings.betas[1]), eps=settings.eps)


def lr_factor(settings: OptimizerSection, steps: int, done: int) -> float:
    """The share of `lr` for the update after `done` earlier ones. Neither the first nor the last is zero."""
    warmup = ceil(round(settings.warmup * steps, 6)) if settings.warmup < 1 else settings.warmup
    if done < warmup:
        return (done + 1) / warmup
    progress = min(1.0, (done - warmup) / max(1, steps - warmup))
    height = {
        "constant": 1.0,
        "cosine": (1 + cos(pi * progress)) / 2,
        "linear": 1 - progress,
        "wsd": min(1.0, (1 - progress) / _WSD_DECAY_SHARE),
    }[settings.schedule]
    floor = settings.min_lr / settings.lr if settings.lr else 0.0
    return floor + (1 - floor) * height
