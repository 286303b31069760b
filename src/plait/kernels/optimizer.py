"""torch's fused optimizer kernels, switched on where the user left the choice open."""

from functools import cache
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer


def fuse(optimizer: Optimizer) -> None:
    kind: Any = type(optimizer)
    if kind not in (Adam, AdamW, SGD):
        return
    for group in optimizer.param_groups:
        left_open = group["fused"] is None and group["foreach"] is None and not group["differentiable"]
        # The fused SGD fails once a parameter that was idle joins those that already have momentum.
        if left_open and group["params"] and not group.get("momentum"):
            first = group["params"][0]
            dense = all(piece.is_contiguous() for piece in group["params"])
            if dense and _fused_agrees(kind, first.device, first.dtype):
                group["fused"] = True


@cache
def _fused_agrees(kind: type[Adam | SGD], device: torch.device, dtype: torch.dtype) -> bool:
    results = []
    for fused in (False, True):
        weights = torch.linspace(-1, 1, 37, device=device, dtype=dtype).requires_grad_()
        try:
            optimizer = kind([weights], lr=0.1, weight_decay=0.1, fused=fused)
            for _ in range(2):
                weights.grad = weights.detach().cos()
                optimizer.step()
        except RuntimeError:
            return False
        results.append(weights.detach())
    return torch.allclose(results[0], results[1], rtol=0, atol=16 * torch.finfo(dtype).eps)
